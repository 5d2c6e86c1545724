// A message as a list of parts, built from deltas or from a parser's events, and drawn.

import { h, json, pill, words } from "./dom.js";

/** Adds one piece of output to `parts`. A call's `value` is as in a delta. */
export function addPiece(parts, kind, value) {
  const last = parts.at(-1);
  const call = () => parts.findLast((part) => part.kind === "call");
  if (kind === "reasoning" || kind === "content") {
    if (last?.kind === kind) last.text += value;
    else parts.push({ kind, text: value });
  } else if (kind === "call_start") parts.push({ kind: "call", arguments: "", ...value });
  else if (kind === "call_args") call().arguments += value;
  else if (kind === "call_end") Object.assign(call(), value);
}

export function toldParts({ reasoning, content, calls }) {
  return [
    reasoning && { kind: "reasoning", text: reasoning },
    content && { kind: "content", text: content },
    ...calls.map((call) => ({ kind: "call", ...call })),
  ].filter(Boolean);
}

export const drawParts = (parts) =>
  parts.map((part) =>
    part.kind === "call"
      ? drawCall(part)
      : h(`.part.${part.kind}`, h("h4", part.kind), h("p.text", part.text)),
  );

export const anomalyPills = ({ anomalies = [], outcome }) =>
  [...new Set(anomalies.map(({ name }) => name))]
    .filter((name) => name !== outcome)
    .map((name) => pill(name, "warn"));

export function approvalText({ state, by, reason }) {
  return `${words(state)}${by ? ` by ${by}` : ""}${reason ? `: ${reason}` : ""}`;
}

function drawCall(call) {
  const { name, id, status, outcome, approval, result, anomalies = [] } = call;
  const isBroken = status && status !== "complete";
  const fact = (label, ...value) => [h("dt", label), h("dd", value)];
  return h(
    `.part.${isBroken ? "broken_call" : "call"}`,
    h("h4", "tool call", id && h("span.mono", id)),
    h(".signature", h("strong.mono", name), pill(outcome ?? status ?? "streaming"), anomalyPills(call)),
    json(call.arguments),
    h(
      "dl",
      anomalies.map(({ detail }) => detail && fact("Schema", detail)),
      approval && fact("Approval", approvalText(approval)),
      result && fact(result.state === "failed" ? "Error" : "Result", h("code", result.text ?? "")),
    ),
  );
}
