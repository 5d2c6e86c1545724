"""Every model's partitions: following them, finding responses in them, and keeping them tidy."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress

from tokentape.schemas.base import Failure, Refusal
from tokentape.schemas.ids import place_of
from tokentape.schemas.requests import WATCH_SECONDS, Close, Outcome, Watch
from tokentape.schemas.settings import EdgeSettings
from tokentape.schemas.tokens import TICK_SECONDS
from tokentape.streams.audit.archive import Archive
from tokentape.streams.catalog import ModelTopics, discover, registered
from tokentape.streams.edge.errors import not_found
from tokentape.streams.edge.partition import Partition, patience
from tokentape.streams.edge.transcript import Subject, Transcript
from tokentape.streams.log.base import Log, LogUnavailable
from tokentape.streams.tasks import task_group

_SWEEP_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_TICKS_AGO = 1.5 * TICK_SECONDS

NO_WORKER = Failure(
    status=503, code="no_worker", message="No worker and processor are running for this model."
)

Announce = Callable[[Partition, list[Transcript]], None]
"""Told which responses the partition's last frame extended."""


class Hub:
    def __init__(self, log: Log, archive: Archive, settings: EdgeSettings) -> None:
        self._log, self._archive, self._settings = log, archive, settings
        self._models: dict[str, list[Partition]] = {}
        self._new_models: asyncio.Queue[list[Partition]] = asyncio.Queue()
        self._has_catalog = False
        self._began = time.time()
        self.feeds: dict[Subject, set[Announce]] = {}
        archive.on_erased.append(self._forget)

    async def run(self) -> None:
        async with task_group() as tasks:
            tasks.create_task(self._discover())
            tasks.create_task(self._sweep())
            tasks.create_task(self._renew_leases())
            while partitions := await self._new_models.get():
                tasks.create_task(self._follow(partitions))
                for partition in partitions:
                    tasks.create_task(partition.follow_index())

    @property
    def partitions(self) -> Iterator[Partition]:
        return (partition for model in self._models.values() for partition in model)

    @property
    def has_audience(self) -> bool:
        """Whether someone here waits on a response that can be expected to go on."""
        return any(
            transcript.listeners
            for partition in self.partitions
            if self.is_live(partition)
            for transcript in partition.memory.known.values()
        )

    def is_live(self, partition: Partition) -> bool:
        return time.time() - partition.heard < self._settings.worker_timeout_seconds

    async def models(self, *, fresh: bool = False) -> list[list[Partition]]:
        """Each model's partitions. `fresh` asks the log, to be sure that none is missing."""
        if fresh or not self._has_catalog:
            async with patience():
                for topics in await registered(self._log):
                    self._add(topics)
            self._has_catalog = True
        return list(self._models.values())

    async def live_models(self) -> list[str]:
        models = await self.models()
        await _caught_up([partition for model in models for partition in model])
        # A tick from well before this edge began may be from a worker that has since been stopped.
        live = (each for each in self.partitions if self.is_live(each))
        return sorted({each.topics.model for each in live if each.heard > self._began - _TICKS_AGO})

    async def model(self, name: str | None) -> list[Partition]:
        """The model's partitions. With no name, those of the only model that is running."""
        if name is None:
            name = await self._only_model()
        for fresh in (False, True):
            for model in await self.models(fresh=fresh):
                if model[0].topics.model == name:
                    await _caught_up(model)
                    return model
        if not self._models:
            raise Refusal("No worker has started yet.", status=503, code=NO_WORKER.code)
        served = ", ".join(sorted(model[0].topics.model for model in self._models.values()))
        message = f"The model {name[:256]!r} is not served here. These are: {served}."
        raise Refusal(message, status=404, code="model_not_found", param="model")

    async def find(self, tenant: str, response_id: str) -> Transcript:
        """A response that this tenant may retrieve, or a 404."""
        if (place := place_of(response_id)) and place.model_key not in self._models:
            await self.models(fresh=True)
        partition = self._partition(response_id)
        found = partition and await partition.find(response_id)
        if not found or found.request["tenant"] != tenant or not found.is_retrievable:
            raise not_found(response_id)
        return found

    async def cancel(self, transcript: Transcript, reason: str = "requested") -> None:
        if not transcript.ending and (partition := self._partition(transcript.id)):
            outcome = Outcome(status="cancelled", reason=reason)
            await partition.append(Close(id=transcript.id, outcome=outcome))

    async def ready_partitions(self) -> list[Partition]:
        """All partitions, once they and the index reflect what is on the log now."""
        partitions = [partition for model in await self.models() for partition in model]
        async with patience():
            await asyncio.gather(*(partition.sync() for partition in partitions))
            for partition in partitions:
                await partition.ready.wait()
        return partitions

    async def latest(self, tenant: str, conversation: str) -> Transcript | None:
        """The stored response that was last added to a conversation."""
        subject, found = Subject(tenant, "conversation", conversation), []
        for partition in await self.ready_partitions():
            stored = self._archive.stored(tenant, partition.place, conversation=conversation)
            found += [(each.at, each.id) for each in stored]
            found += [
                (held.request["at"], held.id)
                for held in partition.memory.held.values()
                if subject in held.subjects
            ]
        for _, response_id in sorted(set(found), reverse=True):
            partition_of = self._partition(response_id)
            transcript = partition_of and await partition_of.load(response_id)
            if transcript and transcript.request["store"] and not _came_to_nothing(transcript):
                return transcript
        return None

    async def _only_model(self) -> str:
        names = await self.live_models() or [m[0].topics.model for m in self._models.values()]
        if len(names) > 1:
            raise Refusal(f"model: name one of {', '.join(names)}.", param="model")
        return names[0] if names else ""

    def _partition(self, response_id: str) -> Partition | None:
        if (place := place_of(response_id)) is None:
            return None
        model = self._models.get(place.model_key, [])
        return model[place.partition] if place.partition < len(model) else None

    def _forget(self, response_id: str) -> None:
        if partition := self._partition(response_id):
            partition.forget(response_id)

    def _add(self, topics: ModelTopics) -> None:
        if topics.key not in self._models:
            self._models[topics.key] = [
                Partition(self._log, self._archive, topics, number, self._announce)
                for number in range(topics.partitions)
            ]
            self._new_models.put_nowait(self._models[topics.key])

    def _announce(self, partition: Partition, touched: list[Transcript]) -> None:
        if not self.feeds:
            return
        news: dict[Subject, list[Transcript]] = {}
        for transcript in sorted(set(touched), key=lambda transcript: transcript.id):
            for subject in transcript.subjects:
                if subject in self.feeds and not transcript.request["count_only"]:
                    news.setdefault(subject, []).append(transcript)
        for subject, transcripts in news.items():
            for feed in self.feeds[subject]:
                feed(partition, transcripts)

    async def _discover(self) -> None:
        while True:
            with suppress(LogUnavailable):
                async with aclosing(discover(self._log)) as models:
                    async for topics in models:
                        self._add(topics)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, model: list[Partition]) -> None:
        starts: dict[int, int] = {}
        while len(starts) < len(model):
            try:
                starts[len(starts)] = await model[len(starts)].begin()
            except LogUnavailable:
                await asyncio.sleep(_RETRY_SECONDS)
        async with aclosing(self._log.follow(model[0].topics.deltas, starts)) as batches:
            async for batch in batches:
                await model[batch[0].partition].take(batch)

    async def _sweep(self) -> None:
        async with task_group() as cancels:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for partition in self.partitions:
                    partition.release()
                    if partition.caught_up.is_set() and not self.is_live(partition):
                        for transcript in self._give_up(partition):
                            cancels.create_task(self._cancel_quietly(transcript))

    def _give_up(self, partition: Partition) -> Iterator[Transcript]:
        """Answer the clients that wait on a silent partition. Yields what is to be cancelled."""
        is_stalled = time.time() - partition.heard > self._settings.stall_seconds
        for transcript in self._attended(partition):
            if is_stalled or not transcript.deltas:
                transcript.interrupt(NO_WORKER)
                # A retry with the same key will want it. Any other retry is a new request.
                if not transcript.deltas and "absent_before" not in transcript.request:
                    yield transcript

    async def _cancel_quietly(self, transcript: Transcript) -> None:
        with suppress(Refusal, LogUnavailable):  # Then its lease runs out instead.
            await self.cancel(transcript, "abandoned")

    def _attended(self, partition: Partition) -> list[Transcript]:
        """The unfinished foreground responses that have a subscriber here."""
        return [
            transcript
            for transcript in partition.memory.known.values()
            if not (transcript.ending or transcript.request["background"])
            and (transcript.listeners or transcript.subjects[0] in self.feeds)
        ]

    async def _renew_leases(self) -> None:
        async def renew(partition: Partition) -> None:
            # Even if the partition is silent: that may be the processor's fault alone.
            if attended := self._attended(partition):
                with suppress(Refusal, LogUnavailable):
                    await partition.append(Watch(ids=[transcript.id for transcript in attended]))

        while True:
            await asyncio.gather(asyncio.sleep(WATCH_SECONDS), *map(renew, self.partitions))


async def _caught_up(partitions: list[Partition]) -> None:
    for partition in partitions:
        if not partition.caught_up.is_set():
            async with patience():
                await partition.caught_up.wait()


def _came_to_nothing(transcript: Transcript) -> bool:
    return bool(transcript.ending and transcript.ending["status"] in ("failed", "cancelled"))
