"""Turning a submit into the `Opened` that goes on the tape. This blocks, so it runs in a thread."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from tokentape.models.engine import Engine
from tokentape.schemas.base import Failure, Refusal
from tokentape.schemas.chat import Chat, Prompting
from tokentape.schemas.requests import Request, Submit
from tokentape.schemas.tokens import Opened
from tokentape.streams.log.base import MAX_VALUE_BYTES
from tokentape.streams.worker.tape_writer import FULL_FRAME_BYTES, encode_event

logger = logging.getLogger(__name__)

MAX_OPENED_BYTES = MAX_VALUE_BYTES - 3 * FULL_FRAME_BYTES
LOOK_AHEAD = 32
TRIP_SECONDS = 0.005
"""After this long the thread hands back what it has, since the engine may be waiting for work."""


class Admission(NamedTuple):
    opened: bytes
    prompting: Prompting | None = None
    """None if there is nothing to generate."""
    plan: Any = None


class Admitter:
    """A trip to a thread can cost more than what is done there, so batch lines share one."""

    def __init__(self, engine: Engine[Any]) -> None:
        self._engine = engine
        self._ahead: list[Submit] = []
        self._ready: list[tuple[Submit, Admission]] = []

    def expect(self, requests: Iterable[Request | None]) -> None:
        """The requests that come next, in order. Not all of them need be admitted."""
        self._ahead = [each for each in requests if isinstance(each, Submit) and each.batch]
        self._ready = []

    async def admit(self, request: Submit) -> Admission:
        for prepared, admission in self._ready:
            if prepared is request:
                return admission
        for position, expected in enumerate(self._ahead):
            if expected is request:
                self._ready = await asyncio.to_thread(self._admit_some, self._ahead[position:])
                return self._ready[0][1]
        return await asyncio.to_thread(_admit, self._engine, request)

    def _admit_some(self, requests: list[Submit]) -> list[tuple[Submit, Admission]]:
        ready, deadline = [], time.monotonic() + TRIP_SECONDS
        for request in requests:
            ready.append((request, _admit(self._engine, request)))
            if time.monotonic() > deadline:
                break
        return ready


def _admit(engine: Engine[Any], request: Submit) -> Admission:
    try:
        prompting = engine.render(request.chat)
        opened = Opened(request=request, prompt_tokens=len(prompting.prompt_ids))
        if request.count_only:
            return Admission(_encode_within_limit(opened))
        plan = engine.plan(request.chat, prompting)
        opened = opened.model_copy(update={"prompting": prompting})
        return Admission(_encode_within_limit(opened), prompting, plan)
    except Exception as error:
        return refuse(request, failure_of(error, request.id))


def refuse(request: Submit, failure: Failure) -> Admission:
    try:
        return Admission(_encode_within_limit(Opened(request=request, refusal=failure)))
    except Refusal:
        emptied = Chat(messages=[], sampling=request.chat.sampling.model_copy(update={"stop": []}))
        request = request.model_copy(update={"chat": emptied, "echo": {}})
        return Admission(encode_event(Opened(request=request, refusal=failure)))


def failure_of(error: Exception, response_id: str) -> Failure:
    if isinstance(error, Refusal):
        return error.failure
    logger.error("could not prepare %s", response_id, exc_info=error)
    return Failure(status=500, code="server_error", message="The worker could not prepare this.")


def _encode_within_limit(opened: Opened) -> bytes:
    if len(data := encode_event(opened)) > MAX_OPENED_BYTES:
        raise Refusal(
            f"The request and its prompt take {len(data)} bytes; the limit is {MAX_OPENED_BYTES}.",
            status=413,
            code="request_too_large",
        )
    return data
