"""What the worker needs from an engine. An engine knows nothing of logs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.chat import Chat, ModelCard, Prompting

Plan = TypeVar("Plan")


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length"]
    stop_token: int | None = None
    """The token that ended generation. It is not among the reported ids."""
    cached_tokens: int = 0


class Progress(NamedTuple):
    """What one step added to one sequence."""

    key: Hashable
    ids: list[int]
    texts: list[str]
    """One per id, special tokens spelled out; "" for a token that ends inside a character."""
    logprobs: list[Json] | None = None
    """One per id if asked for, each in the shape of an entry of Chat's `logprobs.content`."""
    end: Finish | Failure | None = None


class Engine(Protocol[Plan]):
    """`render` and `plan` block and run in threads; the rest runs on the event loop."""

    card: ModelCard

    def render(self, chat: Chat) -> Prompting:
        """Render and tokenise the prompt and settle the sampling, or raise `Refusal`."""

    def plan(self, chat: Chat, prompting: Prompting) -> Plan:
        """Check that the turn fits and compile its grammar, or raise `Refusal`.

        The prompting may come from another worker. One plan serves all of a turn's choices.
        """

    def add(
        self,
        key: Hashable,
        plan: Plan,
        *,
        choice: int,
        logged: Sequence[int],
        tenant: str,
        live: bool,
    ) -> None:
        """Queue a sequence that goes on after the `logged` tokens. Live ones go before the rest."""

    def drop(self, key: Hashable) -> int:
        """Stop a sequence if it is still there. A step under way may report it once more.

        Returns how many of its prompt's tokens were found cached, as its `Finish` would have.
        """

    async def step(self) -> list[Progress]:
        """Wait until there is work, then do one step of it. May return nothing, as in prefill.

        Generation advances only while this is called, which is the worker's back-pressure.
        """

    def cache_use(self) -> float:
        """The share of the KV cache that running sequences hold, or NaN if it is not ours."""

    async def close(self) -> None: ...
