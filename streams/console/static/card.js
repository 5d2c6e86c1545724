// One response as it streams.

import { post } from "./api.js";
import { count, fill, h, pill, problem, responseHref, responseLink, time } from "./dom.js";
import { addPiece, drawParts } from "./message.js";

export class Card {
  element = h("article.panel.card");
  next = 0;
  ending = null;
  #request = null;
  #isPaused = false;
  #error = null;
  #outputs = new Map();
  #header = h("header");
  #body = h(".message");
  #isDue = false;

  constructor(id) {
    this.id = id;
    this.element.append(this.#header, this.#body);
    this.#redraw(true);
  }

  /** Two subscriptions can overlap, so only the next delta is taken. */
  take({ sequence_number, delta: [kind, choice, , value] }) {
    if (sequence_number !== this.next) return;
    this.next++;
    if (kind === "opened") this.#request = { ...this.#request, ...value.request };
    else if (kind === "ended") this.ending = value;
    else if (kind === "note") this.#note(value);
    else addPiece(this.#parts(choice), kind, value);
    if (kind !== "note") this.#isPaused = kind === "paused";
    this.#redraw(["opened", "paused", "ended"].includes(kind));
  }

  fail(error) {
    this.#error = error;
    this.#redraw(true);
  }

  #parts(choice) {
    const key = `${this.#request.turn}/${choice}`;
    if (!this.#outputs.has(key)) this.#outputs.set(key, []);
    return this.#outputs.get(key);
  }

  #note({ call_id, state, text, by }) {
    const call = [...this.#outputs.values()].flat().findLast((part) => part.id === call_id);
    if (!call) return;
    call.outcome = state;
    if (state === "returned" || state === "failed") call.result = { state, text };
    if (state === "approved" || state === "denied") call.approval = { state, by, reason: text };
  }

  // The header is left alone while text streams, so that its buttons can be clicked.
  #redraw(withHeader) {
    if (withHeader) this.#drawHeader();
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      const asked = this.#request?.chat.messages.findLast(({ role }) => role === "user");
      const error = this.#error ?? this.ending?.error;
      fill(
        this.#body,
        asked && h("p.asked", asked.content),
        [...this.#outputs.values()].map(drawParts),
        error && problem(error),
      );
    });
  }

  #drawHeader() {
    const { ending } = this;
    const request = this.#request;
    const cancel = () =>
      post(`/v1/responses/${this.id}/cancel`).catch((error) => this.fail(error));
    fill(
      this.#header,
      pill(ending?.status ?? (this.#isPaused || !request ? "waiting" : "streaming")),
      responseLink(this.id),
      h("span.muted.grow", request && time(request.at), ending && ` · ${count(ending.usage.output, "token")}`),
      ending
        ? request?.archive && h("a.button", { href: responseHref(this.id) }, "Inspect tokens")
        : h("button", { onclick: cancel }, "Cancel"),
    );
  }
}
