"""The upstream engine as the worker sees it: many streams, gathered into one step."""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial

from tokentape.models.checkpoint import Checkpoint
from tokentape.models.engine import Progress
from tokentape.models.transcript import Order, Transcript, failure_from
from tokentape.models.turn import Planner, Turn
from tokentape.models.upstream.server import discover
from tokentape.models.upstream.stream import Stream
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import EngineSettings

_BATCH_STREAMS = 256
_MOST_UNREPORTED = 256


class UpstreamEngine:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self._server = discover(checkpoint, settings)
        longest = self._server.context_length or checkpoint.longest_context
        longest = longest or settings.context_length
        if longest is None:
            raise OperatorError("The model's context length is unknown: pass --context-length.")
        context_length = checkpoint.context_length(settings, longest)
        planner = Planner(
            checkpoint, "upstream", context_length, hold_shape=settings.hold_tool_shape
        )
        self.card = planner.card
        self.render = planner.render
        self.plan = planner.plan
        self._vocabulary = checkpoint.vocabulary
        # Only batch work queues here, so that the server's own queue stays short for live work.
        self._batch_slots = asyncio.Semaphore(settings.max_batch or _BATCH_STREAMS)
        self._open: dict[Hashable, tuple[Transcript, asyncio.Task[None]]] = {}
        self._advanced: dict[Hashable, bool] = {}
        """The keys with something to report, and whether their streams are over."""
        self._has_news = asyncio.Event()
        self._collected = asyncio.Event()

    def add(
        self,
        key: Hashable,
        plan: Turn,
        *,
        choice: int,
        logged: Sequence[int],
        tenant: str,
        live: bool,
    ) -> None:
        self.drop(key)
        transcript = Transcript(
            Order(key, plan, choice, list(logged), tenant, live), self._vocabulary
        )
        self._open[key] = transcript, asyncio.create_task(self._generate(transcript))

    def drop(self, key: Hashable) -> int:
        if key not in self._open:
            return 0
        transcript, task = self._open.pop(key)
        task.cancel()
        self._advanced.pop(key, None)
        return transcript.cached_tokens or 0

    async def step(self) -> list[Progress]:
        await self._has_news.wait()
        self._has_news.clear()
        advanced, self._advanced = self._advanced, {}
        reports = []
        for key, is_over in advanced.items():
            transcript, _ = self._open.pop(key) if is_over else self._open[key]
            # An end is held until the stream is over, since the usage comes after it.
            if (is_over or not transcript.end) and (progress := transcript.progress()):
                reports.append(progress)
        self._collected.set()
        return reports

    def cache_use(self) -> float:
        return float("nan")

    async def close(self) -> None:
        tasks = [task for _, task in self._open.values()]
        for key in list(self._open):
            self.drop(key)
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._server.close()

    async def _generate(self, transcript: Transcript) -> None:
        try:
            async with nullcontext() if transcript.live else self._batch_slots:
                report = partial(self._report, transcript)
                await Stream(transcript, self._server, self._vocabulary, report).run()
        except Exception as error:
            transcript.end = failure_from(error)
        self._advanced[transcript.key] = True
        self._has_news.set()

    async def _report(self, transcript: Transcript) -> None:
        self._advanced[transcript.key] = False
        self._has_news.set()
        if transcript.unreported >= _MOST_UNREPORTED:
            self._collected.clear()
            await self._collected.wait()
