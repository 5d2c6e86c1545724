import asyncio
import random
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from tests.streams.log.helpers import EVENTS, STATES, held, until
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.log.connect import open_log

WRITER = """
import asyncio, itertools, sys
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import Topic
from tokentape.streams.log.connect import open_log

async def main():
    topic = Topic("events", "retention")
    async with open_log(LogSettings(data=sys.argv[1])) as log:
        await log.ensure(topic, 1)
        for number in itertools.count((await log.bounds(topic, 0))[1]):
            print(await log.append(topic, 0, b"%d." % number * 900), flush=True)
asyncio.run(main())
"""


@pytest.fixture
def settings(tmp_path):
    return LogSettings(data=tmp_path / "data")


async def test_acknowledged_writes_survive_kill_9_and_the_lock_does_not(settings):
    for _ in range(2):
        command = [sys.executable, "-c", WRITER, settings.data]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            lines = [writer.stdout.readline() for _ in range(300)]
            with pytest.raises(OperatorError, match="another tokentape server is using"):
                async with open_log(settings):
                    pass
            writer.kill()
            acknowledged = int([*lines, *writer.stdout][-1])
        async with open_log(settings) as log:
            values = [entry.value for entry in await held(log, EVENTS)]
        assert len(values) > acknowledged
        assert values == [b"%d." % number * 900 for number in range(len(values))]


async def test_only_the_owner_can_read_the_files(settings):
    async with open_log(settings) as log:
        await log.ensure(EVENTS, 1)
        paths = [settings.data, *settings.data.iterdir()]
        assert len(paths) == 5
        assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths] == [0] * 5


@pytest.mark.parametrize("seed", range(3))
async def test_deleted_and_replaced_values_leave_the_files(settings, seed):
    rng = random.Random(seed)
    current, gone = {}, []
    async with open_log(settings.model_copy(update={"compaction_hours": 0.1 / 3600})) as log:
        await log.ensure(STATES, 2)

        async def is_compacted():
            entries = await held(log, STATES, 0) + await held(log, STATES, 1)
            return sum(entry.value is not None for entry in entries) == len(current)

        for _ in range(8):
            for _ in range(400):
                number = rng.randrange(600)
                if number in current:
                    gone.append(current.pop(number))
                value = None
                if rng.random() < 0.7:
                    current[number] = rng.randbytes(12).hex().encode()
                    value = current[number] * rng.choice([1, 3, 10, 30, 100, 400])
                await log.send(STATES, number % 2, value, b"%d" % number)
            await asyncio.sleep(0)
            await until(is_compacted)
        journal = settings.data / "tokentape.log.sqlite-wal"
        await until(lambda: journal.stat().st_size == 0)
        on_disk = b"".join(path.read_bytes() for path in settings.data.iterdir())
    assert sum(secret in on_disk for secret in current.values()) > 0.9 * len(current)
    assert [secret for secret in gone if secret in on_disk] == []


async def test_a_full_disk_fails_writes_and_then_they_resume(settings):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    async with open_log(settings) as log:
        await log.ensure(EVENTS, 1)
        written = 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, limits[1]))
        try:
            with pytest.raises(LogUnavailable):
                while True:
                    written = await log.append(EVENTS, 0, bytes(8 << 20)) + 1
            assert await log.bounds(EVENTS, 0) == (0, written)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert await log.append(EVENTS, 0, b"again") == written
        assert [entry.offset for entry in await held(log, EVENTS)] == list(range(written + 1))


async def test_files_that_cannot_be_used_are_named(settings):
    async def refusal(settings):
        with pytest.raises(OperatorError) as caught:
            async with open_log(settings):
                pass
        return str(caught.value)

    async with open_log(settings):
        pass
    path = settings.data / "tokentape.log.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in await refusal(settings)
    path.write_bytes(b"not a database" * 100)
    assert f"cannot open the log at {path}" in await refusal(settings)
    assert "cannot open the log" in await refusal(LogSettings(data=path / "below"))
