"""The websocket at `/v1/responses`: the SDK's lanes, and subscriptions beside them."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Coroutine
from functools import partial
from typing import Any

import orjson
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from tokentape.schemas.api.subscriptions import Cancel, Subscribe
from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.streams.edge.access import caller, forbidden
from tokentape.streams.edge.approvals import take_request
from tokentape.streams.edge.bodies import parse_json
from tokentape.streams.edge.context import edge_of
from tokentape.streams.edge.errors import error_event, failure_of, refusal
from tokentape.streams.edge.feed import Feed
from tokentape.streams.edge.intake import accept
from tokentape.streams.edge.legs import Leg
from tokentape.streams.edge.link import link_of, socket_frames, text_frame
from tokentape.streams.edge.listeners import Follower, wait_for
from tokentape.streams.edge.render.leg import one_by_one
from tokentape.streams.edge.routes.stored import visible
from tokentape.streams.edge.transcript import Subject, Transcript

MAX_LANES = 32
MAX_QUEUED = 64
"""Requests that wait their turn, over all the lanes of one socket."""

_STREAM_ID = re.compile(r"[A-Za-z0-9_.-]{1,256}")
_EXPIRED = Failure(status=401, code="ticket_expired", message="The ticket has expired.")


class Session:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._edge, self._caller = socket, edge_of(socket), caller(socket)
        self._link = link_of(socket)
        self._tasks: set[asyncio.Task[None]] = set()
        self._subscriptions: dict[str | None, asyncio.Task[None]] = {}
        self._lanes: dict[str | None, deque[Json]] = {}
        self._latest: dict[str | None, Transcript] = {}
        """Each lane's last response, which the next may go on from even if it is not stored."""

    async def run(self) -> None:
        expires_at = self._caller.expires_at
        try:
            async with asyncio.timeout(expires_at and expires_at - time.time()):
                while (message := await self._socket.receive())["type"] == "websocket.receive":
                    await self._handle(message.get("bytes") or (message.get("text") or "").encode())
                    await self._link.drained()
        except TimeoutError:
            for subscriber in list(self._link.subscribers):
                subscriber.fail(_EXPIRED)
            await self._socket.close(1008, _EXPIRED.message)
        finally:
            for task in self._tasks:
                task.cancel()

    async def _handle(self, data: bytes) -> None:
        stream_id = None
        try:
            message = parse_json(data)
            stream_id = _stream_id_of(message)
            match kind := message.pop("type", None):
                case "response.subscribe":
                    self._subscribe(stream_id, Subscribe.model_validate(message))
                case "response.unsubscribe":
                    self._unsubscribe(stream_id, message)
                case "response.create" | "response.cancel" if self._caller.read_only:
                    raise forbidden("A ticket only reads.")
                case "response.create":
                    self._enqueue(stream_id, message)
                case "response.cancel":
                    await self._cancel(stream_id, Cancel.model_validate(message).response_id)
                case "response.steer":
                    self._say(None, _cannot_steer(message))
                case _:
                    raise Refusal(f"No message has the type {str(kind)[:80]!r}.", param="type")
        except Exception as error:
            self._complain(stream_id, error)

    async def _cancel(self, stream_id: str | None, response_id: str) -> None:
        try:
            await self._edge.hub.cancel(await visible(self._socket, response_id))
        except Exception as error:
            self._complain(stream_id, error, response_id=response_id)

    def _subscribe(self, stream_id: str | None, asked: Subscribe) -> None:
        name = stream_id or asked.response_id
        if name in self._subscriptions or (stream_id and stream_id in self._lanes):
            message = "This stream is in use. Unsubscribe first, or give another stream_id."
            raise Refusal(message, status=409, code="stream_in_use", param="stream_id")
        if len(self._subscriptions) >= (limit := self._edge.settings.max_subscriptions):
            message = f"A websocket carries at most {limit} subscriptions."
            raise Refusal(message, status=429, code="subscription_limit_reached")
        follow = self._follow_one if asked.response_id else self._follow_many
        self._subscriptions[name] = self._spawn(follow(name, stream_id, asked))

    def _unsubscribe(self, stream_id: str | None, message: Json) -> None:
        response_id = message.get("response_id")
        name = stream_id or (response_id if isinstance(response_id, str) else None)
        if task := self._subscriptions.pop(name, None):
            task.cancel()
        # After the task has stopped, so that no event of it comes later than this.
        answer = {"type": "response.unsubscribed", "response_id": response_id}
        asyncio.get_running_loop().call_soon(self._say, stream_id, answer)

    async def _follow_one(self, name: str | None, stream_id: str | None, asked: Subscribe) -> None:
        try:
            await self._stream(
                await visible(self._socket, asked.response_id or ""), stream_id, asked
            )
        except Exception as error:
            self._complain(stream_id, error, response_id=asked.response_id)
        finally:
            self._release(name)

    async def _follow_many(self, name: str | None, stream_id: str | None, asked: Subscribe) -> None:
        feed = None
        try:
            kinds = ("conversation", "batch", "tool_calls", "all")
            kind = next(kind for kind in kinds if getattr(asked, kind))
            subject = Subject(self._caller.tenant, kind, asked.conversation or asked.batch or "")
            if self._caller.only not in (None, subject[1:]):
                raise forbidden("A ticket only reads what it was made for.")
            feed = Feed(self._edge, subject, asked, self._link, _fields(stream_id))
            await feed.run()
        except Exception as error:
            self._complain(stream_id, error, cursor=feed.cursor if feed else asked.cursor)
        finally:
            self._release(name)

    def _release(self, name: str | None) -> None:
        if self._subscriptions.get(name) is asyncio.current_task():
            del self._subscriptions[name]

    def _enqueue(self, stream_id: str | None, body: Json) -> None:
        if body.get("background"):
            raise Refusal("background does not apply on a websocket.", param="background")
        if stream_id and stream_id in self._subscriptions:
            raise Refusal("A subscription has this stream_id.", status=409, code="stream_in_use")
        is_new = stream_id not in self._lanes
        if is_new and stream_id and len(self._lanes.keys() - {None}) >= MAX_LANES:
            message = f"A websocket has at most {MAX_LANES} named lanes."
            raise Refusal(message, code="websocket_stream_limit_reached", param="stream_id")
        if sum(len(lane) - 1 for lane in self._lanes.values() if lane) >= MAX_QUEUED:
            message = f"At most {MAX_QUEUED} requests may wait on one websocket."
            raise Refusal(message, status=429, code="overloaded")
        lane = self._lanes.setdefault(stream_id, deque())
        lane.append(body)
        if len(lane) == 1:
            self._spawn(self._run_lane(stream_id, lane))

    async def _run_lane(self, stream_id: str | None, lane: deque[Json]) -> None:
        while lane:
            try:
                await self._create(stream_id, lane[0])
            except Exception as error:
                self._complain(stream_id, error)
            lane.popleft()

    async def _create(self, stream_id: str | None, body: Json) -> None:
        edge, tenant = self._edge, self._caller.tenant
        held = {latest.id: latest for latest in self._latest.values()}
        if body.get("generate") is False:
            transcript = await accept(edge, tenant, "responses", body, count_only=True, held=held)
        else:
            transcript = await take_request(edge, tenant, "responses", body, self._link, held=held)
        await wait_for(transcript, self._link, until_ended=False)
        if transcript.refusal:
            raise refusal(transcript.refusal)
        self._latest[stream_id] = transcript.whole if isinstance(transcript, Leg) else transcript
        await self._stream(transcript, stream_id, Subscribe(response_id=transcript.id))

    async def _stream(
        self, transcript: Transcript, stream_id: str | None, asked: Subscribe
    ) -> None:
        frame = partial(socket_frames, _fields(stream_id))
        follower = Follower(
            transcript,
            self._link,
            "deltas" if asked.deltas else "responses",
            (lambda events: frame(one_by_one(events))) if isinstance(transcript, Leg) else frame,
            after=asked.starting_after,
            snapshot=asked.snapshot,
            caught_up=asked.caught_up,
        )
        follower.start()
        try:
            await follower.done
        finally:
            follower.stop()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _complain(self, stream_id: str | None, error: Exception, **fields: object) -> None:
        self._say(stream_id, {**error_event(failure_of(error)), **fields})

    def _say(self, stream_id: str | None, event: Json) -> None:
        lane = {"stream_id": stream_id} if stream_id else {}
        self._link.write(text_frame(orjson.dumps({**event, **lane})))


def _stream_id_of(message: Json) -> str | None:
    stream_id = message.pop("stream_id", None)
    if stream_id is None or (isinstance(stream_id, str) and _STREAM_ID.fullmatch(stream_id)):
        return stream_id
    text = "A stream_id is 1 to 256 letters, digits, dots, dashes and underscores."
    raise Refusal(text, code="invalid_stream_id", param="stream_id")


def _fields(stream_id: str | None) -> bytes:
    return b',"stream_id":"%s"' % stream_id.encode() if stream_id else b""


def _cannot_steer(message: Json) -> Json:
    return {
        "type": "response.steer.failed",
        "sequence_number": 0,
        "steer": {name: message.get(name) for name in ("previous_response_id", "input")},
        "error": {
            "type": "invalid_request_error",
            "code": "steering_not_supported",
            "message": "Steering is not supported. Cancel the response, and create another.",
        },
    }


async def connect(socket: WebSocket) -> None:
    await socket.accept()
    await Session(socket).run()


ROUTES = [WebSocketRoute("/v1/responses", connect)]
