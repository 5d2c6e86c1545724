"""One chaos run: two of each role on real Kafka, under steady load and a list of faults."""

import asyncio
import itertools
import time
from dataclasses import dataclass

from tests.chaos.checker import History, Truth
from tests.chaos.clients import Clients, Stream, request_for
from tests.chaos.deployment import deploy
from tests.chaos.nemesis import KINDS, PATIENCE_SECONDS, Nemesis
from tests.chaos.scripts import Script, random_output

STEP_SECONDS = 0.08
"""A response then takes about five seconds, so most of them meet a fault."""


@dataclass
class Report:
    anomalies: list
    truth: Truth
    nemesis: Nemesis
    clients: Clients
    seconds: float

    def __str__(self):
        histories, struck = self.clients.histories, self.nemesis.struck
        return "\n".join(
            [
                f"{len(self.truth.deltas)} responses in {self.seconds:.0f} s, seen in "
                f"{len(histories)} histories of {sum(len(h.events) for h in histories)} events",
                f"{struck.total()} faults, {self.nemesis.in_call} of them while a call's "
                f"arguments were streaming: {dict(sorted(struck.items()))}",
                f"{len(+self.truth.takeovers)} responses went on under a new claim, "
                f"{len(self.truth.taken_over_in_call)} of them inside a call",
                f"{self.nemesis.refusals} probes got a 503 while the broker was down",
                f"client retries: {dict(self.clients.retries)}",
                *(f"{kind}: {name}: {detail[:400]}" for kind, name, detail in self.anomalies[:50]),
                f"{len(self.anomalies)} anomalies",
            ]
        )


async def storm(kafka, brokers, folder, rng, faults, *, responses, users, say=print):
    """The faults are spread over the responses, so a slow machine runs the same test for longer."""
    began, ended, is_over = time.monotonic(), [], False

    async def user():
        while not is_over:
            script = Script([random_output(rng, 10, rng.choice((0, 1, 1, 2)))])
            body = request_for(script.message, background=rng.random() < 0.2)
            stream = Stream(History("", "creator"))
            async with asyncio.TaskGroup() as tasks:
                creating = tasks.create_task(clients.create(body, drop_chance=0.005, stream=stream))

                await asyncio.wait([creating], timeout=rng.uniform(1, 6))
                if stream.history.response and rng.random() < 0.1:
                    await clients.watch(stream.history.response, socket=True)
            if stream.has_ended:
                ended.append(stream.history)
            if ended and rng.random() < 0.1:  # An older one, which by now may be only a record.
                earlier = rng.choice(ended)
                await clients.watch(earlier.response, start=rng.randrange(len(earlier.events)))

    with deploy(kafka, folder, step_seconds=STEP_SECONDS) as deployment:
        await deployment.start(worker=2, processor=2, edge=2)
        async with Clients(deployment.edges, rng) as clients:
            nemesis = Nemesis(deployment, brokers, clients, rng, lambda s: say(s, len(ended)))
            running = [asyncio.create_task(user()) for _ in range(users)]
            points = sorted(rng.randrange(responses) for _ in faults[1:])
            schedule = zip(faults, [*points, responses], strict=True)
            await nemesis.strike(schedule, lambda: len(ended))
            is_over = True
            done, unfinished = await asyncio.wait(running, timeout=PATIENCE_SECONDS)
            for task in unfinished:
                task.cancel()
            for task in done:
                task.result()
            truth, anomalies = await deployment.judge(clients)
    return Report(nemesis.anomalies + anomalies, truth, nemesis, clients, time.monotonic() - began)


def random_faults(rng, count, broker_share):
    ways = ("kill", "kill", "kill", "pause", "pause", "terminate", "scale")
    common = [*map(" ".join, itertools.product(ways, KINDS)), "wipe edge"]
    faults = rng.choices(common, k=count)
    for number, place in enumerate(rng.sample(range(count), round(count * broker_share))):
        faults[place] = "terminate broker" if number % 3 == 2 else "kill broker"
    return faults
