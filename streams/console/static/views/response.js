// One response: its tape beside its message, and all that was decided about it.

import { api, poll } from "../api.js";
import { Card } from "../card.js";
import { count, empty, fill, h, json, loading, panel, pill, problem, time } from "../dom.js";
import { player } from "../player.js";
import { subscribe } from "../socket.js";

export function response({ id = "", query, signal }) {
  const path = `/v1/audit/responses/${encodeURIComponent(id)}`;
  const top = h("header.heading", h("", h("h1", "Response"), h("p.mono", id)));
  const streaming = h("");
  const body = h(".stack", loading());
  let card, drawn, refusal;

  // Until there is a record, the deltas are all there is to show.
  function stream() {
    card = new Card(id);
    const onDelta = (event) => {
      card.take(event);
      if (!drawn && !card.element.isConnected) {
        fill(streaming, card.element);
        fill(body, h("p.muted", "Its raw tokens show here once it is recorded."));
      }
    };
    subscribe(signal, { response_id: id }, onDelta, (error) => (refusal = error));
  }

  function draw(view) {
    if (drawn === (drawn = JSON.stringify(view))) return;
    fill(streaming);
    fill(top, title(view), h(".actions", eraser(path, () => gone("This response was erased"))));
    fill(body, takes(view, query, signal));
  }

  function gone(what, hint = "Its content is no longer served. Exports show the erasure.") {
    fill(streaming);
    fill(top, h("", h("h1", "Response"), h("p.mono", id)));
    return fill(body, h(".panel", empty(what, hint)));
  }

  poll(signal, 500, async () => {
    try {
      const view = await api(path, { query: { trace: true } });
      draw(view);
      return view.ending;
    } catch (error) {
      if (error.code === "erased") return gone("This response was erased");
      if (error.status !== 404) {
        drawn = null;
        fill(body, problem(error));
      } else if (refusal) return gone("No such response", error.message);
      else if (!card) stream();
    }
  });
  return [top, h(".stack", streaming, body)];
}

function title({ id, at, model, ending, batch, conversation }) {
  const related = (name, value) =>
    value && h("a", { href: `#/calls?${new URLSearchParams({ [name]: value })}` }, `Calls of its ${name}`);
  return h(
    "",
    h(".title", h("h1", "Response"), pill(ending?.status ?? "in_progress")),
    h(
      "p.facts",
      h("span.mono", id),
      h("span", model),
      time(at),
      related("batch", batch),
      related("conversation", conversation),
    ),
  );
}

function eraser(path, onErased) {
  const notice = h("");
  const erase = () =>
    api(path, { method: "DELETE" }).then(onErased, (error) => fill(notice, problem(error)));
  const dialog = h(
    "dialog",
    h(
      ".stack",
      h("h2", "Erase this response?"),
      h("p.muted", "Its prompt, tokens and calls leave the audit for good. Exports will show that an erasure took place."),
      notice,
      h(
        ".actions",
        h("button", { onclick: () => dialog.close() }, "Keep it"),
        h("button.danger", { onclick: erase }, "Erase for good"),
      ),
    ),
  );
  return [h("button", { onclick: () => dialog.showModal() }, "Erase…"), dialog];
}

function takes(view, query, signal) {
  const all = view.turns.flatMap((turn) => turn.choices.map((choice, number) => ({ turn, choice, number })));
  const stage = h(".stack");
  const label = ({ turn, number }) =>
    [view.turns.length > 1 && `Turn ${turn.turn}`, turn.choices.length > 1 && `Choice ${number}`]
      .filter(Boolean)
      .join(" · ");
  const tabs = all.map((take) => h("button", { onclick: () => show(take) }, label(take)));

  function show(take) {
    const { turn, choice, number } = take;
    query.set("turn", turn.turn);
    query.set("choice", number);
    tabs.forEach((tab, index) => (tab.ariaPressed = all[index] === take));
    const calls = view.calls.filter((call) => call.turn === turn.turn && call.choice === number);
    fill(
      stage,
      differences(choice.trace?.differences),
      turn.prompting && player(choice, calls, signal),
      h(".halves", conversation(turn), settings(view, turn)),
    );
  }

  const isAsked = ({ turn, number }) =>
    `${turn.turn}` === query.get("turn") && `${number}` === query.get("choice");
  show(all.find(isAsked) ?? all[0]);
  return [view.ending?.error && problem(view.ending.error), all.length > 1 && h(".tabs", tabs), stage];
}

function differences(found) {
  if (!found?.length) return null;
  const fields = found.map(({ field }) => field).join(", ");
  const text = `Today's parser reads these tokens differently (${fields}). The colours and the replay are today's; the last step shows what clients were told.`;
  return h(".notice.warn", text);
}

function conversation({ messages, prompting, prompt_tokens, tools }) {
  const line = ({ role, content, tool_calls }) =>
    h(
      "li",
      h("span.muted", role),
      h("p.text", content, tool_calls?.map((call) => h("code", `${call.name} ${call.arguments}\n`))),
    );
  const folded = (summary, text) => h("details", h("summary", summary), h("pre", text));
  return panel(
    "What the model was given",
    null,
    h("ol.turns", messages.map(line)),
    prompting && folded(`Rendered prompt, ${count(prompt_tokens, "token")}`, prompting.prompt),
    tools.length > 0 && folded(count(tools.length, "tool"), json(JSON.stringify(tools, null, 2))),
  );
}

function settings(view, { prompting, takeovers, tool_choice }) {
  if (!prompting) return null;
  const { model, sampling, format, parser_version } = prompting;
  const isSet = ([, value]) => typeof value !== "object" || Object.keys(value).length;
  const facts = {
    Model: `${model.name} (${model.engine})`,
    Revision: model.revision && h("span.mono", model.revision),
    Template: h("span.mono", model.template_digest),
    Format: `${format.name}, parser version ${parser_version}`,
    API: `${view.api}, tool choice ${tool_choice.function?.name ?? tool_choice.type ?? tool_choice}`,
    Sampling: Object.entries(sampling)
      .filter(isSet)
      .map(([name, value]) => `${name} ${JSON.stringify(value)}`)
      .join(", "),
    Takeovers: takeovers.length ? takeovers.map((at) => h("", time(at))) : "None",
  };
  const rows = Object.entries(facts).map(([name, value]) => value && [h("dt", name), h("dd", value)]);
  return panel("How it was made", null, h("dl.sheet", rows));
}
