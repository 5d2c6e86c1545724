import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.streams.jobs.support import (
    LEDGER_SERVER,
    calls_of,
    decide,
    ended,
    mcp,
    open_shop,
    parked,
)
from tests.support.scripted import MODEL, call, say
from tests.support.service import free_port, wait_until
from tokentape.streams.cli import main
from tokentape.streams.jobs.api import runners
from tokentape.streams.jobs.runner import taken


@pytest.fixture
def own(server, tmp_path, monkeypatch):
    """Runners under a label of the test's own, which are missed sooner than by default."""
    monkeypatch.setattr(runners, "SILENT_CHECKS", 3)
    with open_shop(server.url, tmp_path, label=tmp_path.name) as shop:
        yield shop


def start(client, shop, tool, order, **arguments):
    script = say(call(tool, order=order, **arguments), "Done.")
    return client.responses.create(
        model=MODEL, input=script, tools=[mcp(shop.label)], background=True
    )


def outcome(client, response):
    [made] = calls_of(ended(client, response))
    return made.output or made.error.content


def test_when_a_runner_dies_reads_move_on_and_side_effects_wait_for_a_person(client, server, own):
    doomed = own.start()
    reading = start(client, own, "look_up", 0, gate="go")
    paying = [start(client, own, "refund", order, gate="go") for order in (1, 2, 3)]
    wait_until(lambda: len(own.ledger()) == 4)
    doomed.kill()
    own.start()
    own.open("go")
    assert outcome(client, reading) == "order 0 is late"
    first, second = own.ledger(0)
    assert first["key"] == second["key"]

    waiting = [parked(server.url, response=response.id)[0] for response in paying]
    assert {each["state"] for each in waiting} == {"unknown"}
    assert len(own.ledger()) == 5
    assert decide(server.url, waiting[0], "approve").status_code == 409
    assert decide(server.url, waiting[0], "resolve", output="a", retry=True).status_code == 400
    answers = [{"output": "paid by hand"}, {"error": "declined"}, {"retry": True}]
    for each, answer in zip(waiting, answers, strict=True):
        assert decide(server.url, each, "resolve", **answer).status_code == 200
    outcomes = [outcome(client, response) for response in paying]
    assert outcomes == ["paid by hand", "declined", "refunded 3"]
    assert [len(own.ledger(order)) for order in (1, 2, 3)] == [1, 1, 2]


def test_a_runner_that_was_only_frozen_settles_its_own_calls(client, server, own):
    runner = own.start()
    begun = start(client, own, "refund", 1, gate="go")
    own.wait_for_call(1)
    runner.signal(signal.SIGSTOP)
    unseen = start(client, own, "refund", 2)
    for response in (begun, unseen):
        parked(server.url, response=response.id)
    own.open("go")
    runner.signal(signal.SIGCONT)
    assert [outcome(client, response) for response in (begun, unseen)] == [
        "refunded 1",
        "refunded 2",
    ]
    assert len(own.ledger()) == 2


def test_a_stopped_runner_finishes_what_it_began_and_passes_on_the_rest(client, own):
    leaving = own.start("--concurrency", "1")
    responses = [start(client, own, "refund", order, gate="go") for order in range(4)]
    wait_until(own.ledger)
    leaving.signal(signal.SIGTERM)
    wait_until(lambda: not own.ready())
    own.open("go")
    assert leaving.process.wait(30) == 0
    assert len(own.ledger()) == 1
    own.start()
    assert [outcome(client, each) for each in responses] == [f"refunded {n}" for n in range(4)]
    assert len(own.ledger()) == 4


def test_a_call_that_gets_no_answer_is_unknown_and_the_server_is_restarted(client, server, own):
    own.start("--call-seconds", "1")
    hung = start(client, own, "refund", 1, gate="never")
    assert "did not answer within 1 s" in parked(server.url, response=hung.id)[0]["reason"]
    crashed = start(client, own, "crash", 2)
    assert "closed during the call" in parked(server.url, response=crashed.id)[0]["reason"]
    assert outcome(client, start(client, own, "refund", 3)) == "refunded 3"
    assert len(own.ledger()) == 3
    for response in (hung, crashed):
        client.responses.cancel(response.id)


def test_an_mcp_server_can_be_reached_over_http(client, own):
    port, env = free_port(), {**os.environ, "LEDGER_FOLDER": str(own.folder)}
    with subprocess.Popen([*LEDGER_SERVER, str(port)], env=env) as process:
        try:
            wait_until(lambda: is_listening(port))
            own.start(server=("--mcp-url", f"http://127.0.0.1:{port}/mcp"))
            assert outcome(client, start(client, own, "refund", 1)) == "refunded 1"
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--label", "a b", "--", "true"], "--label takes"),
        (["--label", "shop"], "either a command"),
        (["--label", "shop", "--", "/no/such/server"], "cannot start the MCP server"),
        (["--label", "shop", "--", "false"], "cannot start the MCP server"),
    ],
)
def test_a_runner_that_cannot_start_says_why_in_one_line(
    server, arguments, cause, monkeypatch, capfd
):
    monkeypatch.setattr(sys, "argv", ["tokentape", "tools", "--url", server.url, *arguments])
    with pytest.raises(SystemExit, match="1"):
        main()
    [said] = capfd.readouterr().err.splitlines()
    assert cause in said


def test_an_attempt_is_remembered_for_longer_than_a_loop_lasts_but_not_for_ever(monkeypatch):
    attempts = taken.Taken()

    def on_day(day, *attempt):
        monkeypatch.setattr(taken, "time", SimpleNamespace(monotonic=lambda: day * 86_400))
        return attempts.is_new(*attempt)

    assert [on_day(0, "a", 1), on_day(0, "a", 2), on_day(0, "b", 1)] == [True] * 3
    assert [on_day(0, "a", 1), on_day(12, "a", 1), on_day(31, "a", 1)] == [False, False, True]
