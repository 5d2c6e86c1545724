"""The life of a server process: its event loop, its monitoring port and its signals."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import uvloop

from tokentape.schemas.settings import LogSettings, MonitorSettings
from tokentape.streams.listening import listen
from tokentape.streams.log.base import Log
from tokentape.streams.log.connect import open_log
from tokentape.streams.log_output import configure_logging
from tokentape.streams.monitor import monitoring

logger = logging.getLogger(__name__)

Role = Callable[[Log], Awaitable[None]]


class Process:
    def __init__(self, log: LogSettings, monitor: MonitorSettings) -> None:
        configure_logging(monitor)
        self._log_settings = log
        port = monitor.metrics_port
        self._metrics_listener = listen(monitor.metrics_host, port) if port else None

    def check_log(self) -> None:
        """Fail on a wrong address or a busy folder now, not after minutes of loading a model."""

        async def touch() -> None:
            async with open_log(self._log_settings):
                pass

        uvloop.run(touch())

    def run(self, role: Role) -> None:
        """The first SIGINT or SIGTERM cancels the role, which then drains. A second one exits."""
        # Tokens are many small objects in no cycles, so frequent collections would find nothing.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        try:
            uvloop.run(self._until_signalled(role))
        finally:
            gc.unfreeze()  # Or torch's extensions report, at exit, all that was frozen as leaked.

    async def _until_signalled(self, role: Role) -> None:
        task = asyncio.create_task(self._on_log(role))

        def stop(number: int) -> None:
            if task.cancelling():
                os._exit(128 + number)
            logger.info("stopping")
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with suppress(asyncio.CancelledError):
            await task

    async def _on_log(self, role: Role) -> None:
        async with open_log(self._log_settings) as log, AsyncExitStack() as stack:
            if self._metrics_listener:
                await stack.enter_async_context(monitoring(log, self._metrics_listener))
            await role(log)
