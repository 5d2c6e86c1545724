"""What both logs promise."""

import asyncio
from contextlib import aclosing

import pytest

from tests.streams.log.helpers import EVENTS, STATES, Collector, Collectors, held, running, until
from tokentape.schemas.base import OperatorError
from tokentape.streams.log.base import (
    FILLER_KEY,
    MAX_VALUE_BYTES,
    Entry,
    LogUnavailable,
    Topic,
    ValueTooLarge,
)
from tokentape.streams.log.connect import open_log

SECOND = 1 / 3600


async def test_ensure_keeps_the_first_partition_count_and_checks_the_kind(log_settings):
    async with open_log(log_settings) as log:
        assert await asyncio.gather(log.ensure(EVENTS, 3), log.ensure(EVENTS, 3)) == [3, 3]
    async with open_log(log_settings) as log:
        assert await log.ensure(EVENTS, 5) == 3
        for kept in ("compacted", "forever"):
            with pytest.raises(OperatorError, match=r"events.* needs"):
                await log.ensure(Topic(EVENTS.name, kept), 3)


async def test_values_keep_their_order_and_outlive_the_process(log_settings):
    async with open_log(log_settings) as log:
        await log.ensure(EVENTS, 2)
        assert await log.bounds(EVENTS, 1) == (0, 0)
        sent = [await log.send(EVENTS, n % 2, b"%d" % n * 500) for n in range(3000)]
        assert await asyncio.gather(*sent) == [n // 2 for n in range(3000)]
        await log.send(EVENTS, 1, b"", b"unawaited")
    async with open_log(log_settings) as log:
        assert await log.bounds(EVENTS, 1) == (0, 1501)
        assert await held(log, EVENTS, 1) == [
            *(Entry(1, n // 2, None, b"%d" % n * 500) for n in range(1, 3000, 2)),
            Entry(1, 1500, b"unawaited", b""),
        ]


async def test_concurrent_reads_get_exactly_their_ranges(log):
    await log.ensure(EVENTS, 1)
    await asyncio.gather(*[await log.send(EVENTS, 0, b"x" * 100) for _ in range(200)])

    async def offsets(start, end):
        return [entry.offset async for batch in log.read(EVENTS, 0, start, end) for entry in batch]

    ranges = [(start, min(200, start + size)) for start in range(0, 201, 10) for size in (0, 1, 37)]
    abandoned = [asyncio.create_task(offsets(0, 200)) for _ in range(5)]
    found = asyncio.gather(*(offsets(*each) for each in ranges))
    for task in abandoned:
        await asyncio.sleep(0)
        task.cancel()
    assert await found == [list(range(*each)) for each in ranges]


async def test_the_largest_value_passes_and_bad_writes_leave_no_trace(log):
    await log.ensure(STATES, 1)
    largest = bytes(MAX_VALUE_BYTES)
    with pytest.raises(ValueTooLarge):
        await log.send(STATES, 0, largest + b"x", b"key")
    with pytest.raises(ValueError, match="needs a key"):
        await log.send(STATES, 0, b"value")
    with pytest.raises(LogUnavailable):
        await log.send(STATES, 7, b"value", b"key")
    for key, value in [(b"a", b"small"), (b"b", largest), (b"c", None)]:
        await log.append(STATES, 0, value, key)
    assert [entry.value for entry in await held(log, STATES)] == [b"small", largest, None]


async def test_follow_gives_old_then_new_entries_of_its_partitions(log):
    await log.ensure(EVENTS, 3)
    for partition in (0, 0, 1, 2):
        await log.append(EVENTS, partition, b"old")
    seen = []

    async def follow():
        async for batch in log.follow(EVENTS, {0: 1, 2: 1}):
            assert len({entry.partition for entry in batch}) == 1
            seen.extend((entry.partition, entry.offset, entry.value) for entry in batch)

    async with running(follow()):
        await until(lambda: seen)
        for partition in (1, 2, 0):
            await log.append(EVENTS, partition, b"new")
        await until(lambda: len(seen) == 3)
    assert sorted(seen) == [(0, 1, b"old"), (0, 2, b"new"), (2, 1, b"new")]


async def test_old_entries_expire_and_replaced_ones_are_compacted(log_settings):
    brief = {"retention_hours": SECOND, "compaction_hours": SECOND}
    ledger = Topic("ledger", "forever")
    async with open_log(log_settings.model_copy(update=brief)) as log:
        for topic in (EVENTS, STATES, ledger):
            await log.ensure(topic, 1)
            for key, value in [(b"a", b"1"), (b"b", b"2"), (b"a", b"3"), (b"b", None)]:
                await log.append(topic, 0, value, key)

        async def is_swept():
            values = [entry.value for entry in await held(log, STATES) if entry.value]
            return values == [b"3"] and await log.bounds(EVENTS, 0) == (4, 4)

        await until(is_swept)
        assert await held(log, EVENTS) == []
        assert {entry.key for entry in await held(log, STATES)} <= {b"a", b"b", FILLER_KEY}
        assert len(await held(log, ledger)) == 4
    async with open_log(log_settings) as log, aclosing(log.follow(EVENTS, {0: 1})) as batches:
        assert await log.append(EVENTS, 0, b"later") == 4
        assert await anext(batches) == [Entry(0, 4, None, b"later")]


async def test_members_share_the_partitions_and_hear_only_of_changes(log):
    await log.ensure(EVENTS, 4)
    first, second = [], []

    async def member(shares):
        async with aclosing(log.share("group", EVENTS)) as changes:
            async for share in changes:
                shares.append(share)

    async with running(member(first)):
        await until(lambda: first)
        async with running(member(second)):
            await until(lambda: second and len(first) == 2)
        await until(lambda: len(first) == 3)
    assert [len(share) for share in first] == [4, 2, 4]
    assert second == [first[0] - first[1]]


async def test_a_fold_resumes_from_its_snapshot_with_no_fresh_event(log):
    await log.ensure(STATES, 2)
    await log.append(STATES, 0, b"a", b"1")
    before, after = Collectors(STATES), Collectors(STATES)
    async with running(log.run(before.spec)):
        await until(lambda: before.values() == {0: ["a"], 1: []})
        await log.append(STATES, 1, b"b", b"2")
        await log.append(STATES, 1, None, FILLER_KEY)
        await log.append(STATES, 1, None, b"3")
        await until(lambda: before.values() == {0: ["a"], 1: ["b", None]})
    assert before.values() == {}
    await log.append(STATES, 0, b"c", b"4")
    async with running(log.run(after.spec)):
        await until(lambda: after.values() == {0: ["a", "c"], 1: ["b", None]})
    assert sorted(fold.restored for fold in after.opened) == [["a"], ["b", None]]


async def test_folds_move_between_members_while_input_flows(log):
    await log.ensure(EVENTS, 2)
    first, second, other = Collectors(), Collectors(), Collectors(name="other")
    written = {0: [], 1: []}

    async def write():
        while not done.is_set():
            for partition, values in written.items():
                values.append(str(len(values)))
                await log.append(EVENTS, partition, values[-1].encode())
            await asyncio.sleep(0.01)

    done = asyncio.Event()
    async with running(write()) as writing, running(log.run(other.spec)):
        async with running(log.run(first.spec)):
            await until(lambda: len(first.values()) == 2 and all(first.values().values()))
            joining = running(log.run(second.spec))
            await joining.__aenter__()
            await until(lambda: len(first.values()) == len(second.values()) == 1)
            assert first.values().keys() != second.values().keys()
        await until(lambda: len(second.values()) == 2)
        done.set()
        await writing
        await until(lambda: second.values() == other.values() == written)
        await joining.__aexit__(None, None, None)
    assert second.opened[-1].restored


async def test_a_fold_is_reopened_after_an_outage_and_its_own_errors_are_raised(log):
    faults = {"b": LogUnavailable("away"), "d": ZeroDivisionError()}

    class Faulty(Collector):
        async def apply(self, entry):
            await super().apply(entry)
            if fault := faults.pop(self.values[-1], None):
                raise fault

    await log.ensure(EVENTS, 1)
    for value in (b"a", b"b", b"c", b"d"):
        await log.append(EVENTS, 0, value)
    folds = Collectors(kind=Faulty)
    with pytest.raises(ZeroDivisionError):
        await log.run(folds.spec)
    assert [fold.values for fold in folds.opened] == [["a", "b"], ["a", "b", "c", "d"]]
    assert all(fold.is_closed for fold in folds.opened)
