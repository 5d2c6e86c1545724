// Routes, and what surrounds every view.

import { access, api, poll } from "./api.js";
import { field, fill, h, panel, problem, responseHref } from "./dom.js";
import { connect, link } from "./socket.js";
import { batches } from "./views/batches.js";
import { calls } from "./views/calls.js";
import { live } from "./views/live.js";
import { response } from "./views/response.js";

const VIEWS = { live, calls, batches, responses: response };
const THEME = "tokentape.theme";

const $ = (id) => document.getElementById(id);
const session = new AbortController();
let shown = new AbortController();

function route() {
  if (session.signal.aborted) return;
  shown.abort();
  shown = new AbortController();
  const [path, query] = location.hash.slice(2).split(/\?(.*)/s);
  const [wanted, id] = path.split("/");
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "live";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.dataset.view === name ? "page" : null;
  }
  fill($("view"), VIEWS[name]({ id, query: new URLSearchParams(query), signal: shown.signal }));
  document.title = `${$("view").querySelector("h1").textContent} · tokentape`;
  scrollTo(0, 0);
}

function askForKey() {
  if (session.signal.aborted) return;
  session.abort();
  shown.abort();
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    access.remember(input.value.trim());
    location.reload();
  };
  const form = h(
    "form.stack",
    { onsubmit },
    access.key() && problem({ message: "The server did not accept that key." }),
    h("p.muted", "The console shows what the key's tenant can see. The key stays in this tab."),
    field("API key", input),
    h("button.primary", "Open the console"),
  );
  fill($("view"), h(".gate", panel("This server needs an API key", null, form)));
  $("link").hidden = true;
  input.focus();
}

async function countParkedCalls() {
  const page = await api("/v1/parked_calls", { query: { limit: 99 } }).catch(() => null);
  if (!page) return;
  fill($("parked"), `${page.data.length}${page.has_more ? "+" : ""}`).hidden = !page.data.length;
}

function useTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
}

$("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  if (theme === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, theme);
  useTheme(theme);
};
$("jump").onsubmit = (event) => {
  event.preventDefault();
  location.hash = responseHref(new FormData(event.target).get("id").trim());
  event.target.reset();
};
$("forget").hidden = !access.key();
$("forget").onclick = () => {
  access.forget();
  location.reload();
};
link.addEventListener("change", () => {
  fill($("link"), link.isUp ? "Connected" : "Reconnecting").dataset.up = link.isUp;
});
access.addEventListener("refused", askForKey);
addEventListener("hashchange", route);
addEventListener("decided", countParkedCalls);

useTheme(localStorage.getItem(THEME));
route();
connect();
poll(session.signal, 5000, countParkedCalls);
