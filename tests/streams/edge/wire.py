"""What the edge's tests share: a script, its tools, and plain readers of the wire."""

import json
from contextlib import contextmanager

import httpx
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from prometheus_client import REGISTRY
from pydantic import TypeAdapter
from websockets.sync.client import connect

from tests.support.scripted import MODEL, call, say, think
from tests.support.service import wait_until

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "responses": [{"type": "function", **FUNCTION}],
    "messages": [{"name": "weather", "input_schema": SCHEMA}],
}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

THOUGHT = "Two cities, 100% sure."
TWO_CALLS = (
    think(THOUGHT)
    + "Looking."
    + call("weather", city="Zürich")
    + "\n"
    + call("weather", city='Oslo "%d"')
)
LOOP = say(TWO_CALLS, think("Done.") + "It is cold.")
ENDS = ("response.completed", "response.incomplete", "response.failed")

SDK_TYPES = {
    "chat": TypeAdapter(ChatCompletionChunk),
    "responses": TypeAdapter(ResponseStreamEvent),
    "messages": TypeAdapter(RawMessageStreamEvent),
}


def user(text):
    return [{"role": "user", "content": text}]


def body(api, text=LOOP, **fields):
    prompt = {"input": text} if api == "responses" else {"messages": user(text)}
    return {"model": MODEL, **prompt, "tools": TOOLS[api], **fields}


def create(http, text=LOOP, *, api="responses", headers=None, **fields):
    reply = http.post(PATHS[api], json=body(api, text, **fields), headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events_of(lines):
    for line in lines:
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def events_in(reply):
    assert reply.status_code == 200, reply.text
    return list(events_of(reply.text.split("\n")))


def replay(http, response_id, *, api="responses", headers=None, **query):
    path = f"{PATHS[api]}/{response_id}"
    return events_in(http.get(path, params={"stream": "true", **query}, headers=headers))


@contextmanager
def streaming(http, api, text, *, headers=None, **fields):
    """The events of a new response, as they come."""
    sent = body(api, text, stream=True, **fields)
    with http.stream("POST", PATHS[api], json=sent, headers=headers) as reply:
        assert reply.status_code == 200, reply.read()
        yield events_of(reply.iter_lines())


def until(events, *kinds):
    taken = []
    for event in events:
        taken.append(event)
        if event["type"] in kinds:
            return taken
    raise AssertionError(f"no {kinds} among {taken}")


def ended(http, response_id):
    def final():
        response = http.get(f"/v1/responses/{response_id}").json()
        return response["status"] not in ("queued", "in_progress") and response

    return wait_until(final, what=f"the end of {response_id}")


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def slow_readers_dropped():
    labels = {"code": "slow_reader"}
    return REGISTRY.get_sample_value("tokentape_interrupted_streams_total", labels) or 0


def client_of(running, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=running.url, headers=headers, timeout=30)


class Socket:
    def __init__(self, connection):
        self.connection = connection

    def send(self, kind, **fields):
        self.connection.send(json.dumps({"type": f"response.{kind}", **fields}))

    def __iter__(self):
        return self

    def __next__(self):
        return json.loads(self.connection.recv(30))


@contextmanager
def websocket(url, query="", **options):
    address = f"ws{url.removeprefix('http')}/v1/responses{query}"
    with connect(address, max_size=None, close_timeout=0.2, **options) as connection:
        yield Socket(connection)
