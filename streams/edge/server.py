"""Binding, serving and draining."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn

from tokentape.schemas.base import Failure, OperatorError
from tokentape.schemas.settings import EdgeSettings
from tokentape.streams.audit import routes as audit
from tokentape.streams.audit.archive import Archive
from tokentape.streams.console import routes as console
from tokentape.streams.edge.access import Keys, is_loopback
from tokentape.streams.edge.bodies import MAX_BODY_BYTES
from tokentape.streams.edge.context import Edge
from tokentape.streams.edge.guard import application
from tokentape.streams.edge.hub import Hub
from tokentape.streams.edge.link import LinkedWebSocket, http_protocol
from tokentape.streams.edge.routes import create, service, stored
from tokentape.streams.edge.routes import socket as websocket
from tokentape.streams.jobs import api as jobs
from tokentape.streams.listening import BACKLOG, listen
from tokentape.streams.log.base import Log
from tokentape.streams.tasks import task_group

logger = logging.getLogger(__name__)

EXTENSIONS: list[Callable[[Edge], None]] = [audit.extend, console.extend, jobs.extend]
"""Each adds its routes and tasks to an edge before it starts."""

_RESTARTING = Failure(
    status=503, code="edge_restarting", message="This edge is stopping. Resume from the cursor."
)


def bind(settings: EdgeSettings) -> socket.socket:
    """Claim the address, so that a mistake shows before a model has taken minutes to load."""
    has_keys = bool(Keys(settings))

    def check(address: str) -> None:
        if not has_keys and not is_loopback(address):
            raise OperatorError(
                f"{settings.host} can be reached from other machines, so it needs API keys: "
                "set TOKENTAPE_API_KEYS or --api-keys-file"
            )

    return listen(settings.host, settings.port, check)


async def run_edge(log: Log, settings: EdgeSettings, data: Path, listener: socket.socket) -> None:
    """Serve until cancelled, then drain."""
    _allow_many_connections()
    archive = Archive(log, data)
    hub = Hub(log, archive, settings)
    edge = Edge(log, settings, data, Keys(settings), archive, hub)
    edge.routes += [*create.ROUTES, *stored.ROUTES, *websocket.ROUTES, *service.ROUTES]
    edge.public += service.PUBLIC
    edge.tasks += [archive.run, hub.run]
    for extend in EXTENSIONS:
        extend(edge)
    server = _Server(_configuration(edge))
    host, port, *_ = listener.getsockname()
    async with task_group() as group:
        tasks = [group.create_task(run()) for run in edge.tasks]
        serving = asyncio.create_task(server.serve([listener]))
        logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        try:
            await asyncio.shield(serving)
        finally:
            try:
                # If one of the tasks failed, the rest are being cancelled, and nothing can finish.
                if server.started and not any(task.cancelling() for task in tasks):
                    await server.drain(hub, settings.drain_seconds)
            finally:
                server.should_exit = True
                while not serving.done():  # A request that was on its way may subscribe late.
                    server.interrupt_subscribers()
                    await asyncio.wait([serving], timeout=0.05)
                serving.result()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # They belong to the process, which may run other roles too.

    async def drain(self, hub: Hub, seconds: float) -> None:
        """Take no more connections, and let the responses that are being watched end."""
        for listening in self.servers:
            listening.close()
        for connection in list(self.server_state.connections):
            if not isinstance(connection, LinkedWebSocket):
                connection.shutdown()  # An idle one closes now, a busy one after its reply.
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while hub.has_audience or self._has_requests:
                    await asyncio.sleep(0.05)

    @property
    def _has_requests(self) -> bool:
        """Whether a request is on its way to the log, or its reply to the client."""
        return any(
            not isinstance(connection, LinkedWebSocket)
            and not connection.app_state["link"].subscribers
            for connection in self.server_state.connections
        )

    def interrupt_subscribers(self) -> None:
        for connection in list(self.server_state.connections):
            for subscriber in list(connection.app_state["link"].subscribers):
                subscriber.fail(_RESTARTING)


def _configuration(edge: Edge) -> uvicorn.Config:
    settings = edge.settings
    return uvicorn.Config(
        application(edge),
        interface="asgi3",
        http=http_protocol(settings.slow_reader_seconds),
        ws=LinkedWebSocket,
        ws_max_size=2 * MAX_BODY_BYTES,  # So that a message over the limit gets an answer.
        ws_ping_interval=settings.heartbeat_seconds,
        ws_ping_timeout=4 * max(settings.slow_reader_seconds, 30),
        ws_per_message_deflate=False,  # It costs each connection more memory than all the rest.
        lifespan="off",
        backlog=BACKLOG,
        timeout_keep_alive=75,  # Longer than load balancers keep theirs.
        timeout_graceful_shutdown=2,
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level=logging.WARNING,  # Below this it logs URLs, and those may hold tickets.
        access_log=False,
    )


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
