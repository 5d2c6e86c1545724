"""The edge's routes for files, batches, parked calls and tool runners."""

from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.jobs import owned
from tokentape.schemas.requests import Submit
from tokentape.streams.edge.context import Edge
from tokentape.streams.jobs.api.batches import BatchRoutes
from tokentape.streams.jobs.api.files import FileRoutes
from tokentape.streams.jobs.api.parked import ParkedRoutes
from tokentape.streams.jobs.api.runners import RunnerRoutes
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.hosting import host

MAX_OPEN_CALLS = 10_000
"""For each tenant, outside batches. A job runner holds every waiting loop in memory."""


def extend(edge: Edge) -> None:
    board = Board(edge.log)
    parked, runners = ParkedRoutes(board), RunnerRoutes(board)
    for part in (FileRoutes(board), BatchRoutes(board, edge.settings), parked, runners):
        edge.routes += part.routes()
    edge.tasks += [board.run, runners.bury_silent]

    def host_tools(tenant: str, body: Json, submit: Submit) -> Submit:
        if not board.loaded.is_set():
            raise Refusal("The edge is still starting.", status=503, code="starting")
        _check_room(board, tenant)
        return host(body, submit, lambda label: board.offers.get(owned(tenant, label)))

    edge.host_tools, edge.decide_calls = host_tools, parked.take_verdicts


def _check_room(board: Board, tenant: str) -> None:
    if len(board.calls) < MAX_OPEN_CALLS:
        return
    own = sum(call.tenant == tenant and not call.batch for call in board.calls.values())
    if own >= MAX_OPEN_CALLS:
        message = (
            f"{MAX_OPEN_CALLS:,} tool calls are open already. Decide those that "
            "`tokentape batch parked` lists, or cancel their responses."
        )
        raise Refusal(message, status=429, code="too_many_open_calls")
