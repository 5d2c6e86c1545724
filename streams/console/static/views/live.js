// Responses as they stream, a box to try a prompt, and the latest finished ones.

import { api, poll, post } from "../api.js";
import { Card } from "../card.js";
import { count, empty, field, fill, h, heading, loading, panel, pill, problem } from "../dom.js";
import { responseLink, select, table, time } from "../dom.js";
import { subscribe } from "../socket.js";

const MOST_CARDS = 12;
const OPEN = "tokentape.open";
const DRAFT = "tokentape.draft";

const EXAMPLE = {
  input: "Order 881 arrived broken. Please refund it.",
  choice: "auto",
  tools: `[{
  "type": "function",
  "name": "refund_order",
  "description": "Refund an order in full.",
  "parameters": {
    "type": "object",
    "properties": {
      "order_id": {"type": "integer"},
      "reason": {"type": "string"}
    },
    "required": ["order_id", "reason"]
  }
}]`,
};

export function live({ signal }) {
  const feed = new Feed(signal);
  return [
    heading("Live", "Every response of your tenant, as the model writes it.", feed.pauseButton),
    h(".columns", composer(signal, feed), h(".stack", feed.element, recent(signal))),
  ];
}

class Feed {
  pauseButton = h("button", { onclick: () => this.#togglePause() }, "Pause feed");
  #cards = new Map();
  #list = h(".stack.cards");
  #notice = h("");
  #isPaused = false;
  #signal;

  element = h(
    ".stack",
    this.#notice,
    this.#list,
    h(".panel.idle", empty("Nothing is streaming", "Run a prompt here, or send a request from any client.")),
  );

  constructor(signal) {
    this.#signal = signal;
    this.#listen();
    for (const id of JSON.parse(sessionStorage.getItem(OPEN)) ?? []) this.follow(id);
  }

  /** Shows a response from its first delta, however far it has come. */
  follow(id) {
    const card = this.#cards.get(id) ?? this.#add(id);
    if (card.isFollowed) return;
    card.isFollowed = true;
    const scope = { response_id: id };
    subscribe(this.#signal, scope, (event) => this.#give(card, event), () => this.#remove(card));
  }

  #listen() {
    fill(this.#notice);
    const onError = (error) => fill(this.#notice, problem(error, () => this.#listen()));
    const scope = { all: true, cursor: "now", caught_up: true };
    subscribe(this.#signal, scope, (event) => this.#take(event), onError);
  }

  #take(event) {
    const id = event.response_id;
    if (!this.#cards.has(id) && (this.#isPaused || !this.#makeRoom())) return;
    const card = this.#cards.get(id) ?? this.#add(id);
    if (event.sequence_number > card.next) this.follow(id);
    this.#give(card, event);
  }

  #give(card, event) {
    card.take(event);
    if (card.ending) this.#rememberOpen();
  }

  #makeRoom() {
    const ended = [...this.#cards.values()].find((card) => card.ending);
    if (this.#cards.size >= MOST_CARDS && ended) this.#remove(ended);
    return this.#cards.size < MOST_CARDS;
  }

  #add(id) {
    const card = new Card(id);
    this.#cards.set(id, card);
    this.#list.prepend(card.element);
    this.#rememberOpen();
    return card;
  }

  #remove(card) {
    this.#cards.delete(card.id);
    card.element.remove();
    this.#rememberOpen();
  }

  // A response that is silent during a reload, waiting for a tool perhaps, would not show again.
  #rememberOpen() {
    const open = [...this.#cards.values()].filter((card) => !card.ending);
    sessionStorage.setItem(OPEN, JSON.stringify(open.map((card) => card.id)));
  }

  #togglePause() {
    this.#isPaused = !this.#isPaused;
    fill(this.pauseButton, this.#isPaused ? "Resume feed" : "Pause feed");
  }
}

function composer(signal, feed) {
  const draft = JSON.parse(sessionStorage.getItem(DRAFT)) ?? EXAMPLE;
  const model = select({ name: "model", required: true }, []);
  const choices = ["auto", "required", "none"].map((choice) => [choice, choice]);
  const run = h("button.primary", "Run");
  const notice = h("");
  const values = () => Object.fromEntries(new FormData(form));

  async function onsubmit(event) {
    event.preventDefault();
    run.disabled = true;
    fill(notice);
    try {
      const { model, input, tools, choice } = values();
      const offered = tools.trim() ? { tools: parseTools(tools), tool_choice: choice } : {};
      const { id } = await post("/v1/responses", { model, input, background: true, ...offered });
      feed.follow(id);
    } catch (error) {
      fill(notice, problem(error));
    }
    run.disabled = false;
  }

  const form = h(
    "form.stack",
    {
      onsubmit,
      oninput: () => sessionStorage.setItem(DRAFT, JSON.stringify(values())),
      onkeydown: ({ key, ctrlKey, metaKey }) => {
        if (key === "Enter" && (ctrlKey || metaKey)) run.click();
      },
    },
    field("Model", model),
    field("Prompt", h("textarea", { name: "input", rows: 3, required: true, value: draft.input })),
    field("Tools", h("textarea.mono", { name: "tools", rows: 13, spellcheck: false, value: draft.tools })),
    h(".row", field("Tool choice", select({ name: "choice", value: draft.choice }, choices)), run),
    notice,
  );

  poll(signal, 2000, async () => {
    const { data } = await api("/v1/models").catch(() => ({ data: [] }));
    const options = data.map(({ id }) => h("option", { value: id, selected: id === draft.model }, id));
    fill(model, data.length ? options : h("option", { value: "" }, "No model has a live worker"));
    return data.length > 0;
  });
  return panel("Try a prompt", null, form);
}

function parseTools(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

function recent(signal) {
  const body = h("", loading());
  const row = ({ id, at, status, preview, calls, tokens }) =>
    h(
      "tr",
      h("td.tight.muted", time(at)),
      h("td.tight", responseLink(id)),
      h("td.clipped", preview),
      h("td.tight.muted", count(tokens, "token"), calls > 0 && ` · ${count(calls, "call")}`),
      h("td.tight", pill(status)),
    );
  let drawn;
  poll(signal, 2000, async () => {
    try {
      const { data } = await api("/v1/audit/responses", { query: { limit: 15 } });
      if (drawn === (drawn = JSON.stringify(data))) return;
      fill(
        body,
        data.length
          ? table(["Time", "Response", "Asked", "Output", "Status"], h("tbody", data.map(row)))
          : empty("No records yet", "A response is recorded when it ends."),
      );
    } catch (error) {
      drawn = null;
      fill(body, problem(error));
    }
  });
  return panel("Recorded", null, body);
}
