"""Claiming a partition, and learning from its tape what the last owner left open."""

import os
import socket
from dataclasses import dataclass, field

from tokentape.schemas.chat import Prompting
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.requests import Close, Submit
from tokentape.schemas.tokens import EVENT, Checkpoint, Claim, Frame, Opened, Resumed, Run, Stopped
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.clock import now_ms
from tokentape.streams.log.base import Log
from tokentape.streams.readers import TapeReader, read_backwards
from tokentape.streams.unreadable import set_aside


@dataclass(slots=True)
class LoggedTokens:
    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Unfinished:
    request: Submit
    prompting: Prompting
    since: Checkpoint
    choices: dict[int, LoggedTokens]
    """Those that have not stopped."""
    attempts: int = 0
    """Workers that resumed it and went away before it had another token."""
    has_gap: bool = False


@dataclass(slots=True)
class Inheritance:
    """What a tape holds for its next owner."""

    at: Checkpoint
    turns: dict[str, Unfinished] = field(default_factory=dict)
    stalls: list[Checkpoint] = field(default_factory=list)
    """Where earlier owners began on the next request, and went away before it was opened."""

    def apply(self, frame: Frame, before: Checkpoint) -> None:
        for entry in frame["entries"]:
            if not isinstance(entry, dict):
                self._extend(entry)
                continue
            match EVENT.validate_python(entry):
                case Opened(request=request, prompting=prompting):
                    self.turns.pop(request.id, None)
                    self.stalls.clear()
                    if prompting:
                        choices = {n: LoggedTokens() for n in range(request.chat.choices)}
                        self.turns[request.id] = Unfinished(request, prompting, before, choices)
                case Stopped() as stopped if turn := self._turn(stopped.id, stopped.turn):
                    turn.choices.pop(stopped.choice, None)
                    if not turn.choices:
                        del self.turns[stopped.id]
                case Close(id=response_id):
                    self.turns.pop(response_id, None)
                case Resumed(id=response_id) if response_id in self.turns:
                    self.turns[response_id].attempts += 1
                case Resumed(opened=False):
                    self.stalls.append(before)

    def _extend(self, run: Run) -> None:
        response_id, number, choice, position, ids, texts, _ = run
        if turn := self._turn(response_id, number):
            logged = turn.choices[choice]
            turn.has_gap |= position != len(logged.ids)
            turn.attempts = 0
            logged.ids += ids
            logged.texts += texts

    def _turn(self, response_id: str, number: int) -> Unfinished | None:
        turn = self.turns.get(response_id)
        return turn if turn and turn.request.turn == number else None


async def take_over(
    log: Log, topics: ModelTopics, partition: int, retention_ms: int
) -> Inheritance:
    """Append a claim, then read the tape up to it. Nothing that others write after it counts."""
    claim = Claim(type="claim", at=now_ms(), worker=f"{socket.gethostname()}:{os.getpid()}")
    offset = await log.append(topics.tokens, partition, encode(claim))
    since = await _last_checkpoint(log, topics, partition, offset)
    if since is None:
        since = Checkpoint(requests=await _first_unexpired(log, topics, partition, retention_ms))
    reader, inheritance = TapeReader(topics.tokens, since), Inheritance(since)
    async for batch in log.read(topics.tokens, partition, since.offset, offset):
        for entry in batch:
            before = reader.at._replace(offset=entry.offset)
            if frame := reader.take(entry):
                with set_aside(topics.tokens, entry):
                    inheritance.apply(frame, before)
    inheritance.at = Checkpoint(offset + 1, offset, reader.at.requests)
    return inheritance


async def _last_checkpoint(
    log: Log, topics: ModelTopics, partition: int, claim: int
) -> Checkpoint | None:
    # Even a void frame will do: its writer names only what it had seen stand on the tape.
    async for entry in read_backwards(log, topics.tokens, partition, claim):
        with set_aside(topics.tokens, entry):
            if (value := decode(entry.value))["type"] == "frame":
                return Checkpoint(*map(int, value["since"]))
    return None


async def _first_unexpired(log: Log, topics: ModelTopics, partition: int, retention_ms: int) -> int:
    """Where to read requests from when the tape has no frame to say.

    Logs expire in segments, so a request can outlast the tape that shows it was answered.
    """
    if (await log.bounds(topics.tokens, partition))[0] == 0:
        return 0
    first, end = await log.bounds(topics.requests, partition)
    async for batch in log.read(topics.requests, partition, first, end):
        for entry in batch:
            with set_aside(topics.requests, entry):
                if decode(entry.value).get("at", 0) > now_ms() - retention_ms:
                    return entry.offset
    return end
