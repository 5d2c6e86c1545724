"""The `jobs` topic: batches, tool runners and the calls that wait for them.

A tool loop's own history is in its deltas. The facts here carry it to the edges, and carry what
runners and people answer back to the job runner.
"""

from collections import Counter
from typing import Literal

from tokentape.schemas.base import Json, Value
from tokentape.schemas.facts import Fact
from tokentape.schemas.files import KEPT_MS
from tokentape.schemas.ids import Place
from tokentape.schemas.runners import Outcome, RunnerState, Tool

Endpoint = Literal["/v1/responses", "/v1/chat/completions"]


class Tally(Value):
    completed: int = 0
    failed: int = 0
    usage: dict[str, int] = {}
    """The counts of a `Usage`."""

    @property
    def lines(self) -> int:
        return self.completed + self.failed

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            completed=self.completed + other.completed,
            failed=self.failed + other.failed,
            usage=Counter(self.usage) + Counter(other.usage),
        )


class Share(Value):
    """The lines of a batch that one partition runs."""

    place: Place
    plan: str
    """The id of the file that holds them, in the order to run them."""
    lines: int


class Batch(Fact):
    kind = "batch"
    first_wins = True

    id: str
    tenant: str
    endpoint: Endpoint
    input_file: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_kept_ms: int = KEPT_MS
    reasoning_field: str = "reasoning"
    audit_unstored: bool = False
    """This and `reasoning_field` are the settings of the edge that accepted it."""
    created_at: int
    expires_at: int
    results_from: int
    """None of its rows stands before this offset of `results`."""
    model: str | None = None
    shares: list[Share] = []
    rejects: str | None = None
    """The id of the file with the rows of lines that could not be planned."""
    rejected: int = 0
    fault: Json | None = None
    """Why the file as a whole cannot be run: `code`, `message` and perhaps `line`."""

    @property
    def name(self) -> str:
        return self.id

    @property
    def lines(self) -> int:
        return self.rejected + sum(share.lines for share in self.shares)


class Progress(Fact):
    kind = "progress"

    batch: str
    plan: str
    tally: Tally
    is_final: bool
    """Every line that it started has a row, and it starts no more."""

    @property
    def name(self) -> str:
        return self.plan


class Halt(Fact):
    """A batch is to start no more lines."""

    kind = "halt"
    first_wins = True

    batch: str
    reason: Literal["cancelled", "expired"]
    at: int

    @property
    def name(self) -> str:
        return self.batch


class Finish(Fact):
    kind = "finish"
    first_wins = True

    batch: str
    status: Literal["completed", "failed", "cancelled", "expired"]
    finalizing_at: int
    at: int
    tally: Tally
    output_file: str | None = None
    error_file: str | None = None

    @property
    def name(self) -> str:
        return self.batch


class Offer(Fact):
    """The tools that a label last had. It outlives its runners, so work can wait for them."""

    kind = "offer"

    tenant: str
    label: str
    tools: list[Tool]
    at: int | None = None
    """Renewed daily while a runner is connected. The janitor deletes an offer that is old."""

    @property
    def name(self) -> str:
        return owned(self.tenant, self.label)


class Runner(Fact):
    """Written at each heartbeat. An edge deletes it when they have stopped for a while."""

    kind = "runner"

    tenant: str
    id: str
    label: str
    tools: list[str]
    capacity: int
    state: RunnerState | Literal["away"]

    @property
    def name(self) -> str:
        return owned(self.tenant, self.id)


class CallFact(Fact):
    """A fact that is deleted once its call is settled."""

    call: str
    response: str
    cursor: int
    """A tape offset at which the call was open. An owner that is not yet there leaves it alone."""


class OpenCall(CallFact):
    kind = "call"

    tenant: str
    batch: str | None = None
    custom_id: str | None = None
    label: str
    tool: str
    arguments: str
    state: Literal["approval_requested", "approved", "dispatched", "unknown"]
    note: int
    """The number of the note that brought it to this state."""
    attempt: int
    runner: str | None = None
    reason: str | None = None
    at: int

    @property
    def name(self) -> str:
        return self.call


class Result(CallFact):
    kind = "result"

    attempt: int
    runner: str
    outcome: Outcome
    text: str

    @property
    def name(self) -> str:
        return within(self.call, self.attempt)


class Decision(CallFact):
    """What a person made of a parked call."""

    kind = "decision"
    first_wins = True

    note: int
    """The note that parked it. The call may be parked again later."""
    state: Literal["approved", "denied", "returned", "failed"]
    text: str | None = None
    by: str

    @property
    def name(self) -> str:
        return within(self.call, self.note)


class Verdict(Value):
    """An answer that names its call as the response's deltas do. It becomes a `Decision`."""

    response: str
    call_id: str
    cursor: int
    note: int
    approve: bool
    reason: str | None


def owned(tenant: str, name: str) -> str:
    """Labels and runner ids hold no slash, so no two tenants share one of these."""
    return f"{tenant}/{name}"


def within(call: str, number: int) -> str:
    return f"{call}/{number}"
