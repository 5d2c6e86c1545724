"""Subscriptions to many responses."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.streams.edge.wire import (
    ENDS,
    body,
    client_of,
    create,
    replay,
    slow_readers_dropped,
    streaming,
    text_of,
    until,
    websocket,
)
from tests.support.scripted import MODEL, STALL, ScriptedEngine, say
from tests.support.service import get_json, service, wait_until
from tokentape.schemas.codec import encode
from tokentape.schemas.ids import Place, response_id
from tokentape.streams.catalog import register
from tokentape.streams.edge import feed
from tokentape.streams.edge.hub import Hub
from tokentape.streams.edge.translate import translate
from tokentape.streams.log.base import LogUnavailable


def past(url, **asked):
    with websocket(url) as ws:
        ws.send("subscribe", caught_up=True, **asked)
        return until(ws, "response.caught_up")[:-1]


def bare(events):
    return [{k: v for k, v in event.items() if k != "cursor"} for event in events]


def by_response(events):
    split = {}
    for event in bare(events):
        split.setdefault(event.pop("response_id"), []).append(event)
    return split


def test_a_conversation_is_followed_before_it_exists(server, http):
    with websocket(server.url) as ws:
        ws.send("subscribe", conversation="later", caught_up=True)
        assert next(ws)["type"] == "response.caught_up"
        create(http, conversation="another")
        apis = ("responses", "chat", "messages")
        ids = [create(http, api=api, conversation="later")["id"] for api in apis]
        live = [event for _ in ids for event in until(ws, *ENDS)]
    assert by_response(live) == {each: replay(http, each) for each in ids}
    assert past(server.url, conversation="later") == live


def test_a_chain_is_a_conversation_named_by_its_first_response(server, http):
    ids = [create(http, "One")["id"]]
    for text in ("Two", "Three"):
        ids.append(create(http, text, previous_response_id=ids[-1])["id"])
    assert list(by_response(past(server.url, conversation=ids[0]))) == ids


@pytest.mark.parametrize("most_queued", [1024, 1])
def test_every_cursor_resumes_live_and_from_records(embedded, monkeypatch, most_queued):
    monkeypatch.setattr(feed, "_MOST_FRAMES_QUEUED", most_queued)
    engine = ScriptedEngine(step_seconds=0.001, slots=3)
    with service(embedded, engine) as running, client_of(running) as http:
        with websocket(running.url) as ws, ThreadPoolExecutor(8) as pool:
            ws.send("subscribe", all=True)
            texts = [say(f"Number {number} " * number) for number in range(8)]
            made = list(pool.map(lambda text: create(http, text), texts))
            live = [event for _ in made for event in until(ws, *ENDS)]
        assert by_response(live) == {each["id"]: replay(http, each["id"]) for each in made}
        assert len({each["id"][:16] for each in made}) == 2, "both partitions take part"

        def listed():
            return get_json(f"{running.url}/v1/audit/responses")["data"]

        wait_until(lambda: len(listed()) == len(made), what="the records")
    with service(embedded) as restarted:
        for seen in range(1, len(live), 7):
            rest = past(restarted.url, all=True, cursor=live[seen - 1]["cursor"])
            assert by_response(rest) == by_response(live[seen:])


def test_a_batch(server):
    async def submit_lines():
        topics = await register(server.log, MODEL)
        for line, batch in enumerate(["batch_other", "batch_1", "batch_1", "batch_1"]):
            place = Place(topics.key, line % 2)
            submit = translate("chat", body("chat", f"Line {line}")).submit(
                id=response_id(place), tenant="default", model=MODEL, batch=batch, background=True
            )
            value = encode(submit.to_json())
            await server.log.append(topics.requests, place.partition, value, submit.key)

    with websocket(server.url) as ws:
        ws.send("subscribe", batch="batch_1")
        server.run(submit_lines())
        texts = {text_of(until(ws, *ENDS)[-1]["response"]) for _ in range(3)}
    assert texts == {f"You said: Line {line}" for line in (1, 2, 3)}
    assert len(by_response(past(server.url, batch="batch_1"))) == 3


def test_tool_calls_from_now_on(server, http):
    create(http)
    with websocket(server.url) as ws:
        ws.send("subscribe", tool_calls=True, cursor="now", caught_up=True)
        start = next(ws)["cursor"]
        create(http, "No calls here")
        made = create(http)
        first, second = next(ws), next(ws)
    assert [first["item"], second["item"]] == made["output"][2:]
    assert past(server.url, tool_calls=True, cursor=start) == [first, second]
    assert past(server.url, tool_calls=True, cursor=first["cursor"]) == [second]


def test_snapshots_stand_for_the_past(embedded):
    with service(embedded) as running, client_of(running) as http, websocket(running.url) as ws:
        first = create(http, "One", conversation="c")
        with streaming(http, "responses", say("So" + STALL + " good"), conversation="c") as events:
            until(events, "response.output_text.delta")
            ws.send("subscribe", conversation="c", snapshot=True)
            done, running_now, marker = until(ws, "response.caught_up")
            running.release()
            rest, live = list(events), until(ws, *ENDS)
        assert (done["response"], text_of(running_now["response"])) == (first, "So")
        assert list(by_response(live).values()) == [rest]
        assert past(running.url, conversation="c", cursor=marker["cursor"]) == live


def test_what_is_deleted_or_not_stored_is_not_replayed(server, http):
    create(http, conversation="private", store=False)
    http.delete(f"/v1/responses/{create(http, conversation='private')['id']}")
    kept = create(http, conversation="private")["id"]
    assert list(by_response(past(server.url, conversation="private"))) == [kept]


@pytest.mark.parametrize("seed", range(2))
def test_a_subscriber_that_keeps_reconnecting_misses_and_repeats_nothing(embedded, seed):
    """It lags, so its cursor passes through records, through memory, and across the seam."""
    rng, seen, cursor = random.Random(seed), [], None
    texts = [say(f"{number} " * rng.randrange(60)) for number in range(40)]
    with (
        service(embedded, ScriptedEngine(step_seconds=0.003)) as running,
        client_of(running) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        making = [
            pool.submit(create, http, text, conversation="long", api="chat") for text in texts
        ]
        while sum(event["type"] in ENDS for event in seen) < len(texts):
            with websocket(running.url, max_queue=None) as ws:
                ws.send(
                    "subscribe",
                    **rng.choice([{"all": True}, {"conversation": "long"}]),
                    cursor=cursor,
                )
                seen += until(ws, "response.created", *ENDS)
                cursor = seen[-1]["cursor"]
            time.sleep(rng.random() * 0.08)
        ids = [made.result()["id"] for made in making]
        assert by_response(seen) == {each: replay(http, each) for each in ids}


def test_a_slow_reader_is_dropped_with_a_cursor_that_resumes(embedded):
    # More than the kernel will buffer for one socket.
    engine, before = (
        ScriptedEngine(lambda chat: f"<|{'w' * 20_000}|>" * 200),
        slow_readers_dropped(),
    )
    with (
        service(embedded, engine, edge={"slow_reader_seconds": 0.5}) as running,
        client_of(running) as http,
        websocket(running.url, max_queue=1) as ws,
    ):
        ws.send("subscribe", conversation="big")
        ids = [create(http, conversation="big", api="chat")["id"] for _ in range(2)]
        wait_until(lambda: slow_readers_dropped() != before, what="the drop")
        *got, error = until(ws, "error")
        assert (error["code"], error["cursor"]) == ("slow_reader", got[-1]["cursor"])
        got += past(running.url, conversation="big", cursor=error["cursor"])
        assert by_response(got) == {each: replay(http, each) for each in ids}


def test_a_feed_from_now_that_cannot_begin_does_not_resume_in_the_past(server, monkeypatch):
    async def unavailable(self):
        raise LogUnavailable

    monkeypatch.setattr(Hub, "ready_partitions", unavailable)
    with websocket(server.url) as ws:
        ws.send("subscribe", all=True, cursor="now")
        error = next(ws)
    assert (error["code"], error["cursor"]) == ("log_unavailable", "now")
