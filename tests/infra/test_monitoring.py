"""Each role's metrics, probes and log lines, and the dashboard that reads them."""

import json
import re

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import call, say
from tests.support.service import ROOT, Cluster, free_port, wait_until

ROLES = ("worker", "processor", "edge")


def scrape(port):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    return list(text_string_to_metric_families(text))


def total(families, name, **labels):
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@pytest.mark.parametrize(
    "log_settings", [pytest.param("kafka", marks=pytest.mark.kafka)], indirect=True
)
def test_every_role_reports_its_part(log_settings, tmp_path):
    ports = {role: free_port() for role in ROLES}
    with Cluster(log_settings, tmp_path, env={"TOKENTAPE_LOG_FORMAT": "json"}) as cluster:
        roles = {role: cluster.start(role, "--metrics-port", str(ports[role])) for role in ROLES}
        cluster.wait_until_serving(roles["edge"])
        client = openai.OpenAI(base_url=f"{roles['edge'].url}/v1", api_key="unused")
        response = client.responses.create(
            model="scripted",
            input=say(call("never_declared", secret="swordfish")),
            tools=[{"type": "function", "name": "refund", "parameters": {"type": "object"}}],
        )
        wait_until(lambda: response.id in roles["processor"].printed())
        worker, processor, edge = (scrape(ports[role]) for role in ROLES)
        for port in ports.values():
            assert httpx.get(f"http://127.0.0.1:{port}/ready").status_code == 200

    usage = response.usage
    assert total(worker, "tokentape_tokens_total", kind="prompt") == usage.input_tokens
    assert total(worker, "tokentape_tokens_total", kind="generated") == usage.output_tokens - 1
    assert total(worker, "tokentape_time_to_first_token_seconds_count") == 1
    assert total(processor, "tokentape_responses_total", status="completed") == 1
    assert total(processor, "tokentape_anomalies_total", mark="undeclared") == 1
    for role, families in zip(ROLES, (worker, processor, edge), strict=True):
        assert total(families, "tokentape_lag_seconds_count", stage=role) > 0

    printed = "".join(role.printed() for role in roles.values())
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [line["status"] for line in lines if line.get("response_id") == response.id] == [
        "completed"
    ]
    assert "swordfish" not in printed

    dashboard = (ROOT / "infra" / "grafana-dashboard.json").read_text()
    charted = set(re.findall(r"(tokentape_\w+?)(?:_total|_bucket)?\b", dashboard))
    assert charted
    assert charted <= {family.name for family in worker}
