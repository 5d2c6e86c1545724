// The table of tool calls. Its filters live in the address, so a search can be shared.

import { api } from "../api.js";
import { count, empty, field, fill, h, heading, json, loading, pill, problem } from "../dom.js";
import { responseHref, select, table, time, words } from "../dom.js";
import { anomalyPills, approvalText } from "../message.js";

const OUTCOMES = ["unanswered", "returned", "failed", "approval_requested", "approved", "denied",
  "dispatched", "unknown", "truncated", "malformed"];
const ANOMALIES = ["any", "breaks_schema", "undeclared", "truncated", "malformed", "too_long",
  "in_unclosed_reasoning"];
const TIMES = ["since", "until"];
const MOST_SHOWN = 400;

export function calls({ query, signal }) {
  const results = h("section.panel", loading());
  const body = h("tbody");

  async function load(after) {
    const footer = h("footer");
    try {
      const page = await api("/v1/audit/calls", { query: [...query, ...after] });
      body.append(...page.data.map(row));
      const more = ({ target }) => {
        target.disabled = true;
        load([["after", page.next]]);
      };
      fill(
        footer,
        h("span.muted", count(body.rows.length, "call"), page.next && " so far"),
        page.next && h("button", { onclick: more }, "Load more"),
      );
    } catch (error) {
      footer.append(problem(error, () => load(after)));
      if (!body.rows.length) return fill(results, footer.children[0]);
    }
    if (signal.aborted) return;
    const titles = ["Time", "Tool", "Arguments", "Outcome", "Result", "Response", "Tokens"];
    fill(results, body.rows.length ? [table(titles, body), footer] : nothing(query));
  }

  load([]);
  return [
    heading("Tool calls", "Every call the models made, with what became of it. Newest first."),
    h(".stack", filters(query), results),
  ];
}

function search(query) {
  const hash = `#/calls?${query}`;
  if (location.hash === hash) dispatchEvent(new Event("hashchange"));
  else location.hash = hash;
}

function filters(query) {
  const input = (name, placeholder, value = query.get(name) ?? "") =>
    h("input", { name, placeholder, value, autocomplete: "off", spellcheck: false });
  const choice = (name, values) =>
    select({ name, value: query.get(name) ?? "" }, [["", "All"], ...values.map((value) => [value, words(value)])]);
  const moment = (name) =>
    h("input", { name, type: "datetime-local", value: localInput(query.get(name)) });

  function onsubmit(event) {
    event.preventDefault();
    const wanted = new URLSearchParams();
    for (const [name, text] of new FormData(event.target)) {
      const value = text.trim();
      if (!value) continue;
      // A space starts another pair only if a key follows it, so values may hold spaces.
      if (name === "arg") for (const pair of value.split(/\s+(?=[\w.-]+=)/)) wanted.append(name, pair);
      else wanted.set(name, TIMES.includes(name) ? new Date(value).getTime() : value);
    }
    search(wanted);
  }

  return h(
    "form.panel.filters",
    { onsubmit },
    field("Tool", input("tool", "refund_order")),
    field("Arguments", input("arg", "order_id=881", query.getAll("arg").join(" "))),
    field("Outcome", choice("outcome", OUTCOMES)),
    field("Anomaly", choice("anomaly", ANOMALIES)),
    h("button.primary", "Search"),
    field("From", moment("since")),
    field("Before", moment("until")),
    field("Batch", input("batch", "batch_…")),
    field("Conversation", input("conversation", "Its id")),
    h("button", { type: "button", onclick: () => search("") }, "Clear"),
  );
}

function localInput(milliseconds) {
  const date = new Date(Number(milliseconds));
  if (!milliseconds || Number.isNaN(date.getTime())) return "";
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

function nothing(query) {
  return query.size
    ? empty("No calls match", "Filters match exactly, and a call must pass all of them.")
    : empty("No tool calls yet", "They show here once their response ends. ", h("a", { href: "#/" }, "Try a prompt"), " to make one.");
}

function row(call) {
  const { response_id, turn, choice, tokens, approval, result } = call;
  const href = `${responseHref(response_id)}?${new URLSearchParams({ turn, choice })}`;
  const onclick = ({ target }) => {
    if (!target.closest("a") && getSelection().isCollapsed) location.hash = href;
  };
  return h(
    "tr.opens",
    { onclick },
    h("td.tight.muted", time(call.at)),
    h("td.name", h("a.mono", { href, title: call.call_id }, call.name)),
    h("td.wider", h(".clamped", json(call.arguments.slice(0, MOST_SHOWN)))),
    h("td", h(".pills", pill(call.outcome), anomalyPills(call))),
    h(
      "td.wide",
      result && h(".clamped", h("code", (result.text ?? "").slice(0, MOST_SHOWN))),
      approval && approval.state !== "approval_requested" && h(".clamped.muted", approvalText(approval)),
    ),
    h("td.tight.muted.mono", { title: response_id }, `…${response_id.slice(-8)}`),
    h("td.tight.muted.mono", tokens?.join(":")),
  );
}
