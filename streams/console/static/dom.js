// Elements are built from text nodes only, so nothing that a model wrote can become markup.

// Direction overrides could make an argument read as something it is not.
const INVISIBLE =
  /[\u0000-\u0008\u000b\u000c\u000e-\u001f\u007f-\u009f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

export const visible = (text) =>
  text.replace(INVISIBLE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : visible(String(child))));

/** `h("a.quiet", {href}, "text")`. The properties are optional; empty children are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const node of nodes(rest)) element.append(node);
  return Object.assign(element, properties);
}

export function fill(element, ...children) {
  element.replaceChildren(...nodes(children));
  return element;
}

export const count = (number, noun) =>
  `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function time(milliseconds) {
  const date = new Date(milliseconds);
  const day = { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  const year = date.getFullYear() === new Date().getFullYear() ? {} : { year: "numeric" };
  const text = date.toLocaleString(undefined, { ...year, ...day, ...clock });
  return h("time", { dateTime: date.toISOString(), title: date.toISOString() }, text);
}

const TONES = {
  good: ["completed", "returned", "approved"],
  busy: ["streaming", "in_progress", "dispatched", "validating", "finalizing", "cancelling"],
  warn: ["incomplete", "approval_requested", "unknown", "waiting", "expired"],
  bad: ["failed", "denied", "truncated", "malformed"],
};

export const words = (name) => name.replaceAll("_", " ");

export function pill(state, tone) {
  tone ??= Object.keys(TONES).find((key) => TONES[key].includes(state)) ?? "plain";
  return h(`span.pill.${tone}`, words(state));
}

export const responseHref = (id) => `#/responses/${encodeURIComponent(id)}`;

export const responseLink = (id) =>
  h("a.mono", { href: responseHref(id), title: id }, `resp_…${id.slice(-8)}`);

export const heading = (title, summary, ...actions) =>
  h("header.heading", h("", h("h1", title), h("p", summary)), h(".actions", actions));

export const panel = (title, aside, ...body) =>
  h("section.panel", h("header", h("h2", title), aside), body);

export const field = (label, control) => h("label.field", h("span", label), control);

export const select = (properties, options) =>
  h("select", properties, options.map(([value, text]) => h("option", { value }, text)));

export const table = (titles, body) =>
  h(".scroll", h("table", h("thead", h("tr", titles.map((title) => h("th", title)))), body));

export const empty = (title, ...hint) => h(".empty", h("h3", title), h("p", hint));

export const loading = () => h(".loading", { ariaLabel: "Loading" }, h("i"), h("i"), h("i"));

export const problem = (error, retry) =>
  h(
    ".notice.bad",
    { role: "alert" },
    h("span", error.message),
    retry && h("button", { type: "button", onclick: retry }, "Try again"),
  );

const JSON_TOKEN = /("(?:[^"\\]|\\.)*"?)(\s*:)?|-?\d[\d.eE+-]*|true|false|null/g;
const MOST_COLOURED = 20_000;

/** JSON exactly as it was written, whole or cut. Parsing it would round large numbers. */
export function json(text) {
  if (text.length > MOST_COLOURED) return h("code.json", text);
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(JSON_TOKEN)) {
    const [whole, string, colon] = match;
    const kind = colon ? "key" : string ? "string" : "literal";
    parts.push(text.slice(end, match.index), h(`span.${kind}`, string ?? whole), colon);
    end = match.index + whole.length;
  }
  return h("code.json", parts, text.slice(end));
}
