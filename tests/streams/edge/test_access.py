import logging
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.streams.edge.wire import (
    ENDS,
    body,
    client_of,
    create,
    error_of,
    replay,
    until,
    websocket,
)
from tests.support.scripted import STALL, say
from tests.support.service import get_json, service, wait_until
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import EdgeSettings, LogSettings
from tokentape.streams.edge.server import bind

KEYS = "alice:key-of-alice, alice:second-of-alice, bob:key-of-bob"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    log = LogSettings(data=tmp_path_factory.mktemp("keyed"))
    settings = {"api_keys": KEYS, "allowed_origins": "https://app.example", "drain_seconds": 0}
    with service(log, edge=settings, api_key="key-of-bob") as running:
        yield running


@pytest.fixture(scope="module")
def alice(keyed):
    with client_of(keyed, "key-of-alice") as http:
        yield http


@pytest.fixture(scope="module")
def bob(keyed):
    with client_of(keyed, "key-of-bob") as http:
        yield http


@pytest.fixture(scope="module")
def anyone(keyed):
    with client_of(keyed) as http:
        yield http


def ticket_for(http, **asked):
    return http.post("/v1/tickets", json=asked).json()["ticket"]


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "elsewhere.example"},
        {"host": "127.0.0.1.elsewhere.example"},
        {"host": "["},
        {"origin": "https://elsewhere.example"},
        {"origin": "http://localhost:1"},
        {"origin": "null"},
    ],
)
def test_without_keys_a_foreign_host_or_origin_is_refused(http, headers):
    assert error_of(http.get("/v1/models", headers=headers)) == (403, "forbidden")


def test_without_keys_the_websocket_takes_only_its_own_origin(server):
    with (
        pytest.raises(InvalidStatus, match="403"),
        websocket(server.url, origin="https://a.example"),
    ):
        pass
    with websocket(server.url, origin=server.url.replace("127.0.0.1", "localhost")) as ws:
        ws.send("subscribe", conversation="none", caught_up=True)
        assert next(ws)["type"] == "response.caught_up"


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_no_other_address_is_bound_without_keys(host):
    with pytest.raises(OperatorError, match="needs API keys"):
        bind(EdgeSettings(host=host, port=0))


def test_a_busy_port_is_one_line():
    with bind(EdgeSettings(port=0)) as taken, pytest.raises(OperatorError, match="already in use"):
        bind(EdgeSettings(port=taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"# Nobody yet\n\n", "holds no keys"),
        (b"alice:hunter2\nbob:hunter 2\n", "line 2: expected TENANT:KEY"),
        (b"alice:hunter2\nbob:hunter2\n", "line 2: another tenant"),
        ("alice:hunter2".encode("utf-16"), "as UTF-8"),
    ],
)
def test_a_bad_file_of_keys_is_named_and_not_quoted(tmp_path, content, complaint):
    (path := tmp_path / "keys").write_bytes(content)
    with pytest.raises(OperatorError, match=complaint) as raised:
        bind(EdgeSettings(port=0, api_keys_file=path))
    assert "hunter" not in str(raised.value)


def test_a_file_of_keys_may_be_saved_on_windows(embedded, tmp_path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfalice:one \r\n\r\n# Note\r\ntwo\r\n")
    with service(embedded, edge={"api_keys_file": path}, api_key="one") as running:
        assert get_json(f"{running.url}/v1/models", "two")
        assert not get_json(f"{running.url}/v1/models", "three")


def test_keys_apply_on_loopback_too(keyed, anyone):
    assert anyone.get("/health").status_code == anyone.get("/ready").status_code == 200
    for path in ("/v1/models", "/metrics", "/v1/anything", "/healthy"):
        assert error_of(anyone.get(path)) == (401, "invalid_api_key")
    wrong = anyone.post("/v1/messages", json=body("messages"), headers={"x-api-key": "guess"})
    assert wrong.json()["error"]["type"] == "authentication_error"
    assert create(anyone, api="messages", headers={"x-api-key": "key-of-bob"})["content"]
    with pytest.raises(InvalidStatus, match="401"), websocket(keyed.url):
        pass


def test_a_tenant_cannot_touch_anothers_responses(keyed, alice, bob):
    done = create(alice, conversation="shared name")
    running = create(alice, say("So" + STALL), background=True)
    for response_id in (done["id"], running["id"]):
        path = f"/v1/responses/{response_id}"
        attempts = [
            *(bob.get(path + rest) for rest in ("", "?stream=true", "/input_items")),
            bob.post(f"{path}/cancel"),
            bob.delete(path),
        ]
        assert {error_of(each) for each in attempts} == {(404, "not_found")}
        chained = bob.post(
            "/v1/responses", json=body("responses", previous_response_id=response_id)
        )
        assert error_of(chained) == (400, "previous_response_not_found")
    reference = [{"type": "item_reference", "id": done["output"][0]["id"]}]
    assert bob.post("/v1/responses", json=body("responses", reference)).status_code == 404
    with websocket(keyed.url, additional_headers={"authorization": "Bearer key-of-bob"}) as ws:
        for kind in ("subscribe", "cancel"):
            ws.send(kind, response_id=running["id"])
            assert next(ws)["code"] == "not_found"
        ws.send("subscribe", conversation="shared name", caught_up=True)
        assert next(ws)["type"] == "response.caught_up"
        ws.send("subscribe", all=True, cursor="now", caught_up=True, stream_id="all")
        next(ws)
        create(alice, conversation="shared name")
        own = create(bob, "Mine", conversation="shared name")
        assert {event["response_id"] for event in until(ws, *ENDS)} == {own["id"]}
    assert [message.content for message in keyed.engine.chats[-1].messages] == ["Mine"]
    with client_of(keyed, "second-of-alice") as colleague:
        assert colleague.get(f"/v1/responses/{running['id']}").json()["status"] == "in_progress"


def test_idempotency_keys_are_per_tenant(alice, bob):
    headers = {"idempotency-key": "same"}
    assert create(alice, headers=headers)["id"] != create(bob, headers=headers)["id"]


def test_a_ticket_reads_and_does_nothing_else(keyed, alice, bob, anyone):
    response_id, ticket = create(alice)["id"], ticket_for(alice)
    assert replay(anyone, response_id, ticket=ticket) == replay(alice, response_id)
    query = {"ticket": ticket}
    assert anyone.get(f"/v1/responses/{create(bob)['id']}", params=query).status_code == 404
    writes = [
        anyone.post("/v1/responses", json=body("responses"), params=query),
        anyone.post("/v1/tickets", params=query),
        anyone.delete(f"/v1/responses/{response_id}", params=query),
    ]
    assert {error_of(each) for each in writes} == {(403, "forbidden")}
    with websocket(keyed.url, f"?ticket={ticket}", origin="https://any.example") as ws:
        for kind in ("create", "cancel"):
            ws.send(kind, response_id=response_id, input="Hello")
            assert next(ws)["code"] == "forbidden"
        ws.send("subscribe", response_id=response_id)
        assert until(ws, *ENDS) == replay(alice, response_id)


def test_a_ticket_for_one_thing_reads_no_other(keyed, alice, anyone):
    inside, outside = create(alice, conversation="inside")["id"], create(alice)["id"]
    for only in ({"response_id": inside}, {"conversation": "inside"}):
        query = {"ticket": ticket_for(alice, **only)}
        assert anyone.get(f"/v1/responses/{inside}", params=query).status_code == 200
        assert anyone.get(f"/v1/responses/{outside}", params=query).status_code == 404
        for path in (f"/v1/responses/{inside}/input_items", "/v1/audit/calls", "/v1/batches"):
            assert anyone.get(path, params=query).status_code == 403
        with websocket(keyed.url, f"?ticket={query['ticket']}") as ws:
            ws.send("subscribe", all=True)
            assert next(ws)["code"] == "forbidden"
            ws.send("subscribe", **only)
            assert until(ws, *ENDS)[-1]["response"]["id"] == inside


def test_a_ticket_cannot_be_altered_and_expires(keyed, alice, anyone):
    short, long = ticket_for(alice, expires_in=2), ticket_for(alice)
    for altered in (f"{long.split('.')[0]}.{short.split('.')[1]}", "nonsense", "é.é", long + "é"):
        assert error_of(anyone.get("/v1/models", params={"ticket": altered})) == (
            401,
            "invalid_ticket",
        )
    with websocket(keyed.url, f"?ticket={short}") as ws:
        ws.send("subscribe", conversation="quiet")
        assert next(ws)["code"] == "ticket_expired"
        with pytest.raises(ConnectionClosed, match="1008"):
            next(ws)
    time.sleep(0.05)
    assert error_of(anyone.get("/v1/models", params={"ticket": short})) == (401, "ticket_expired")


def test_only_allowed_origins_pass_a_preflight(anyone):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return anyone.options("/v1/responses", headers=headers).status_code

    assert (preflight("https://app.example"), preflight("https://other.example")) == (200, 400)


def test_keys_tickets_and_content_stay_out_of_the_logs(keyed, alice, anyone, caplog):
    with caplog.at_level(logging.DEBUG):
        ticket, response_id = ticket_for(alice), create(alice, "A confidence")["id"]
        alice.post("/v1/responses", json={"input": [{"role": "A confidence"}]})
        replay(anyone, response_id, ticket=ticket)
        with websocket(keyed.url, f"?ticket={ticket}") as ws:
            ws.send("subscribe", response_id=response_id)
            until(ws, *ENDS)
    clients = ("httpx", "httpcore", "websockets.client")
    logged = "".join(r.getMessage() for r in caplog.records if not r.name.startswith(clients))
    assert not any(secret in logged for secret in ("key-of-alice", ticket, "confidence"))


@pytest.mark.parametrize("audit_unstored", [False, True])
def test_the_operator_decides_whether_the_audit_keeps_what_is_not_stored(embedded, audit_unstored):
    one_partition = embedded.model_copy(update={"partitions": 1})
    with (
        service(one_partition, edge={"audit_unstored": audit_unstored}) as running,
        client_of(running) as http,
    ):
        unstored, stored = create(http, store=False)["id"], create(http)["id"]
        wait_until(lambda: http.get(f"/v1/audit/responses/{stored}").is_success)
        assert http.get(f"/v1/audit/responses/{unstored}").is_success == audit_unstored
        assert http.get(f"/v1/responses/{unstored}").status_code == 404
