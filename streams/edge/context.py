"""What the routes of one edge share. Other parts of the service extend the edge through it."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute

from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.jobs import Verdict
from tokentape.schemas.requests import Submit
from tokentape.schemas.settings import EdgeSettings
from tokentape.streams.audit.archive import Archive
from tokentape.streams.edge.access import Keys
from tokentape.streams.edge.hub import Hub
from tokentape.streams.log.base import Log


def _no_tools(*_: object) -> NoReturn:
    raise Refusal("This edge runs no tool loops.", param="tools")


@dataclass(slots=True)
class Edge:
    log: Log
    settings: EdgeSettings
    data: Path
    keys: Keys
    archive: Archive
    hub: Hub
    routes: list[BaseRoute] = field(default_factory=list)
    public: list[str] = field(default_factory=list)
    """Paths that need no key, nor does anything below them."""
    tasks: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    """Run for as long as the edge does. If one fails, the edge stops."""
    host_tools: Callable[[str, Json, Submit], Submit] = _no_tools
    """Given the tenant and a body that has `mcp` tools, makes the submit a tool loop."""
    decide_calls: Callable[[str, list[Verdict]], Awaitable[None]] = _no_tools
    """Logs a tenant's answers to requests for approval. Raises `Refusal` if others came first."""


def edge_of(connection: HTTPConnection) -> Edge:
    edge: Edge = connection.scope["app"]
    return edge
