import json
import subprocess
import sys

import pytest

from tests.streams.jobs.support import open_shop
from tests.support.service import REAL, ROOT, Cluster, wait_until
from tokentape.schemas.settings import DEFAULT_MODEL, LogSettings

EXAMPLE = ROOT / "examples" / "shop"


@pytest.mark.weights
def test_the_shop_example_with_the_demo_model(tmp_path):
    settings, output = LogSettings(data=tmp_path / "data"), tmp_path / "results.jsonl"
    with Cluster(settings, tmp_path, command=REAL, model=DEFAULT_MODEL) as cluster:
        edge = cluster.start("serve", "--cache-tokens", "4096")
        with open_shop(edge.url, tmp_path) as shop:
            runner = shop.start(server=("--", sys.executable, EXAMPLE / "server.py"), wait=False)
            cluster.wait_until_serving(edge)
            wait_until(shop.ready, what="the runner")
            run = ["batch", "run", EXAMPLE / "tickets.jsonl", "--url", edge.url, "-o", output]
            subprocess.run([*REAL, *run], check=True)
    replies = [json.loads(row)["response"]["body"] for row in output.read_text().splitlines()]
    for reply in replies:
        print(reply["status"], [item.get("content") or item for item in reply["output"]])
    calls = [reply["output"][0] for reply in replies]
    assert [(call["name"], json.loads(call["arguments"])["order_number"]) for call in calls] == [
        ("track_order", 882),
        ("refund_order", 881),
        ("track_order", 883),
        ("refund_order", 884),
    ]
    assert {(reply["status"], reply["output"][-1]["type"]) for reply in replies} == {
        ("completed", "message")
    }
    assert runner.printed().count("paid back") == 2
