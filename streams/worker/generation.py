"""The turns that one partition has in the engine, and what their progress puts on the tape."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from tokentape.models.engine import Engine, Finish, Progress
from tokentape.parsers import Parser
from tokentape.schemas.base import Failure
from tokentape.schemas.chat import Prompting
from tokentape.schemas.requests import Close, Outcome, Submit
from tokentape.schemas.tokens import Stopped
from tokentape.streams.clock import seconds_since
from tokentape.streams.metrics import FIRST_TOKEN, TOKENS
from tokentape.streams.turns import turn_parser
from tokentape.streams.worker.recovery import LoggedTokens
from tokentape.streams.worker.tape_writer import TapeWriter, encode_event


@dataclass(eq=False, slots=True)
class Turn:
    request: Submit
    choices: dict[int, "Choice"] = field(default_factory=dict)
    moved: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it has a token from this worker, or is over."""


@dataclass(eq=False, slots=True)
class Choice:
    """The engine's key for one sequence."""

    generations: "Generations"
    turn: Turn
    index: int
    position: int
    stop_finder: Parser | None
    """Stop strings count only in content, so finding them takes a parser."""


class Generations:
    def __init__(self, engine: Engine[Any], tape: TapeWriter) -> None:
        self._engine, self._tape = engine, tape
        self._model = engine.card.name
        self.turns: dict[str, Turn] = {}

    def hold(self, request: Submit) -> Turn:
        """Take a turn as open, in place of any earlier turn of its response."""
        self.release(request.id)
        turn = self.turns[request.id] = Turn(request)
        return turn

    def start(
        self,
        turn: Turn,
        prompting: Prompting,
        plan: Any,
        choices: dict[int, LoggedTokens],
        *,
        live: bool,
    ) -> None:
        request = turn.request
        for index, logged in choices.items():
            finder = turn_parser(request, prompting, index) if prompting.sampling.stop else None
            if finder:
                for text in logged.texts:
                    finder.feed(text)
            choice = turn.choices[index] = Choice(self, turn, index, len(logged.ids), finder)
            self._engine.add(
                choice, plan, choice=index, logged=logged.ids, tenant=request.tenant, live=live
            )

    def advance(self, choice: Choice, progress: Progress) -> None:
        turn, request = choice.turn, choice.turn.request
        if choice.index not in turn.choices:  # Dropped while the step was under way.
            return
        _, ids, texts, logprobs, end = progress
        if choice.stop_finder and (kept := _tokens_to_stop(choice.stop_finder, texts)):
            ids, texts, logprobs = ids[:kept], texts[:kept], logprobs and logprobs[:kept]
            cached = end.cached_tokens if isinstance(end, Finish) else self._engine.drop(choice)
            end = Finish("stop", cached_tokens=cached)
        if ids:
            if not (choice.position or choice.index or request.batch):
                FIRST_TOKEN.labels(self._model).observe(seconds_since(request.at))
            self._tape.write_run(
                (request.id, request.turn, choice.index, choice.position, ids, texts, logprobs)
            )
            choice.position += len(ids)
            turn.moved.set()
        if isinstance(end, Finish):
            self._stop(choice, end)
        elif end:
            self.fail(request.id, end)

    def fail(self, response_id: str, failure: Failure) -> None:
        self.close(Close(id=response_id, outcome=Outcome(status="failed", error=failure)))

    def close(self, close: Close) -> None:
        # Written even if the response is not here: a paused tool loop is with no worker.
        self._tape.write(encode_event(close))
        self.release(close.id)

    def release(self, response_id: str) -> None:
        if turn := self.turns.pop(response_id, None):
            for choice in turn.choices.values():
                self._engine.drop(choice)
            turn.choices.clear()
            turn.moved.set()
            self._tape.unpin(response_id)

    def _stop(self, choice: Choice, finish: Finish) -> None:
        turn = choice.turn
        stopped = Stopped(
            id=turn.request.id,
            turn=turn.request.turn,
            choice=choice.index,
            tokens=choice.position,
            reason=finish.reason,
            stop_token=finish.stop_token,
            cached_tokens=finish.cached_tokens,
        )
        self._tape.write(encode_event(stopped))
        if choice.index == 0:
            TOKENS.labels(self._model, "cached").inc(finish.cached_tokens)
        del turn.choices[choice.index]
        if not turn.choices:
            self.release(turn.request.id)


def _tokens_to_stop(parser: Parser, texts: list[str]) -> int:
    """How many of the tokens it takes to complete a stop string, or 0 if they do not."""
    for count, text in enumerate(texts, 1):
        parser.feed(text)
        if parser.stopped_by is not None:
            return count
    return 0
