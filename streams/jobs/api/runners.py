"""The edge's side of a tool runner's connection. It only carries facts to and from the board."""

import asyncio
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.status import WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER
from starlette.websockets import WebSocket, WebSocketDisconnect

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.facts import Fact
from tokentape.schemas.jobs import Offer, OpenCall, Result, Runner, within
from tokentape.schemas.runners import (
    FROM_RUNNER,
    RUNNER_PATH,
    Dispatch,
    Heartbeat,
    Hello,
    Receipt,
    Report,
    Welcome,
)
from tokentape.streams.clock import now_ms
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import parse_json
from tokentape.streams.edge.errors import invalid
from tokentape.streams.jobs.api.pages import page
from tokentape.streams.jobs.board import Board
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.metrics import TOOL_RUNNERS
from tokentape.streams.tasks import task_group

CHECK_SECONDS = 1.0
SILENT_CHECKS = 10
"""A runner is taken for dead after this many checks with no heartbeat."""
LEFT_CHECKS = 86_400
"""One that left is remembered for longer: the calls that it never started can go elsewhere."""
REPORTS_AT_ONCE = 256
RENEW_MS = 86_400_000


class RunnerRoutes:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[BaseRoute]:
        return [Route("/v1/tool_runners", self.index), WebSocketRoute(RUNNER_PATH, self.connect)]

    async def index(self, request: Request) -> Response:
        await self._board.catch_up()
        tenant = caller(request).tenant
        runners = [
            r for r in self._board.runners.values() if r.tenant == tenant and r.state != "left"
        ]
        return page(request, runners, _show, limit=10_000, order="asc")

    async def connect(self, socket: WebSocket) -> None:
        await socket.accept()
        code, reason = 1000, ""
        try:
            with TOOL_RUNNERS.track_inprogress():
                await Connection(self._board, socket, caller(socket).tenant).run()
        except WebSocketDisconnect:
            return
        except LogUnavailable:
            code, reason = WS_1013_TRY_AGAIN_LATER, "The log is unavailable."
        except (ValidationError, Refusal) as error:
            code = WS_1008_POLICY_VIOLATION
            reason = str(invalid(error) if isinstance(error, ValidationError) else error)
        with suppress(WebSocketDisconnect, RuntimeError):  # The runner may have closed first.
            await socket.close(code, reason.encode()[:120].decode(errors="ignore"))

    async def bury_silent(self) -> None:
        """Only checks that reach the log count, so an outage of ours buries nobody."""
        board = self._board
        silent: dict[str, tuple[Runner, int]] = {}
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if not board.runners:
                continue
            try:
                await board.catch_up()
                before, silent = silent, {}
                for name, runner in board.runners.items():
                    last, checks = before.get(name, (None, 0))
                    silent[name] = runner, checks + 1 if last is runner else 0
                await board.write(
                    drop=[
                        runner
                        for runner, checks in silent.values()
                        if checks >= (LEFT_CHECKS if runner.state == "left" else SILENT_CHECKS)
                    ]
                )
            except LogUnavailable:
                silent = {}


def _show(runner: Runner) -> Json:
    return {
        "id": runner.id,
        "object": "tool_runner",
        "server_label": runner.label,
        "state": runner.state,
        "tools": runner.tools,
    }


class Connection:
    def __init__(self, board: Board, socket: WebSocket, tenant: str) -> None:
        self._board, self._socket, self._tenant = board, socket, tenant
        self._runner: Runner | None = None
        self._offer: Offer | None = None
        self._outgoing: asyncio.Queue[Value] = asyncio.Queue()
        self._room = asyncio.Semaphore(REPORTS_AT_ONCE)

    async def run(self) -> None:
        """Returns once the runner has left."""
        await self._board.catch_up()
        try:
            async with task_group() as tasks:
                sending = tasks.create_task(self._send())
                await self._receive(tasks)
                sending.cancel()
        except WebSocketDisconnect:
            # It may be back in a moment. Until then it keeps its calls, and gets no new ones.
            if self._runner:
                with suppress(LogUnavailable):
                    await self._announce("away")
            raise
        finally:
            self._board.listeners.discard(self._offer_call)

    async def _send(self) -> None:
        while True:
            message = await self._outgoing.get()
            try:
                await self._socket.send_text(message.model_dump_json())
            except RuntimeError:  # How the server says that the socket has closed.
                raise WebSocketDisconnect from None

    async def _receive(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            frame = await self._socket.receive()
            if frame["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            data = frame.get("bytes") or (frame.get("text") or "").encode()
            match FROM_RUNNER.validate_python(parse_json(data)):
                case Hello() as hello:
                    await self._greet(hello)
                case _ if self._runner is None:
                    raise Refusal("The first message must be a hello.")
                case Heartbeat(state=state):
                    await self._announce(state)
                    if state == "left":
                        return
                    await self._renew_offer()
                case Report() as report:
                    await self._room.acquire()
                    tasks.create_task(self._log_report(report))

    async def _greet(self, hello: Hello) -> None:
        board = self._board
        offer = self._offer = Offer(tenant=self._tenant, label=hello.label, tools=hello.tools)
        standing = board.offers.get(offer.name)
        await self._renew_offer(is_due=standing is None or standing.tools != offer.tools)
        self._runner = Runner(
            tenant=self._tenant,
            id=hello.runner,
            label=hello.label,
            tools=[tool.name for tool in hello.tools],
            capacity=hello.capacity,
            state="away",
        )
        self._outgoing.put_nowait(Welcome())
        board.listeners.add(self._offer_call)
        for call in board.calls.values():
            self._offer_call(call)

    async def _renew_offer(self, *, is_due: bool = False) -> None:
        assert self._offer
        standing, now = self._board.offers.get(self._offer.name), now_ms()
        if is_due or standing is None or now - (standing.at or 0) > RENEW_MS:
            await self._board.write([self._offer.model_copy(update={"at": now})])

    async def _announce(self, state: Any) -> None:
        assert self._runner
        await self._board.write([self._runner.model_copy(update={"state": state})])

    def _offer_call(self, call: Fact) -> None:
        if (
            isinstance(call, OpenCall)
            and self._runner
            and (call.state, call.tenant, call.runner)
            == ("dispatched", self._tenant, self._runner.id)
            and self._board.calls.get(call.name) is call
            and within(call.call, call.attempt) not in self._board.results
        ):
            self._outgoing.put_nowait(
                Dispatch(
                    call=call.call, attempt=call.attempt, tool=call.tool, arguments=call.arguments
                )
            )

    async def _log_report(self, report: Report) -> None:
        assert self._runner
        # A call that is not on the board was settled, or its response has ended.
        if (call := self._board.calls.get(report.call)) and call.tenant == self._tenant:
            result = Result(
                call=call.call,
                response=call.response,
                cursor=call.cursor,
                attempt=report.attempt,
                runner=self._runner.id,
                outcome=report.outcome,
                text=report.text,
            )
            await self._board.write([result])
        self._outgoing.put_nowait(Receipt(call=report.call, attempt=report.attempt))
        self._room.release()
