"""The `records` topic: responses as they were asked, generated and told, kept until erased.

An ordinary response has one record. A tool loop has one for each turn and each note, so that a
parked job holds nothing back; together, in order of `first`, they hold all its deltas.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypedDict

from tokentape.schemas.base import Json
from tokentape.schemas.deltas import Delta

PIECE_BYTES = 4 << 20


class Generation(TypedDict):
    """The raw output of one choice."""

    ids: list[int]
    texts: list[str]
    reason: Literal["stop", "length"] | None
    """None if the response was closed first."""
    stop_token: int | None


class Record(TypedDict):
    id: str
    first: int
    """The number of the first delta."""
    final: bool
    """Whether the last delta is `ended`."""
    deltas: list[Delta]
    """As sent. A turn's begin with `opened`, which holds the request."""
    offsets: list[int]
    """For each delta, the `end` of its frame. Subscriptions to many responses resume by these."""
    prompting: Json | None
    """The turn's `Prompting`, if it generated."""
    generations: list[Generation]
    takeovers: list[int]
    """When other workers resumed the turn."""


class PieceKey(NamedTuple):
    """The log key of one slice of a record's JSON. Most records are a single piece."""

    id: str
    first: int
    piece: int
    pieces: int

    def encode(self) -> bytes:
        return "/".join(map(str, self)).encode()

    @classmethod
    def decode(cls, key: bytes) -> "PieceKey":
        response_id, first, piece, pieces = key.decode().split("/")
        return cls(response_id, int(first), int(piece), int(pieces))


def split(record: Record, data: bytes) -> Iterator[tuple[PieceKey, bytes]]:
    """Cut an encoded record into values that fit the log. Joined in order, they are `data`."""
    starts = range(0, len(data), PIECE_BYTES)
    for piece, start in enumerate(starts):
        key = PieceKey(record["id"], record["first"], piece, len(starts))
        yield key, data[start : start + PIECE_BYTES]
