"""The job fold on deltas written by hand, for what a live service seldom shows it."""

import asyncio
import io

import orjson
import pytest

from tests.streams.jobs.support import jsonl, line
from tests.support.scripted import MODEL
from tests.support.spine import running
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.deltas import Mark
from tokentape.schemas.jobs import Batch
from tokentape.schemas.settings import LogSettings
from tokentape.streams.catalog import register
from tokentape.streams.clock import now_ms
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.files import store
from tokentape.streams.jobs.fold import JobFold
from tokentape.streams.jobs.plan import plan
from tokentape.streams.jobs.tracker import PARK_MS
from tokentape.streams.log.base import Entry


@pytest.fixture
def log_settings(tmp_path):
    return LogSettings(data=tmp_path)


async def add_batch(board, count):
    content = io.BytesIO(jsonl(line(str(n), "Hi.") for n in range(count)))
    file = await store(board, content, tenant="t", filename="f", purpose="batch", kept_ms=10**6)
    batch = Batch(
        id="batch_1",
        tenant="t",
        endpoint="/v1/responses",
        input_file=file.id,
        completion_window="24h",
        created_at=now_ms(),
        expires_at=now_ms() + 10**6,
        results_from=0,
    )
    await board.write([await plan(board, batch)])


def frame(offset, groups, later_ms=0):
    span = {"start": offset, "end": offset + 1, "at": now_ms() + later_ms, "requests": 0}
    return Entry(0, offset, None, encode({**span, "mark": Mark(), "groups": groups}))


async def feed(log, topics, fold, groups, later_ms=0):
    entry = frame((await log.bounds(topics.deltas, 0))[1], groups, later_ms)
    await log.append(topics.deltas, 0, entry.value)
    await fold.apply(entry)


async def requests(log, topics, count):
    found = []
    async with asyncio.timeout(10):
        async for batch in log.follow(topics.requests, {0: 0}):
            found += [decode(entry.value) for entry in batch]
            if len(found) >= count:
                return found
    raise AssertionError("the log ended")


def opened(submit):
    return ["opened", 0, 0, {"at": now_ms(), "request": submit, "prompt_tokens": 1}]


async def test_a_snapshot_stays_small_and_a_parked_job_holds_back_no_replay(log):
    topics, board = await register(log, MODEL), Board(log)
    async with running(board.run()):
        await board.catch_up()
        await add_batch(board, 5000)
        fold = await JobFold(board, topics, 0, 2).open(None)
        submit, _ = await requests(log, topics, 2)
        rules = {"needs_approval": ["pay"], "max_turns": 9, "max_seconds": 9999}
        submit |= {"hosted": {"pay": "shop"}, "rules": rules}
        submit["chat"]["tools"] = [{"type": "function", "function": {"name": "pay"}}]
        deltas = [
            opened(submit),
            ["content", 0, 0, "x" * 3_000_000],
            ["call_start", 0, 0, {"id": "functions.pay:0", "name": "pay"}],
            ["call_args", 0, 0, "{}"],
            ["call_end", 0, 0, {"status": "complete"}],
            ["paused", 0, 0, {"at": now_ms(), "usage": {"output": 1}}],
        ]
        await feed(log, topics, fold, [[submit["id"], 0, deltas]])
        await feed(log, topics, fold, [], PARK_MS + 1000)
        saved = orjson.dumps(await fold.snapshot())
        await fold.close()
        assert len(saved) < 500
        assert orjson.loads(saved)["tracker"]["since"] == [2, 2]

        fold = await JobFold(board, topics, 0, 2).open(orjson.loads(saved))
        note = {"id": submit["id"], "number": 0, "call_id": "functions.pay:0"}
        asked = ["note", 0, 0, note | {"state": "approval_requested"}]
        await feed(log, topics, fold, [[submit["id"], len(deltas), [asked]]])
        async with asyncio.timeout(10):
            while not board.calls:
                await asyncio.sleep(0.01)
        await fold.close()
        [call] = board.calls.values()
        assert (call.tool, call.state) == ("pay", "approval_requested")
        assert call.call.startswith("call_"), "a numbered id is no idempotency key"


async def test_after_deltas_have_expired_no_line_is_risked_again(log):
    topics, board = await register(log, MODEL), Board(log)
    async with running(board.run()):
        await board.catch_up()
        await add_batch(board, 3)
        fold = await JobFold(board, topics, 0, 2).open(None)
        await fold.apply(frame(100, [["resp_forgotten", 7, [["paused", 0, 0, {}]]]]))
        async with asyncio.timeout(10):
            while not board.halts:
                await asyncio.sleep(0.01)
        await fold.close()
        [close] = await requests(log, topics, 1)
        assert close["outcome"]["error"]["code"] == "job_lost"
        assert board.halts["batch_1"].reason == "expired"
