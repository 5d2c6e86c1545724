"""Checks an export with nothing but public keys, a line at a time."""

import codecs
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

import orjson
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tokentape.schemas.base import Json
from tokentape.schemas.ledger import EXPORT_VERSION, Checkpoint, Link, chain_start, record_digest

_RECORD_KEY = b',"record":'
_FIELDS = {
    "export": {"type", "v", "tenant"},
    "record": {*Link._fields, "after", "chain", "salt", "record"},
    "erasure": {*Link._fields, "after", "chain"},
    "checkpoint": {"type", *Checkpoint.model_fields, "after", "key", "signature"},
}


class _Broken(Exception):
    """The chain cannot be followed past this line."""


@dataclass(slots=True)
class Summary:
    tenant: str | None = None
    records: int = 0
    erasures: int = 0
    last: Checkpoint | None = None
    """The last checkpoint whose signature held."""


class Verifier:
    def __init__(
        self, keys: Mapping[str, Ed25519PublicKey], extends: Checkpoint | None = None
    ) -> None:
        """With `extends`, the export must begin with the chain that an earlier one ended on."""
        self.summary = Summary()
        self._keys = keys
        self._extends = extends
        self._chain = ""
        self._n = 0
        self._previous: str | None = None

    def faults(self, lines: Iterable[bytes]) -> Iterator[str]:
        """What is wrong with the export. `summary` is complete once this is exhausted."""
        # An erasure can stand any distance from its records, so they meet in a temporary file.
        with closing(sqlite3.connect("")) as self._scratch:
            self._scratch.executescript(
                "CREATE TABLE absent (line, n, id); CREATE TABLE erased (id PRIMARY KEY);"
            )
            try:
                yield from self._read(lines)
            except _Broken as fault:
                yield str(fault)
                return
            for number, n, response_id in self._scratch.execute(
                "SELECT * FROM absent WHERE id NOT IN (SELECT id FROM erased)"
            ):
                yield (
                    f"line {number}: the record of entry {n} ({response_id}) is missing, "
                    "and no erasure marker names it"
                )

    def _read(self, lines: Iterable[bytes]) -> Iterator[str]:
        for number, raw in enumerate(lines, 1):
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                if fault := self._take(number, line, orjson.loads(line)):
                    yield f"line {number}: {fault}"
            except _Broken as fault:
                raise _Broken(f"line {number}: {fault}") from None
            except (ValueError, TypeError, LookupError, AttributeError):
                if self.summary.tenant is None:
                    raise _Broken(f"line {number}: not an export (UTF-8 JSON Lines)") from None
                what = "is damaged" if raw.endswith(b"\n") else "is cut off"
                raise _Broken(f"line {number}, after {self._last_entry()}, {what}") from None
        if self.summary.tenant is None:
            raise _Broken("the file is empty")
        if not self._has_ended():
            raise _Broken(f"the file is cut off after {self._last_entry()}: no final checkpoint")
        if self._extends and self._n < self._extends.n:
            raise _Broken(f"it has {self._n} entries, and the earlier export {self._extends.n}")

    def _take(self, number: int, line: bytes, value: Json) -> str | None:
        fault = None
        if self.summary.tenant is None:
            self._begin(value)
        elif self._has_ended():
            raise _Broken("something follows the final checkpoint")
        elif value["type"] == "checkpoint":
            self._expect(value["n"] + 1, value, "a checkpoint")
            self._check_signature(value)
        else:
            link = Link(*(value[name] for name in Link._fields))
            self._follow(link, value)
            fault = self._check_content(number, line, value, link)
        if added := _addition(line, value):
            what = self._last_entry() if "digest" in value else "it"
            raise _Broken(f"{what} was edited: {added}")
        if (earlier := self._extends) and earlier.n == self._n and earlier.chain != self._chain:
            raise _Broken(f"the history up to {self._last_entry()} is not the earlier export's")
        return fault

    def _begin(self, header: Json) -> None:
        if header["type"] != "export":
            raise _Broken("the export's first line is missing")
        if header["v"] != EXPORT_VERSION:
            raise _Broken(f"it has format {header['v']}, and this release reads {EXPORT_VERSION}")
        self._chain = chain_start(header["tenant"])
        self.summary.tenant = str(header["tenant"])

    def _follow(self, link: Link, value: Json) -> None:
        self._expect(link.n, value, f"entry {link.n} ({link.id})")
        self._chain = link.extend(self._chain)
        if (value["chain"], value["after"]) != (self._chain, self._previous):
            raise _Broken(f"entry {link.n} ({link.id}) was edited: it does not fit the chain")
        self._n, self._previous = link.n, link.id

    def _expect(self, n: int, value: Json, found: str) -> None:
        if n > self._n + 1:
            which = f"entry {n - 1}" if n == self._n + 2 else f"entries {self._n + 1} to {n - 1}"
            raise _Broken(
                f"{which} ({value['after']}) should stand before {found}: removed or reordered"
            )
        if n <= self._n:
            raise _Broken(f"{found} stands after {self._last_entry()}: repeated or reordered")

    def _check_content(self, number: int, line: bytes, value: Json, link: Link) -> str | None:
        if link.type == "erasure":
            self.summary.erasures += 1
            self._scratch.execute("INSERT OR IGNORE INTO erased VALUES (?)", (link.id,))
            return None
        if value.get("record") is None:
            self._scratch.execute("INSERT INTO absent VALUES (?, ?, ?)", (number, link.n, link.id))
            return None
        if any(
            record_digest(value["salt"], data) == link.digest for data in _spellings(line, value)
        ):
            self.summary.records += 1
            return None
        return f"the record of entry {link.n} ({link.id}) was edited: it does not match its seal"

    def _check_signature(self, value: Json) -> None:
        checkpoint = Checkpoint.model_validate(value)
        if (key := self._keys.get(value["key"])) is None:
            raise _Broken(f"the checkpoint is signed by key {value['key']}, which was not given")
        try:
            key.verify(bytes.fromhex(value["signature"]), checkpoint.signed_bytes())
        except InvalidSignature:
            raise _Broken("the checkpoint was edited: its signature does not hold") from None
        if checkpoint.chain != self._chain:
            since = self.summary.last.n if self.summary.last else 0
            raise _Broken(f"entries {since + 1} to {self._n} are not the ones that were signed")
        if value["after"] != self._previous:
            raise _Broken("the checkpoint was edited: it names another entry")
        self.summary.last = checkpoint

    def _has_ended(self) -> bool:
        return bool(self.summary.last and self.summary.last.final)

    def _last_entry(self) -> str:
        return f"entry {self._n} ({self._previous})" if self._n else "the header"


def _addition(line: bytes, value: Json) -> str | None:
    """Text that no hash covers, and that a reader of the file could take for the truth."""
    if unknown := value.keys() - _FIELDS[value["type"]]:
        return f"the field {min(unknown)[:80]!r} was added"
    repeated: list[str] = []

    def note_repeats(members: list[tuple[str, object]]) -> None:
        counts = Counter(name for name, _ in members)
        repeated.extend(name for name, count in counts.items() if count > 1)

    if orjson.dumps(value) != line:  # Of a repeated field, JSON libraries keep only the last.
        json.loads(line, object_pairs_hook=note_repeats)
    return f"the field {repeated[0][:80]!r} stands twice" if repeated else None


def _spellings(line: bytes, value: Json) -> Iterator[bytes]:
    """The record as it stands, which no change of JSON library affects, and then written anew."""
    yield line.partition(_RECORD_KEY)[2][:-1]
    yield orjson.dumps(value["record"])
