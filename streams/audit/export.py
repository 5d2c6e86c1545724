"""A tenant's chain with its records, as JSON Lines under signed checkpoints."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tokentape.schemas.base import Json
from tokentape.schemas.ledger import EXPORT_VERSION, Checkpoint, Link, chain_start
from tokentape.streams.audit.archive import Archive
from tokentape.streams.audit.keys import name_of
from tokentape.streams.clock import now_ms

CHECKPOINT_EVERY = 1000
SEAL_SECONDS = 3.0
"""How long an export waits for the processor to seal the newest records."""


async def wait_for_seals(archive: Archive, tenant: str) -> None:
    await archive.catch_up()
    # Under steady load something is always unsealed, so wait only for as many as are now.
    length = archive.index.chain_length(tenant) + archive.index.unsealed(tenant)
    with suppress(TimeoutError):
        async with asyncio.timeout(SEAL_SECONDS):
            while archive.index.chain_length(tenant) < length:
                await asyncio.sleep(0.02)


async def export(archive: Archive, tenant: str, key: Ed25519PrivateKey) -> AsyncIterator[bytes]:
    index = archive.index
    chain, n, previous = chain_start(tenant), 0, None
    end, unsealed = index.chain_length(tenant), index.unsealed(tenant)

    def checkpoint(*, final: bool) -> bytes:
        signed = Checkpoint(
            n=n, chain=chain, at=now_ms(), final=final, unsealed=unsealed if final else 0
        )
        return _line(
            {
                "type": "checkpoint",
                **signed.to_json(),
                "after": previous,
                "key": name_of(key.public_key()),
                "signature": key.sign(signed.signed_bytes()).hex(),
            }
        )

    yield _line({"type": "export", "v": EXPORT_VERSION, "tenant": tenant})
    while links := index.links(tenant, n, min(end, n + CHECKPOINT_EVERY)):
        pending = iter(links)
        names = [(link.id, link.first) for link in links]
        async for records in archive.read_in_batches(names):
            lines = []
            for data, link in zip(records, pending, strict=False):
                owner = index.responses.owner(link.id)
                if link.type == "record" and not (data and owner):
                    # It may have been erased just now, and then its marker must be included.
                    end, data = max(end, index.erasure_of(tenant, link.id)), None
                chain, n = link.extend(chain), link.n
                lines.append(_link_line(link, previous, chain, owner, data))
                previous = link.id
            yield b"".join(lines)
        if n < end:
            yield checkpoint(final=False)
    yield checkpoint(final=True)


def _link_line(
    link: Link, previous: str | None, chain: str, owner: tuple[str, str] | None, data: bytes | None
) -> bytes:
    line: Json = {"type": link.type, **link._asdict(), "after": previous, "chain": chain}
    if data and owner:
        line |= {"salt": owner[1], "record": orjson.Fragment(data)}
    return _line(line)


def _line(value: Json) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
