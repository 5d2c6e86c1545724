"""The life of a server process: its event loop, its log output and its signals."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvloop

from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import Log
from tokentape.streams.log.connect import open_log

logger = logging.getLogger(__name__)


def configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tokentape").setLevel(logging.INFO)


def check_log(settings: LogSettings) -> None:
    """Fail on a wrong address or a busy folder now, not after minutes of loading a model."""

    async def touch() -> None:
        async with open_log(settings):
            pass

    uvloop.run(touch())


def run_until_signalled(settings: LogSettings, role: Callable[[Log], Awaitable[None]]) -> None:
    """The first SIGINT or SIGTERM cancels the role, which then drains. A second one exits."""

    async def on_log() -> None:
        async with open_log(settings) as log:
            await role(log)

    async def main() -> None:
        task = asyncio.create_task(on_log())

        def stop(number: int) -> None:
            if task.cancelling():
                os._exit(128 + number)
            logger.info("stopping")
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with suppress(asyncio.CancelledError):
            await task

    # Tokens are many small objects in no cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    uvloop.run(main())
