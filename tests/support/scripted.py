"""An engine that says what a test tells it to, so that everything around the model is real.

By default the script is in the request: `say("<think>", ...)` makes a user message that holds the
raw output of each turn. Run as a module, this is the `tokentape` command with this engine.
"""

import asyncio
import json
import os
import re
from dataclasses import dataclass

from tokentape.models.engine import Finish, Progress
from tokentape.parsers import PARSER_VERSION, load_format
from tokentape.schemas.base import Failure, Refusal
from tokentape.schemas.chat import ModelCard, Prompting

MODEL = "scripted"
CONTEXT_LENGTH = 1_000_000
STOP_TOKEN = 0

FAIL = "<|fail|>"
"""Output that makes the engine fail its sequence."""
STALL = "<|stall|>"
"""Output at which the sequence waits: for ever, or until `engine.release()`."""
DIE = "<|die|>"
"""Output that kills the worker's process."""
REFUSE = "<|refuse|>"
"""A script with this is refused with a 400."""

_TOKEN = re.compile(r"<\|\w+\|>|</?think>|</?tool_call>| ?\w{1,5}|.", re.DOTALL)


def say(*turns):
    """A user message that makes the model give these raw outputs, one for each following turn."""
    return "say " + json.dumps(turns)


def call(name, **arguments):
    """A tool call in the qwen3 format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def said(chat):
    """The default script: the last `say`, or else an echo of the last message."""
    turn = 0
    for message in reversed(chat.messages):
        if message.role == "user" and (message.content or "").startswith("say ["):
            turns = json.loads(message.content.removeprefix("say "))
            return turns[min(turn, len(turns) - 1)]
        turn += message.role == "assistant"
    return f"You said: {chat.messages[-1].content}"


def tokenize(text):
    return _TOKEN.findall(text)


def token_id(text):
    return 1 + sum(map(ord, text)) % 50_000


@dataclass
class Sequence:
    texts: list[str]
    position: int
    limit: int
    logprobs: int | None
    live: bool


class ScriptedEngine:
    def __init__(
        self, script=said, *, name=MODEL, format="qwen3", step_seconds=0.0, slots=None, stride=1
    ):
        """Each step takes `step_seconds` and gives `stride` tokens to up to `slots` sequences."""
        self.card = ModelCard(
            name=name, engine="scripted", template_digest="none", context_length=CONTEXT_LENGTH
        )
        self.script, self.step_seconds, self.slots, self.stride = (
            script,
            step_seconds,
            slots,
            stride,
        )
        self.chats = []
        """The latest requests, as the engine saw them."""
        self.sequences = {}
        self._format = load_format(format).to_data()
        self._has_work = asyncio.Event()
        self._is_released = False
        self._next_step = 0.0

    def render(self, chat):
        self.chats[:] = [*self.chats[-99:], chat]
        turns = (f"<|im_start|>{m.role}\n{m.content or ''}<|im_end|>\n" for m in chat.messages)
        prompt = "".join(turns) + "<|im_start|>assistant\n"
        return Prompting(
            model=self.card,
            prompt=prompt,
            prompt_ids=[*map(token_id, tokenize(prompt))],
            sampling=chat.sampling,
            format=self._format,
            parser_version=PARSER_VERSION,
        )

    def plan(self, chat, prompting):
        output = self.script(chat)
        if REFUSE in output:
            raise Refusal("The script says no.", code="scripted_refusal", param="messages")
        return tokenize(output), prompting.sampling

    def add(self, key, plan, *, choice, logged, tenant, live):
        texts, sampling = plan
        assert list(logged) == [*map(token_id, texts[: len(logged)])]
        limit = sampling.max_tokens or CONTEXT_LENGTH
        self.sequences[key] = Sequence(texts, len(logged), limit, sampling.logprobs, live)
        self._has_work.set()

    def drop(self, key):
        self.sequences.pop(key, None)
        return 0

    def release(self):
        """Let every sequence pass `STALL`, which then shows as a token with no text."""
        self._is_released = True
        self._has_work.set()

    async def step(self):
        while not self._runnable():
            self._has_work.clear()
            await self._has_work.wait()
        now = asyncio.get_running_loop().time()
        self._next_step = max(self._next_step + self.step_seconds, now)
        await asyncio.sleep(self._next_step - now)
        return [self._advance(key, sequence) for key, sequence in self._runnable()]

    def cache_use(self):
        return 0.0

    async def close(self):
        pass

    def _is_stalled(self, sequence):
        upcoming = sequence.texts[sequence.position : sequence.position + 1]
        return upcoming == [STALL] and not self._is_released

    def _runnable(self):
        ready = [item for item in self.sequences.items() if not self._is_stalled(item[1])]
        return (
            sorted(ready, key=lambda item: not item[1].live)[: self.slots] if self.slots else ready
        )

    def _advance(self, key, sequence):
        ids, texts, end = [], [], None
        while not end and len(ids) < self.stride and not self._is_stalled(sequence):
            if sequence.position >= sequence.limit:
                end = Finish("length")
            elif sequence.position == len(sequence.texts):
                end = Finish("stop", STOP_TOKEN)
            elif (text := sequence.texts[sequence.position]) == FAIL:
                end = Failure(status=500, code="engine_error", message="The script failed.")
            elif text == DIE:
                os._exit(9)
            else:
                ids.append(token_id(text))
                texts.append("" if text == STALL else text)
                sequence.position += 1
        if end:
            del self.sequences[key]
        logprobs = None
        if sequence.logprobs is not None:
            entries = [{"token": t, "logprob": -0.5, "bytes": list(t.encode())} for t in texts]
            logprobs = [{**one, "top_logprobs": [one] * sequence.logprobs} for one in entries]
        return Progress(key, ids, texts, logprobs, end)


def _load(settings, *, shares_process):
    slots = os.environ.get("SCRIPTED_SLOTS")
    return ScriptedEngine(
        name=settings.model,
        format=settings.format or "qwen3",
        step_seconds=float(os.environ.get("SCRIPTED_STEP_SECONDS", 0)),
        slots=slots and int(slots),
        stride=int(os.environ.get("SCRIPTED_STRIDE", 1)),
    )


if __name__ == "__main__":
    from tokentape.streams import cli, launch

    launch.load_engine = _load
    cli.main()
