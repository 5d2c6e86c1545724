"""The tool runner as a process."""

import asyncio
import logging
import signal
from contextlib import suppress

from tokentape.schemas.settings import ClientSettings
from tokentape.streams.jobs.runner.runner import ToolRunner
from tokentape.streams.jobs.runner.toolbox import Toolbox

logger = logging.getLogger(__name__)


def run_tools(edge: ClientSettings, label: str, toolbox: Toolbox, capacity: int) -> None:
    """The first SIGINT or SIGTERM drains the runner. A second one stops it at once."""

    async def main() -> None:
        runner = ToolRunner(edge, label, toolbox, capacity)
        task = asyncio.create_task(runner.run())

        def stop() -> None:
            if runner.is_draining or not toolbox.tools:
                task.cancel()
            else:
                logger.info("stopping once the running calls are reported")
                runner.drain()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with suppress(asyncio.CancelledError):
            await task

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    asyncio.run(main())
