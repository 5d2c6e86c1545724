// One websocket for all subscriptions. It reconnects by itself, and each resumes by its cursor.

import { post } from "./api.js";

const RETRY_MILLISECONDS = 1000;
const PASSING = ["ticket_expired", "edge_restarting", "log_unavailable", "index_behind", "no_worker"];

const subscriptions = new Map();
let socket = null;
let made = 0;

export const link = Object.assign(new EventTarget(), { isUp: false });

function report(isUp) {
  link.isUp = isUp;
  link.dispatchEvent(new Event("change"));
}

function send(message) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
}

const ask = (stream_id, { scope }) =>
  send({ type: "response.subscribe", deltas: true, stream_id, ...scope });

export async function connect() {
  const retry = () => {
    report(false);
    setTimeout(connect, RETRY_MILLISECONDS);
  };
  let ticket;
  try {
    ({ ticket } = await post("/v1/tickets", { expires_in: 3600 }));
  } catch (error) {
    return error.status === 401 ? report(false) : retry();
  }
  const origin = location.origin.replace(/^http/, "ws");
  socket = new WebSocket(`${origin}/v1/responses?${new URLSearchParams({ ticket })}`);
  socket.onclose = retry;
  socket.onopen = () => {
    for (const [id, subscription] of subscriptions) ask(id, subscription);
    report(true);
  };
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    const subscription = subscriptions.get(event.stream_id);
    if (!subscription) return;
    const { scope, onDelta, onError } = subscription;
    if (scope.all) scope.cursor = event.cursor ?? scope.cursor;
    if (event.type === "error" && PASSING.includes(event.error.code)) {
      socket.close();
    } else if (event.type === "error") {
      subscriptions.delete(event.stream_id);
      onError(event.error);
    } else if (event.type === "response.delta") {
      if (!scope.all) scope.starting_after = event.sequence_number;
      if (!scope.all && event.delta[0] === "ended") subscriptions.delete(event.stream_id);
      onDelta(event);
    }
  };
}

/** `scope` is `{response_id}` or `{all: true, cursor}`. It lasts until the signal is aborted. */
export function subscribe(signal, scope, onDelta, onError) {
  if (signal.aborted) return;
  const id = `console-${made++}`;
  subscriptions.set(id, { scope, onDelta, onError });
  ask(id, { scope });
  signal.addEventListener("abort", () => {
    if (subscriptions.delete(id)) send({ type: "response.unsubscribe", stream_id: id });
  });
}
