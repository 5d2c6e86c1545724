"""One partition's share of a batch, as it is worked through."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from tokentape.schemas.base import Json
from tokentape.schemas.jobs import Tally
from tokentape.schemas.requests import Submit
from tokentape.streams.jobs.plan import Planned


@dataclass(slots=True)
class ShareRun:
    """Its saved state is a few numbers, however many lines it has."""

    taken: int = 0
    """Every position before this was opened by a worker, or failed here."""
    taken_later: set[int] = field(default_factory=set)
    tally: Tally = field(default_factory=Tally)
    is_cut_off: bool = False
    """The batch was halted, and the lines that were open then have their rows."""

    plan: AsyncGenerator[Planned, None] | None = None
    is_read: bool = False
    submitted: set[int] = field(default_factory=set)
    """Positions that no worker has opened yet."""
    open: set[str] = field(default_factory=set)
    generating: set[str] = field(default_factory=set)
    returning: dict[str, Submit] = field(default_factory=dict)
    """Next turns that wait for room in the window."""

    @property
    def in_window(self) -> int:
        return len(self.submitted) + len(self.generating)

    def has_taken(self, position: int) -> bool:
        return position < self.taken or position in self.taken_later

    def take(self, position: int) -> None:
        self.submitted.discard(position)
        if position >= self.taken:
            self.taken_later.add(position)
        while self.taken in self.taken_later:
            self.taken_later.remove(self.taken)
            self.taken += 1

    def rewind(self) -> None:
        """Submit again whatever has not been opened."""
        self.plan, self.is_read = None, False
        self.submitted.clear()

    def dump(self) -> Json:
        return {
            "taken": self.taken,
            "taken_later": list(self.taken_later),
            "tally": self.tally.to_json(),
            "is_cut_off": self.is_cut_off,
        }

    @classmethod
    def load(cls, state: Json) -> "ShareRun":
        tally = Tally.model_validate(state["tally"])
        return cls(state["taken"], set(state["taken_later"]), tally, state["is_cut_off"])
