// Batches with their progress, and the calls that wait for a person.

import { api, poll, post } from "../api.js";
import { count, empty, fill, h, heading, json, loading, panel, pill, problem } from "../dom.js";
import { responseLink, table, time } from "../dom.js";

const PAGE = 50;
const RUNNING = ["validating", "in_progress"];

export function batches({ query, signal }) {
  const notice = h("");
  const waiting = h("span.muted");
  const parked = h(".parked");
  const list = h("", loading());
  const cards = new Map();
  let drawn;

  // Cards are kept between polls, since someone may be typing in one.
  function drawParked({ data, has_more }) {
    const keyOf = (call) => `${call.response_id}/${call.id}/${call.state}/${call.parked_at}`;
    const current = new Set(data.map(keyOf));
    for (const [key, card] of cards) {
      if (!current.has(key)) {
        card.remove();
        cards.delete(key);
      }
    }
    for (const call of data.filter((call) => !cards.has(keyOf(call)))) {
      cards.set(keyOf(call), parked.appendChild(parkedCall(call)));
    }
    fill(waiting, data.length > 0 && `${has_more ? "The oldest " : ""}${count(data.length, "call")}`);
  }

  function drawBatches({ data, has_more, last_id }) {
    if (drawn === (drawn = JSON.stringify(data))) return;
    const rows = data.map((batch) => row(batch, (error) => fill(notice, problem(error))));
    const older = `#/batches?${new URLSearchParams({ after: last_id })}`;
    fill(
      list,
      data.length
        ? table(["Created", "Batch", "Status", "Progress", "Requests", ""], h("tbody", rows))
        : empty("No batches yet", "Start one with ", h("code", "tokentape batch run FILE"), " or the OpenAI SDK."),
      has_more && h("footer", h("a.button", { href: older }, "Older batches")),
    );
  }

  poll(signal, 1500, async () => {
    try {
      const [calls, page] = await Promise.all([
        api("/v1/parked_calls", { query: { limit: PAGE } }),
        api("/v1/batches", { query: [...query, ["limit", PAGE]] }),
      ]);
      drawParked(calls);
      drawBatches(page);
    } catch (error) {
      drawn = null;
      fill(list, problem(error));
    }
  });

  const calm = empty("Nothing is waiting", "Calls that need approval, or whose outcome is unknown, show here.");
  return [
    heading("Batches", "Agent jobs in bulk, and the calls that wait for your decision."),
    h(".stack", notice, panel("Parked calls", waiting, parked, h(".idle", calm)), panel("Batches", null, list)),
  ];
}

function row({ id, created_at, status, model, request_counts, parked_calls }, onError) {
  const { total, completed, failed } = request_counts;
  const share = (kind, number) => {
    const bar = h(`i.${kind}`);
    bar.style.width = `${total ? (100 * number) / total : 0}%`;
    return bar;
  };
  const cancel = () => {
    if (confirm(`Cancel ${id}? Finished lines keep their results.`)) post(`/v1/batches/${id}/cancel`).catch(onError);
  };
  const progress = { role: "progressbar", ariaValueMax: total, ariaValueNow: completed + failed };
  return h(
    "tr",
    h("td.tight.muted", time(created_at * 1000)),
    h("td.tight", h(".mono", id), h(".muted", model)),
    h("td.tight", pill(status)),
    h("td.wide", h(".progress", progress, share("good", completed), share("bad", failed))),
    h(
      "td.tight",
      `${(completed + failed).toLocaleString()} of ${total.toLocaleString()} done`,
      h(".muted", [failed && `${failed} failed`, parked_calls && `${parked_calls} parked`].filter(Boolean).join(" · ")),
    ),
    h(
      "td.tight",
      h(
        ".actions",
        RUNNING.includes(status) && h("button", { onclick: cancel }, "Cancel"),
        h("a.button", { href: `#/calls?${new URLSearchParams({ batch: id })}` }, "Calls"),
      ),
    ),
  );
}

function parkedCall(call) {
  const isApproval = call.state === "approval_requested";
  const label = isApproval ? "Reason, if you deny it" : "The tool's result, or its error";
  const text = h("input", { placeholder: label, ariaLabel: label });
  const notice = h("");

  const decide = (action, body) => async () => {
    controls.disabled = true;
    try {
      const path = `/v1/parked_calls/${encodeURIComponent(call.id)}/${action}`;
      await post(path, { ...body(), by: "console" });
      dispatchEvent(new Event("decided"));
    } catch (error) {
      fill(notice, problem(error));
      controls.disabled = false;
    }
  };
  const button = (style, name, action, body) => h(style, { onclick: decide(action, body) }, name);
  const controls = h(
    "fieldset.row",
    text,
    isApproval
      ? [
          button("button", "Deny", "deny", () => (text.value ? { reason: text.value } : {})),
          button("button.primary", "Approve", "approve", () => ({})),
        ]
      : [
          button("button", "Run it again", "resolve", () => ({ retry: true })),
          button("button", "It failed", "resolve", () => ({ error: text.value || "The call failed." })),
          button("button.primary", "It succeeded", "resolve", () => ({ output: text.value })),
        ],
  );

  return h(
    "article.stack",
    h(
      ".signature",
      h("strong.mono", call.name),
      pill(call.state),
      h("span.muted.grow", [call.server_label, call.custom_id].filter(Boolean).join(" · ")),
      responseLink(call.response_id),
      h("span.muted", time(call.parked_at * 1000)),
    ),
    json(call.arguments),
    !isApproval && h("p.muted", "It may or may not have run. Check before you answer. ", call.reason),
    controls,
    notice,
  );
}
