"""Worker and processor on the test's own event loop, driven through the log with no edge."""

import asyncio
from contextlib import aclosing, asynccontextmanager, suppress

from tests.support.scripted import MODEL
from tokentape.schemas.chat import Chat, Message, Sampling
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.ids import Place, place_of, response_id
from tokentape.schemas.records import PieceKey
from tokentape.schemas.requests import Submit
from tokentape.schemas.settings import WorkerSettings
from tokentape.streams.catalog import register
from tokentape.streams.clock import now_ms
from tokentape.streams.processor.role import run_processor
from tokentape.streams.readers import DeltaReader
from tokentape.streams.worker.role import run_worker


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@asynccontextmanager
async def running(coroutine):
    """Run a role beside the body. If the role fails, so does the body."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(coroutine)
        try:
            yield task
        finally:
            task.cancel()


def text_of(deltas, kind):
    return "".join(value for other, _, _, value in deltas if other == kind)


class Spine:
    def __init__(self, log, log_settings, topics):
        self.log, self.log_settings, self.topics = log, log_settings, topics

    @classmethod
    async def on(cls, log, log_settings, model=MODEL):
        return cls(log, log_settings, await register(log, model, log_settings.partitions))

    def worker(self, engine, **settings):
        return running(run_worker(self.log, engine, WorkerSettings(**settings), self.log_settings))

    def processor(self):
        return running(run_processor(self.log))

    def request(self, content, *, partition=0, chat=(), sampling=(), **fields):
        messages = [Message(role="user", content=content)]
        defaults = {
            "id": response_id(Place(self.topics.key, partition)),
            "at": now_ms(),
            "tenant": "default",
            "model": self.topics.model,
            "api": "responses",
            "salt": "00" * 16,
            "chat": Chat(
                **{"messages": messages, **dict(chat)}, sampling=Sampling(seed=0, **dict(sampling))
            ),
        }
        return Submit(**defaults | fields)

    async def send(self, request):
        key = request.key if isinstance(request, Submit) else None
        partition = place_of(request.id).partition
        await self.log.append(self.topics.requests, partition, encode(request.to_json()), key)
        return request

    async def submit(self, content, **options):
        return await self.send(self.request(content, **options))

    async def deltas(self, request, until=lambda deltas: deltas[-1][0] == "ended"):
        """A response's deltas from its first, checking their numbers."""
        reader, deltas = DeltaReader(self.topics.deltas), []
        starts = {place_of(request.id).partition: 0}
        async with asyncio.timeout(60), aclosing(self.log.follow(reader.topic, starts)) as batches:
            async for batch in batches:
                for frame in filter(None, map(reader.take, batch)):
                    for id, seq, group in frame["groups"]:
                        if id == request.id:
                            assert seq in (None, len(deltas))
                            deltas += group
                            if until(deltas):
                                return deltas
        raise AssertionError("the log ended")

    async def records(self, request):
        """A response's records, once the final one is there."""
        pieces, records = {}, {}
        starts = {place_of(request.id).partition: 0}
        batches = self.log.follow(self.topics.records, starts)
        async with asyncio.timeout(60), aclosing(batches):
            async for batch in batches:
                for entry in batch:
                    key = PieceKey.decode(entry.key)
                    if key.id == request.id:
                        pieces[key] = entry.value
                        with suppress(KeyError):
                            parts = (pieces[key._replace(piece=n)] for n in range(key.pieces))
                            records[key.first] = decode(b"".join(parts))
                if any(record["final"] for record in records.values()):
                    return [records[first] for first in sorted(records)]
        raise AssertionError("the log ended")
