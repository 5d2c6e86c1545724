"""Deltas as each API tells them. Pure: streaming, replies, replay and batch all come here."""

from collections.abc import Sequence
from typing import Literal

from tokentape.schemas.base import Json
from tokentape.schemas.deltas import Delta
from tokentape.schemas.requests import Api
from tokentape.streams.edge.render.base import Renderer
from tokentape.streams.edge.render.chat import ChatRenderer
from tokentape.streams.edge.render.messages import MessagesRenderer
from tokentape.streams.edge.render.neutral import NeutralRenderer
from tokentape.streams.edge.render.responses import ResponsesRenderer

Dialect = Api | Literal["deltas"]

RENDERERS: dict[Dialect, type[Renderer]] = {
    "chat": ChatRenderer,
    "responses": ResponsesRenderer,
    "messages": MessagesRenderer,
    "deltas": NeutralRenderer,
}


def render(deltas: Sequence[Delta], dialect: Dialect | None = None) -> Renderer:
    """Render a response from its first delta on, by default in the API that asked for it."""
    request = deltas[0][3]["request"]
    renderer = RENDERERS[dialect or request["api"]](request)
    renderer.feed(deltas)
    return renderer


def reply(deltas: Sequence[Delta]) -> Json:
    """The body that answers the request. Raises `Refusal` where its API answers with an error."""
    return render(deltas).reply()
