"""The routes of a response that exists: retrieve, resume, cancel, delete and its input."""

import asyncio
from contextlib import suppress
from functools import partial

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from tokentape.schemas.api.responses import ItemsQuery, RetrieveQuery
from tokentape.schemas.base import Refusal
from tokentape.schemas.requests import Api
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse
from tokentape.streams.edge.context import edge_of
from tokentape.streams.edge.errors import not_found, refusal
from tokentape.streams.edge.event_stream import EventStream
from tokentape.streams.edge.link import http_chunk, link_of
from tokentape.streams.edge.listeners import PAST_THE_END, Follower, wait_for
from tokentape.streams.edge.render.chat import with_ids
from tokentape.streams.edge.transcript import Transcript
from tokentape.streams.edge.translate.history import input_items

_CANCEL_SECONDS = 15.0
"""Long enough for another worker to take over. The cancel is on the log whatever happens."""


async def visible(connection: HTTPConnection, response_id: str) -> Transcript:
    """The response, if this caller may see it. Otherwise it is as if it did not exist."""
    who = caller(connection)
    transcript = await edge_of(connection).hub.find(who.tenant, response_id)
    names = [("response_id", response_id), *(subject[1:] for subject in transcript.subjects)]
    if who.only and who.only not in names:
        raise not_found(response_id)
    return transcript


async def retrieve(api: Api, request: Request) -> Response:
    query = dict(request.query_params)
    if resumed := request.headers.get("last-event-id"):
        # EventSource repeats its first URL, so this is the later cursor, and it has any snapshot.
        query |= {"starting_after": resumed, "snapshot": "false"}
    asked = RetrieveQuery.model_validate(query)
    transcript = await visible(request, request.path_params["id"])
    if api != "responses":
        _check_native(api, transcript, asked)
    renderer = transcript.rendered(api)
    if not asked.stream:
        reply: Response = JsonResponse(renderer.reply())
    elif transcript.never_had(api, asked.starting_after):
        raise refusal(PAST_THE_END)
    elif transcript.ending and asked.starting_after >= len(renderer.events) - 1:
        reply = Response(status_code=204)  # The one answer at which EventSource stops.
    else:
        link = link_of(request)
        follower = Follower(
            transcript,
            link,
            api,
            (lambda events: http_chunk(with_ids(events))) if api == "chat" else http_chunk,
            after=asked.starting_after,
            snapshot=asked.snapshot,
            caught_up=asked.caught_up,
        )
        reply = EventStream(follower, link, edge_of(request).settings.heartbeat_seconds)
    if caller(request).read_only and edge_of(request).keys:
        reply.headers["access-control-allow-origin"] = "*"  # The ticket is the permission.
    return reply


def _check_native(api: Api, transcript: Transcript, asked: RetrieveQuery) -> None:
    elsewhere = f"Use /v1/responses/{transcript.id}."
    if transcript.request["api"] != api:
        raise Refusal(f"This response was made through another API. {elsewhere}", status=404)
    if asked.snapshot or asked.caught_up:
        raise Refusal(f"This API has no snapshot or caught-up event. {elsewhere}")
    if not asked.stream and not transcript.ending:
        message = f"This API cannot show an unfinished response, except as a stream. {elsewhere}"
        raise Refusal(message, status=409, code="response_in_progress")


async def cancel(request: Request) -> Response:
    transcript = await visible(request, request.path_params["id"])
    await edge_of(request).hub.cancel(transcript)
    with suppress(TimeoutError):
        async with asyncio.timeout(_CANCEL_SECONDS):
            await wait_for(transcript, link_of(request), until_ended=True)
    return JsonResponse(transcript.rendered("responses").reply())


async def delete(kind: str, request: Request) -> Response:
    edge, transcript = edge_of(request), await visible(request, request.path_params["id"])
    await edge.hub.cancel(transcript)
    await edge.archive.erase(caller(request).tenant, transcript.id)
    return JsonResponse({"id": transcript.id, "object": f"{kind}.deleted", "deleted": True})


async def list_input(request: Request) -> Response:
    asked = ItemsQuery.model_validate(dict(request.query_params))
    items = input_items((await visible(request, request.path_params["id"])).request)
    if asked.order == "desc":
        items.reverse()
    if asked.after is not None:
        ids = [item["id"] for item in items]
        if asked.after not in ids:
            raise Refusal("after: this response has no such input item.", param="after")
        items = items[ids.index(asked.after) + 1 :]
    page = items[: asked.limit]
    return JsonResponse(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": len(items) > len(page),
        }
    )


ROUTES = [
    Route("/v1/responses/{id}", partial(retrieve, "responses")),
    Route("/v1/responses/{id}", partial(delete, "response"), methods=["DELETE"]),
    Route("/v1/responses/{id}/cancel", cancel, methods=["POST"]),
    Route("/v1/responses/{id}/input_items", list_input),
    Route("/v1/chat/completions/{id}", partial(retrieve, "chat")),
    Route("/v1/chat/completions/{id}", partial(delete, "chat.completion"), methods=["DELETE"]),
    Route("/v1/messages/{id}", partial(retrieve, "messages")),
]
