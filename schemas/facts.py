"""What the values of the `jobs` topic have in common."""

from abc import abstractmethod
from typing import ClassVar

from tokentape.schemas.base import Value


class Fact(Value):
    """The state of one thing, under the key `kind/name`. It stands until replaced or deleted."""

    kind: ClassVar[str]
    first_wins: ClassVar[bool] = False
    """If so it is never replaced. Each rival gets a key of its own, or compaction would keep the
    last one."""

    @property
    @abstractmethod
    def name(self) -> str: ...
