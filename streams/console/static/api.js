// The edge's HTTP API. The key lives in this tab's session and travels only as a header.

const KEY = "tokentape.key";

export const access = Object.assign(new EventTarget(), {
  key: () => sessionStorage.getItem(KEY),
  remember: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
});

export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// A seed has more digits than a number holds, and the audit must show it as it was.
const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value)
      ? JSON.rawJSON(context.source)
      : value,
  );

export async function api(path, { method = "GET", query, body } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (access.key()) headers.Authorization = `Bearer ${access.key()}`;
  const url = query ? `${path}?${new URLSearchParams(query)}` : path;
  let reply;
  try {
    reply = await fetch(url, { method, headers, body: body && JSON.stringify(body) });
  } catch {
    throw new ApiError("The server cannot be reached.");
  }
  const value = await reply.text().then(parse).catch(() => null);
  if (reply.ok && value) return value;
  if (reply.status === 401) access.dispatchEvent(new Event("refused"));
  const message = value?.error?.message ?? `The server answered with status ${reply.status}.`;
  throw new ApiError(message, reply.status, value?.error?.code);
}

export const post = (path, body = {}) => api(path, { method: "POST", body });

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** Runs `step` until it returns true or the signal is aborted, resting while the tab is hidden. */
export async function poll(signal, milliseconds, step) {
  while (!signal.aborted && !(await step())) {
    do await sleep(milliseconds);
    while (document.hidden && !signal.aborted);
  }
}
