"""The parts of a snapshot that never change, deflated, since every snapshot repeats them."""

import base64
import zlib
from functools import lru_cache

import orjson

from tokentape.parsers.catalog import load_format
from tokentape.parsers.format import Format


def pack(json: bytes) -> str:
    return base64.b64encode(zlib.compress(json)).decode()


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


@lru_cache(maxsize=64)
def pack_format(format: Format) -> str:
    return pack(format.serialized)


@lru_cache(maxsize=64)
def unpack_format(packed: str) -> Format:
    return load_format(orjson.loads(unpack(packed)))
