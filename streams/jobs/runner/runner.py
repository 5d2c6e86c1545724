"""Takes calls from an edge, makes each once, and keeps its result until that is on the log."""

import asyncio
import logging
import re
import secrets
import socket
from contextlib import suppress

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.frames import CloseCode

from tokentape.schemas.base import OperatorError, Value
from tokentape.schemas.runners import (
    FROM_EDGE,
    HEARTBEAT_SECONDS,
    RUNNER_PATH,
    Dispatch,
    Heartbeat,
    Hello,
    Receipt,
    Report,
    RunnerState,
    Welcome,
)
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.client import authorization
from tokentape.streams.cli.terminal import printable
from tokentape.streams.jobs.runner.taken import Taken
from tokentape.streams.jobs.runner.toolbox import Toolbox
from tokentape.streams.tasks import task_group, together

logger = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.5
PING_SECONDS = 3.0


class ToolRunner:
    def __init__(self, edge: ClientSettings, label: str, toolbox: Toolbox, capacity: int) -> None:
        host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname())[:40]
        self.id = f"{host}-{secrets.token_hex(6)}"
        self._edge, self._label, self._toolbox, self._capacity = edge, label, toolbox, capacity
        self._slots = asyncio.Semaphore(capacity)
        self._taken = Taken()
        self._waiting: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.Task[None]] = set()
        self._reports: dict[tuple[str, int], Report] = {}
        """Those that have no receipt yet."""
        self._news = asyncio.Event()
        self.is_draining = False
        self._is_connected: bool | None = None

    def drain(self) -> None:
        """Finish the calls that have started, then make `run` return. The rest go elsewhere."""
        self.is_draining = True
        for task in self._waiting:
            task.cancel()
        self._news.set()

    async def run(self) -> None:
        async with task_group() as tasks:
            serving = tasks.create_task(self._toolbox.run())
            try:
                await self._toolbox.is_up.wait()
                await self._stay_connected()
            finally:
                for task in (serving, *self._waiting, *self._running):
                    task.cancel()

    @property
    def _state(self) -> RunnerState:
        if self.is_draining and not (self._running or self._reports):
            return "left"
        return "ready" if self._toolbox.is_up.is_set() and not self.is_draining else "draining"

    async def _stay_connected(self) -> None:
        headers = authorization(self._edge)
        base = self._edge.url.rstrip("/").removesuffix("/v1")
        while True:
            try:
                async with connect(
                    re.sub(r"^http", "ws", base) + RUNNER_PATH,
                    additional_headers=headers,
                    ping_interval=PING_SECONDS,
                    ping_timeout=2 * PING_SECONDS,
                    close_timeout=PING_SECONDS,
                    max_size=None,
                ) as edge:
                    await together(self._speak(edge), self._listen(edge))
            except (OSError, WebSocketException) as error:
                if refusal := _refusal(error):
                    raise OperatorError(f"the edge at {base} refused: {refusal}") from None
                if self._state == "left":
                    return
                if self._is_connected is not False:
                    logger.warning("no connection to %s (%s); trying until there is", base, error)
                self._is_connected = False
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _listen(self, edge: ClientConnection) -> None:
        """Ends in `ConnectionClosed`, which is also the edge's answer to our leaving."""
        while True:
            self._take(FROM_EDGE.validate_json(await edge.recv()))

    async def _speak(self, edge: ClientConnection) -> None:
        async def send(message: Value) -> None:
            await edge.send(message.model_dump_json())

        loop = asyncio.get_running_loop()
        tools, state, beat_at = None, None, 0.0
        sent: set[tuple[str, int]] = set()
        while state != "left":
            self._news.clear()
            if tools != self._toolbox.tools:
                tools = self._toolbox.tools
                await send(
                    Hello(runner=self.id, label=self._label, tools=tools, capacity=self._capacity)
                )
            unsent = [report for key, report in self._reports.items() if key not in sent]
            sent = set(self._reports)
            for report in unsent:
                await send(report)
            if state != self._state or loop.time() >= beat_at:
                state, beat_at = self._state, loop.time() + HEARTBEAT_SECONDS
                await send(Heartbeat(state=state))
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(beat_at):
                        await self._news.wait()

    def _take(self, message: Welcome | Dispatch | Receipt) -> None:
        match message:
            case Welcome():
                self._is_connected = True
                names = printable(", ".join(tool.name for tool in self._toolbox.tools))
                logger.info("runner %s offers as '%s': %s", self.id, self._label, names)
            case Receipt():
                self._reports.pop((message.call, message.attempt), None)
                self._news.set()
            case Dispatch() if not self.is_draining:
                if self._taken.is_new(message.call, message.attempt):
                    task = asyncio.create_task(self._call(message))
                    self._waiting.add(task)
                    task.add_done_callback(self._waiting.discard)

    async def _call(self, dispatch: Dispatch) -> None:
        task = asyncio.current_task()
        assert task
        async with self._slots:
            await self._toolbox.is_up.wait()
            self._waiting.discard(task)
            self._running.add(task)
            call, attempt = dispatch.call, dispatch.attempt
            outcome, text = await self._toolbox.call(call, dispatch.tool, dispatch.arguments)
        logger.log(
            logging.WARNING if outcome == "lost" else logging.DEBUG,
            "%s %s: %s",
            printable(dispatch.tool),
            call,
            outcome,
        )
        self._reports[call, attempt] = Report(
            call=call, attempt=attempt, outcome=outcome, text=text
        )
        self._running.discard(task)
        self._news.set()


def _refusal(error: Exception) -> str | None:
    """Why trying again would not help, if it would not."""
    match error:
        case InvalidURI():
            return "that is not an http or https URL"
        case InvalidStatus(response=reply) if reply.status_code in (400, 401, 403, 404):
            with suppress(ValueError, TypeError, KeyError):
                return str(orjson.loads(reply.body)["error"]["message"])
            return f"HTTP {reply.status_code}; check --url and --api-key"
        case ConnectionClosed(rcvd=frame) if frame and frame.code in _FINAL_CODES:
            return frame.reason or "the tools' descriptions are too large"
    return None


_FINAL_CODES = (CloseCode.POLICY_VIOLATION, CloseCode.MESSAGE_TOO_BIG)
