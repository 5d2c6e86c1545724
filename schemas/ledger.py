"""The `ledger` topic, and the export that proves it.

The topic has one partition and holds no content. A tenant's chain is that tenant's seals and
erasures in the log's order, less repeats. Writers never name a predecessor, so a stale one can
repeat an entry but cannot fork the chain, and every edge derives the same links.
"""

import hashlib
import hmac
from typing import Annotated, Literal, NamedTuple

import orjson
from pydantic import Field, TypeAdapter

from tokentape.schemas.base import Value

EXPORT_VERSION = 1


class Seal(Value):
    """A record was written."""

    type: Literal["seal"] = "seal"
    tenant: str
    id: str
    first: int
    at: int
    """When its response was accepted."""
    digest: str


class Erasure(Value):
    """A response's records are to go, those not yet written included."""

    type: Literal["erasure"] = "erasure"
    tenant: str
    id: str
    at: int


class Signer(Value):
    """An edge signs exports with this key."""

    type: Literal["signer"] = "signer"
    key: str = Field(pattern=r"^[0-9a-f]{64}$")


LedgerEntry = Seal | Erasure | Signer
LEDGER_ENTRY: TypeAdapter[LedgerEntry] = TypeAdapter(
    Annotated[LedgerEntry, Field(discriminator="type")]
)


class Link(NamedTuple):
    """One step of a tenant's chain. An erasure has no `first` and no `digest`."""

    n: int
    """Counts the tenant's links from 1."""
    type: Literal["record", "erasure"]
    id: str
    at: int
    first: int | None
    digest: str | None

    def extend(self, chain: str) -> str:
        """The chain's hash after this link, given the one before it."""
        return hashlib.sha256(orjson.dumps([chain, *self])).hexdigest()


def record_digest(salt: str, record: bytes) -> str:
    """The salt is erased with the record, so the digest cannot confirm a guess at its content."""
    return hmac.digest(salt.encode(), record, "sha256").hex()


def chain_start(tenant: str) -> str:
    return hashlib.sha256(orjson.dumps(["tokentape chain", EXPORT_VERSION, tenant])).hexdigest()


class Checkpoint(Value):
    """What an edge signs: the chain's hash after `n` links."""

    n: int
    chain: str
    at: int
    final: bool
    """Set on the last line of an export, so that a file cut at a checkpoint does not pass."""
    unsealed: int
    """Records that the edge knew of, and that were not in the ledger yet."""

    def signed_bytes(self) -> bytes:
        fields = [self.n, self.chain, self.at, self.final, self.unsealed]
        return orjson.dumps(["tokentape checkpoint", EXPORT_VERSION, *fields])
