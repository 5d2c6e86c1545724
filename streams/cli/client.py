"""How the command line talks to an edge."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx
import orjson

from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import ClientSettings

RECONNECT_SECONDS = 60


@contextmanager
def connect(settings: ClientSettings) -> Iterator[httpx.Client]:
    """A client for paths such as `/v1/models`. Any failure of a request is an `OperatorError`."""
    key = settings.api_key
    try:
        with httpx.Client(
            base_url=settings.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
            timeout=httpx.Timeout(600, connect=5),
            event_hooks={"response": [_raise_refusal]},
        ) as client:
            yield client
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise OperatorError(f"cannot reach the edge at {settings.url}: {error}") from None


def _raise_refusal(response: httpx.Response) -> None:
    if response.is_error:
        try:
            message = orjson.loads(response.read())["error"]["message"]
        except (ValueError, TypeError, KeyError):
            message = f"{response.reason_phrase} from {response.url}"
        raise OperatorError(f"{message} (HTTP {response.status_code})")


def server_events(response: httpx.Response) -> Iterator[Json]:
    # Not iter_lines, which also splits at separators such as U+2028 that JSON leaves unescaped.
    pending = b""
    for chunk in response.iter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield orjson.loads(line.removeprefix(b"data: "))


def follow(client: httpx.Client, response_id: str, after: int = -1) -> Iterator[Json]:
    """A response's events to its end, reconnecting by cursor if the edge goes away."""
    path, deadline = f"/v1/responses/{quote(response_id, safe='')}", 0.0
    while True:
        cursor = {"starting_after": after} if after >= 0 else {}
        try:
            with client.stream("GET", path, params={"stream": True, **cursor}) as response:
                for event in server_events(response):
                    if "error" in event and event["type"] == "error":
                        raise OperatorError(event["error"]["message"])
                    after, deadline = event["sequence_number"], time.monotonic() + RECONNECT_SECONDS
                    yield event
            return
        except httpx.TransportError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
