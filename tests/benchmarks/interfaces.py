"""Time through each interface, on both logs, from small requests to very large ones.

The scripted engine takes no time to speak of, so these are the costs of everything around a model.
Usage: python -m tests.benchmarks.interfaces [embedded] [kafka]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import orjson
from websockets.sync.client import connect

from tests.benchmarks.pipeline.stand import broker
from tests.support.kafka import unique_prefix
from tests.support.scripted import MODEL, call, say, think
from tests.support.service import Cluster
from tokentape.schemas.settings import LogSettings

FIELDS = {
    f"field_{n}": {"type": "string", "description": "A detail of the order."} for n in range(8)
}
SCHEMA = {"type": "object", "properties": FIELDS}
SHORT = think("Easy.") + call("tool_0", field_0="x")
SIZES = {
    # Tools, tokens of prompt, output.
    "small": (1, 0, SHORT),
    "100 tools": (100, 0, SHORT),
    "100k prompt": (1, 100_000, SHORT),
    "2k output": (1, 0, call("tool_0", field_0="word " * 2_000)),
    "20k output": (1, 0, call("tool_0", field_0="word " * 20_000)),
}


def bodies(tools, prompt_tokens, output):
    functions = [{"name": f"tool_{n}", "description": "Does one thing."} for n in range(tools)]
    system, user = "Help." + " word" * prompt_tokens, {"role": "user", "content": say(output)}
    return {
        "chat/completions": {
            "messages": [{"role": "system", "content": system}, user],
            "tools": [
                {"type": "function", "function": {**f, "parameters": SCHEMA}} for f in functions
            ],
        },
        "responses": {
            "instructions": system,
            "input": [user],
            "tools": [{"type": "function", **f, "parameters": SCHEMA} for f in functions],
        },
        "messages": {
            "system": system,
            "messages": [user],
            "max_tokens": 100_000,
            "tools": [{**f, "input_schema": SCHEMA} for f in functions],
        },
    }


class Interfaces:
    def __init__(self, http, size):
        self.http = http
        self.bodies = {path: {"model": MODEL, **body} for path, body in bodies(*size).items()}
        self.stored = self.post("responses").json()["id"]

    def post(self, path, **more):
        reply = self.http.post(f"/v1/{path}", json=self.bodies[path] | more)
        assert b"tool_0" in reply.raise_for_status().content
        return reply

    def get(self, path):
        assert b"tool_0" in self.http.get(path).raise_for_status().content

    def websocket(self):
        url = str(self.http.base_url.copy_with(scheme="ws", path="/v1/responses"))
        with connect(url, max_size=None) as socket:
            socket.send(
                orjson.dumps({"type": "response.create", **self.bodies["responses"]}).decode()
            )
            while (kind := orjson.loads(socket.recv())["type"]) != "response.completed":
                assert kind not in ("error", "response.failed", "response.incomplete")

    def batch(self):
        line = {"custom_id": "one", "method": "POST", "url": "/v1/responses"}
        content = orjson.dumps({**line, "body": self.bodies["responses"]})
        file = self.http.post(
            "/v1/files", data={"purpose": "batch"}, files={"file": ("in", content)}
        )
        order = {"endpoint": "/v1/responses", "completion_window": "24h"}
        batch = self.http.post(
            "/v1/batches", json={"input_file_id": file.json()["id"], **order}
        ).json()
        while batch["status"] != "completed":
            time.sleep(0.005)
            batch = self.http.get(f"/v1/batches/{batch['id']}").json()
        self.get(f"/v1/files/{batch['output_file_id']}/content")

    def all(self):
        return {
            "Chat": lambda: self.post("chat/completions"),
            "Chat, streamed": lambda: self.post("chat/completions", stream=True),
            "Responses": lambda: self.post("responses"),
            "Responses, streamed": lambda: self.post("responses", stream=True),
            "Messages": lambda: self.post("messages"),
            "Messages, streamed": lambda: self.post("messages", stream=True),
            "Websocket": self.websocket,
            "Replay": lambda: self.get(f"/v1/responses/{self.stored}?stream=true"),
            "Batch of one": self.batch,
            "Audit": lambda: self.get(f"/v1/audit/responses/{self.stored}"),
        }


def median_ms(action):
    times = []
    while len(times) < 3 or (sum(times) < 0.3 and len(times) < 21):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(kind):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        address = stack.enter_context(broker()).address if kind == "kafka" else None
        settings = LogSettings(kafka=address, data=Path(folder), topic_prefix=unique_prefix())
        cluster = stack.enter_context(Cluster(settings, folder, env={"SCRIPTED_STRIDE": "16"}))
        roles = ("worker", "processor", "edge") if address else ("serve",)
        edge = [cluster.start(role) for role in roles][-1]
        cluster.wait_until_serving(edge)
        http = stack.enter_context(httpx.Client(base_url=edge.url, timeout=120))
        warm_up = Interfaces(http, SIZES["small"])
        for _ in range(300):
            warm_up.post("responses")
        columns = [Interfaces(http, size).all() for size in SIZES.values()]
        print(f"\n| {kind}, median ms | {' | '.join(SIZES)} |\n{'|---' * (len(SIZES) + 1)}|")
        for name in columns[0]:
            cells = (f"{median_ms(column[name]):.0f}" for column in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for kind in sys.argv[1:] or ("embedded", "kafka"):
        measure(kind)
