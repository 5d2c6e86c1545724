"""`make chaos`: kill, pause and rescale real processes under load, then check what clients saw."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.chaos.storm import random_faults, storm
from tests.support.kafka import cluster


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--faults", type=int, default=200, help="how many faults")
    parser.add_argument("--responses", type=int, default=10_000, help="the fewest responses")
    parser.add_argument("--brokers", type=int, default=1, help="3 gives replication 3")
    parser.add_argument("--broker-share", type=float, default=0.02, help="faults that hit a broker")
    parser.add_argument("--users", type=int, default=400, help="requests at once")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="picks faults")
    options = parser.parse_args()

    rng, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="tokentape-chaos-"))
    print(f"seed {options.seed}; each process's output is in {folder}, kept if the run fails")

    def say(fault, responses):
        print(f"{time.strftime('%X')} {fault}, after {responses} responses", flush=True)

    faults = random_faults(rng, options.faults, options.broker_share)
    with cluster(folder, options.brokers) as brokers:
        kafka = ",".join(broker.address for broker in brokers)
        pace = {"users": options.users, "responses": options.responses}
        report = uvloop.run(storm(kafka, brokers, folder, rng, faults, say=say, **pace))
    print(report)
    if report.anomalies:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
