"""Response ids. An id names its model's topics and its partition, so any edge can find it."""

import hashlib
import re
import secrets
from typing import NamedTuple

RESPONSE_ID = re.compile(r"resp_([0-9a-f]{8})([0-9a-f]{3})[0-9a-f]{24}")


class Place(NamedTuple):
    model_key: str
    partition: int


def digest(*parts: str) -> str:
    """A hex digest of the parts, which differs if their boundaries do."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def model_key(model: str) -> str:
    return digest(model)[:8]


def partition_for(*parts: str, partitions: int) -> int:
    return int(digest(*parts)[:8], 16) % partitions


def response_id(place: Place, derived_from: tuple[str, ...] = ()) -> str:
    """A random id, or the same one for the same `derived_from`, such as tenant and key."""
    tail = digest(*derived_from)[:24] if derived_from else secrets.token_hex(12)
    return f"resp_{place.model_key}{place.partition:03x}{tail}"


def place_of(response_id: str) -> Place | None:
    match = RESPONSE_ID.fullmatch(response_id)
    return Place(match[1], int(match[2], 16)) if match else None
