"""The command line's client, when the edge restarts or something else answers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.scripted import STALL, ScriptedEngine, say
from tests.support.service import free_port, service, wait_until
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import ClientSettings, LogSettings
from tokentape.streams.cli import audit_api
from tokentape.streams.cli.client import connect, follow

TEXT = b'data: {"type": "response.output_text.delta", "sequence_number": %d}\n\n'
ERROR = b'data: {"type": "error", "code": "%s", "message": "Cut off."}\n\n'


@contextmanager
def answering(*replies):
    """A server that gives these replies in turn: status, headers, body."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = replies[len(paths)]
            paths.append(self.path)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield ClientSettings(url=f"http://127.0.0.1:{server.server_port}"), paths
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((302, {"Location": "/sign-in"}, b""), "redirects to /sign-in"),
        ((200, {"Content-Type": "text/html"}, b"<p>Sign in</p>\n"), "a web page"),
        ((200, {}, b'{"id": "resp_'), "in the middle of a line"),
    ],
)
def test_what_a_proxy_says_does_not_pass_for_no_records(reply, cause):
    with answering(reply) as (settings, _), pytest.raises(OperatorError, match=cause):
        list(audit_api.records(settings, None, {"since": 0}))


def test_a_stream_resumes_after_errors_that_pass_and_no_others():
    replies = [
        (200, {}, TEXT % 0 + ERROR % b"slow_reader"),
        (502, {}, b""),
        (200, {}, TEXT % 1 + ERROR % b"not_found"),
    ]
    with answering(*replies) as (settings, paths), connect(settings) as client:
        events = follow(client, "resp_1")
        assert [next(events)["sequence_number"] for _ in range(2)] == [0, 1]
        with pytest.raises(OperatorError, match="Cut off"):
            next(events)
    assert [path.endswith("starting_after=0") for path in paths] == [False, True, True]


def test_a_stream_goes_on_through_a_restart_of_the_server(tmp_path):
    log, edge = LogSettings(data=tmp_path), {"port": free_port(), "drain_seconds": 0}
    events, released = [], ScriptedEngine()
    released.release()
    settings = ClientSettings(url=f"http://127.0.0.1:{edge['port']}")
    with connect(settings) as client, ThreadPoolExecutor() as pool:
        with service(log, edge=edge):
            body = {"input": say(f"One{STALL} two"), "background": True}
            response_id = client.post("/v1/responses", json=body).json()["id"]
            following = pool.submit(events.extend, follow(client, response_id))
            wait_until(lambda: any("delta" in event for event in events))
        with service(log, released, edge=edge):
            following.result(30)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event.get("delta", "") for event in events) == "One two"
