"""What a paused tool loop does next.

A step is one request. A note counts only under the response's next number, and the next step is
chosen only when that note is seen. So whichever owner's note wins, it was chosen in full knowledge
of all those before it, and no call can be given to two runners.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from tokentape.parsers import schema_faults
from tokentape.schemas.chat import Message, ToolCall
from tokentape.schemas.jobs import owned, within
from tokentape.schemas.requests import Close, LoopRules, Note, Outcome, Submit
from tokentape.streams.clock import now_ms
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.job import SETTLED, Call, Job

MAX_ATTEMPTS = 3
"""A repeatable call that loses this many runners may be what kills them, so it is parked."""

SILENT = "The runner went silent before it reported a result."


def close(job: Job, status: Any, reason: str | None = None) -> Close:
    return Close(id=job.id, outcome=Outcome(status=status, reason=reason))


@dataclass(slots=True)
class Stepper:
    board: Board
    job: Job
    rules: LoopRules
    find_runner: Callable[[Job, Call], str | None]

    def step(self) -> Note | Submit | Close | None:
        """None while it waits for a runner or a person."""
        job, request = self.job, self.job.request
        declared = {tool["function"]["name"] for tool in request.chat.tools}
        # Calls to tools that nobody declared are ours too: the model is told of its mistake.
        ours = [c for c in job.calls if c.tool in request.hosted or c.tool not in declared]
        goes_on = len(ours) == len(job.calls)
        # With no turn left to read their results, the calls are not made.
        if goes_on and request.turn + 1 >= self.rules.max_turns:
            return close(job, "incomplete", "max_turns")
        if goes_on and job.token_limit is not None and job.output_tokens >= job.token_limit:
            return close(job, "incomplete", "max_output_tokens")
        unsettled = [
            (ordinal, call)
            for ordinal, call in enumerate(ours, job.earlier_calls)
            if call.state not in SETTLED
        ]
        for ordinal, call in unsettled:
            if note := self._answer(call) or self._advance(call, ordinal):
                return note
        if unsettled:
            return None
        return self._next_turn() if goes_on else close(job, "completed")

    def wind_down(self, reason: str) -> Note | Close | None:
        """Start nothing more, but let the calls that are running get their results on the log."""
        is_running = False
        for call in self.job.calls:
            if call.state in SETTLED:
                continue
            if note := self._answer(call):
                return note
            shown = self.board.calls.get(call.key)
            if call.state == "dispatched" and shown and shown.attempt == call.attempt:
                is_running |= self._runner_state(call) not in (None, "left")
        return None if is_running else close(self.job, "cancelled", reason)

    def _answer(self, call: Call) -> Note | None:
        """A late result of an earlier attempt is as good as any."""
        for attempt in range(1, call.attempt + 1):
            if result := self.board.results.get(within(call.key, attempt)):
                if result.outcome != "lost":
                    return self._note(call, result.outcome, result.text, result.runner)
                if attempt == call.attempt and call.is_unanswered and not self._may_repeat(call):
                    return self._note(call, "unknown", result.text, result.runner)
        return None

    def _advance(self, call: Call, ordinal: int) -> Note | None:
        if call.note is None:
            if fault := self._fault(call, ordinal):
                return self._note(call, "failed", fault)
            if call.tool in self.rules.needs_approval:
                return self._note(call, "approval_requested")
            return self._dispatch(call)
        if call.state == "approved":
            return self._dispatch(call)
        if decision := self.board.decisions.get(within(call.key, call.note.number)):
            return self._note(call, decision.state, decision.text, decision.by)
        return self._follow_runner(call) if call.is_unanswered else None

    def _follow_runner(self, call: Call) -> Note | None:
        state = self._runner_state(call)
        was_lost = within(call.key, call.attempt) in self.board.results
        # A runner that left reported every call that it started.
        if was_lost or state == "left" or (state is None and self._may_repeat(call)):
            return self._dispatch(call)
        if state is None and call.state == "dispatched":
            return self._note(call, "unknown", SILENT)
        if state == "ready" and call.state == "unknown":
            return self._note(call, "dispatched", by=call.runner)
        return None

    def _runner_state(self, call: Call) -> str | None:
        runner = self.board.runners.get(owned(self.job.request.tenant, call.runner or ""))
        return runner.state if runner else None

    def _may_repeat(self, call: Call) -> bool:
        return call.tool in self.rules.repeatable and call.attempt < MAX_ATTEMPTS

    def _dispatch(self, call: Call) -> Note | None:
        runner = self.find_runner(self.job, call)
        return self._note(call, "dispatched", by=runner) if runner else None

    def _fault(self, call: Call, ordinal: int) -> str | None:
        if call.is_checked:
            return None
        request = self.job.request
        if call.tool not in request.hosted:
            return f"There is no tool named '{call.tool}'."
        if call.status != "complete":
            return f"The call was not made, because it is {call.status}."
        if faults := schema_faults(request.chat.tools, call.tool, call.arguments):
            return f"The call was not made, because of its arguments: {'; '.join(faults)}"
        if self.rules.max_calls is not None and ordinal >= self.rules.max_calls:
            return "The call was not made, because this request may make no more. Answer now."
        call.is_checked = True
        return None

    def _note(self, call: Call, state: Any, text: str | None = None, by: str | None = None) -> Note:
        job = self.job
        return Note(id=job.id, number=job.notes, call_id=call.id, state=state, text=text, by=by)

    def _next_turn(self) -> Submit:
        job, request, chat = self.job, self.job.request, self.job.request.chat
        said = Message(
            role="assistant",
            content=job.text("content") or None,
            reasoning=job.text("reasoning") or None,
            tool_calls=[
                ToolCall(id=call.id, name=call.tool, arguments=_renderable(call.arguments))
                for call in job.calls
            ],
        )
        answers = [
            Message(role="tool", content=told(call.note), tool_call_id=call.id, name=call.tool)
            for call in job.calls
            if call.note
        ]
        tokens_left = None if job.token_limit is None else job.token_limit - job.output_tokens
        changes = {
            "messages": [*chat.messages, said, *answers],
            "sampling": chat.sampling.model_copy(update={"max_tokens": tokens_left}),
            "tool_choice": "auto",  # A forced call would never let the loop end.
        }
        return request.model_copy(
            update={
                "turn": request.turn + 1,
                "at": now_ms(),
                "chat": chat.model_copy(update=changes),
            }
        )


def told(note: Note) -> str:
    """What the model reads as the result of a settled call."""
    if note.state == "denied":
        return f"The call was denied. {note.text or ''}".rstrip()
    return f"Error: {note.text}" if note.state == "failed" else note.text or ""


def _renderable(arguments: str) -> str:
    """Chat templates take arguments as an object, which those of a malformed call are not."""
    try:
        return arguments if isinstance(orjson.loads(arguments), dict) else "{}"
    except orjson.JSONDecodeError:
        return "{}"
