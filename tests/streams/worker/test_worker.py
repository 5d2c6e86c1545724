"""The worker and the processor together, on both logs, with a scripted engine."""

import asyncio

import orjson
import pytest

from tests.support.scripted import (
    FAIL,
    REFUSE,
    STALL,
    ScriptedEngine,
    call,
    say,
    think,
    token_id,
    tokenize,
)
from tests.support.spine import Spine, text_of, tool
from tokentape.schemas import records
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.requests import Close, Note, Outcome, Watch
from tokentape.streams.worker import leases, tape_writer

TOOLS = {"tools": [tool("refund", order="integer")]}
OUTPUT = think("It came broken.") + call("refund", order=881)
HALTING = OUTPUT.replace("881", f"88{STALL}1")


@pytest.fixture
async def spine(log, log_settings):
    return await Spine.on(log, log_settings)


def is_halted(deltas):
    return "order" in text_of(deltas, "call_args")


def ending(deltas):
    return deltas[-1][3]


async def frames(spine):
    tape = spine.log.read(spine.topics.tokens, 0, *await spine.log.bounds(spine.topics.tokens, 0))
    return [decode(entry.value).get("entries", ()) async for batch in tape for entry in batch]


async def test_a_request_becomes_deltas_and_a_record(spine):
    async with spine.worker(ScriptedEngine()), spine.processor():
        request = await spine.submit(say(OUTPUT), chat=TOOLS)
        deltas = await spine.deltas(request)
        [record] = await spine.records(request)
    assert orjson.loads(text_of(deltas, "call_args")) == {"order": 881}
    assert record["deltas"] == deltas
    assert record["prompting"]["prompt"].endswith("assistant\n")
    texts = tokenize(OUTPUT)
    assert record["generations"] == [
        {"ids": [*map(token_id, texts)], "texts": texts, "reason": "stop", "stop_token": 0}
    ]


async def test_a_step_is_one_frame_for_all_its_responses(spine):
    requests = [await spine.submit(say("word " * 50), background=True) for _ in range(20)]
    async with spine.worker(ScriptedEngine(step_seconds=0.01)), spine.processor():
        await asyncio.gather(*map(spine.deltas, requests[-1:]))
    runs = [sum(isinstance(one, list) for one in entries) for entries in await frames(spine)]
    assert max(runs) >= 10


async def test_a_busy_worker_opens_a_request_in_the_frame_of_a_step(spine, monkeypatch):
    monkeypatch.setattr(tape_writer, "TICK_SECONDS", 1e6)
    async with spine.worker(ScriptedEngine(step_seconds=0.05)), spine.processor():
        await spine.deltas(await spine.submit(say("word " * 5000)), until=len)
        late = await spine.submit(say("Hello."))
        await spine.deltas(late)
    first = next(entries for entries in await frames(spine) if late.id in str(entries))
    assert any(isinstance(one, list) for one in first)


async def test_steps_that_come_very_fast_share_frames(spine, monkeypatch):
    monkeypatch.setattr(tape_writer, "FRAME_SECONDS", 0.2)
    async with spine.worker(ScriptedEngine()), spine.processor():
        deltas = await spine.deltas(await spine.submit(say("word " * 300)))
    assert text_of(deltas, "content").split() == ["word"] * 300
    assert len(await frames(spine)) < 100


async def test_each_way_to_end(spine):
    async with spine.worker(ScriptedEngine()), spine.processor():

        async def run(script, **options):
            return await spine.deltas(await spine.submit(say(script), **options))

        assert ending(await run(REFUSE))["error"]["status"] == 400
        assert ending(await run(f"Well {FAIL}"))["error"]["code"] == "engine_error"
        assert ending(await run("a b c d", sampling={"max_tokens": 2}))["status"] == "incomplete"

        counted = await run("never said", count_only=True)
        assert [delta[0] for delta in counted] == ["opened", "ended"]
        assert ending(counted)["usage"]["input"] > 0

        text = think("The END is near.") + f"Until the END and on {STALL}"
        stopped = await run(text, sampling={"stop": ["END"]})
        assert text_of(stopped, "reasoning").strip() == "The END is near."
        assert text_of(stopped, "content") == "Until the "
        assert stopped[-2][3] == {"reason": "stop", "stop_string": "END"}


async def test_a_cancel_frees_the_engine_and_cuts_the_call(spine):
    engine = ScriptedEngine()
    async with spine.worker(engine), spine.processor():
        request = await spine.submit(say(HALTING), chat=TOOLS)
        await spine.deltas(request, is_halted)
        await spine.send(Close(id=request.id, outcome=Outcome(status="cancelled")))
        deltas = await spine.deltas(request)
        assert not engine.sequences
    assert deltas[-3][3]["status"] == "truncated"
    assert ending(deltas)["status"] == "cancelled"


async def test_new_roles_continue_inside_a_call_and_reopen_nothing(spine):
    async with spine.worker(ScriptedEngine()), spine.processor():
        request = await spine.submit(say(HALTING), chat=TOOLS)
        await spine.deltas(await spine.submit("finished before"))
        before = await spine.deltas(request, is_halted)
    queued = await spine.submit("sent while no worker ran")
    heir = ScriptedEngine()
    heir.release()
    async with spine.worker(heir), spine.processor():
        deltas = await spine.deltas(request)
        await spine.deltas(queued)
        [record] = await spine.records(request)
    assert deltas[: len(before)] == before
    assert orjson.loads(text_of(deltas, "call_args")) == {"order": 881}
    assert [chat.messages[0].content for chat in heir.chats] == ["sent while no worker ran"]
    assert record["deltas"] == deltas
    assert "".join(record["generations"][0]["texts"]) == OUTPUT
    assert len(record["takeovers"]) == 1


async def test_an_owner_that_meets_a_foreign_claim_claims_again(spine):
    engine = ScriptedEngine()
    async with spine.worker(engine), spine.processor():
        request = await spine.submit(say(HALTING), chat=TOOLS)
        await spine.deltas(request, is_halted)
        await spine.log.append(spine.topics.tokens, 0, encode({"type": "claim"}))
        engine.release()
        deltas = await spine.deltas(request)
    assert orjson.loads(text_of(deltas, "call_args")) == {"order": 881}
    assert ending(deltas)["status"] == "completed"


async def test_the_first_submit_wins_across_a_takeover(spine):
    first = spine.request("first", absent_before=0)
    second = spine.request("second", id=first.id, absent_before=0)
    for requests in ([first, second], [second]):
        engine = ScriptedEngine()
        async with spine.worker(engine), spine.processor():
            for request in requests:
                await spine.send(request)
                await spine.deltas(await spine.submit("a later one"))
        assert "second" not in [chat.messages[0].content for chat in engine.chats]
    assert text_of(await spine.deltas(first), "content") == "You said: first"


async def test_only_unwatched_foreground_work_is_abandoned(spine, monkeypatch):
    monkeypatch.setattr(leases, "WATCH_SECONDS", 1)
    engine = ScriptedEngine()
    async with spine.worker(engine, abandon_seconds=2), spine.processor():
        watched = await spine.submit(say(STALL))
        background = await spine.submit(say(STALL), background=True)
        abandoned = asyncio.create_task(spine.deltas(await spine.submit(say(STALL))))
        while not abandoned.done():
            await spine.log.append(
                spine.topics.requests, 0, encode(Watch(ids=[watched.id]).to_json())
            )
            await asyncio.sleep(0.1)
        engine.release()
        assert ending(abandoned.result())["reason"] == "abandoned"
        assert ending(await spine.deltas(watched))["status"] == "completed"
        assert ending(await spine.deltas(background))["status"] == "completed"


async def test_a_full_worker_leaves_requests_on_the_log(spine):
    engine = ScriptedEngine()
    async with spine.worker(engine, max_open=2), spine.processor():
        requests = [await spine.submit(say(f"Wait{STALL}")) for _ in range(4)]
        await spine.deltas(requests[1], lambda deltas: text_of(deltas, "content"))
        assert len(engine.chats) == 2
        engine.release()
        assert ending(await spine.deltas(requests[3]))["status"] == "completed"


async def test_a_tool_loop_has_a_record_for_each_turn_and_note(spine):
    options = {"chat": TOOLS, "hosted": {"refund": "shop"}}
    async with spine.worker(ScriptedEngine()), spine.processor():
        request = await spine.submit(say(OUTPUT), **options)
        await spine.deltas(request, lambda deltas: deltas[-1][0] == "paused")
        await spine.send(Note(id=request.id, number=0, call_id="c", state="returned", text="ok"))
        await spine.submit(say("Refunded."), id=request.id, turn=1, **options)
        deltas, archived = await spine.deltas(request), await spine.records(request)
    assert [record["deltas"][0][0] for record in archived] == ["opened", "note", "opened"]
    assert [delta for record in archived for delta in record["deltas"]] == deltas


async def test_a_large_record_is_split_and_an_unarchived_one_is_absent(spine, monkeypatch):
    monkeypatch.setattr(records, "PIECE_BYTES", 1000)
    async with spine.worker(ScriptedEngine()), spine.processor():
        await spine.deltas(await spine.submit("secret", store=False, archive=False))
        request = await spine.submit("é" * 2000)
        [record] = await spine.records(request)
    assert text_of(record["deltas"], "content") == "You said: " + "é" * 2000
    topic = spine.topics.records
    pieces = [
        e async for b in spine.log.read(topic, 0, *await spine.log.bounds(topic, 0)) for e in b
    ]
    assert len(pieces) > 4
    assert all(piece.key.startswith(request.id.encode()) for piece in pieces)
