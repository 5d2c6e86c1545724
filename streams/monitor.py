"""`/metrics`, `/health` and `/ready` on a port of their own, for any role."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from tokentape.streams.catalog import is_reachable
from tokentape.streams.log.base import Log


@asynccontextmanager
async def monitoring(log: Log, listener: socket.socket) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if await is_reachable(log):
            return web.Response(text="ready\n")
        return web.Response(status=503, text="the log does not answer\n")

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler())
    app.router.add_get("/health", health)
    app.router.add_get("/ready", ready)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
