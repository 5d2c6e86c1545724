"""Real processes, killed while a batch of tool loops runs. TOKENTAPE_TEST_JOBS sets its size."""

import os
import time
from collections import Counter

import openai

from tests.streams.jobs.support import (
    FINISHED,
    agent_lines,
    check_agent_batch,
    open_shop,
    resolve_unknown,
    start_batch,
)
from tests.support.service import Cluster, get_json

JOBS = int(os.environ.get("TOKENTAPE_TEST_JOBS", 128))


def test_each_job_has_one_result_and_no_side_effect_runs_twice(log_settings, tmp_path):
    window = JOBS // (32 if log_settings.kafka else 8)
    env = {"SCRIPTED_STEP_SECONDS": f"{JOBS / 25_000}", "TOKENTAPE_BATCH_WINDOW": str(window)}
    with Cluster(log_settings, tmp_path, env=env) as cluster:
        names = ("worker", "processor", "edge") if log_settings.kafka else ("serve",)
        roles = [cluster.start(name) for name in names]
        edge = roles[-1]
        cluster.wait_until_serving(edge)
        client = openai.OpenAI(base_url=f"{edge.url}/v1", api_key="none")
        with open_shop(edge.url, tmp_path) as shop:
            runners = [shop.start("--concurrency", "4", seconds=0.02) for _ in range(2)]
            victims = [runners[0], *roles * (1 if log_settings.kafka else 2)] * max(1, JOBS // 1000)
            marks = [JOBS * (n + 1) // (len(victims) + 2) for n in range(len(victims))]
            batch, resolved = start_batch(client, agent_lines(JOBS)), set()
            path, deadline = f"{edge.url}/v1/batches/{batch.id}", time.monotonic() + 200 + JOBS
            while not (shown := get_json(path)) or shown["status"] not in FINISHED:
                assert time.monotonic() < deadline, shown
                # The tool's ledger is the measure, since it goes on while the edge is down.
                refunds = (tmp_path / "ledger.jsonl").read_text().count("refund")
                if marks and refunds >= marks[0]:
                    assert refunds < JOBS, "the fault came too late"
                    marks.pop(0)
                    victims[0].kill()
                    victims.pop(0).start()
                resolved |= resolve_unknown(shop)
                time.sleep(0.1)
            assert not victims
            check_agent_batch(client, client.batches.retrieve(batch.id), shop, JOBS)
            runs = Counter(entry["key"] for entry in shop.ledger())
            print(
                f"{JOBS} jobs, {len(runs)} calls, {len(resolved)} parked as unknown, "
                f"{runs.total() - len(runs)} read-only calls repeated"
            )
