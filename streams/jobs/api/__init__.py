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


def extend(edge: Edge) -> None:
    board = Board(edge.log)
    parked, runners = ParkedRoutes(board), RunnerRoutes(board)
    for part in (FileRoutes(board), BatchRoutes(board, edge.settings), parked, runners):
        edge.routes += part.routes()
    edge.tasks += [board.run, runners.bury_silent]

    def host_tools(tenant: str, body: Json, submit: Submit) -> Submit:
        if not board.loaded.is_set():
            raise Refusal("The edge is still starting.", status=503, code="starting")
        return host(body, submit, lambda label: board.offers.get(owned(tenant, label)))

    edge.host_tools, edge.decide_calls = host_tools, parked.take_verdicts
