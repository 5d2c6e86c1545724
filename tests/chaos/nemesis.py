"""The faults of a chaos run. Each strikes, waits, and puts right what it broke."""

import asyncio
import shutil
import signal
import time
from collections import Counter
from functools import partial

from aiokafka.admin import AIOKafkaAdminClient

from tests.chaos.checker import Anomaly
from tests.chaos.clients import request_for
from tests.streams.log.helpers import until

KINDS = ("worker", "processor", "edge")
MOST_OF_A_KIND = 3
FLOWING_SECONDS = 0.3
PATIENCE_SECONDS = 400


class Nemesis:
    def __init__(self, deployment, brokers, clients, rng, say=lambda line: None):
        self._deployment, self._brokers = deployment, brokers
        self._clients, self._rng, self._say = clients, rng, say
        self._busy = set()
        """Roles and brokers with a fault under way."""
        self.struck = Counter()
        self.in_call = 0
        """Faults that struck while a call's arguments were flowing to a client."""
        self.refusals = 0
        """New requests that got their 503 while the only broker was down."""
        self.anomalies = []
        self.faults = {
            **{f"kill {kind}": partial(self._kill, kind) for kind in KINDS},
            **{f"terminate {kind}": partial(self._terminate, kind) for kind in KINDS},
            **{f"pause {kind}": partial(self._pause, kind) for kind in KINDS},
            **{f"scale {kind}": partial(self._scale, kind) for kind in KINDS},
            "wipe edge": partial(self._kill, "edge", wipe=True),
            "kill broker": partial(self._restart_broker, "kill"),
            "terminate broker": partial(self._restart_broker, "stop"),
        }

    async def strike(self, schedule, ended):
        """Each fault waits until `ended()` reaches its number, and a call is flowing."""
        async with asyncio.TaskGroup() as tasks:
            for name, due in schedule:
                try:
                    await until(partial(self._can_strike, name, due, ended), PATIENCE_SECONDS)
                except TimeoutError:
                    self.anomalies.append(Anomaly("stuck", "all", "no call streams any more"))
                    break
                if "broker" in name:
                    await self._aim_at_a_leader()
                self.struck[name] += 1
                self.in_call += self._is_in_call()
                self._say(f"fault {self.struck.total()}: {name}")
                tasks.create_task(self.faults[name]())
                await asyncio.sleep(self._rng.uniform(0.1, 1))
        self._note_deaths()

    def _is_in_call(self):
        recently = time.monotonic() - FLOWING_SECONDS
        return any(s.is_in_call and s.times[-1] > recently for s in self._clients.open)

    def _idle(self, kind):
        return [role for role in self._deployment.roles[kind] if role not in self._busy]

    def _can_strike(self, name, due, ended):
        self._note_deaths()
        kind = name.split()[1]
        is_free = self._busy.isdisjoint(self._brokers) if kind == "broker" else self._idle(kind)
        return is_free and ended() >= due and self._is_in_call()

    def _note_deaths(self):
        for role in (role for kind in KINDS for role in self._idle(kind) if not role.is_alive):
            last_line = role.printed().strip().rpartition("\n")[2]
            if "cannot reach Kafka" not in last_line and "Kafka is unavailable" not in last_line:
                self.anomalies.append(Anomaly("died", role.output.name, last_line))
            role.start()  # As a supervisor does with a role that started during an outage.

    def _take(self, kind):
        self._busy.add(role := self._rng.choice(self._idle(kind)))
        return role

    async def _bring_back(self, role):
        await asyncio.sleep(self._rng.uniform(0, 2))
        role.start()
        await asyncio.sleep(3)  # A fault before it is up would hit nothing.
        self._busy.discard(role)

    async def _kill(self, kind, wipe=False):
        (role := self._take(kind)).kill()
        if wipe:
            shutil.rmtree(role.data, ignore_errors=True)
        await self._bring_back(role)

    async def _stop(self, role):
        role.signal(signal.SIGTERM)
        try:
            await until(lambda: not role.is_alive, 45)
        except TimeoutError:
            self.anomalies.append(Anomaly("stuck", role.output.name, "it ignores SIGTERM"))
            role.kill()

    async def _terminate(self, kind):
        await self._stop(role := self._take(kind))
        await self._bring_back(role)

    async def _pause(self, kind):
        """Often for longer than its session, so that it wakes as a stale owner."""
        (role := self._take(kind)).signal(signal.SIGSTOP)
        await asyncio.sleep(self._rng.uniform(3, 10))
        role.signal(signal.SIGCONT)
        self._busy.discard(role)

    async def _scale(self, kind):
        roles = self._deployment.roles[kind]
        if len(roles) < MOST_OF_A_KIND:
            self._deployment.add(kind)
        else:
            roles.remove(role := self._take(kind))
            await self._stop(role)

    async def _aim_at_a_leader(self):
        settings, topics = self._deployment.settings, self._deployment.topics
        admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka.split(","))
        try:
            await admin.start()
            [tape] = await admin.describe_topics([f"{settings.topic_prefix}.{topics.tokens.name}"])
        finally:
            await admin.close()
        partition = self._rng.choice(tape["partitions"])
        assert len(partition["replicas"]) == min(3, len(self._brokers))
        self._leader = self._brokers[max(1, partition["leader"]) - 1]

    async def _expect_a_503(self, edge):
        body, headers = (
            request_for("Anyone?", background=True),
            {"Idempotency-Key": str(time.time())},
        )
        url = f"{edge.url}/v1/responses"
        status = await self._clients.status("POST", url, json=body, headers=headers)
        self.refusals += status == 503
        if status not in (503, None):
            self.anomalies.append(Anomaly("wrong", edge.output.name, f"{status} with no broker"))

    async def _restart_broker(self, way):
        self._busy.add(broker := self._leader)
        await asyncio.to_thread(getattr(broker, way))
        if len(self._brokers) > 1:
            await asyncio.sleep(20)  # Until the others have noticed, and taken its place.
        else:
            await asyncio.gather(*map(self._expect_a_503, self._idle("edge")))
        await asyncio.to_thread(broker.start)
        await asyncio.sleep(10 * (len(self._brokers) > 1))  # To get back in sync.
        self._busy.discard(broker)
