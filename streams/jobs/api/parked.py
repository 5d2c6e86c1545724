"""Calls that wait for a person: to approve them, or to say what became of them."""

from typing import Any

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.jobs import Decision, OpenCall, Verdict, within
from tokentape.schemas.runners import MAX_RESULT_BYTES
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse, read_json
from tokentape.streams.jobs.api.pages import missing, page
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.job import call_key

_ADVICE = {
    "approval_requested": "The call has not been made: approve or deny it.",
    "unknown": "The call may have been made: resolve it.",
}


class Approval(Value):
    # Skipping a field such as `approve: false` would run a call that was meant to be refused.
    model_config = ConfigDict(extra="forbid")

    by: str | None = Field(None, min_length=1, max_length=200)


class Denial(Approval):
    reason: str | None = Field(None, max_length=MAX_RESULT_BYTES)


class Resolution(Approval):
    output: str | None = Field(None, max_length=MAX_RESULT_BYTES)
    error: str | None = Field(None, max_length=MAX_RESULT_BYTES)
    retry: bool = False


def _is_parked(board: Board, call: OpenCall) -> bool:
    return call.state in _ADVICE and call.batch not in board.halts


def parked_calls(board: Board, tenant: str) -> list[OpenCall]:
    return [
        call
        for call in board.calls.values()
        if call.tenant == tenant
        and _is_parked(board, call)
        and within(call.call, call.note) not in board.decisions
    ]


def _show(call: OpenCall) -> Json:
    return {
        "id": call.call,
        "object": "parked_call",
        "state": call.state,
        "response_id": call.response,
        "batch_id": call.batch,
        "custom_id": call.custom_id,
        "server_label": call.label,
        "name": call.tool,
        "arguments": call.arguments,
        "runner": call.runner,
        "reason": call.reason,
        "parked_at": call.at // 1000,
    }


class ParkedRoutes:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/parked_calls", self.index),
            Route("/v1/parked_calls/{id}", self.retrieve),
            Route("/v1/parked_calls/{id}/approve", self.approve, methods=["POST"]),
            Route("/v1/parked_calls/{id}/deny", self.deny, methods=["POST"]),
            Route("/v1/parked_calls/{id}/resolve", self.resolve, methods=["POST"]),
        ]

    async def index(self, request: Request) -> Response:
        await self._board.catch_up()
        batch, response = request.query_params.get("batch"), request.query_params.get("response")
        calls = [
            call
            for call in parked_calls(self._board, caller(request).tenant)
            if batch in (None, call.batch) and response in (None, call.response)
        ]
        calls.sort(key=lambda call: (call.at, call.call))
        return page(request, calls, _show, limit=100, order="asc")

    async def retrieve(self, request: Request) -> Response:
        call = await self._find(request)
        if within(call.call, call.note) in self._board.decisions:
            raise missing("parked call", call.call)
        return JsonResponse(_show(call))

    async def approve(self, request: Request) -> Response:
        sent = Approval.model_validate(await read_json(request))
        return await self._decide(request, "approval_requested", "approved", None, sent.by)

    async def deny(self, request: Request) -> Response:
        sent = Denial.model_validate(await read_json(request))
        return await self._decide(request, "approval_requested", "denied", sent.reason, sent.by)

    async def resolve(self, request: Request) -> Response:
        sent = Resolution.model_validate(await read_json(request))
        if (sent.output is not None) + (sent.error is not None) + sent.retry != 1:
            raise Refusal("Give exactly one of output, error and retry.")
        state = "approved" if sent.retry else "returned" if sent.error is None else "failed"
        text = sent.output if sent.error is None else sent.error
        return await self._decide(request, "unknown", state, text, sent.by)

    async def take_verdicts(self, tenant: str, verdicts: list[Verdict]) -> None:
        """The deltas show a call before the board does, so these need not be parked yet."""
        await self._board.catch_up()
        await self._log(
            [
                Decision(
                    call=call_key(verdict.response, verdict.call_id),
                    response=verdict.response,
                    cursor=verdict.cursor,
                    note=verdict.note,
                    state="approved" if verdict.approve else "denied",
                    text=None if verdict.approve else verdict.reason,
                    by=tenant,
                )
                for verdict in verdicts
            ]
        )

    async def _find(self, request: Request) -> OpenCall:
        await self._board.catch_up()
        call = self._board.calls.get(call_id := request.path_params["id"])
        if not call or call.tenant != caller(request).tenant or not _is_parked(self._board, call):
            raise missing("parked call", call_id)
        return call

    async def _decide(
        self, request: Request, parked_as: str, state: Any, text: str | None, by: str | None
    ) -> Response:
        call = await self._find(request)
        if call.state != parked_as:
            raise Refusal(_ADVICE[call.state], status=409, code="wrong_state")
        decision = Decision(
            call=call.call,
            response=call.response,
            cursor=call.cursor,
            note=call.note,
            state=state,
            text=text,
            by=by or call.tenant,
        )
        await self._log([decision])
        return JsonResponse({"id": call.call, "object": "parked_call.decision", "decision": state})

    async def _log(self, decisions: list[Decision]) -> None:
        board = self._board
        self._check_unopposed(decisions)
        await board.write(each for each in decisions if each.name not in board.decisions)
        self._check_unopposed(decisions)

    def _check_unopposed(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            standing = self._board.decisions.get(decision.name, decision)
            if (standing.state, standing.text) != (decision.state, decision.text):
                message = f"The call was {standing.state} already, by {standing.by}."
                raise Refusal(message, status=409, code="already_decided")
