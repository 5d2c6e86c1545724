"""One cursor, over server-sent events."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.streams.edge.wire import (
    ENDS,
    PATHS,
    body,
    client_of,
    create,
    ended,
    error_of,
    events_in,
    events_of,
    replay,
    slow_readers_dropped,
    streaming,
    text_of,
    until,
    user,
    websocket,
)
from tests.support.scripted import MODEL, STALL, ScriptedEngine, say
from tests.support.service import service, wait_until
from tokentape.streams.edge import hub
from tokentape.streams.worker import leases


def id_of(event):
    return event.get("response", event.get("message", event))["id"]


@pytest.mark.parametrize("api", PATHS)
def test_a_stream_resumes_from_every_cursor_in_its_own_api(http, api):
    sent = body(api, stream=True, stream_options={"include_usage": True})
    events = events_in(http.post(PATHS[api], json=sent | ({"n": 3} if api == "chat" else {})))
    numbers = [event["sequence_number"] for event in events]
    assert numbers == sorted(set(numbers))
    for cursor in range(-1, events[-1]["sequence_number"]):
        rest = replay(http, id_of(events[0]), api=api, starting_after=cursor)
        assert rest == [event for event in events if event["sequence_number"] > cursor]
    for path in {PATHS[api], PATHS["responses"]}:
        url = f"{path}/{id_of(events[0])}?stream=true&starting_after="
        assert http.get(f"{url}{numbers[-1]}").status_code == 204
        assert error_of(http.get(f"{url}{numbers[-1] + 1}")) == (400, "invalid_cursor")


def test_a_cursor_that_a_response_never_reaches_is_an_error(server, http):
    response_id = create(http, say(STALL), background=True)["id"]
    url = f"/v1/responses/{response_id}?stream=true&starting_after="
    for cursor in (-2, 2**64, "1.5"):
        assert http.get(f"{url}{cursor}").json()["error"]["param"] == "starting_after"
    with websocket(server.url) as ws:
        ws.send("subscribe", response_id=response_id, starting_after=2**64 - 1)
        assert next(ws)["param"] == "starting_after"
        ws.send("subscribe", all=True, cursor=f"{response_id[5:16]}.{'9' * 19}.z.0")
        assert next(ws)["param"] == "cursor"
        with http.stream("GET", f"{url}999") as early:
            http.post(f"/v1/responses/{response_id}/cancel")
            assert [event["code"] for event in events_of(early.iter_lines())] == ["invalid_cursor"]
        ws.send("subscribe", response_id=response_id, starting_after=999)
        assert next(ws)["code"] == "invalid_cursor"


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_cursor_from_another_api_means_the_same_in_responses(http, api):
    def piece(event):
        if api == "chat":
            return event["choices"][0]["delta"].get("content", "")
        return event.get("delta", {}).get("text", "")

    text = "One two three four five six."
    events = events_in(http.post(PATHS[api], json=body(api, say(text), stream=True)))
    for count, event in enumerate(events[: -2 if api == "messages" else -1], 1):
        rest = replay(http, id_of(events[0]), starting_after=event["sequence_number"])
        later = [each["delta"] for each in rest if each["type"] == "response.output_text.delta"]
        assert "".join([*map(piece, events[:count]), *later]) == text


@pytest.mark.parametrize("api", PATHS)
def test_event_source_resumes_by_last_event_id_and_then_stops(http, api):
    path = f"{PATHS[api]}/{create(http, api=api)['id']}?stream=true&starting_after=1"
    whole = http.get(path)
    ids = [line[4:] for line in whole.text.split("\n") if line.startswith("id: ")]
    assert ids == [str(event["sequence_number"]) for event in events_in(whole)]
    assert events_in(http.get(path, headers={"last-event-id": ids[7]})) == events_in(whole)[8:]
    assert http.get(path, headers={"last-event-id": ids[-1]}).status_code == 204
    assert error_of(http.get(path, headers={"last-event-id": "soon"})) == (400, "invalid_request")


def test_those_who_join_at_any_moment_see_the_same_events(embedded):
    engine = ScriptedEngine(step_seconds=0.002)
    with service(embedded, engine) as running, client_of(running) as http:
        response_id = create(http, say("word " * 200), background=True)["id"]

        def join(turn):
            time.sleep(0.03 * turn)
            if turn % 2:
                return replay(http, response_id, starting_after=turn)
            with websocket(running.url) as ws:
                ws.send("subscribe", response_id=response_id, starting_after=turn)
                return until(ws, *ENDS)

        with ThreadPoolExecutor(20) as pool:
            seen = list(pool.map(join, range(20)))
        whole = replay(http, response_id)
    assert len(whole) > 200
    assert seen == [whole[turn + 1 :] for turn in range(20)]


def test_a_snapshot_stands_for_the_past_and_a_marker_ends_it(embedded):
    with (
        service(embedded) as running,
        client_of(running) as http,
        streaming(http, "responses", say("So far" + STALL + " so good")) as events,
    ):
        past = until(events, "response.output_text.delta") + until(
            events, "response.output_text.delta"
        )
        path = f"/v1/responses/{id_of(past[0])}?stream=true&caught_up=true"
        with (
            http.stream("GET", path) as plain,
            http.stream("GET", path + "&snapshot=1") as short,
        ):
            *replayed, marker = until(events_of(plain.iter_lines()), "response.caught_up")
            rest = events_of(short.iter_lines())
            snapshot, same_marker = until(rest, "response.caught_up")
            running.release()
            assert list(rest) == list(events)
    assert (replayed, marker) == (past, same_marker)
    assert snapshot["sequence_number"] == marker["sequence_number"] == len(past) - 1
    assert text_of(snapshot["response"]) == "So far"


def test_heartbeats_break_no_sdk(embedded):
    engine = ScriptedEngine(step_seconds=0.03)
    with service(embedded, engine, edge={"heartbeat_seconds": 0.005}) as running:
        asked = {"model": MODEL, "messages": user(say("One two three"))}
        with client_of(running) as http:
            raw = http.post("/v1/responses", json=body("responses", "Hello", stream=True)).text
        with openai.OpenAI(base_url=f"{running.url}/v1", api_key="unused") as client:
            with client.responses.stream(model=MODEL, input=say("One two three")) as stream:
                assert stream.get_final_response().output_text == "One two three"
            with client.chat.completions.stream(**asked) as stream:
                assert stream.get_final_completion().choices[0].message.content == "One two three"
        claude = anthropic.Anthropic(base_url=running.url, api_key="unused")
        with claude, claude.messages.stream(**asked, max_tokens=9) as stream:
            assert stream.get_final_text() == "One two three"
    assert "\n\n: ping\n" in raw


def test_a_slow_reader_is_dropped_with_its_cursor_and_delays_nobody(embedded):
    # More than the kernel will buffer for one socket.
    engine, before = (
        ScriptedEngine(lambda chat: f"<|{'w' * 20_000}|>" * 300),
        slow_readers_dropped(),
    )
    with (
        service(embedded, engine, edge={"slow_reader_seconds": 0.5}) as running,
        client_of(running) as http,
        socket.socket() as slow,
    ):
        response_id = create(http, background=True)["id"]
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", int(running.url.rpartition(":")[2])))
        request = f"GET /v1/responses/{response_id}?stream=true HTTP/1.1\r\nHost: localhost"
        slow.sendall(f"{request}\r\nConnection: close\r\n\r\n".encode())
        whole = replay(http, response_id)
        wait_until(lambda: slow_readers_dropped() > before, what="the drop")
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        received = b"".join(iter(lambda: slow.recv(1 << 20), b"")).decode()
        *got, error = events_of(received.split("\n"))
        assert (error["code"], error["sequence_number"]) == ("slow_reader", len(got) - 1)
        assert got + replay(http, response_id, starting_after=len(got) - 1) == whole


def test_only_foreground_work_with_no_subscriber_is_cancelled(embedded, monkeypatch):
    for module in (hub, leases):
        monkeypatch.setattr(module, "WATCH_SECONDS", 0.2)
    stalled = say("So far" + STALL + " so good")
    with service(embedded, worker={"abandon_seconds": 1}) as running, client_of(running) as http:

        def begin_and_leave(**fields):
            with streaming(http, "responses", stalled, **fields) as events:
                return id_of(next(events))

        background, watched = begin_and_leave(background=True), begin_and_leave()
        with websocket(running.url) as ws, streaming(http, "chat", stalled) as still_open:
            ws.send("subscribe", response_id=watched)
            abandoned = ended(http, begin_and_leave())
            running.release()
            assert until(ws, *ENDS)[-1]["type"] == "response.completed"
            assert list(still_open)[-1]["choices"][0]["finish_reason"] == "stop"
        assert text_of(ended(http, background)) == "So far so good"
    assert abandoned["status"] == "cancelled"
    assert abandoned["incomplete_details"]["cause"] == "abandoned"
