import json
import sys

import pytest

from tests.streams.jobs.support import batch_when, finished, jsonl, line, mcp, parked, start_batch
from tests.support.scripted import FAIL, STALL, call
from tokentape.streams.cli import main


@pytest.fixture
def command(server, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENTAPE_URL", server.url)

    def run(*arguments, lines=None):
        if lines:
            (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
        monkeypatch.setattr(sys, "argv", ["tokentape", "batch", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


def ids(text):
    return [json.loads(row)["custom_id"] for row in text.splitlines()]


def test_run_writes_every_result_and_retry_takes_up_the_failures(command, shop, tmp_path):
    paid = line("paid", call("refund", order=200), FAIL, tools=[mcp()])
    lines = [line("good", "Hi."), "oops", line("failed", FAIL), paid]
    status, out, err = command("run", "in.jsonl", lines=lines)
    batch_id = out.strip()
    assert status == 1
    assert "in.jsonl:2: It is not JSON" in err
    assert "completed: 1 of 4 lines done, 3 failed" in err
    assert ids((tmp_path / f"{batch_id}.jsonl").read_text()) == ["good", None, "failed", "paid"]

    _, _, err = command("retry", batch_id, "-o", "again.jsonl")
    assert "Left out 1 lines" in err
    assert ids((tmp_path / "again.jsonl").read_text()) == ["failed"]
    assert len(shop.ledger(200)) == 1
    command("retry", batch_id, "--repeat-side-effects")
    assert len(shop.ledger(200)) == 2


def test_a_detached_batch_can_be_listed_read_cancelled_and_watched(command, client):
    lines = [line("quick", "Hi."), line("slow", STALL)]
    batch_id = command("run", "in.jsonl", "--detach", lines=lines)[1].strip()
    batch_when(client, client.batches.retrieve(batch_id), lambda b: b.request_counts.completed)
    assert ids(command("results", batch_id)[1]) == ["quick"]
    assert command("list")[1].splitlines()[1].split()[:3] == [batch_id, "in_progress", "1/2"]
    assert "wait for it, or cancel it" in command("retry", batch_id)[2]
    assert command("cancel", batch_id)[0] == 0
    status, _, err = command("watch", batch_id)
    assert (status, err.partition(":")[0]) == (1, "cancelled")
    assert ids(command("results", batch_id)[1]) == ["quick", "slow"]


def test_parked_calls_are_listed_as_text_and_decided(command, client, server, shop):
    tools = [mcp(require_approval="always")]
    lines = [
        line(f"\x1b[2J[red]{order}", call("refund", order=order), "Done.", tools=tools)
        for order in (201, 202, 203)
    ]
    batch_id = command("run", "in.jsonl", "--detach", lines=lines)[1].strip()
    parked(server.url, 3, batch=batch_id)
    table = command("parked", "--batch", batch_id)[1]
    assert "\x1b" not in table
    assert "[red]" in table
    first = json.loads(command("parked", "--batch", batch_id, "--json")[1].splitlines()[0])
    assert "approve or deny it" in command("resolve", first["id"], "--retry")[2]
    assert command("deny", first["id"], "--reason", "No.")[1] == f"{first['id']} denied\n"
    second = parked(server.url, 2, batch=batch_id)[0]
    status, out, err = command("approve", first["id"], second["id"])
    assert (status, out, err.partition(":")[0]) == (1, f"{second['id']} approved\n", first["id"])
    assert command("approve", "--batch", batch_id)[1].count("approved") == 1
    assert finished(client, client.batches.retrieve(batch_id)).request_counts.completed == 3
    assert sum(len(shop.ledger(order)) for order in (201, 202, 203)) == 2


def test_results_cannot_steer_a_terminal(command, client, monkeypatch):
    batch = finished(client, start_batch(client, [line("\x9b2J\u202e", "Hi.")]))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = command("results", batch.id)[1]
    assert out.isascii()
    assert ids(out) == ["\x9b2J\u202e"]


def test_check_finds_what_the_server_would_refuse(command):
    assert command("check", "in.jsonl", lines=[line("a", "Hi.", tools=[mcp()])])[0] == 0
    lines = [line("a", "Hi.", temperature="hot"), line("b", "Hi.", tools=[mcp()], max_turns=0)]
    status, out, err = command("check", "in.jsonl", lines=lines)
    assert (status, out) == (1, "0 good and 2 bad lines, for /v1/responses\n")
    assert "in.jsonl:1: temperature" in err
    assert "in.jsonl:2: max_turns" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.jsonl"], "cannot read missing.jsonl"),
        (["run", "in.jsonl", "-o", "in.jsonl"], "would overwrite the input"),
        (["run", "in.jsonl", "-o", "no/such/out.jsonl"], "cannot write to"),
        (["run", "in.jsonl", "--window", "soon"], "completion_window must be"),
        (["watch", "batch_none"], "No batch has the id"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, cause):
    status, _, err = command(*arguments, lines=[line("a", "Hi.")])
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
