"""Owners that should be dead go on acting, from old snapshots and behind the log."""

import asyncio
import random
from contextlib import aclosing

import openai
import orjson
import pytest

from tests.streams.jobs.support import (
    agent_lines,
    check_agent_batch,
    finished,
    open_shop,
    start_batch,
)
from tests.support.scripted import ScriptedEngine
from tests.support.service import service, wait_until
from tokentape.schemas.settings import LogSettings
from tokentape.streams.catalog import registered
from tokentape.streams.jobs import janitor, tracker
from tokentape.streams.jobs.board import FILES, JOBS, RESULTS, Board
from tokentape.streams.jobs.fold import JobFold
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.tasks import task_group


class FaultyLog:
    """Shows the board late, sends late, and fails some writes before or after they land."""

    def __init__(self, log, rng):
        self._log, self._rng = log, rng

    def __getattr__(self, name):
        return getattr(self._log, name)

    async def bounds(self, topic, partition):
        # The fold then believes that it has caught up with the deltas, as a paused one does.
        is_hidden = topic.name.endswith("deltas")
        return (0, 0) if is_hidden else await self._log.bounds(topic, partition)

    async def send(self, *write):
        await asyncio.sleep(self._rng.choice([0] * 20 + [0.03]))
        fate = self._rng.random()
        sent = await self._log.send(*write) if fate > 0.003 else None
        if fate < 0.006:
            raise LogUnavailable("planted")
        return sent

    async def follow(self, topic, starts):
        async with aclosing(self._log.follow(topic, starts)) as batches:
            async for batch in batches:
                await asyncio.sleep(self._rng.random() / 20)
                yield batch


async def haunt(log, rng, lives):
    """One short life after another, each from any snapshot that an earlier one took."""
    [topics], board = await registered(log), Board(FaultyLog(log, rng))
    snapshots = [(0, b"null")]
    async with task_group() as tasks:
        tasks.create_task(board.run())
        while True:
            offset, state = rng.choice(snapshots[-4:])
            fold = await JobFold(board, topics, 0, 16).open(orjson.loads(state))
            lives.append(len(state))
            try:
                _, end = await log.bounds(topics.deltas, 0)
                async for batch in log.read(topics.deltas, 0, offset, end):
                    for entry in batch:
                        await fold.apply(entry)
                        if rng.random() < 0.1:
                            await asyncio.sleep(0.002)
                        if rng.random() < 0.03:
                            snapshots.append(
                                (entry.offset + 1, orjson.dumps(await fold.snapshot()))
                            )
                await asyncio.sleep(0.02)
                await janitor.Janitor(board).round()
            except LogUnavailable:
                pass
            finally:
                await fold.close()


async def standing(log, topic):
    values = {}
    async for batch in log.read(topic, 0, *await log.bounds(topic, 0)):
        values.update((entry.key, entry.value) for entry in batch)
    return {key.decode() for key, value in values.items() if value is not None}


@pytest.mark.parametrize("seed", [1])
def test_stale_owners_repeat_no_call_and_leave_nothing_behind(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("TOKENTAPE_BATCH_WINDOW", "16")
    monkeypatch.setattr(tracker, "PARK_MS", 0)
    engine = ScriptedEngine(step_seconds=0.002, stride=8)
    with (
        service(LogSettings(data=tmp_path / "data"), engine) as server,
        open_shop(server.url, tmp_path) as shop,
    ):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        for _ in range(2):
            shop.start("--concurrency", "4", seconds=0.01)
        lives = []
        ghosts = [
            asyncio.run_coroutine_threadsafe(
                haunt(server.log, random.Random(f"{seed}/{ghost}"), lives), server.loop
            )
            for ghost in range(2)
        ]
        batch = finished(client, start_batch(client, agent_lines(150)), 200)
        for ghost in ghosts:
            assert not ghost.done(), ghost.result()
            ghost.cancel()
        check_agent_batch(client, batch, shop, 150)
        assert len(shop.ledger()) == 3 * 150
        assert len(lives) > 10
        assert 200 < max(lives) < 20_000

        monkeypatch.setattr(janitor, "LINGER_MS", 0)
        monkeypatch.setattr(janitor, "WRITE_MS", 0)
        for file_id in (batch.input_file_id, batch.output_file_id):
            client.files.delete(file_id)

        def is_clean():
            kinds = {key.split("/")[0] for key in server.run(standing(server.log, JOBS))}
            bulk = [server.run(standing(server.log, topic)) for topic in (FILES, RESULTS)]
            return kinds == {"batch", "finish", "offer", "runner"} and not any(bulk)

        wait_until(is_clean, 20, "the janitor")
