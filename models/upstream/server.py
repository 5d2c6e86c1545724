"""The upstream server's wire format: finding out what it serves, and reading one completion."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import httpx
import orjson

from tokentape.models.checkpoint import Checkpoint, first_line
from tokentape.models.vocabulary import Vocabulary
from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import EngineSettings

log = logging.getLogger(__name__)

_PROBE = "Tokens on tape: 1,024 naïve ones, 磁带"
_TOKEN_ID = re.compile(r"token_id:(\d+)")
_SILENCE_SECONDS = 600
"""Long, because a busy server says nothing while a request is in its queue."""
STALL_SECONDS = 30.0
"""The longest gap once tokens flow. A host that loses power closes no connection."""
_SGLANG_RESERVE = 128
"""SGLang refuses a limit that fills the context, and counts its speculative tokens in it too."""
_LONGEST_EVENT = 16 << 20
"""The first event repeats the whole prompt."""


class Interrupted(Exception):
    """The completion broke off, and asking again may work."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Rejected(Exception):
    """The server will not take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Chunk(NamedTuple):
    ids: list[int]
    logprobs: list[Json]
    finish: str | None
    cached_tokens: int | None


@dataclass
class Server:
    url: str
    headers: dict[str, str] = field(repr=False)
    model: str
    is_sglang: bool
    context_length: int | None
    takes_grammars: bool = False
    _session: aiohttp.ClientSession | None = None

    def constraint(self, grammar: str) -> Json:
        if self.is_sglang:
            return {"ebnf": grammar}
        return {"structured_outputs": {"grammar": grammar}}

    async def complete(self, request: Json, vocabulary: Vocabulary) -> AsyncGenerator[Chunk]:
        """Closing this early closes the connection, which is how both servers learn to stop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                headers=self.headers,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
                read_bufsize=_LONGEST_EVENT // 2,
            )
        body = request | {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "skip_special_tokens": False,
        }
        try:
            async with self._session.post(
                f"{self.url}/completions", data=orjson.dumps(body), allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise _fault(reply.status, await reply.text(errors="replace"))
                patience = None
                while True:
                    async with asyncio.timeout(patience):
                        line = await reply.content.readline()
                    if not line:
                        return
                    data = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and data != b"[DONE]":
                        yield _chunk(orjson.loads(data), vocabulary)
                        patience = STALL_SECONDS
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            raise Interrupted(type(error).__name__) from error

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def discover(checkpoint: Checkpoint, settings: EngineSettings) -> Server:
    """Find the model at `--upstream`, and check that it speaks in the checkpoint's token ids."""
    url = (settings.upstream or "").rstrip("/")
    headers = {"Content-Type": "application/json"}
    if settings.upstream_api_key:
        headers["Authorization"] = f"Bearer {settings.upstream_api_key.get_secret_value()}"
    try:
        with httpx.Client(headers=headers, timeout=120, trust_env=False) as http:
            listed = http.get(f"{url}/models", timeout=10).raise_for_status().json()["data"]
            model = _choose({model["id"]: model for model in listed}, settings)
            is_sglang = model.get("owned_by") == "sglang"
            longest = model.get("max_model_len")
            longest = longest and longest - _SGLANG_RESERVE * is_sglang
            server = Server(url, headers, model["id"], is_sglang, longest)
            _check_tokens(server, http, checkpoint)
            server.takes_grammars = _follows_a_grammar(server, http)
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        hint = "Check --upstream-api-key." if status in (401, 403) else "Does the URL end in /v1?"
        raise OperatorError(
            f"The upstream answers {error.request.url.path} with {status}. {hint}"
        ) from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OperatorError(f"Cannot reach the upstream: {first_line(error)}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise OperatorError("The upstream does not answer as vLLM or SGLang does.") from error
    if not server.takes_grammars:
        flag = (
            "--grammar-backend llguidance"
            if is_sglang
            else "--structured-outputs-config.backend guidance"
        )
        log.warning("The upstream takes no grammars, so calls are slower. Start it with %s", flag)
    return server


def _probe(server: Server, http: httpx.Client, request: Json) -> httpx.Response:
    usual = {"model": server.model, "prompt": _PROBE, "max_tokens": 1, "return_token_ids": True}
    return http.post(f"{server.url}/completions", json=usual | request)


def _check_tokens(server: Server, http: httpx.Client, checkpoint: Checkpoint) -> None:
    seen = _probe(server, http, {}).raise_for_status().json()["choices"][0].get("prompt_token_ids")
    if not seen:
        raise OperatorError("The upstream ignores return_token_ids: use a recent vLLM or SGLang.")
    # The server may put a token of its own in front.
    expected = checkpoint.vocabulary.encode(_PROBE)
    if seen[-len(expected) :] != expected:
        raise OperatorError(
            f"The upstream's {server.model} does not tokenise as {checkpoint.name}."
        )


def _follows_a_grammar(server: Server, http: httpx.Client) -> bool:
    reply = _probe(
        server, http, server.constraint('%llguidance {}\nstart: "Q"') | {"max_tokens": 4}
    )
    return reply.is_success and reply.json()["choices"][0]["text"].strip() == "Q"


def _choose(models: dict[str, Json], settings: EngineSettings) -> Json:
    name = settings.upstream_model or (next(iter(models)) if len(models) == 1 else settings.model)
    if name not in models:
        raise OperatorError(
            f"The upstream serves {', '.join(models) or 'nothing'}, not {name}. "
            "Choose one with --upstream-model."
        )
    return models[name]


def _fault(status: int, text: str) -> Exception:
    try:
        body = orjson.loads(text)
        text = body.get("error", body)["message"]
    except (AttributeError, KeyError, TypeError, ValueError):
        text = f"status {status}"
    return (Interrupted if status >= 500 or status in (408, 429) else Rejected)(text, status)


def _chunk(event: Json, vocabulary: Vocabulary) -> Chunk:
    if error := event.get("error"):
        code = error.get("code")
        raise _fault(code if isinstance(code, int) else 500, orjson.dumps(event).decode())
    choice = event["choices"][0] if event["choices"] else {}
    details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
    ids, logprobs = choice.get("token_ids") or [], []
    if reported := choice.get("logprobs"):
        alternatives = reported.get("top_logprobs") or [None] * len(ids)
        for token, value, others in zip(ids, reported["token_logprobs"], alternatives, strict=True):
            logprobs.append(vocabulary.logprob(token, value, _ranked(others or {}, vocabulary)))
    return Chunk(ids, logprobs, choice.get("finish_reason"), details.get("cached_tokens"))


def _ranked(others: dict[str, Any], vocabulary: Vocabulary) -> list[tuple[bytes, float]]:
    """vLLM names the alternatives by id, and SGLang by their text."""
    named = [
        (
            vocabulary.bytes_of(int(by_id[1]))
            if (by_id := _TOKEN_ID.fullmatch(name))
            else name.encode(),
            value,
        )
        for name, value in others.items()
    ]
    return sorted(named, key=lambda pair: -pair[1])
