import asyncio
import json
import sqlite3
from itertools import pairwise

import httpx
import openai
import pytest
from mcp import Client
from mcp.server.mcpserver import MCPServer
from openai.types import Batch, FileObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.streams.jobs.support import (
    batch_when,
    decide,
    finished,
    jsonl,
    line,
    mcp,
    open_shop,
    parked,
    rows,
    start_batch,
)
from tests.support.scripted import FAIL, MODEL, REFUSE, STALL, ScriptedEngine, call, say
from tests.support.service import service, wait_until
from tokentape.schemas.base import OperatorError
from tokentape.schemas.files import MAX_FILE_BYTES
from tokentape.schemas.settings import ClientSettings, LogSettings
from tokentape.streams.catalog import register
from tokentape.streams.jobs.lines import MAX_LINE_CHARACTERS
from tokentape.streams.jobs.results import Collation
from tokentape.streams.jobs.runner.runner import ToolRunner
from tokentape.streams.jobs.runner.toolbox import Toolbox


def sdk(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(client):
    content = bytes(range(256)) * 10_000
    file = client.files.create(file=("data.jsonl", content), purpose="batch")
    FileObject.model_validate(file.to_dict())
    assert (file.bytes, file.filename) == (len(content), "data.jsonl")
    assert client.files.content(file.id).content == content
    assert client.files.retrieve(file.id) == file
    assert client.files.delete(file.id).deleted
    assert file.id not in [each.id for each in client.files.list()]
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)


def test_files_can_be_deleted_while_they_are_paged_through(client):
    made = [client.files.create(file=b"{}", purpose="batch").id for _ in range(5)]
    assert set(made) <= {file.id for file in client.files.list(limit=2)}
    for file in client.files.list(limit=2, purpose="batch"):
        client.files.delete(file.id)
    assert not list(client.files.list(purpose="batch"))


def test_an_upload_that_is_too_large_or_no_form_is_refused(server):
    def form():
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
        yield from [b"a" * (1 << 20)] * (1 + (MAX_FILE_BYTES >> 20))

    url, headers = f"{server.url}/v1/files", {"content-type": "multipart/form-data; boundary=x"}
    assert httpx.post(url, content=form(), headers=headers, timeout=60).status_code == 413
    assert httpx.post(url, content=b"junk", headers=headers).status_code == 400
    assert httpx.post(url, json={}).status_code == 400
    refused = httpx.post(url, data={"purpose": "vision"}, files={"file": b"{}"})
    assert refused.json()["error"]["param"] == "purpose"


def test_each_line_gets_its_result_in_the_files_order(client):
    lines = [line(f"id-{n}", f"Answer {n}.") for n in range(600)]
    batch = finished(client, start_batch(client, lines, metadata={"night": "1"}))
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.model, batch.metadata) == ("completed", MODEL, {"night": "1"})
    assert batch.request_counts.to_dict() == {"total": 600, "completed": 600, "failed": 0}
    assert batch.error_file_id is None
    results = rows(client, batch.output_file_id)
    replies = [Response.model_validate(row["response"]["body"]) for row in results]
    assert [row["custom_id"] for row in results] == [each["custom_id"] for each in lines]
    assert [reply.output_text for reply in replies] == [f"Answer {n}." for n in range(600)]
    assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in replies)
    assert client.responses.retrieve(replies[7].id).to_dict() == results[7]["response"]["body"]
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert next(iter(client.batches.list())).id == batch.id


def test_a_chat_line_ends_at_its_own_tool_call(client):
    tool = {"type": "function", "function": {"name": "ask", "parameters": {"type": "object"}}}
    messages = [{"role": "user", "content": say(call("ask", x=1))}]
    body = {"model": MODEL, "messages": messages, "tools": [tool], "stream": True}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    batch = finished(client, start_batch(client, [request], "/v1/chat/completions"))
    reply = ChatCompletion.model_validate(rows(client, batch.output_file_id)[0]["response"]["body"])
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"x": 1}'


def test_a_bad_line_fails_alone_with_its_number_and_cause(client):
    deep = json.loads("[" * 500 + "]" * 500)
    cases = [
        ('{"custom_id": "torn", ', None, "invalid_json_line"),
        (line("good", "Again."), None, "duplicate_custom_id"),
        (line("url", "Hi.") | {"url": "/v1/embeddings"}, "url", "invalid_url"),
        (line("model", "Hi.", model="other"), "model", "model_not_found"),
        (line("hot", "Hi.", temperature="hot"), "hot", "invalid_request"),
        (line("deep", "Hi.", tools=deep), "deep", "invalid_request"),
        (line("chained", "Hi.", previous_response_id="resp_1"), "chained", "invalid_request"),
        (line("label", "Hi.", tools=[mcp("nobody")]), "label", "mcp_server_not_found"),
        (line("refused", REFUSE), "refused", "scripted_refusal"),
        (line("failed", f"Half {FAIL}"), "failed", "engine_error"),
    ]
    lines = [line("good", "Fine."), "", *(case[0] for case in cases), line("last", "Fine.")]
    batch = finished(client, start_batch(client, lines))
    assert batch.status == "completed"
    assert batch.request_counts.to_dict() == {"total": 12, "completed": 2, "failed": 10}
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["good", "last"]
    errors = rows(client, batch.error_file_id)
    assert [(row["error"]["line"], row["custom_id"], row["error"]["code"]) for row in errors] == [
        (number, *case[1:]) for number, case in enumerate(cases, 3)
    ]
    assert all(row["response"]["status_code"] >= 400 for row in errors)


def test_a_file_of_another_kind_fails_its_batch(client):
    batch = start_batch(client, json.dumps([line("a", "Hi.")]).encode())
    assert (batch.status, batch.request_counts.total) == ("failed", 0)
    assert "JSON array" in batch.errors.data[0].message
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_a_repeated_creation_with_a_key_makes_one_batch(client):
    headers = {"Idempotency-Key": "tonight"}
    first = start_batch(client, [line("a", "Hi.")], extra_headers=headers)
    fields = {"endpoint": "/v1/responses", "completion_window": "24h", "extra_headers": headers}
    assert client.batches.create(input_file_id=first.input_file_id, **fields).id == first.id
    with pytest.raises(openai.ConflictError):
        start_batch(client, [line("b", "Hi.")], extra_headers=headers)


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_halted_batch_keeps_what_is_done_and_accounts_for_the_rest(client, server, status):
    lines = [line("done", "Fine."), *(line(f"stuck-{n}", STALL) for n in range(3))]
    batch = start_batch(client, lines, completion_window="2s" if status == "expired" else "24h")
    batch_when(client, batch, lambda found: found.request_counts.completed)
    if status == "cancelled":
        so_far = httpx.get(f"{server.url}/v1/batches/{batch.id}/results").json()
        assert so_far["custom_id"] == "done"
        client.files.delete(batch.input_file_id)
        assert client.batches.cancel(batch.id).status in ("cancelling", "cancelled")
    batch = finished(client, batch)
    assert batch.status == status
    assert getattr(batch, f"{status}_at")
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["done"]
    errors = rows(client, batch.error_file_id)
    assert [(row["response"], row["error"]["code"]) for row in errors] == [
        (None, f"batch_{status}")
    ] * 3
    wait_until(lambda: not server.engine.sequences, what="the engine to be let go")


def test_a_batch_expires_with_no_worker_at_all(client, server):
    server.run(register(server.log, "taken away"))
    lines = [line(f"{n}", "Hi.", model="taken away") for n in range(3)]
    batch = finished(client, start_batch(client, lines, completion_window="1s"), 20)
    assert (batch.status, batch.request_counts.failed) == ("expired", 3)


def test_a_parked_line_holds_up_only_itself(client, server, shop):
    tools = [mcp(require_approval={"never": {"read_only": True}})]
    lines = [line(f"look-{n}", call("look_up", order=100), "Done.", tools=tools) for n in range(20)]
    batch = start_batch(
        client, [line("pay", call("refund", order=101), "Ok.", tools=tools), *lines]
    )
    waiting = batch_when(client, batch, lambda found: found.request_counts.completed == 20)
    assert (waiting.status, waiting.parked_calls) == ("in_progress", 1)
    [asking] = parked(server.url, batch=batch.id)
    assert asking["custom_id"] == "pay"
    decide(server.url, asking, "approve")
    assert finished(client, batch).request_counts.completed == 21
    assert (len(shop.ledger(100)), len(shop.ledger(101))) == (20, 1)


def test_cancelling_lets_a_running_call_report_and_flags_its_line(client, shop):
    paying = line("paying", call("refund", order=102, gate="late"), "Done.", tools=[mcp()])
    reading = line("reading", call("look_up", order=103), STALL, tools=[mcp()])
    batch = start_batch(client, [paying, reading])
    shop.wait_for_call(102)
    shop.wait_for_call(103)
    client.batches.cancel(batch.id)
    errors = [row["error"] for row in rows(client, finished(client, batch).error_file_id)]
    assert [error["side_effects"] for error in errors] == [True, False]
    shop.open("late")
    wait_until(lambda: client.responses.retrieve(errors[0]["response_id"]).status == "cancelled")
    assert client.responses.retrieve(errors[0]["response_id"]).output[0].output == "refunded 102"


def test_the_window_is_bounded_ordered_by_prefix_and_behind_live_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENTAPE_BATCH_WINDOW", "8")
    with service(LogSettings(data=tmp_path), ScriptedEngine(slots=2)) as server:
        client, engine = sdk(server), server.engine
        lines = [line(f"{n}", f"{STALL}Hi.", instructions=f"Policy {n % 4}.") for n in range(60)]
        batch = start_batch(client, lines)
        wait_until(lambda: len(engine.sequences) == 8, what="a full window")
        assert client.responses.create(model=MODEL, input="Now.").output_text == "You said: Now."
        assert [sequence.live for sequence in engine.sequences.values()] == [False] * 8
        server.release()
        assert finished(client, batch).request_counts.completed == 60
        starts = [chat.messages[0].content for chat in engine.chats if len(chat.messages) > 1]
        assert sum(a != b for a, b in pairwise(starts)) == 3


def test_a_batch_waits_for_its_runners_rather_than_run_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENTAPE_BATCH_WINDOW", "4")
    with service(LogSettings(data=tmp_path)) as server, open_shop(server.url, tmp_path) as shop:
        shop.start("--concurrency", "2")
        client, tools = sdk(server), [mcp()]
        lines = [
            line(f"{n}", call("refund", order=n, gate="go"), "Ok.", tools=tools) for n in range(40)
        ]
        batch = start_batch(client, lines)
        shop.wait_for_call(None, 2)
        finished(client, start_batch(client, [line("other", "Hi.")]))
        assert len(server.engine.chats) <= 1 + 2 + 2 * 4
        shop.open("go")
        assert finished(client, batch).request_counts.completed == 40


def test_a_tenant_reaches_nothing_of_another(tmp_path):
    ann, bob = "a" * 32, "b" * 32
    edge = {"api_keys": f"ann:{ann},bob:{bob}"}
    with (
        service(LogSettings(data=tmp_path / "data"), edge=edge, api_key=ann) as server,
        open_shop(server.url, tmp_path, api_key=ann) as shop,
    ):
        shop.start()
        owner, other = sdk(server, ann), sdk(server, bob)
        tools = [mcp(require_approval="always")]
        batch = start_batch(owner, jsonl([line("a", call("refund", order=1), tools=tools)]))
        batch_when(owner, batch, lambda found: found.parked_calls)
        [waiting] = owner.get("/parked_calls", cast_to=object)["data"]
        call_id, question = (
            waiting["id"],
            owner.responses.retrieve(waiting["response_id"]).output[1],
        )
        answer = {"type": "mcp_approval_response", "approval_request_id": question.id}
        with pytest.raises(openai.NotFoundError, match="No response has the id"):
            other.responses.create(model=MODEL, input=[{**answer, "approve": True}])
        http = httpx.Client(base_url=f"{server.url}/v1", headers={"authorization": f"Bearer {bob}"})
        for path in ("files", "batches", "parked_calls", "tool_runners"):
            assert http.get(path).json()["data"] == []
        for method, path in [
            ("GET", f"files/{batch.input_file_id}"),
            ("GET", f"files/{batch.input_file_id}/content"),
            ("DELETE", f"files/{batch.input_file_id}"),
            ("GET", f"batches/{batch.id}"),
            ("GET", f"batches/{batch.id}/results"),
            ("POST", f"batches/{batch.id}/cancel"),
            ("GET", f"parked_calls/{call_id}"),
            ("POST", f"parked_calls/{call_id}/approve"),
        ]:
            assert http.request(method, path).status_code == 404, path
        stolen = {"input_file_id": batch.input_file_id, "endpoint": "/v1/responses"}
        assert http.post("batches", json=stolen).status_code == 404
        with pytest.raises(openai.BadRequestError, match="No runner has offered"):
            other.responses.create(model=MODEL, input="Hi.", tools=[mcp()])
        toolbox = Toolbox(lambda: Client(MCPServer("empty")), 1)
        stranger = ToolRunner(ClientSettings(url=server.url, api_key="c" * 32), "shop", toolbox, 1)
        with pytest.raises(OperatorError, match="refused"):
            asyncio.run(stranger.run())


def test_a_line_that_is_too_large_for_the_log_fails_and_does_not_hold_up_its_batch(client):
    huge = line("huge", "Hi.", instructions="\U0001f600" * (MAX_LINE_CHARACTERS - 200))
    lines = [json.dumps(huge, ensure_ascii=False), line("small", "Hi.")]
    batch = finished(client, start_batch(client, lines))
    assert [row["error"]["code"] for row in rows(client, batch.error_file_id)] == [
        "request_too_large"
    ]
    assert batch.request_counts.completed == 1


def test_a_batch_that_does_not_fit_on_disk_waits_and_lets_others_finish(client, monkeypatch):
    gather, is_full = Collation.gather, True

    async def gather_unless_large(collation, board, batch):
        if is_full and batch.metadata:
            raise sqlite3.OperationalError("database or disk is full")
        await gather(collation, board, batch)

    monkeypatch.setattr(Collation, "gather", gather_unless_large)
    large = start_batch(client, [line("a", "Hi.")], metadata={"size": "large"})
    batch_when(client, large, lambda found: found.status == "finalizing")
    assert finished(client, start_batch(client, [line("a", "Hi.")])).status == "completed"
    is_full = False
    assert finished(client, large).request_counts.completed == 1
