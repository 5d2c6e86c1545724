"""The torch engine as the worker sees it: a generator on a thread of its own."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor

from tokentape.models.engine import Progress
from tokentape.models.local.generator import Generator
from tokentape.models.transcript import Order
from tokentape.models.turn import Planner, Turn


class TorchEngine:
    def __init__(
        self,
        planner: Planner,
        generator: Generator,
        thread: Executor,
        before_step: Callable[[], None],
    ) -> None:
        self.card = planner.card
        self.render = planner.render
        self.plan = planner.plan
        self.cache_use = generator.cache_use
        self._generator = generator
        self._thread = thread
        self._before_step = before_step
        self._changes: dict[Hashable, Order | None] = {}
        self._changed = asyncio.Event()
        self._step: asyncio.Future[list[Progress]] | None = None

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
        self._changes[key] = Order(key, plan, choice, list(logged), tenant, live)
        self._changed.set()

    def drop(self, key: Hashable) -> int:
        self._changes[key] = None
        self._changed.set()
        return self._generator.cached_tokens(key)

    async def step(self) -> list[Progress]:
        if self._step is None:
            if not self._generator.has_work:
                await self._changed.wait()
            self._changed.clear()
            changes, self._changes = self._changes, {}
            loop = asyncio.get_running_loop()
            self._step = loop.run_in_executor(self._thread, self._advance, changes)
        # A caller that is cancelled leaves the step running, and the next call collects it.
        await asyncio.wait([self._step])
        step, self._step = self._step, None
        # A key that was dropped or added again meanwhile no longer means this sequence.
        return [progress for progress in step.result() if progress.key not in self._changes]

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)

    def _advance(self, changes: dict[Hashable, Order | None]) -> list[Progress]:
        for key, order in changes.items():
            if order is None:
                self._generator.drop(key)
            else:
                self._generator.add(order)
        self._before_step()
        return self._generator.step()
