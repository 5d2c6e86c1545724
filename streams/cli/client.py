"""How the command line talks to an edge."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx
import orjson

from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import ClientSettings

RECONNECT_SECONDS = 60
_RESUMABLE = ("edge_restarting", "index_behind", "log_unavailable", "slow_reader")


class Unavailable(OperatorError):
    """A refusal that may pass: a 5xx, or a stream that the edge cut off."""


@contextmanager
def connect(settings: ClientSettings) -> Iterator[httpx.Client]:
    """A client for paths such as `/v1/models`. Any failure of a request is an `OperatorError`."""
    try:
        with httpx.Client(
            base_url=settings.url.rstrip("/").removesuffix("/v1"),
            headers=authorization(settings),
            timeout=httpx.Timeout(600, connect=5),
            event_hooks={"response": [_raise_refusal]},
        ) as client:
            yield client
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise OperatorError(f"cannot reach the edge at {settings.url}: {error}") from None
    except UnicodeError as error:
        raise OperatorError(f"all text must be UTF-8: {error}") from None


def lines(response: httpx.Response) -> Iterator[bytes]:
    """Not `iter_lines`, which also splits at separators such as U+2028 that JSON leaves alone."""
    pending: list[bytes] = []
    for chunk in response.iter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pending, end, b"\n"])
            pending.clear()
        pending.append(rest)
    if any(pending):
        raise httpx.RemoteProtocolError("its reply ends in the middle of a line")


def follow(client: httpx.Client, response_id: str, after: int = -1) -> Iterator[Json]:
    """A response's events to its end, reconnecting by cursor if the edge goes away."""
    path, last_served = f"/v1/responses/{quote(response_id, safe='')}", None
    while True:
        cursor = {"starting_after": after} if after >= 0 else {}
        try:
            with client.stream("GET", path, params={"stream": True, **cursor}) as response:
                try:
                    for event in _events(response):
                        after = event["sequence_number"]
                        yield event
                finally:
                    last_served = time.monotonic()
            return
        except (httpx.TransportError, Unavailable):
            if last_served is None or time.monotonic() > last_served + RECONNECT_SECONDS:
                raise
            time.sleep(0.5)


def _events(response: httpx.Response) -> Iterator[Json]:
    for line in lines(response):
        if line.startswith(b"data: {"):
            event = orjson.loads(line.removeprefix(b"data: "))
            if event["type"] == "error":
                kind = Unavailable if event["code"] in _RESUMABLE else OperatorError
                raise kind(event["message"])
            yield event


def authorization(settings: ClientSettings) -> dict[str, str]:
    if not (key := settings.api_key and settings.api_key.get_secret_value().strip()):
        return {}
    if not re.fullmatch(r"[ -~]+", key):  # The HTTP library's own complaint would quote the key.
        raise OperatorError("the API key has a character that is not printable ASCII")
    return {"Authorization": f"Bearer {key}"}


def _raise_refusal(response: httpx.Response) -> None:
    """A redirect or a sign-in page must not pass for an empty answer."""
    if response.is_redirect:
        message = f"{response.url} redirects to {response.headers.get('location')}: check --url"
    elif response.is_error:
        try:
            message = orjson.loads(response.read())["error"]["message"]
        except (ValueError, TypeError, KeyError):
            message = f"{response.reason_phrase} from {response.url}"
    elif response.headers.get("content-type", "").startswith("text/html"):
        message = f"{response.url} answers with a web page, so it is no edge: check --url"
    else:
        return
    kind = Unavailable if response.is_server_error else OperatorError
    raise kind(f"{message} (HTTP {response.status_code})")
