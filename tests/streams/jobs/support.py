import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.scripted import MODEL, call, say
from tests.support.service import REAL, Role, get_json, wait_until

LEDGER_SERVER = (sys.executable, str(Path(__file__).with_name("ledger_server.py")))
FINISHED = ("completed", "failed", "cancelled", "expired")


def mcp(label="shop", **fields):
    return {"type": "mcp", "server_label": label, "require_approval": "never", **fields}


def line(custom_id, *turns, **body):
    body = {"model": MODEL, "input": say(*turns), **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/responses", "body": body}


def jsonl(lines):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def start_batch(client, lines, endpoint="/v1/responses", completion_window="24h", **fields):
    content = lines if isinstance(lines, bytes) else jsonl(lines)
    file = client.files.create(file=("input.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **fields
    )


def batch_when(client, batch, condition, seconds=60):
    def check():
        found = client.batches.retrieve(batch.id)
        return found if condition(found) else None

    return wait_until(check, seconds, f"batch {batch.id}")


def finished(client, batch, seconds=60):
    return batch_when(client, batch, lambda found: found.status in FINISHED, seconds)


def rows(client, file_id):
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(text) for text in content.splitlines()]


def ended(client, response):
    def check():
        found = client.responses.retrieve(response.id)
        return found if found.status not in ("queued", "in_progress") else None

    return wait_until(check, what=f"response {response.id}")


def calls_of(response):
    return [item for item in response.output if item.type == "mcp_call"]


def parked(url, count=1, **params):
    def check():
        calls = httpx.get(f"{url}/v1/parked_calls", params=params).json()["data"]
        return calls if len(calls) == count else None

    return wait_until(check, what=f"{count} parked calls")


def decide(url, call, action, **body):
    return httpx.post(f"{url}/v1/parked_calls/{call['id']}/{action}", json=body)


class Shop:
    """Runners of the ledger server, as `tokentape tools` processes."""

    def __init__(self, url, folder, label="shop", api_key=None):
        self.url, self.folder, self.label, self.api_key = url, Path(folder), label, api_key
        self.runners = []
        (self.folder / "ledger.jsonl").touch()

    def start(self, *options, server=("--", *LEDGER_SERVER), seconds=0, wait=True):
        env = {**os.environ, "LEDGER_FOLDER": str(self.folder), "LEDGER_SECONDS": str(seconds)}
        env["TOKENTAPE_API_KEY"] = self.api_key or ""
        command = [*REAL, "tools", "--url", self.url, "--label", self.label, *options, *server]
        known = self.ready()
        runner = Role(command, env, self.folder / f"runner-{len(self.runners)}.out")
        self.runners.append(runner)

        def is_ready():
            assert runner.is_alive, runner.printed()
            return self.ready() - known

        if wait:
            wait_until(is_ready, what="the runner")
        return runner

    def ready(self):
        listed = get_json(f"{self.url}/v1/tool_runners", self.api_key) or {"data": []}
        mine = (runner for runner in listed["data"] if runner["server_label"] == self.label)
        return {runner["id"] for runner in mine if runner["state"] == "ready"}

    def ledger(self, order=None):
        text = (self.folder / "ledger.jsonl").read_text()
        entries = [json.loads(entry) for entry in text.split("\n")[:-1]]
        return [entry for entry in entries if order in (None, entry["order"])]

    def wait_for_call(self, order, count=1):
        wait_until(lambda: len(self.ledger(order)) >= count, what=f"a call for order {order}")

    def open(self, gate):
        (self.folder / gate).touch()


@contextmanager
def open_shop(url, folder, **options):
    shop = Shop(url, folder, **options)
    try:
        yield shop
    finally:
        for runner in shop.runners:
            runner.kill()


def agent_lines(count):
    """Jobs of three turns: a read, then a side effect beside another read, then an answer."""
    return [
        line(
            f"ticket-{n}",
            call("look_up", order=n),
            call("refund", order=n) + "\n" + call("look_up", order=n),
            f"Ticket {n} is closed.",
            tools=[mcp()],
        )
        for n in range(count)
    ]


def resolve_unknown(shop):
    """Do as an operator would: look in the tool's own books. Returns the calls resolved."""
    listed = get_json(f"{shop.url}/v1/parked_calls") or {"data": []}
    for waiting in listed["data"]:
        order = json.loads(waiting["arguments"])["order"]
        has_run = waiting["id"] in [entry["key"] for entry in shop.ledger(order)]
        answer = {"output": f"refunded {order}"} if has_run else {"retry": True}
        with suppress(httpx.TransportError):
            decide(shop.url, waiting, "resolve", **answer)
    return {waiting["id"] for waiting in listed["data"]}


def check_agent_batch(client, batch, shop, count):
    """One right result for each job, and each refund run once, under the id that it shows."""
    assert batch.request_counts.to_dict() == {"total": count, "completed": count, "failed": 0}
    results = rows(client, batch.output_file_id)
    assert [row["custom_id"] for row in results] == [f"ticket-{n}" for n in range(count)]
    refunds = []
    for n, row in enumerate(results):
        *calls, answer = row["response"]["body"]["output"]
        late = f"order {n} is late"
        made = [item for item in calls if item["type"] == "mcp_call"]
        assert [item["output"] for item in made] == [late, f"refunded {n}", late]
        assert answer["content"][0]["text"] == f"Ticket {n} is closed."
        refunds.append((n, made[1]["id"]))
    run = [(entry["order"], entry["key"]) for entry in shop.ledger() if entry["tool"] == "refund"]
    assert sorted(run) == refunds
