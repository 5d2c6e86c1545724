"""The real worker, processor, archiver and fold driver, over a faulty log in virtual time.

python -m tests.chaos.simulation FIRST_SEED LAST_SEED
"""

import asyncio
import itertools
import logging
import random
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import orjson

from tests.chaos.checker import Evidence, History, check
from tests.chaos.faulty_log import Cluster, Connection, Risks
from tests.chaos.scripts import POISON, POISON_PROMPT, TOOLS, ChaosEngine, Script, random_output
from tests.chaos.virtual_time import VirtualLoop
from tests.support.scripted import MODEL, REFUSE
from tokentape.schemas.chat import Chat, Message, Sampling
from tokentape.schemas.codec import encode
from tokentape.schemas.ids import Place, place_of, response_id
from tokentape.schemas.requests import Close, Note, Outcome, Submit
from tokentape.schemas.settings import LogSettings, WorkerSettings
from tokentape.streams import clock
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.log import driver
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.processor.role import tape_fold
from tokentape.streams.readers import DeltaReader, latest_mark
from tokentape.streams.worker.role import run_worker

STORM_SECONDS = 3
PATIENCE_SECONDS = 120
LOG_SETTINGS, WORKER_SETTINGS = LogSettings(), WorkerSettings()
GARBAGE = (b"\xff", b"[]", b'{"v":1}', b"")


@dataclass
class Result:
    evidence: Evidence
    faults: Counter


def simulate(seed):
    rng = random.Random(seed)
    loop = VirtualLoop(lambda: rng.choice((0, 0.002, 0.05)))
    virtual = SimpleNamespace(time=loop.time, time_ns=lambda: int(loop.time() * 1e9))
    with (
        patch.object(clock, "time", virtual),
        # At the real pace, hardly a snapshot would fall inside a response as short as these.
        patch.object(driver, "SNAPSHOT_SECONDS", rng.choice((0.02, 0.2, 1))),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        logging.disable(logging.CRITICAL)
        try:
            return runner.run(Simulation(rng).run())
        finally:
            logging.disable(logging.NOTSET)


class Simulation:
    def __init__(self, rng):
        self.rng = rng
        # Each run has only some kinds of fault, since one kind can hide another.
        scales = dict.fromkeys(("crash", "pause", "failed_write"), 0.03)
        scales |= {"failed_read": 0.05, "stale_snapshot": 0.5, "bad_delivery": 0.3}
        self.is_calm = rng.random() < 0.08
        """Then only poisoned requests kill workers, and no other request may take the blame."""
        risks = {name: rng.choice((0, most / 3, most)) for name, most in scales.items()}
        self.cluster = Cluster(rng, Risks() if self.is_calm else Risks(**risks), rng.choice((1, 2)))
        self.topics = ModelTopics(model=MODEL, partitions=self.cluster.partitions)
        self.evidence = Evidence()
        self.lives = itertools.count()
        self.roles, self.engines = {}, {}
        self.seen = defaultdict(list)
        """The kinds of the deltas that the first reader has had, by response."""

    async def run(self):
        rng, partitions = self.rng, range(self.cluster.partitions)
        self.edge = Connection(self.cluster)
        async with asyncio.TaskGroup() as tasks:
            roles = [self._worker] * rng.choice((1, 2)) + [self._processor] * rng.choice((1, 2))
            background = [
                tasks.create_task(coroutine)
                for coroutine in (
                    *(self._keep_running(slot, role) for slot, role in enumerate(roles)),
                    *(self._read_from_the_start(partition) for partition in partitions),
                    *(self._read_as_a_new_edge(partition) for partition in partitions),
                    self._storm(),
                )
            ]
            clients = [tasks.create_task(self._client(n)) for n in range(rng.randint(2, 5))]
            await asyncio.sleep(STORM_SECONDS)
            self.cluster.risks = Risks()
            await asyncio.wait(clients, timeout=PATIENCE_SECONDS)
            await asyncio.sleep(5)
            self._gather_evidence()
            for task in background + clients:
                task.cancel()
        return Result(self.evidence, self.cluster.faults)

    async def _keep_running(self, slot, role):
        while True:
            log = Connection(self.cluster, on_crash=lambda: self.roles[slot].cancel())
            life = self.roles[slot] = asyncio.create_task(role(slot, log))
            await asyncio.wait([life])
            with suppress(asyncio.CancelledError, LogUnavailable):
                life.result()
            await asyncio.sleep(self.rng.uniform(0, 0.5))

    async def _worker(self, slot, log):
        pace = {"step_seconds": self.rng.choice((0.02, 0.05)), "stride": self.rng.choice((2, 5))}
        engine = self.engines[slot] = ChaosEngine(next(self.lives), log.crash, **pace)
        await run_worker(log, engine, WORKER_SETTINGS, LOG_SETTINGS)

    async def _processor(self, slot, log):
        await log.run(tape_fold(log, self.topics))

    async def _storm(self):
        """The faults that no write brings about: a clean stop, and an unreadable entry."""
        rng, topics = self.rng, [self.topics.requests, self.topics.tokens]
        if not self.cluster.risks.failed_write:  # Or it could pass for the frame that was lost.
            topics.append(self.topics.deltas)
        for _ in range(0 if self.is_calm else rng.randrange(4)):
            await asyncio.sleep(rng.uniform(0, STORM_SECONDS / 3))
            fault = rng.choice(("stop", "garbage"))
            self.cluster.faults[fault] += 1
            if fault == "stop":
                rng.choice(list(self.roles.values())).cancel()
            else:
                partition = rng.randrange(self.cluster.partitions)
                self.cluster.write(rng.choice(topics), partition, rng.choice(GARBAGE))

    async def _client(self, number):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, STORM_SECONDS * 0.7))
        kind = rng.choice(
            ("plain", "plain", "plain", "choices", "loop", "cancel", "cut", "refused")
        )
        script = Script([random_output(rng, 6, rng.randint(kind == "loop", 2))])
        if self.is_calm and number == 0:
            kind = "poison"
            self.cluster.faults[kind] += 1
            script = Script([rng.choice((POISON_PROMPT, "so " + POISON))], 1, {"worker_crashed"})
        elif kind == "choices":
            script.choices = 2
        elif kind == "loop":
            script.turns.append(random_output(rng, 4, 0))
        elif kind == "cancel":
            script.endings.add("cancelled")
        elif kind == "cut":
            script.endings.add("incomplete")
        elif kind == "refused":
            script = Script([REFUSE], 1, {"scripted_refusal"})
        if not self.is_calm:
            script.endings.add("worker_crashed")

        place = Place(self.topics.key, rng.randrange(self.cluster.partitions))
        id = response_id(place, (str(number),))
        submit = self._submit(id, script, kind)
        await self._send(submit, submit.key)
        self.evidence.accepted[id] = script
        if kind == "plain" and rng.random() < 0.3:  # A retry with the same Idempotency-Key.
            await asyncio.sleep(rng.uniform(0, 2))
            await self._send(submit, submit.key)
        if kind == "cancel":
            await asyncio.sleep(rng.uniform(0, 0.6))
            await self._send(Close(id=id, outcome=Outcome(status="cancelled")))
        if kind == "loop" and await self._wait_for(id, "paused", "ended") == "paused":
            await self._send(Note(id=id, number=0, call_id="call", state="returned", text="ok"))
            submit = self._submit(id, script, kind, turn=1)
            await self._send(submit, submit.key)
        await self._wait_for(id, "ended")

    def _submit(self, id, script, kind, turn=0):
        messages = [Message(role="user", content=script.message), Message(role="assistant")]
        sampling = Sampling(seed=0, max_tokens=self.rng.randint(1, 30) if kind == "cut" else None)
        return Submit(
            id=id,
            turn=turn,
            at=clock.now_ms(),
            tenant="default",
            model=MODEL,
            api="responses",
            salt="00",
            background=True,
            hosted={"search": "runner"} if kind == "loop" else {},
            absent_before=len(self.cluster.entries[self.topics.requests.name, place_of(id)[1]]),
            chat=Chat(
                messages=messages[: turn + 1],
                tools=TOOLS,
                choices=script.choices,
                sampling=sampling,
            ),
        )

    async def _send(self, request, key=None):
        """Until it is confirmed, so a write that failed but landed is on the log twice."""
        partition, value = place_of(request.id).partition, encode(request.to_json())
        while True:
            with suppress(LogUnavailable):
                return await self.edge.append(self.topics.requests, partition, value, key)
            await asyncio.sleep(self.rng.uniform(0, 1))

    async def _wait_for(self, id, *kinds):
        while not self.seen[id] or self.seen[id][-1] not in kinds:
            await self.cluster.change(id)
        return self.seen[id][-1]

    async def _read_from_the_start(self, partition):
        reader = DeltaReader(self.topics.deltas)
        async for id, deltas in self._read(reader, partition, "first edge"):
            self.seen[id] += [delta[0] for delta in deltas]
            self.cluster.announce(id)

    async def _read_as_a_new_edge(self, partition):
        await asyncio.sleep(self.rng.uniform(0, STORM_SECONDS + 1))
        while True:
            with suppress(LogUnavailable):
                mark = await latest_mark(self.edge, self.topics.deltas, partition)
                break
        reader = DeltaReader.at_mark(self.topics.deltas, mark)
        async for _ in self._read(reader, partition, "new edge", joins_late=True):
            pass

    async def _read(self, reader, partition, client, joins_late=False):
        histories = {}
        async for batch in self.edge.follow(reader.topic, {partition: reader.offset}):
            for frame in filter(None, map(reader.take, batch)):
                for id, first, deltas in frame["groups"]:
                    if id not in histories:
                        histories[id] = History(id, client, first or 0 if joins_late else 0)
                        self.evidence.histories.append(histories[id])
                    events = histories[id].events
                    events += enumerate(deltas, len(events) if first is None else first)
                    yield id, deltas

    def _gather_evidence(self):
        evidence, topics, cluster = self.evidence, self.topics, self.cluster
        evidence.tapes, evidence.deltas, evidence.records = (
            [list(cluster.entries[topic.name, n]) for n in range(cluster.partitions)]
            for topic in (topics.tokens, topics.deltas, topics.records)
        )
        evidence.histories += [
            History(id, "its client") for id in evidence.accepted if not self.seen[id]
        ]
        for saved in filter(None, cluster.snapshots.values()):
            fold = orjson.loads(saved[-1])["state"]["fold"]
            evidence.held |= {*fold["running"], *fold["paused"]}
        for engine in self.engines.values():
            evidence.held |= {choice.turn.request.id for choice in engine.sequences}


if __name__ == "__main__":
    faults, bad_seeds = Counter(), []
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        result = simulate(seed)
        faults += result.faults
        if anomalies := check(result.evidence):
            bad_seeds.append(seed)
            print(f"seed {seed}:", *anomalies[:3], sep="\n  ")
    print(f"{faults.total()} faults {dict(faults)}; seeds with anomalies: {bad_seeds}")
    sys.exit(bool(bad_seeds))
