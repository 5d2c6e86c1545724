"""`tokentape audit` against a running service."""

import json
import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import httpx
import openai
import pytest
from cryptography.hazmat.primitives import serialization

from tests.parsers.support import written
from tests.streams.audit.support import KEY, TOOLS
from tests.support.scripted import MODEL, STALL, ScriptedEngine, call, say, think
from tests.support.service import Cluster, service, wait_until
from tokentape.schemas.settings import LogSettings
from tokentape.streams import cli
from tokentape.streams.cli import audit_api

REFUND = think("The claim is fair.") + "On it.\n" + call("refund", order=881)
KEYS = {"api_keys": "acme:key-a,other:key-o"}


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def audit(monkeypatch, capsys):
    def run(served, *arguments, key="key-a"):
        monkeypatch.setenv("TOKENTAPE_URL", served.url if served else "")
        monkeypatch.setenv("TOKENTAPE_API_KEY", key)
        monkeypatch.setattr(sys, "argv", ["tokentape", "audit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return Ran(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with service(
        LogSettings(data=tmp_path_factory.mktemp("data")), edge=KEYS, api_key="key-a"
    ) as s:
        yield s


def client_of(served, key="key-a"):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)


def chat(served, output, *more, **options):
    messages = [{"role": "user", "content": say(output, "Done.")}, *more]
    return client_of(served).chat.completions.create(
        model=MODEL, messages=messages, tools=TOOLS, **options
    )


def verified(audit, served, folder):
    """The lines of an export that holds every record and verifies."""

    def export():
        text = audit(served, "export").out
        return json.loads(text.splitlines()[-1])["unsealed"] == 0 and text

    (folder / "export.jsonl").write_text(text := wait_until(export))
    ran = audit(None, "verify", folder / "export.jsonl", "--key", folder / "key.pem")
    assert (ran.status, ran.out[:9]) == (0, "Verified:"), ran
    return [json.loads(line) for line in text.splitlines()]


def test_why_was_order_881_refunded(log_settings, audit, tmp_path):
    with service(log_settings, edge=KEYS, api_key="key-a") as served:
        (tmp_path / "key.pem").write_text(audit(served, "key").out)
        asked = chat(served, REFUND, temperature=0.5)
        [made] = asked.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": "Refunded 40 EUR."}
        later = chat(served, REFUND, asked.choices[0].message, result)
        other = chat(served, call("refund", order=882))

        [row] = audit(served, "calls", "--tool", "refund", "--arg", "order=881", "--json").rows
        assert (row["response_id"], row["call_id"]) == (asked.id, made.id)
        assert (row["result"]["text"], row["result"]["response_id"]) == (
            "Refunded 40 EUR.",
            later.id,
        )
        table = audit(served, "calls", "--since", "1h", "--outcome", "returned").out
        assert all(text in table for text in (asked.id, made.id, "881", "Refunded 40 EUR."))
        assert other.id not in table

        shown = audit(served, "show", asked.id).out
        for text in ("<|im_start|>assistant", REFUND, "temperature=0.5", "qwen3", "Takeovers"):
            assert text in shown
        assert audit(served, "replay", asked.id).status == 0
        assert "Replayed 3 outputs: 3 the same" in audit(served, "replay", "--since", "1h").out
        different = audit(served, "replay", asked.id, "--format", "mistral")
        assert (different.status, '- told     "refund"' in different.out) == (1, True)
        [case] = audit(served, "fixture", asked.id).rows
        assert case["expect"]["tool_calls"] == [{"name": "refund", "arguments": {"order": 881}}]

        assert audit(served, "erase", other.id).status == 0
        with pytest.raises(openai.NotFoundError):
            client_of(served).responses.retrieve(other.id)
        client_of(served).responses.delete(later.id)
        assert "was erased" in audit(served, "show", later.id).err
        before = verified(audit, served, tmp_path)
        assert [line["id"] for line in before if line["type"] == "erasure"] == [other.id, later.id]
        assert [line["id"] for line in before if "record" in line] == [asked.id]
        rows = audit(served, "calls", "--json").rows
        assert [(row["call_id"], row["result"]) for row in rows] == [(made.id, None)]

    shutil.rmtree(log_settings.data / "index")
    with service(log_settings, edge=KEYS, api_key="key-a") as served:
        assert audit(served, "calls", "--json").rows == rows
        assert audit(served, "replay", asked.id).status == 0
        assert verified(audit, served, tmp_path)[: len(before) - 1] == before[:-1]
        with pytest.raises(openai.NotFoundError):
            client_of(served).responses.retrieve(other.id)


@pytest.mark.kafka
@pytest.mark.parametrize("log_settings", ["kafka"], indirect=True)
def test_edges_with_keys_of_their_own_vouch_for_each_other(log_settings, audit, tmp_path):
    with Cluster(log_settings, tmp_path) as cluster:
        other = cluster.start("edge", "--data", tmp_path / "elsewhere")
        with service(log_settings) as one:
            asked = chat(one, REFUND)
            cluster.wait_until_serving(other)
            audit(other, "key")
            (tmp_path / "key.pem").write_text(keys := audit(one, "key").out)
            assert keys.count("BEGIN PUBLIC KEY") == 2
            ours, theirs = verified(audit, one, tmp_path), verified(audit, other, tmp_path)
            assert ours[-1]["chain"] == theirs[-1]["chain"]
            assert ours[-1]["key"] != theirs[-1]["key"]
            assert audit(other, "erase", asked.id).status == 0
            assert audit(one, "calls", "--json").rows == []


def test_a_given_key_is_the_only_one_listed(audit, tmp_path):
    encoding = serialization.Encoding.PEM
    private = KEY.private_bytes(
        encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "given.pem").write_bytes(private)
    with service(LogSettings(data=tmp_path)) as served:
        own = audit(served, "key").out
    with service(
        LogSettings(data=tmp_path), edge={"audit_key_file": tmp_path / "given.pem"}
    ) as served:
        (tmp_path / "key.pem").write_text(given := audit(served, "key").out)
        verified(audit, served, tmp_path)
    public = KEY.public_key().public_bytes(
        encoding, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    assert own != given == public.decode()


def test_a_tenant_sees_nothing_of_another(served, audit):
    asked = chat(served, REFUND)
    assert len(audit(served, "calls", "--response", asked.id, "--json").rows) == 1
    for command in ("show", "replay", "fixture", "erase"):
        ran = audit(served, command, asked.id, key="key-o")
        assert (ran.status, "has no record" in ran.err) == (1, True)
    assert audit(served, "calls", "--json", key="key-o").rows == []
    assert "Replayed 0 outputs" in audit(served, "replay", "--since", "1h", key="key-o").out
    assert [row["type"] for row in audit(served, "export", key="key-o").rows] == [
        "export",
        "checkpoint",
    ]
    assert "HTTP 401" in audit(served, "calls", key="wrong").err
    assert audit(served, "show", asked.id).status == 0


def test_kimis_repeating_call_ids_get_their_own_results(audit, tmp_path):
    output = written("kimi_k2", ("refund", {"order": 881}))
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    expected = {}
    with service(LogSettings(data=tmp_path), ScriptedEngine(format="kimi_k2")) as served:
        create = partial(client_of(served).responses.create, input=say(output, "Ok."), tools=tools)
        for customer in ("Ann", "Bo"):
            asked = create(instructions=customer)
            result = {"call_id": "functions.refund:0", "output": f"Paid {customer}."}
            create(
                instructions=customer,
                previous_response_id=asked.id,
                input=[{"type": "function_call_output", **result}],
            )
            expected[asked.id] = result["output"]
        rows = audit(served, "calls", "--json").rows
    assert {row["response_id"]: row["result"]["text"] for row in rows} == expected


def test_output_cannot_steer_the_terminal(served, audit):
    hostile = "\x1b]0;owned\x07\x9b2J\u202e[bold red]x[/]"
    asked = chat(served, hostile + call("lookup", query=hostile).replace("\\u009b", "\x9b"))
    for command in (
        ["show", asked.id],
        ["show", asked.id, "--json"],
        ["calls", "--response", asked.id],
        ["replay", asked.id, "--format", "mistral"],
        ["fixture", asked.id],
    ):
        out = audit(served, *command).out
        assert "[bold red]x[/]" in out
        assert not set(out) & set("\x1b\x07\x9b\u202e"), command


def test_a_response_can_be_erased_while_it_streams(served, audit):
    started = client_of(served).responses.create(
        model=MODEL, input=say(f"Dear Jane{STALL}"), background=True
    )
    wait_until(lambda: served.engine.sequences)
    assert audit(served, "erase", started.id).status == 0
    wait_until(lambda: not served.engine.sequences)
    assert "was erased" in audit(served, "show", started.id).err
    assert "Dear" not in audit(served, "export").out


def test_erased_text_leaves_the_disk_once_the_tape_expires(audit, tmp_path):
    def on_disk(text):
        return any(text in path.read_bytes() for path in tmp_path.rglob("*.sqlite*"))

    settings = LogSettings(data=tmp_path, retention_hours=0.001, compaction_hours=0.0002)
    with service(settings) as served:
        doomed, kept = chat(served, call("lookup", query="Quillfeather")), chat(served, "Marrowby")
        assert audit(served, "erase", doomed.id).status == 0
        wait_until(lambda: not on_disk(b"Quill"))
        assert on_disk(b"Marrowby")
        assert audit(served, "replay", kept.id).status == 0


@pytest.mark.kafka
@pytest.mark.parametrize("log_settings", ["kafka"], indirect=True)
def test_erased_text_leaves_kafkas_disk(log_settings, audit, tmp_path_factory):
    if os.getenv("TOKENTAPE_TEST_KAFKA"):
        pytest.skip("the broker's disk is elsewhere")
    segments = f"kafka*/data/{log_settings.topic_prefix}*/*.log*"

    def on_disk(text):
        for path in tmp_path_factory.getbasetemp().glob(segments):
            with suppress(FileNotFoundError):
                if text in path.read_bytes():
                    return True
        return False

    short = {"retention_hours": 0.001, "compaction_hours": 0.0005, "partitions": 1}
    with service(log_settings.model_copy(update=short)) as served:
        doomed, kept = chat(served, call("lookup", query="Quillfeather")), chat(served, "Marrowby")
        assert audit(served, "show", doomed.id).status == 0
        assert on_disk(b"Quill")
        assert audit(served, "erase", doomed.id).status == 0
        wait_until(lambda: not on_disk(b"Quill"))
        assert audit(served, "replay", kept.id).status == 0


def test_calls_are_paged_to_the_end(served, audit, monkeypatch):
    monkeypatch.setattr(audit_api, "PAGE", 2)
    asked = chat(served, "\n".join(call("refund", order=n) for n in range(5)))
    rows = audit(served, "calls", "--response", asked.id, "--json").rows
    assert [json.loads(row["arguments"])["order"] for row in rows] == [4, 3, 2, 1, 0]
    assert "There are more" in audit(served, "calls", "--response", asked.id, "--limit", 4).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calls", "--arg", "881"], "'881' is not key=value"),
        (["calls", "--outcome", "fine"], "unanswered"),
        (["calls", "--since", "yesterday"], "is not a time"),
        (["calls", "--tool", "caf\udce9"], "must be UTF-8"),
        (["calls", "--api-key", "sécret"], "not printable ASCII"),
        (["show", "../export"], "is not a response id"),
        (["replay"], "either a response id"),
        (["replay", "--since", "1h", "--format", "nope"], "no built-in format"),
        (["verify", "absent.jsonl", "--key", "absent.pem"], "cannot read absent.pem"),
    ],
)
def test_a_mistake_is_named(served, audit, arguments, message):
    ran = audit(served, *arguments)
    assert (ran.status > 0, message in ran.err) == (True, True), ran


def test_a_far_date_and_a_key_from_a_windows_file_do_no_harm(served, audit):
    asked = chat(served, REFUND)
    options = ("--response", asked.id, "--until", "9999-01-01", "--json")
    assert len(audit(served, "calls", *options, key="key-a\r").rows) == 1


def test_a_misspelt_filter_is_refused(served):
    reply = httpx.get(f"{served.url}/v1/audit/calls?tools=x", headers={"x-api-key": "key-a"})
    assert (reply.status_code, "tools" in reply.json()["error"]["message"]) == (400, True)
