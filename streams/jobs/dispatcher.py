"""Which runner gets a call, and which job gets a runner that has room again."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tokentape.schemas.jobs import Runner, owned
from tokentape.schemas.requests import Note, Request
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.job import Call, Job


class Need(NamedTuple):
    is_batch: bool
    """First, so that sorting puts live requests ahead."""
    tenant: str
    label: str
    tool: str


class Dispatcher:
    """A partition gives a runner no more than it can start: what it holds at death is unknown."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._load: Counter[str] = Counter()
        self._held: dict[str, list[str]] = {}
        """By job, the runners of its calls."""
        self._queues: defaultdict[Need, dict[str, str | None]] = defaultdict(dict)
        """Jobs that wait for a runner, oldest first, with their batch."""
        self.queued: Counter[str | None] = Counter()
        """How many those are, by batch."""

    def find_runner(self, job: Job, call: Call) -> str | None:
        """If there is none, the job will come out of `unblocked` once there is."""
        request = job.request
        need = Need(bool(request.batch), request.tenant, request.hosted[call.tool], call.tool)
        if runner := self._least_busy(need):
            return runner.id
        if job.id not in self._queues[need]:
            self._queues[need][job.id] = request.batch
            self.queued[request.batch] += 1
        return None

    def account(self, job: Job, pending: Request | None = None) -> None:
        """Count the job's calls against their runners, with the one that is being dispatched."""
        runners = [call.runner for call in job.calls if call.state == "dispatched"]
        if isinstance(pending, Note) and pending.state == "dispatched":
            runners.append(pending.by)
        for name in self._held.pop(job.id, ()):
            self._load[name] -= 1
            if not self._load[name]:
                del self._load[name]
        if runners and job.is_paused:
            self._held[job.id] = [owned(job.request.tenant, runner or "") for runner in runners]
            self._load.update(self._held[job.id])

    def unblocked(self) -> Iterator[str]:
        """Waiting jobs, oldest first, for as long as the caller leaves a runner with room."""
        for need in sorted(self._queues):
            queue = self._queues[need]
            while queue and self._least_busy(need):
                job_id = next(iter(queue))
                self._dequeue(queue, job_id)
                yield job_id
            if not queue:
                del self._queues[need]

    def forget(self, job: Job) -> None:
        for queue in self._queues.values():
            if job.id in queue:
                self._dequeue(queue, job.id)

    def _dequeue(self, queue: dict[str, str | None], job_id: str) -> None:
        batch = queue.pop(job_id)
        self.queued[batch] -= 1
        if not self.queued[batch]:
            del self.queued[batch]

    def _least_busy(self, need: Need) -> Runner | None:
        able = (
            runner
            for runner in self._board.runners.values()
            if (runner.state, runner.tenant, runner.label) == ("ready", need.tenant, need.label)
            and need.tool in runner.tools
            and self._load[runner.name] < runner.capacity
        )
        return min(able, key=lambda runner: self._load[runner.name] / runner.capacity, default=None)
