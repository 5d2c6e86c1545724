"""The fold from tape frames to deltas. It has no clock, randomness or I/O: a replay is exact."""

import logging
from typing import Any

from tokentape.parsers import PARSER_VERSION
from tokentape.schemas.base import Json
from tokentape.schemas.deltas import Delta, Group
from tokentape.schemas.requests import Close, Note, Outcome
from tokentape.schemas.tokens import EVENT, Frame, Opened, Stopped
from tokentape.streams.processor.response import OTHER_PARSER, TOKENS_LOST, Response, failed

logger = logging.getLogger(__name__)

UNPARSABLE = failed("processing_failed", "This response's tokens could not be processed.")


class TapeFold:
    """The open responses of one partition."""

    def __init__(self, state: Json | None = None) -> None:
        self.running: dict[str, Response] = {}
        """Oldest turn first."""
        self.paused: dict[str, Response] = {}
        self._groups: list[Group] = []
        if state:
            version = state["parser_version"]
            self.running = {id: Response.load(one, version) for id, one in state["running"].items()}
            self.paused = {id: Response.load(one, version) for id, one in state["paused"].items()}

    def dump(self) -> Json:
        return {
            "parser_version": PARSER_VERSION,
            "running": {id: response.dump() for id, response in self.running.items()},
            "paused": {id: response.dump() for id, response in self.paused.items()},
        }

    def apply(self, frame: Frame, offset: int) -> list[Group]:
        self._groups, at = [], frame["at"]
        self._end_forgotten(frame["since"].offset, at)
        for entry in frame["entries"]:
            try:
                if type(entry) is dict:
                    self._apply_event(entry, offset, at)
                    continue
                response_id, turn, choice, position, _, texts, logprobs = entry
                if response := self._parsing(response_id, turn, at):
                    deltas = response.extend(choice, position, texts, logprobs, at)
                    self._emit(response_id, response, deltas)
            except Exception as error:
                culprit = _response_id(entry)
                logger.error("%s at tape offset %d: %s", culprit, offset, type(error).__name__)
                if culprit in self.running:
                    self._groups.append(self.abort(culprit, UNPARSABLE, at))
        return self._groups

    def abort(self, response_id: str, outcome: Outcome, at: int) -> Group:
        """End a response whose state cannot be trusted."""
        response = self.running.pop(response_id, None) or self.paused.pop(response_id, Response())
        return (response_id, None, [response.ending(outcome, at)])

    def _apply_event(self, entry: Json, offset: int, at: int) -> None:
        match EVENT.validate_python(entry):
            case Opened(request=request) as opened:
                response = Response() if request.turn == 0 else self.paused.get(request.id)
                is_next = response and response.turn + 1 == request.turn
                if response and is_next and not self._is_open_at(request.id, request.turn):
                    self.paused.pop(request.id, None)
                    self.running[request.id] = response
                    deltas = response.open(opened, entry["request"], offset, at)
                    self._emit(request.id, response, deltas)
            case Stopped() as stopped if response := self._parsing(stopped.id, stopped.turn, at):
                self._emit(stopped.id, response, response.stop(stopped, at))
            case Close() as close if response := self.paused.get(close.id):
                self._emit(
                    close.id, response, [response.ending(close.outcome, at, while_paused=True)]
                )
            case Close() as close if response := self._parsing(close.id, None, at):
                self._emit(close.id, response, response.close(close.outcome, at))
            case Note() as note if response := self.paused.get(note.id):
                if note.number == response.notes:
                    response.notes += 1
                    self._emit(note.id, response, [("note", 0, 0, {**entry, "at": at})])

    def _is_open_at(self, response_id: str, turn: int) -> bool:
        response = self.running.get(response_id) or self.paused.get(response_id)
        return response is not None and response.turn >= turn

    def _parsing(self, response_id: str, turn: int | None, at: int) -> Response | None:
        response = self.running.get(response_id)
        if response is None or (turn != response.turn and turn is not None):
            return None
        if response.is_foreign:
            # Another processor may have published this frame already, which would hide our
            # ending. So it goes into every frame, and readers take the first that they see.
            self._groups.append((response_id, None, [response.ending(OTHER_PARSER, at)]))
            return None
        return response

    def _emit(self, response_id: str, response: Response, deltas: list[Delta]) -> None:
        if not deltas:
            return
        self._groups.append((response_id, response.seq, deltas))
        response.seq += len(deltas)
        last = deltas[-1][0]
        if last == "ended" and not response.is_foreign:
            self.running.pop(response_id, None)
            self.paused.pop(response_id, None)
        elif last == "paused":
            self.paused[response_id] = self.running.pop(response_id)

    def _end_forgotten(self, since: int, at: int) -> None:
        """End what the worker no longer holds open: its ending has expired or was unreadable."""
        while self.running:
            response_id, response = next(iter(self.running.items()))
            if response.opened_at >= since:
                return
            outcome = OTHER_PARSER if response.is_foreign else TOKENS_LOST
            self._groups.append(self.abort(response_id, outcome, at))


def _response_id(entry: Any) -> str:
    try:
        return str(entry.get("request", entry)["id"] if isinstance(entry, dict) else entry[0])
    except (TypeError, LookupError):
        return ""
