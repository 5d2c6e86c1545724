"""A stand-in for vLLM's or SGLang's `/v1/completions`, which can be made to misbehave.

Its "model" always wants to say `script`, and where that is barred, the lowest token allowed.
"""

import asyncio
import json

from aiohttp import web
from llguidance import LLMatcher, LLTokenizer

from tests.models.tiny import tiny_tokenizer

STOP = 1


class FakeUpstream:
    def __init__(self, flavour="vllm"):
        self.flavour = flavour
        self.tokenizer = tiny_tokenizer().backend_tokenizer
        self.grammars = "follows"
        self.script = ""
        self.faults = []
        """One for each coming request: a status, or (what, after how many tokens)."""
        self.requests = []
        self.open = 0
        self.key = None
        self._vocabulary = LLTokenizer(self.tokenizer.to_str(), eos_token=STOP)

    async def __aenter__(self):
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models)])
        app.add_routes([web.post("/v1/completions", self._complete)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        model = {"id": "served", "owned_by": self.flavour, "max_model_len": 900}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request):
        body = await request.json()
        vllm_grammar = body.get("structured_outputs", {}).get("grammar")
        grammar = vllm_grammar if self.flavour == "vllm" else body.get("ebnf")
        if grammar and isinstance(self.grammars, int):
            return _error(self.grammars)
        matcher = grammar and self.grammars == "follows" and LLMatcher(self._vocabulary, grammar)
        if not body.get("stream"):
            ids = self.tokenizer.encode(body["prompt"]).ids
            choice = {"text": "Q" if matcher else "?", "prompt_token_ids": ids}
            return web.json_response({"choices": [choice]})

        self.requests.append(body)
        # SGLang's check, with speculative decoding on.
        if self.flavour == "sglang" and len(body["prompt"]) + body["max_tokens"] + 64 >= 900:
            return _error(400)
        fault = self.faults.pop(0) if self.faults else (None, None)
        if isinstance(fault, int):
            return _error(fault)
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        self.open += 1
        try:
            await self._stream(request, reply, body, matcher, *fault)
        finally:
            self.open -= 1
        return reply

    async def _stream(self, request, reply, body, matcher, fault, fault_after):
        async def send(event):
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())

        prompt = body["prompt"]
        opening = self.tokenizer.encode("<|im_start|>assistant\n").ids
        position = prompt[::-1].index(opening[0]) + 1 - len(opening)
        script = self.tokenizer.encode(self.script).ids
        for count in range(body["max_tokens"]):
            if count == fault_after:
                return await self._misbehave(fault, request, reply, send)
            wish = script[position + count] if position + count < len(script) else STOP
            token = self._pick(wish, body["logit_bias"] or {}, matcher)
            finish = "stop" if token == STOP else "length" * (count + 1 == body["max_tokens"])
            choice = {
                "index": 0,
                "text": "?",
                "token_ids": [token],
                "finish_reason": finish or None,
            }
            if body["logprobs"] is not None:
                name = "token_id:70" if self.flavour == "vllm" else "e"
                choice["logprobs"] = {"token_logprobs": [-2], "top_logprobs": [{"x": -2, name: -1}]}
            await send({"choices": [choice]})
            await asyncio.sleep(0)
            if finish:
                break
        await send({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 7}}})
        return await reply.write(b"data: [DONE]\n\n")

    async def _misbehave(self, fault, request, reply, send):
        if fault == "cut":
            await reply.write(b'data: {"choices": [{"token_')
            await asyncio.sleep(0.02)
            request.transport.abort()
        elif fault == "error":
            await send({"error": {"message": "engine died", "code": 500}})
        elif fault == "abort":
            await send({"choices": [{"token_ids": [], "finish_reason": "abort"}]})
        elif fault == "hang":
            await asyncio.Event().wait()

    def _pick(self, wish, biases, matcher):
        allowed = matcher.compute_logit_bias() if matcher else [1] * self._vocabulary.vocab_size
        token = max(
            (token for token, flag in enumerate(allowed) if flag),
            key=lambda token: biases.get(str(token), 0) + (token == wish),
        )
        if matcher and token != STOP:
            matcher.consume_token(token)
        return token


def _error(status):
    return web.json_response({"error": {"message": "no thanks", "code": status}}, status=status)
