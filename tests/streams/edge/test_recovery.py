"""Edges that start, stop and lose their disk, and a service that lacks a part."""

import asyncio
import gc
import json
import shutil
from contextlib import nullcontext

import anthropic
import httpx
import openai
import pytest
from websockets.asyncio.client import connect

from tests.streams.edge.roles import edge, eventually, processor, read_events, worker
from tests.streams.edge.wire import LOOP, PATHS, SDK_TYPES, body, error_of, text_of, user
from tests.support.scripted import MODEL, STALL, ScriptedEngine, call, say
from tokentape.schemas.codec import encode
from tokentape.schemas.ids import Place, place_of, response_id
from tokentape.schemas.requests import Note
from tokentape.streams.audit.indexer import Indexer
from tokentape.streams.catalog import register
from tokentape.streams.edge import memory, partition
from tokentape.streams.edge.transcript import Transcript
from tokentape.streams.edge.translate import translate
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.log.connect import open_log
from tokentape.streams.processor import archiver

HALTING = say("So far" + STALL + " so good")
DELTA = "response.output_text.delta"


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture
async def local(embedded):
    async with open_log(embedded) as log:
        yield log


@pytest.fixture
async def spine(local, embedded, engine):
    async with worker(local, embedded, engine), processor(local):
        yield local


def halting(client):
    return client.stream("POST", "/v1/responses", json=body("responses", HALTING, stream=True))


def hold_up_the_index(monkeypatch):
    may_index, take = asyncio.Event(), Indexer._take_records

    async def take_later(*arguments):
        await may_index.wait()
        await take(*arguments)

    monkeypatch.setattr(Indexer, "_take_records", take_later)
    return may_index


async def test_two_edges_serve_as_one(log, log_settings, engine, tmp_path):
    async with (
        open_log(log_settings) if log_settings.kafka else nullcontext(log) as other_log,
        edge(log, tmp_path) as one,
        edge(other_log, tmp_path) as two,
    ):
        await register(log, MODEL, 2)
        queued = await one.create("Early", background=True)
        assert (await two.get(f"/v1/responses/{queued['id']}")).json() == queued
        async with worker(log, log_settings, engine), processor(log):
            assert text_of((await two.replay(queued["id"]))[-1]["response"]) == "You said: Early"
            await one.serving()

            async with halting(one) as reply:
                begun = await read_events(reply.aiter_lines(), DELTA)
            begun_id, cursor = begun[0]["response"]["id"], begun[-1]["sequence_number"]
            resuming = asyncio.create_task(two.replay(begun_id, starting_after=cursor))
            assert (await two.get(f"/v1/responses/{begun_id}")).json()["status"] == "in_progress"
            engine.release()
            assert begun + await resuming == await one.replay(begun_id)

            before, headers = len(engine.chats), {"idempotency-key": "raced"}
            raced = await asyncio.gather(*(e.create(LOOP, headers=headers) for e in (one, two) * 3))
            assert (raced, len(engine.chats)) == (6 * raced[:1], before + 1)

            chained = await two.create("More", previous_response_id=begun_id)
            assert (await one.get(f"/v1/responses/{chained['id']}")).json() == chained
            await one.delete(f"/v1/responses/{chained['id']}")

            async def is_gone():
                return (await two.get(f"/v1/responses/{chained['id']}")).status_code == 404

            await eventually(is_gone)


async def test_a_new_edge_picks_up_what_is_under_way(spine, engine, tmp_path):
    async with edge(spine, tmp_path / "old") as old:
        await old.serving()
        sent = body("responses", HALTING, stream=True, store=False)
        async with old.stream("POST", "/v1/responses", json=sent) as reply:
            lines = reply.aiter_lines()
            begun = await read_events(lines, DELTA)
            old.task.cancel()
            *more, error = await read_events(lines)
    begun += more
    assert (error["code"], error["sequence_number"]) == ("edge_restarting", len(begun) - 1)
    async with edge(spine, tmp_path / "new") as new:
        path = f"/v1/responses/{error['response_id']}?stream=true&starting_after={len(begun) - 1}"
        async with new.stream("GET", path) as reply:
            engine.release()
            events = begun + await read_events(reply.aiter_lines())
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert text_of(events[-1]["response"]) == "So far so good"


async def test_an_interrupted_stream_raises_in_every_sdk(spine, tmp_path):
    async with (
        edge(spine, tmp_path) as client,
        openai.AsyncOpenAI(base_url=f"{client.base_url}/v1", api_key="unused") as gpt,
        anthropic.AsyncAnthropic(base_url=str(client.base_url), api_key="unused") as claude,
    ):
        await client.serving()
        asked = {"model": MODEL, "stream": True}
        streams = [
            await gpt.responses.create(**asked, input=HALTING),
            await gpt.chat.completions.create(**asked, messages=user(HALTING)),
            await claude.messages.create(**asked, messages=user(HALTING), max_tokens=99),
        ]
        client.task.cancel()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="edge is stopping"):
                [event async for event in stream]


async def test_a_stopping_edge_finishes_its_streams_and_takes_no_more(spine, engine, tmp_path):
    async with edge(spine, tmp_path, drain_seconds=30) as client:
        await client.serving()
        waiting = asyncio.create_task(client.create(HALTING))
        async with halting(client) as reply:
            lines = reply.aiter_lines()
            await read_events(lines, DELTA)
            client.task.cancel()
            await asyncio.sleep(0.2)
            with pytest.raises(httpx.TransportError):
                await client.get("/health")
            engine.release()
            assert (await read_events(lines))[-1]["type"] == "response.completed"
        assert text_of(await waiting) == "So far so good"
        assert await asyncio.wait([client.task], timeout=10) == ({client.task}, set())


async def test_an_empty_disk_serves_live_traffic_and_no_false_404(spine, tmp_path, monkeypatch):
    async with edge(spine, tmp_path / "first") as client:
        await client.serving()
        kept, deleted = await client.create(LOOP), await client.create(LOOP)
        events = await client.replay(kept["id"])
        await client.delete(f"/v1/responses/{deleted['id']}")
        await client.archived(kept["id"])
        await asyncio.sleep(1.5)  # For a tick to carry the archiver's mark.

    may_index = hold_up_the_index(monkeypatch)
    async with edge(spine, tmp_path / "empty") as client:
        fresh = await client.create("Hello")
        assert (await client.get(f"/v1/responses/{fresh['id']}")).json() == fresh
        with monkeypatch.context() as hurried:
            hurried.setattr(partition, "PATIENCE_SECONDS", 0.2)
            assert (await client.get(f"/v1/responses/{kept['id']}")).status_code == 503
        waiting = asyncio.create_task(client.replay(kept["id"]))
        may_index.set()
        assert await waiting == events
        assert (await client.get(f"/v1/responses/{deleted['id']}")).status_code == 404


async def test_a_response_outlives_the_tape(embedded, engine, tmp_path, monkeypatch):
    settings = embedded.model_copy(update={"retention_hours": 0.0004, "compaction_hours": 0.0001})
    async with open_log(settings) as log:
        async with worker(log, settings, engine), processor(log), edge(log, tmp_path) as client:
            await client.serving()
            made = await client.create(LOOP, api="chat")
            events = await client.replay(made["id"])
            await client.archived(made["id"])
        topics, number = await register(log, MODEL), place_of(made["id"]).partition

        async def has_expired():
            bounds = [await log.bounds(topic, number) for topic in (topics.tokens, topics.deltas)]
            return all(first == end for first, end in bounds)

        await eventually(has_expired)
        may_index = hold_up_the_index(monkeypatch)
        async with edge(log, tmp_path / "empty") as client:
            asyncio.get_running_loop().call_later(0.5, may_index.set)
            assert await client.replay(made["id"]) == events
            assert (await client.get(f"/v1/chat/completions/{made['id']}")).json() == made


async def test_a_folder_that_meets_another_log_serves_only_that(embedded, tmp_path):
    headers, ids = {"idempotency-key": "same id in both"}, []
    for text in ("Old", "New"):
        async with (
            open_log(embedded) as log,
            worker(log, embedded, ScriptedEngine()),
            processor(log),
            edge(log, tmp_path / "edge") as client,
        ):
            await client.serving()
            for earlier in ids:
                assert (await client.get(f"/v1/responses/{earlier}")).status_code == 404
            made = await client.create(text, headers=headers)
            assert text_of(made) == f"You said: {text}"
            await client.archived(made["id"])
            ids.append(made["id"])
        shutil.rmtree(embedded.data)


async def test_with_no_worker_foreground_work_gets_a_503(local, embedded, engine, tmp_path):
    async with processor(local), edge(local, tmp_path, worker_timeout_seconds=2) as client:
        assert error_of(await client.ask("Hello")) == (503, "no_worker")
        async with worker(local, embedded, engine):
            await client.serving()
            await client.create("Hello")
        # The first is accepted, since the worker's silence is not yet known, and is then given up.
        for api in PATHS:
            reply = await client.ask("Never", api=api, stream=True)
            assert (error_of(reply), reply.headers["retry-after"]) == ((503, "no_worker"), "1")
        assert (await client.get("/v1/models")).json()["data"] == []
        later = await client.create("Later", background=True)
        async with worker(local, embedded, ScriptedEngine()):
            assert (await client.replay(later["id"]))[-1]["type"] == "response.completed"


async def test_a_stream_whose_worker_never_returns_ends_in_an_error(
    local, embedded, engine, tmp_path
):
    settings = {"worker_timeout_seconds": 1.5, "stall_seconds": 1.5}
    async with (
        processor(local),
        edge(local, tmp_path, **settings) as client,
        worker(local, embedded, engine) as working,
    ):
        await client.serving()
        async with halting(client) as reply:
            working.cancel()
            last = (await read_events(reply.aiter_lines()))[-1]
    assert SDK_TYPES["responses"].validate_python(last).code == "no_worker"


async def test_while_the_log_is_away_new_requests_get_a_503(spine, tmp_path, monkeypatch):
    async def away(*_, **__):
        raise LogUnavailable("the disk is full")

    async with edge(spine, tmp_path, max_in_flight=1) as client:
        await client.serving()
        with monkeypatch.context() as outage:
            outage.setattr(spine, "send", away)
            for background in (True, False):
                refused = await client.ask("Hello", background=background)
                assert error_of(refused) == (503, "log_unavailable")
        assert text_of(await client.create("Again")) == "You said: Again"


async def leaves_memory(*ids):
    async def are_gone():
        await asyncio.sleep(0.3)
        return not any(type(each) is Transcript and each.id in ids for each in gc.get_objects())

    await eventually(are_gone)


async def test_finished_responses_leave_memory(spine, tmp_path):
    async with edge(spine, tmp_path) as client:
        await client.serving()
        await leaves_memory(*[(await client.create(LOOP, store=s))["id"] for s in (True, False)])


async def test_a_response_whose_record_never_comes_leaves_memory(spine, tmp_path, monkeypatch):
    monkeypatch.setattr(archiver, "split", lambda record, data: ())
    async with edge(spine, tmp_path) as client:
        await client.serving()
        await leaves_memory((await client.create(LOOP))["id"])


async def test_a_response_that_ended_in_expired_deltas_is_found_again(
    spine, engine, tmp_path, monkeypatch
):
    take, has_expired = partition.Partition.take, False

    async def take_unless_expired(self, batch):
        if not has_expired:
            await take(self, batch)

    monkeypatch.setattr(partition.Partition, "take", take_unless_expired)
    async with edge(spine, tmp_path, max_in_flight=1) as client:
        await client.serving()
        async with halting(client) as reply:
            lines = reply.aiter_lines()
            wanted = (await read_events(lines, DELTA))[0]["response"]["id"]
            has_expired = True
            engine.release()
            await client.archived(wanted)
            has_expired = False
            assert (await read_events(lines))[-1]["code"] == "deltas_lost"
        assert text_of((await client.get(f"/v1/responses/{wanted}")).json()) == "So far so good"
        await client.create("There is room again.")


async def test_with_no_worker_a_background_response_is_created_once(
    local, embedded, engine, tmp_path
):
    await register(local, MODEL, 2)
    asked = {"background": True, "headers": {"idempotency-key": "once"}}
    async with edge(local, tmp_path / "a") as a, edge(local, tmp_path / "b") as b:
        replies = await asyncio.gather(
            *(each.ask(text, **asked) for text in ("Hello", "Other") for each in (a, b, a, b))
        )
        statuses = [reply.status_code for reply in replies]
        assert statuses in ([200] * 4 + [409] * 4, [409] * 4 + [200] * 4)
        queued = replies[statuses.index(200)].json()
        early = []
        for client in (a, b):
            async with client.stream("GET", f"/v1/responses/{queued['id']}?stream=true") as reply:
                early += await read_events(reply.aiter_lines(), "response.created")

        deleted = f"/v1/responses/{(await a.create('Never', background=True))['id']}"
        assert (await a.delete(deleted)).json()["deleted"]
        assert error_of(await a.get(deleted)) == (404, "not_found")

        async with worker(local, embedded, engine), processor(local):
            await a.archived(queued["id"])
            async with edge(local, tmp_path / "c") as c:
                events = await c.replay(queued["id"])
            assert await a.replay(queued["id"]) == events
    assert early == [events[0], events[0]]
    assert (events[0]["response"], events[1]["type"]) == (queued, "response.in_progress")


async def test_a_tool_loop_is_one_stream_across_edges(spine, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PARKED_SECONDS", 0)
    topics = await register(spine, MODEL)
    script = say(call("weather", city="Oslo") + call("weather", city="Lima"), "It is cold.")
    first = translate("responses", body("responses", script)).submit(
        id=response_id(Place(topics.key, 0)),
        tenant="default",
        model=MODEL,
        background=True,
        hosted={"weather": "met"},
    )

    async def send(request):
        await spine.append(
            topics.requests, 0, encode(request.to_json()), getattr(request, "key", None)
        )

    async def note(number, item, state, text=None):
        await send(Note(id=first.id, number=number, call_id=item["id"], state=state, text=text))

    async with edge(spine, tmp_path / "old") as old:
        await send(first)
        await old.archived(first.id)
        oslo, lima = (await old.get(f"/v1/responses/{first.id}")).json()["output"]
        await note(0, oslo, "approval_requested")
        await asyncio.sleep(2.5)  # It leaves this edge's memory, and the mark moves past it.
        await note(1, oslo, "denied", "Not today.")
        async with edge(spine, tmp_path / "new") as new:
            address = f"ws://127.0.0.1:{new.base_url.port}/v1/responses"
            async with connect(address) as ws:
                await ws.send(json.dumps({"type": "response.subscribe", "all": True}))
                await note(2, lima, "dispatched")
                await note(3, lima, "returned", "-3")
                second = translate("responses", body("responses", say("It is cold."))).chat
                await send(first.model_copy(update={"turn": 1, "chat": second}))
                events = await old.replay(first.id)
                fed = [json.loads(await ws.recv()) for _ in events]
            assert await new.replay(first.id) == events
    assert [{**event, "cursor": 0, "response_id": first.id} for event in events] == [
        {**event, "cursor": 0} for event in fed
    ]
    for event in events:
        SDK_TYPES["responses"].validate_python(event)
    denied, returned, asked, answer = events[-1]["response"]["output"]
    assert (denied["status"], denied["approval_request_id"]) == ("failed", asked["id"])
    assert (returned["type"], returned["output"]) == ("mcp_call", "-3")
    assert answer["content"][0]["text"] == "It is cold."
