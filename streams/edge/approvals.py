"""A request either starts a response, or answers a tool loop's requests for approval."""

import re
from collections.abc import Iterator, Mapping

from tokentape.schemas.api.responses import McpAnswerItem
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.jobs import Verdict
from tokentape.schemas.requests import Api
from tokentape.streams.edge.context import Edge
from tokentape.streams.edge.intake import accept
from tokentape.streams.edge.legs import Leg, Stop, StopFinder
from tokentape.streams.edge.link import Link
from tokentape.streams.edge.transcript import Transcript
from tokentape.streams.edge.translate.answers import answers_in

_REQUEST_ID = re.compile(r"mcpr_([0-9a-f]{35})_\d+")


async def take_request(
    edge: Edge,
    tenant: str,
    api: Api,
    body: Json,
    link: Link,
    *,
    key: str | None = None,
    held: Mapping[str, Transcript] = {},
) -> Transcript:
    """What the request is to be shown: a response, or one leg of it."""
    if api == "responses" and (answers := answers_in(body)):
        return await _answer(edge, tenant, body, answers, link)
    whole = await accept(edge, tenant, api, body, key=key, held=held)
    may_ask = whole.request.get("rules", {}).get("needs_approval")
    return Leg(whole, link) if may_ask and not whole.request["background"] else whole


async def _answer(
    edge: Edge, tenant: str, body: Json, answers: list[McpAnswerItem], link: Link
) -> Transcript:
    """Decide the calls, and return what follows from that."""
    if not (parts := _REQUEST_ID.fullmatch(answers[0].approval_request_id)):
        raise _unknown(answers[0])
    whole = await edge.hub.find(tenant, f"resp_{parts[1]}")
    if (body.get("previous_response_id") or whole.id) != whole.id:
        message = f"It is {whole.id} that asked for this approval."
        raise Refusal(message, param="previous_response_id")
    asked = {
        item["id"]: item["call_id"]
        for item in whole.rendered("responses").reply()["output"]
        if item["type"] == "mcp_approval_request"
    }
    by_call: dict[str, McpAnswerItem] = {}
    for each in answers:
        if each.approval_request_id not in asked:
            raise _unknown(each)
        if by_call.setdefault(asked[each.approval_request_id], each) != each:
            raise Refusal(f"input: {each.approval_request_id} has two answers.", param="input")
    verdicts = list(_undecided(whole, by_call))
    stop = None if whole.request["background"] else _stop_answered(whole, set(by_call), asked)
    await edge.decide_calls(tenant, verdicts)
    return Leg(whole, link, stop) if stop else whole


def _unknown(sent: McpAnswerItem) -> Refusal:
    message = f"input: this response has no approval request {sent.approval_request_id[:80]!r}."
    return Refusal(message, status=404, code="not_found", param="input")


def _undecided(whole: Transcript, by_call: dict[str, McpAnswerItem]) -> Iterator[Verdict]:
    """An answer may repeat what was decided, but not contradict it."""
    notes: dict[str, list[Json]] = {call: [] for call in by_call}
    for kind, _, _, value in whole.deltas:
        if kind == "note" and value["call_id"] in notes:
            notes[value["call_id"]].append(value)
    for call, (asking, *later) in notes.items():
        state = "approved" if by_call[call].approve else "denied"
        if later and later[0]["state"] != state:
            message = f"The call was {later[0]['state']} already, by {later[0]['by']}."
            raise Refusal(message, status=409, code="already_decided")
        if not later and whole.ending:
            message = f"{whole.id} ended {whole.ending['status']} while it waited for approval."
            raise Refusal(message, status=409, code="response_ended")
        if not later:
            yield Verdict(
                response=whole.id,
                call_id=call,
                cursor=whole.offsets[-1],
                note=asking["number"],
                approve=by_call[call].approve,
                reason=by_call[call].reason,
            )


def _stop_answered(whole: Transcript, answered: set[str], asked: dict[str, str]) -> Stop:
    stops = filter(None, map(StopFinder().take, whole.deltas))
    stop = next((each for each in stops if answered <= each.calls), None)
    if stop is None:
        message = "input: answer the approval requests of one reply, once that reply has ended."
        raise Refusal(message, status=409, code="not_waiting", param="input")
    if missing := [name for name, call in asked.items() if call in stop.waiting - answered]:
        message = f"input: these approval requests have no answer: {', '.join(missing)}."
        raise Refusal(message, param="input")
    return stop
