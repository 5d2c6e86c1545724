"""One response's part of the fold: its parsers, its counts and the deltas that entries give."""

from dataclasses import dataclass, field
from typing import Any

from tokentape.parsers import PARSER_VERSION, Parser
from tokentape.schemas.base import Failure, Json
from tokentape.schemas.deltas import CallEnd, CallStart, Delta, Ending, Opening, Pause, Stop, Usage
from tokentape.schemas.requests import Outcome
from tokentape.schemas.tokens import Opened, Stopped
from tokentape.streams.turns import turn_parser


def failed(code: str, message: str) -> Outcome:
    return Outcome(status="failed", error=Failure(status=500, code=code, message=message))


TOKENS_LOST = failed("tokens_lost", "Some of this response's tokens are no longer on the log.")
OTHER_PARSER = failed("parser_changed", "The parser was upgraded while this response was open.")


@dataclass(slots=True)
class Choice:
    parser: Parser
    position: int = 0


@dataclass(slots=True)
class Response:
    """Each method returns the deltas that follow from one tape entry; the fold numbers them."""

    seq: int = 0
    turn: int = -1
    notes: int = 0
    usage: Usage = field(default_factory=lambda: Usage(input=0, cached=0, output=0, reasoning=0))
    opened_at: int = 0
    """The tape offset of the current turn's `Opened`."""
    is_tool_loop: bool = False
    has_calls: bool = False
    was_cut: bool = False
    is_foreign: bool = False
    """Pinned to a parser version that is not ours, so we cannot know what its deltas are."""
    choices: dict[int, Choice] = field(default_factory=dict)

    def open(self, opened: Opened, request: Json, offset: int, at: int) -> list[Delta]:
        self.turn, self.opened_at = opened.request.turn, offset
        self.is_tool_loop = bool(opened.request.hosted)
        self.has_calls = False
        self.usage["input"] += opened.prompt_tokens
        opening = Opening(
            at=at, request=request, prompt_tokens=opened.prompt_tokens, refused=bool(opened.refusal)
        )
        deltas: list[Delta] = [("opened", 0, 0, opening)]
        if (prompting := opened.prompting) is None:
            outcome = Outcome(
                status="failed" if opened.refusal else "completed", error=opened.refusal
            )
            return [*deltas, self.ending(outcome, at)]
        if prompting.parser_version != PARSER_VERSION:
            self.is_foreign = True
            return [*deltas, self.ending(OTHER_PARSER, at)]
        try:
            for index in range(opened.request.chat.choices):
                self.choices[index] = Choice(turn_parser(opened.request, prompting, index))
        except ValueError as error:
            deltas.append(self.ending(failed("bad_format", f"Cannot parse: {error}"), at))
        return deltas

    def extend(
        self, index: int, position: int, texts: list[str], logprobs: list[Json] | None, at: int
    ) -> list[Delta]:
        choice = self.choices[index]
        if position != choice.position:
            return self.close(TOKENS_LOST, at)
        choice.position += len(texts)
        deltas: list[Delta] = [("logprobs", index, 0, logprobs)] if logprobs else []
        parser = choice.parser
        for text in texts:
            self._translate(parser.feed(text), parser, index, deltas)
        return deltas

    def stop(self, stopped: Stopped, at: int) -> list[Delta]:
        if stopped.tokens != self.choices[stopped.choice].position:
            return self.close(TOKENS_LOST, at)
        deltas = self._finish(stopped.choice, stopped.reason)
        self.usage["output"] += stopped.stop_token is not None
        if stopped.choice == 0:  # The prompt counts once, so its cached part does too.
            self.usage["cached"] += stopped.cached_tokens
        if self.choices:
            return deltas
        if self.was_cut:
            deltas.append(self.ending(Outcome(status="incomplete", reason="max_output_tokens"), at))
        elif self.is_tool_loop and self.has_calls:
            deltas.append(("paused", 0, 0, Pause(at=at, usage=self.usage.copy())))
        else:
            deltas.append(self.ending(Outcome(status="completed"), at))
        return deltas

    def close(self, outcome: Outcome, at: int) -> list[Delta]:
        deltas = [delta for index in list(self.choices) for delta in self._finish(index, "length")]
        return [*deltas, self.ending(outcome, at)]

    def ending(self, outcome: Outcome, at: int, *, while_paused: bool = False) -> Delta:
        ending = Ending(
            at=at, status=outcome.status, usage=self.usage.copy(), while_paused=while_paused
        )
        if outcome.reason:
            ending["reason"] = outcome.reason
        if outcome.error:
            ending["error"] = outcome.error.to_json()
        return ("ended", 0, 0, ending)

    def _finish(self, index: int, reason: Any) -> list[Delta]:
        choice, deltas = self.choices.pop(index), list[Delta]()
        parser = choice.parser
        self._translate(parser.finish(reason), parser, index, deltas)
        self.usage["output"] += choice.position
        self.usage["reasoning"] += parser.reasoning_tokens
        finish_reason: Any = parser.finish_reason
        self.was_cut |= finish_reason == "length"
        deltas.append(
            ("stopped", index, 0, Stop(reason=finish_reason, stop_string=parser.stopped_by))
        )
        return deltas

    def _translate(
        self, events: list[tuple[str, int, str]], parser: Parser, choice: int, deltas: list[Delta]
    ) -> None:
        for kind, index, text in events:
            if kind == "call_start":
                self.has_calls = True
                deltas.append((kind, choice, index, CallStart(id=parser.call(index).id, name=text)))
            elif kind == "call_end":
                call = parser.call(index)
                status: Any = text
                end = CallEnd(status=status, tokens=call.tokens, marks=list(call.marks))
                deltas.append((kind, choice, index, end))
            elif deltas and deltas[-1][0] == kind:
                deltas[-1] = (kind, choice, index, deltas[-1][3] + text)
            else:
                deltas.append((kind, choice, index, text))

    def dump(self) -> Json:
        state = {name: getattr(self, name) for name in self.__slots__}
        state["usage"] = self.usage.copy()
        state["choices"] = [
            [index, choice.position, choice.parser.snapshot().decode()]
            for index, choice in self.choices.items()
        ]
        return state

    @classmethod
    def load(cls, state: Json, parser_version: int) -> "Response":
        response = cls(**{**state, "usage": state["usage"].copy(), "choices": {}})
        if state["choices"] and parser_version != PARSER_VERSION:
            response.is_foreign = True
        else:
            for index, position, parser in state["choices"]:
                response.choices[index] = Choice(Parser.restore(parser.encode()), position)
        return response
