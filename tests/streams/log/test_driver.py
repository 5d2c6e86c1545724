"""The snapshot owns the offset, whatever the host delivers."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.streams.log.helpers import EVENTS, Collector, Collectors, held, until
from tokentape.schemas.base import OperatorError
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log import driver as driver_module
from tokentape.streams.log.driver import FoldDriver


class Table(dict):
    load = dict.get

    async def save(self, partition, snapshot):
        self[partition] = snapshot


@pytest.fixture
def log_settings(tmp_path):
    return LogSettings(data=tmp_path)


@asynccontextmanager
async def driving(log, folds, table):
    await log.ensure(EVENTS, 1)
    driver = FoldDriver(log, folds.spec, table)
    await driver.own({0})
    await until(lambda: folds.opened or driver.failure.done())
    try:
        yield driver
    finally:
        await driver.close()


async def write(log, letters):
    for letter in letters:
        await log.append(EVENTS, 0, letter.encode())
    return await held(log, EVENTS)


async def test_repeats_are_skipped_and_gaps_are_read(log):
    folds = Collectors()
    async with driving(log, folds, Table()) as driver:
        a, b, _, _, e, f = await write(log, "abcdef")
        driver.deliver([a, a, b, a, e, b, f, e])
        await until(lambda: folds.values() == {0: list("abcdef")})


async def test_a_dropped_last_entry_is_found(log, monkeypatch):
    monkeypatch.setattr(driver_module, "QUIET_SECONDS", 0.05)
    folds = Collectors()
    async with driving(log, folds, Table()):
        await write(log, "a")
        await until(lambda: folds.values() == {0: ["a"]})


async def test_a_newer_snapshot_is_adopted_in_place_of_reading(log):
    folds, table = Collectors(), Table()
    async with driving(log, folds, table) as driver:
        *_, d = await write(log, "abcd")
        table[0] = encode({"offset": 2, "state": {"values": ["from", "another"]}})
        driver.deliver([d])
        await until(lambda: folds.values() == {0: ["from", "another", "c", "d"]})


async def test_state_is_saved_without_more_input_and_only_if_it_moved(log, monkeypatch):
    monkeypatch.setattr(driver_module, "SNAPSHOT_SECONDS", 0.01)
    table = Table()
    async with driving(log, Collectors(), table) as driver:
        driver.deliver(await write(log, "a"))
        await until(lambda: table)
        assert decode(table.pop(0)) == {"v": 1, "offset": 1, "state": {"values": ["a"]}}
        await asyncio.sleep(0.1)
        assert not table


async def test_a_slow_fold_has_a_bounded_inbox_and_misses_nothing(log, monkeypatch):
    monkeypatch.setattr(driver_module, "INBOX_BYTES", 1000)
    folds = Collectors()
    async with driving(log, folds, Table()) as driver:
        driver.deliver(await write(log, "abcdefghij" * 5))
        assert len(driver._drivers[0]._inbox) < 5
        await until(lambda: folds.values() == {0: list("abcdefghij" * 5)})


async def test_an_oversized_snapshot_is_skipped_with_a_warning(log, monkeypatch, caplog):
    monkeypatch.setattr(driver_module, "MAX_VALUE_BYTES", 60)
    folds, table = Collectors(), Table()
    async with driving(log, folds, table) as driver:
        driver.deliver(await write(log, "abcdefghij"))
        await until(lambda: len(folds.values()[0]) == 10)
    assert not table
    assert "too much to save" in caplog.text


async def test_an_unreadable_snapshot_means_a_start_from_the_beginning(log):
    await log.ensure(EVENTS, 1)
    await write(log, "ab")
    folds = Collectors()
    async with driving(log, folds, Table({0: b"{"})):
        await until(lambda: folds.values() == {0: ["a", "b"]})


async def test_a_snapshot_ahead_of_its_input_is_refused(log):
    table = Table({0: encode({"offset": 5, "state": None})})
    async with driving(log, Collectors(), table) as driver:
        with pytest.raises(OperatorError, match="has lost data"):
            await driver.failure


async def test_a_fold_stopped_inside_an_entry_is_not_saved(log, monkeypatch):
    class Stuck(Collector):
        async def apply(self, entry):
            await super().apply(entry)
            await asyncio.Future()

    monkeypatch.setattr(driver_module, "STOP_SECONDS", 0.01)
    folds, table = Collectors(kind=Stuck), Table()
    async with driving(log, folds, table) as driver:
        driver.deliver(await write(log, "a"))
        await until(lambda: folds.values() == {0: ["a"]})
    assert not table
    assert folds.opened[0].is_closed
