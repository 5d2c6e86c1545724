"""Roles that start and stop one by one, in the test's own event loop."""

import asyncio
from contextlib import asynccontextmanager, suppress

import httpx

from tests.streams.edge.wire import PATHS, body, events_in, events_of
from tests.support.scripted import MODEL
from tokentape.schemas.settings import EdgeSettings, WorkerSettings
from tokentape.streams.edge.server import bind, run_edge
from tokentape.streams.processor.role import run_processor
from tokentape.streams.worker.role import run_worker


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        if not task.cancelling():
            task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def worker(log, log_settings, engine):
    return running(run_worker(log, engine, WorkerSettings(), log_settings))


def processor(log):
    return running(run_processor(log))


async def eventually(condition):
    async with asyncio.timeout(40):
        while not (result := await condition()):
            await asyncio.sleep(0.05)
    return result


class EdgeClient(httpx.AsyncClient):
    task: asyncio.Task

    async def serving(self):
        async def is_listed():
            return MODEL in (await self.get("/v1/models")).text

        await eventually(is_listed)

    async def ask(self, text, *, api="responses", headers=None, **fields):
        return await self.post(PATHS[api], json=body(api, text, **fields), headers=headers)

    async def create(self, text, **fields):
        reply = await self.ask(text, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def replay(self, response_id, **query):
        path = f"/v1/responses/{response_id}"
        return events_in(await self.get(path, params={"stream": "true", **query}))

    async def archived(self, response_id):
        async def has_record():
            return (await self.get(f"/v1/audit/responses/{response_id}")).is_success

        await eventually(has_record)


@asynccontextmanager
async def edge(log, data, **settings):
    chosen = EdgeSettings(**{"port": 0, "drain_seconds": 0, **settings})
    with bind(chosen) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            EdgeClient(base_url=url, timeout=60) as client,
            running(run_edge(log, chosen, data, listener)) as client.task,
        ):
            yield client


async def read_events(lines, until=None):
    """Events up to the first of this type, or to the end."""
    taken = []
    async for line in lines:
        taken += events_of([line])
        if taken and taken[-1]["type"] == until:
            break
    return taken
