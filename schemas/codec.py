"""Log values as versioned JSON."""

from collections.abc import Mapping

import orjson

from tokentape.schemas.base import LOG_VERSION, Json


class Unreadable(ValueError):
    """A log value that is damaged, or was not written by tokentape."""


class NewerVersion(Exception):
    """A log value from a later release. Skipping it would lose data, so its reader stops."""


def encode(value: Mapping[str, object]) -> bytes:
    # orjson writes plain tuples but asks about named ones.
    return orjson.dumps({"v": LOG_VERSION, **value}, default=tuple)


def decode(data: bytes | None) -> Json:
    try:
        value: Json = orjson.loads(data or b"")
        version = value["v"]
        is_newer = version > LOG_VERSION
    except (ValueError, TypeError, KeyError) as error:
        raise Unreadable(f"not a versioned JSON object: {error}") from None
    if is_newer:
        raise NewerVersion(
            f"the log holds format {version} and this release reads up to {LOG_VERSION}: upgrade it"
        )
    return value
