// Raw tokens on one side, the parsed message on the other, and a slider that moves both.

import { count, empty, fill, h, panel, visible, words } from "./dom.js";
import { addPiece, drawParts, toldParts } from "./message.js";

const KINDS = ["reasoning", "content", "call", "broken_call", "markup"];
const STEP_MILLISECONDS = 70;
const MOST_STEPS = 400;

export function player({ ids, texts, told, trace }, calls, signal) {
  const total = texts.length;
  const became = trace?.became ?? [];
  let position = total;
  let timer = null;

  const tape = h(".tape");
  const tokens = texts.map((text, index) => {
    const token = h(`span.${became[index] ?? "markup"}`, {
      title: `Token ${index}, id ${ids[index]}`,
      textContent: visible(text).replaceAll("\n", "↵"),
      onclick: () => seek(index + 1),
    });
    tape.append(token, "\n".repeat(text.split("\n").length - 1));
    return token;
  });
  const message = h(".message");
  const verdict = h("span.muted");
  const counter = h("output.mono");
  const play = h("button.primary", { onclick: () => (timer ? pause() : start()) }, "Replay");
  const slider = h("input", {
    type: "range",
    max: total,
    value: total,
    ariaLabel: "Tokens replayed",
    disabled: !trace,
    oninput: () => seek(slider.valueAsNumber),
  });

  function partsSoFar() {
    if (position === total) {
      const audited = (part) => calls.find((call) => call.call_id === part.id);
      return toldParts(told).map((part) => ({ ...part, ...audited(part) }));
    }
    const parts = [];
    for (const [token, kind, , text] of trace?.events ?? []) {
      if (token >= position) break;
      addPiece(parts, kind, { call_start: { name: text }, call_end: { status: text } }[kind] ?? text);
    }
    return parts;
  }

  function move(next) {
    tokens[position - 1]?.classList.remove("latest");
    for (let index = Math.min(position, next); index < Math.max(position, next); index++) {
      tokens[index].classList.toggle("ahead", index >= next);
    }
    position = slider.value = next;
    const latest = position < total && tokens[position - 1];
    if (latest) {
      latest.classList.add("latest");
      const top = latest.offsetTop - tape.scrollTop;
      if (top < 0 || top > tape.clientHeight - 30) tape.scrollTop += top - tape.clientHeight / 2;
    }
    slider.style.setProperty("--played", `${total ? (100 * position) / total : 100}%`);
    fill(counter, `${position} / ${total}`);
    fill(verdict, position === total ? `As told · finish: ${told.finish_reason ?? "none"}` : `After ${count(position, "token")}`);
    const parts = drawParts(partsSoFar());
    fill(message, parts.length ? parts : empty("No output", "The parser has released nothing up to here."));
  }

  function seek(next) {
    pause();
    move(next);
  }

  function start() {
    if (position === total) move(0);
    fill(play, "Pause");
    timer = setInterval(() => {
      move(Math.min(total, position + Math.ceil(total / MOST_STEPS)));
      if (position === total || signal.aborted || !tape.isConnected) pause();
    }, STEP_MILLISECONDS);
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    fill(play, "Replay");
  }

  move(total);
  play.disabled = !trace;
  const legend = KINDS.filter((kind) => became.includes(kind)).map((kind) => h(`span.${kind}`, words(kind)));
  return [
    h(".panel.transport", play, slider, counter),
    h(".halves.sides", panel("Raw tokens", h(".legend", legend), tape), panel("Parsed message", verdict, message)),
  ];
}
