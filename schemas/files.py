"""The `files` and `results` topics: bulk data, which `jobs` only points at.

A value of `files` is a raw slice of a file. A value of `results` is a `Row`.
"""

from typing import Literal, TypedDict

from tokentape.schemas.base import Json
from tokentape.schemas.facts import Fact

CHUNK_BYTES = 1 << 20
MAX_FILE_BYTES = 200 << 20
KEPT_MS = 30 * 86_400_000
"""How long files and finished batches are kept, unless the client asks for less."""


class File(Fact):
    kind = "file"

    id: str
    tenant: str
    filename: str
    purpose: Literal["batch", "batch_output", "plan"]
    """A plan is one partition's share of a batch. Clients never see it."""
    size: int
    created_at: int
    expires_at: int
    batch: str | None = None
    """The batch that wrote it."""
    offsets: list[int] | None = None
    """Where its chunks are. None while it is being written, and once it is deleted."""

    @property
    def name(self) -> str:
        return self.id

    @property
    def chunk_keys(self) -> list[bytes]:
        return [f"{self.id}/{start}".encode() for start in range(0, self.size, CHUNK_BYTES)]


class Row(TypedDict):
    """What became of a line. A line may have several, of which one goes in the batch's files."""

    number: int
    usage: dict[str, int]
    result: Json
    """As it stands in the output or error file."""
