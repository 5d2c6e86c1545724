"""From a request's body to a response that is on the log."""

import re
from collections.abc import Mapping

import orjson

from tokentape.schemas.api.common import MAX_MESSAGES
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.ids import digest, partition_for, place_of, response_id
from tokentape.schemas.requests import Api, Submit
from tokentape.streams.edge.bodies import MAX_BODY_BYTES, too_large
from tokentape.streams.edge.context import Edge
from tokentape.streams.edge.errors import refusal
from tokentape.streams.edge.hub import NO_WORKER
from tokentape.streams.edge.partition import Partition
from tokentape.streams.edge.transcript import Transcript
from tokentape.streams.edge.translate import translate
from tokentape.streams.edge.translate.answers import refuse_answers
from tokentape.streams.edge.translate.history import messages_after

MAX_KEY_CHARACTERS = 256

_OUTPUT_ITEM = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{35})_\d+")


async def accept(
    edge: Edge,
    tenant: str,
    api: Api,
    body: Json,
    *,
    key: str | None = None,
    count_only: bool = False,
    held: Mapping[str, Transcript] = {},
) -> Transcript:
    """`key` is the Idempotency-Key. `held` are responses to go on from even if not stored."""
    name = body.get("model")
    model = await edge.hub.model(None if name is None else str(name))
    fields: Json = {"tenant": tenant, "model": model[0].topics.model}
    echo: Json = {"reasoning_field": edge.settings.reasoning_field} if api == "chat" else {}
    partition = None
    if key is not None:
        if not 0 < len(key) <= MAX_KEY_CHARACTERS:
            raise Refusal(f"An Idempotency-Key has 1 to {MAX_KEY_CHARACTERS} characters.")
        partition = model[partition_for(tenant, key, partitions=len(model))]
        # Taken before the lookup, which then covers at least this much.
        fields |= {"id": response_id(partition.place, (tenant, key))}
        fields |= {"absent_before": partition.requests}
        echo["fingerprint"] = _fingerprint(api, body)
        if earlier := await _earlier(edge, partition, fields["id"], echo["fingerprint"]):
            return earlier

    previous = None
    if api == "responses":
        refuse_answers(body)
        body = await _with_referenced_items(edge, tenant, body)
        previous = await _previous(edge, tenant, body, held)
    draft = translate(api, body, messages_after(previous.deltas) if previous else ())
    if previous and not draft.sent.conversation:
        fields["conversation"], echo["chained"] = previous.conversation, True
    if count_only:
        fields |= {"count_only": True, "store": False, "archive": False, "background": False}
    else:
        draft.check_generates()
        if edge.settings.audit_unstored:
            fields["archive"] = True
    partition = partition or _choose(edge, model, (tenant, *draft.affinity), previous)
    submit = draft.submit(**{"id": response_id(partition.place), **fields}, echo=draft.echo | echo)
    if draft.mcp:
        submit = edge.host_tools(tenant, body, submit)
    _check_room(edge, model, partition, submit)
    if previous and len(submit.chat.model_dump_json()) > MAX_BODY_BYTES:
        raise too_large("The conversation")
    transcript = await partition.submit(submit)
    if key is not None:  # Another request with the key may have been logged first.
        _check_same_request(transcript, echo["fingerprint"])
    return transcript


def _fingerprint(api: Api, body: Json) -> str:
    """A retry may differ from the first request only in whether it streams."""
    essence = {name: value for name, value in body.items() if name != "stream"}
    return digest(api, orjson.dumps(essence, option=orjson.OPT_SORT_KEYS).decode())[:32]


def _check_same_request(transcript: Transcript, sent: str) -> None:
    if transcript.request["echo"].get("fingerprint") != sent:
        message = "This Idempotency-Key was used for a different request."
        raise Refusal(message, status=409, code="idempotency_key_reused")


async def _earlier(edge: Edge, partition: Partition, wanted: str, sent: str) -> Transcript | None:
    found = await partition.find(wanted)
    if edge.archive.is_erased(wanted):
        message = "The response made with this Idempotency-Key has been deleted."
        raise Refusal(message, status=409, code="idempotency_key_spent")
    if found is None:
        return None
    _check_same_request(found, sent)
    # One that is still on its way to the log may not get there, so it is sent again.
    return found if found.deltas or found.request_offset is not None else None


async def _previous(
    edge: Edge, tenant: str, body: Json, held: Mapping[str, Transcript]
) -> Transcript | None:
    match body:
        case {"previous_response_id": str(wanted)} if wanted:
            param = "previous_response_id"
            try:
                kept = held.get(wanted)
                found = kept if kept and not kept.lost else await edge.hub.find(tenant, wanted)
            except Refusal as error:
                if error.failure.status != 404:
                    raise
                raise Refusal(str(error), code="previous_response_not_found", param=param) from None
        case {"conversation": str(name) | {"id": str(name)}}:
            param = "conversation"
            if (latest := await edge.hub.latest(tenant, name)) is None:
                return None
            found = latest
        case _:
            return None
    if not found.ending:
        message = f"{found.id} has not ended, so nothing can follow it yet."
        if found.request.get("rules", {}).get("needs_approval"):
            message += " If it has asked for approval, answer that first, or cancel it."
        raise Refusal(message, status=409, code="response_in_progress", param=param)
    return found


async def _with_referenced_items(edge: Edge, tenant: str, body: Json) -> Json:
    """The body with each `item_reference` replaced. An item's id names its response."""
    if not isinstance(items := body.get("input"), list):
        return body
    outputs: dict[str, Json] = {}
    resolved, size = [], 0
    for item in items[: MAX_MESSAGES + 1]:  # One more is enough to be refused.
        match item:
            case {"id": str(wanted)} if _is_reference(item):
                if wanted not in outputs and (parts := _OUTPUT_ITEM.fullmatch(wanted)):
                    source = await edge.hub.find(tenant, f"resp_{parts[1]}")
                    outputs |= {o["id"]: o for o in source.rendered("responses").reply()["output"]}
                if wanted not in outputs:
                    message = f"No output item has the id {wanted[:80]!r}."
                    raise Refusal(message, status=404, code="not_found", param="input")
                if (size := size + len(orjson.dumps(outputs[wanted]))) > MAX_BODY_BYTES:
                    raise too_large("The input")
                resolved.append(outputs[wanted])
            case _:
                resolved.append(item)
    return {**body, "input": resolved}


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or not (item.get("type") or "role" in item)


def _choose(
    edge: Edge, model: list[Partition], affinity: tuple[str, ...], previous: Transcript | None
) -> Partition:
    """The conversation's own partition, unless only others have a worker."""
    own = model[partition_for(*affinity, partitions=len(model))]
    if previous:
        place = place_of(previous.id)
        own = next((partition for partition in model if partition.place == place), own)
    if edge.hub.is_live(own) or not (live := list(filter(edge.hub.is_live, model))):
        return own
    return live[partition_for(*affinity, partitions=len(live))]


def _check_room(edge: Edge, model: list[Partition], partition: Partition, submit: Submit) -> None:
    if not submit.background and not edge.hub.is_live(partition):
        raise refusal(NO_WORKER)
    limit = edge.settings.max_in_flight
    if sum(len(each.memory.in_flight) for each in model) >= limit:
        message = f"This model has {limit} responses in flight, which is its limit."
        raise Refusal(message, status=429, code="overloaded")
