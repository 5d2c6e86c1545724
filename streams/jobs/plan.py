"""From an input file to a plan for each partition, with lines that start alike side by side.

A plan is a file. Its first line holds the tools on offer when the batch was made, so that a line
means the same to whoever runs it, whenever. Each other line is `NUMBER JSON`.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import orjson

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.files import KEPT_MS
from tokentape.schemas.ids import Place
from tokentape.schemas.jobs import Batch, Offer, Share, owned
from tokentape.schemas.requests import BatchLine
from tokentape.streams.catalog import ModelTopics, registered
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.files import read_chunks, read_lines, store
from tokentape.streams.jobs.hosting import is_mcp
from tokentape.streams.jobs.lines import BadFile, InputFile, Line
from tokentape.streams.jobs.rows import failure_row

RUN_LINES = 16
"""Neighbours that go to one partition. Longer runs would leave the partitions uneven work."""
_SORTED_MESSAGES = 4
_PREFIX_LENGTHS = (256, 1024, 4096, 16384, 65536)


class Planned(NamedTuple):
    line: BatchLine
    body: Json
    offers: Mapping[str, Offer]


def prefix_key(body: Json) -> bytes:
    """Sorts beside the keys of requests whose prompts start alike, and stays short."""
    said = body.get("messages") or body.get("input")
    messages = said[:_SORTED_MESSAGES] if isinstance(said, list) else [said]
    marks = []
    for part in (body.get("tools"), body.get("instructions"), *messages):
        try:
            text = memoryview(orjson.dumps(part))
        except orjson.JSONEncodeError:  # Nested too deeply, as its own row will say.
            break
        marks += [zlib.crc32(text[:length]) for length in _PREFIX_LENGTHS if length < len(text)]
        marks.append(zlib.crc32(text))
    return b"".join(mark.to_bytes(4) for mark in marks)


@dataclass(slots=True)
class Sorter:
    """Keeps the lines on disk, and in memory only what orders them."""

    batch: Batch
    models: Mapping[str, ModelTopics]
    spool: IO[bytes]
    rejects: IO[bytes]
    labels: set[str]
    entries: defaultdict[str, list[bytes]]
    """By model: each line's prefix key, then where it is in the spool."""
    rejected: int = 0

    def take_all(self, source: IO[bytes]) -> None:
        for line in InputFile(source, self.batch.endpoint):
            if failure := line.failure or self._unserved(line.body["model"]):
                row = failure_row(self.batch.id, line.number, line.custom_id, failure)
                self.rejects.write(encode(row) + b"\n")
                self.rejected += 1
            else:
                self._take(line)

    def shares(self) -> Iterator[tuple[Place, list[bytes]]]:
        for model, entries in self.entries.items():
            entries.sort()
            topics = self.models[model]
            run = max(1, min(RUN_LINES, len(entries) // (4 * topics.partitions)))
            dealt = defaultdict(list)
            for index, entry in enumerate(entries):
                dealt[index // run % topics.partitions].append(entry)
            for partition, share in dealt.items():
                yield Place(topics.key, partition), share

    def copy(self, share: list[bytes], plan: IO[bytes]) -> None:
        for entry in share:
            self.spool.seek(int.from_bytes(entry[-5:]))
            plan.write(self.spool.readline())

    def _take(self, line: Line) -> None:
        tools = line.body.get("tools")
        for tool in tools if isinstance(tools, list) else ():
            if is_mcp(tool) and isinstance(label := tool.get("server_label"), str):
                self.labels.add(label)
        entry = prefix_key(line.body) + self.spool.tell().to_bytes(5)
        self.entries[line.body["model"]].append(entry)
        self.spool.write(f"{line.number} {line.text}\n".encode())

    def _unserved(self, model: str) -> Failure | None:
        if model in self.models:
            return None
        message = f"The model '{model[:200]}' is not served. Served: {', '.join(self.models)}."
        return Failure(status=404, code="model_not_found", message=message, param="body.model")


async def plan(board: Board, batch: Batch) -> Batch:
    """Store the batch's plans, and return it with its shares or its fault filled in."""
    models = {topics.model: topics for topics in await registered(board.log)}

    async def keep(content: IO[bytes]) -> str:
        file = await store(
            board,
            content,
            tenant=batch.tenant,
            filename=f"{batch.id}_plan",
            purpose="plan",
            kept_ms=KEPT_MS,
            batch=batch.id,
        )
        return file.id

    with ExitStack() as stack:
        source, spool, rejects = (stack.enter_context(TemporaryFile()) for _ in range(3))
        async for chunk in read_chunks(board, batch.input_file):
            source.write(chunk)
        sorter = Sorter(batch, models, spool, rejects, set(), defaultdict(list))
        try:
            await asyncio.to_thread(sorter.take_all, source)
        except BadFile as error:
            return batch.model_copy(update={"fault": error.fault})
        offers = [board.offers.get(owned(batch.tenant, label)) for label in sorter.labels]
        header = encode({"offers": [offer.to_json() for offer in offers if offer]}) + b"\n"
        shares = []
        for place, entries in sorter.shares():
            with TemporaryFile() as content:
                content.write(header)
                await asyncio.to_thread(sorter.copy, entries, content)
                shares.append(Share(place=place, plan=await keep(content), lines=len(entries)))
        changes = {
            "model": next(iter(sorter.entries)) if len(sorter.entries) == 1 else None,
            "shares": shares,
            "rejects": await keep(rejects) if sorter.rejected else None,
            "rejected": sorter.rejected,
        }
    return batch.model_copy(update=changes)


async def read_plan(board: Board, file_id: str, start: int = 0) -> AsyncGenerator[Planned, None]:
    async with aclosing(read_lines(board, file_id)) as texts:
        pinned = map(Offer.model_validate, decode(await anext(texts))["offers"])
        offers = {offer.label: offer for offer in pinned}
        position = 0
        async for text in texts:
            if position >= start:
                number, _, data = text.partition(b" ")
                request = orjson.loads(data)
                line = BatchLine(
                    custom_id=request["custom_id"], number=int(number), position=position
                )
                yield Planned(line, request["body"], offers)
            position += 1
