"""One sequence generated upstream, over as many completions as it takes.

Every token is checked against the grammar here, whatever the server was told. A server can only
start a grammar from its beginning, and some take none. Then the sequence is *steered*: it runs
free, and at a token that the grammar forbids it is cut and asked for one token again, biased
towards those allowed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from hashlib import sha256
from heapq import nlargest
from itertools import compress

from tokentape.models.transcript import Transcript
from tokentape.models.upstream.server import Chunk, Interrupted, Rejected, Server
from tokentape.models.vocabulary import Vocabulary
from tokentape.schemas.base import Failure, Json

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
"""How long a sequence goes on trying without getting a token."""
_MOST_BIASES = 1024
"""Past this, vLLM raises an error inside its engine."""
_MOST_FAVOURED = 256
_MOST_BANS = 8
_BIAS = 100


class Stream:
    def __init__(
        self,
        transcript: Transcript,
        server: Server,
        vocabulary: Vocabulary,
        report: Callable[[], Awaitable[None]],
    ) -> None:
        self._transcript = transcript
        self._server = server
        self._vocabulary = vocabulary
        self._report = report
        self._sends_grammar = bool(
            server.takes_grammars and transcript.matcher and not transcript.produced
        )
        self._forbidden: list[int] = []
        """What the server has offered for the next token that the grammar does not allow."""

    async def run(self) -> None:
        """Generate until the transcript has an end."""
        transcript = self._transcript
        stuck_since, pause = None, 0.05
        while True:
            if not self._sends_grammar:
                transcript.skip_forced()
            if transcript.end:
                return
            before = transcript.produced
            try:
                await self._complete()
            except Rejected as error:
                self._on_rejection(error)
            except Interrupted as error:
                # vLLM answers 500 to a grammar that it cannot compile.
                self._sends_grammar &= error.status != 500
                if stuck_since is None or transcript.produced > before:
                    stuck_since, pause = time.monotonic(), 0.05
                if time.monotonic() - stuck_since >= PATIENCE_SECONDS:
                    transcript.end = transcript.end or _failure(f"is not answering: {error}")
                if not transcript.end:
                    log.warning("An upstream completion broke off, and will go on: %s", error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, 2)
            else:
                stuck_since = None
            self._sends_grammar &= not transcript.produced and not self._forbidden

    def _on_rejection(self, error: Rejected) -> None:
        if error.status not in (400, 422):
            self._transcript.end = _failure(f"answers {error.status}: {error}")
        elif self._sends_grammar:
            log.info("The upstream does not take the grammar, so it is steered: %s", error)
            self._sends_grammar = False
        else:
            message = f"The upstream engine refuses this request: {error}"
            self._transcript.end = Failure(status=400, code="upstream_refused", message=message)

    async def _complete(self) -> None:
        transcript, finish = self._transcript, None
        is_steering = bool(self._forbidden)
        async with aclosing(self._server.complete(self._request(), self._vocabulary)) as chunks:
            async for chunk in chunks:
                if transcript.cached_tokens is None and chunk.cached_tokens is not None:
                    transcript.cached_tokens = min(chunk.cached_tokens, transcript.prompt_length)
                finish = chunk.finish or finish
                was_open = transcript.end is None
                if not self._take(chunk):
                    return
                if not transcript.end:
                    await self._report()
                # The usage is worth waiting for if at most the stop token comes before it.
                elif not (finish or (was_open and self._sends_grammar)):
                    return
        if transcript.end or (is_steering and finish == "length" and not self._forbidden):
            return
        if finish == "length":
            transcript.finish("length")
        elif finish == "stop" and (not transcript.matcher or transcript.matcher.is_accepting()):
            transcript.finish("stop")
        elif finish == "stop":
            transcript.end = _failure("stopped before the output had its required form.")
        else:
            raise Interrupted(f"it ended with {finish or 'no reason'}")

    def _take(self, chunk: Chunk) -> bool:
        """Record tokens as far as they are allowed, and say whether all were."""
        transcript = self._transcript
        wanted = transcript.sampling.logprobs
        for place, token in enumerate(chunk.ids):
            if transcript.end:
                break
            if not transcript.allows(token):
                self._forbidden.append(token)
                if len(self._forbidden) > _MOST_BANS + 1:
                    transcript.end = _failure("cannot be held to the output's required form.")
                return False
            self._forbidden.clear()
            logprob = None if wanted is None else chunk.logprobs[place]
            if logprob:
                del logprob["top_logprobs"][wanted:]
            transcript.accept(token, logprob)
        return True

    def _request(self) -> Json:
        transcript = self._transcript
        sampling, turn = transcript.sampling, transcript.turn
        biases = self._steering() if self._forbidden else sampling.logit_bias
        request = {
            "prompt": transcript.tokens,
            "max_tokens": 1 if self._forbidden else transcript.limit - len(transcript.tokens),
            # A seed starts a stream of noise, which a later completion must not use again.
            "seed": (transcript.seed + transcript.produced) % 2**31,
            "temperature": sampling.temperature,
            # Every value is stated, or the server would fill in its own defaults.
            "top_p": 1 if sampling.top_p is None else max(sampling.top_p, 1e-6),
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p or 0,
            "presence_penalty": sampling.presence_penalty or 0,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "repetition_penalty": sampling.repetition_penalty or 1,
            "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
            "logprobs": sampling.logprobs,
            "stop_token_ids": sorted(turn.stop_tokens),
            "cache_salt": sha256(transcript.tenant.encode()).hexdigest(),
        }
        if self._sends_grammar and turn.grammar:
            return request | self._server.constraint(turn.grammar)
        return request

    def _steering(self) -> dict[int, float]:
        """Ban what was offered, or favour the allowed tokens if they are few or bans have failed.

        Either way the request's own biases still rank the allowed tokens.
        """
        matcher, own = self._transcript.matcher, self._transcript.sampling.logit_bias
        size = self._vocabulary.size
        flags = matcher.compute_logit_bias()[:size] if matcher else b"\1" * size
        bans = {token: bias for token, bias in own.items() if flags[token]}
        bans |= dict.fromkeys(self._forbidden, -_BIAS)
        is_wide = len(flags) - flags.count(0) > _MOST_FAVOURED
        if is_wide and len(self._forbidden) <= _MOST_BANS and len(bans) <= _MOST_BIASES:
            return bans
        allowed = {token: own.get(token, 0) for token in compress(range(size), flags)}
        lift = _BIAS - max(allowed.values(), default=0)
        favoured = nlargest(_MOST_FAVOURED, allowed, key=allowed.__getitem__)
        return {token: max(allowed[token] + lift, -_BIAS) for token in favoured}


def _failure(what: str) -> Failure:
    return Failure(status=502, code="upstream_failed", message=f"The upstream engine {what}")
