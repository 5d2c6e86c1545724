"""What the model says in a chaos run, and an engine that no two workers run alike."""

import os
import re
from dataclasses import dataclass, field

from tests.support.scripted import ScriptedEngine, call, say, think
from tests.support.spine import tool

MARK = "#"
"""Each worker writes its own mark here, as if it sampled. A stale worker's token then shows."""
POISON = "<|poison|>"
"""Generating this token kills the worker."""
POISON_PROMPT = "<|poison_prompt|>"
"""Preparing a request with this kills the worker."""

TOOLS = [tool("search", query="string", limit="integer")]
_WORDS = ("tape", "über", "a<b", "日本", 'say "so"', "</thin", "<tool_", MARK, MARK, MARK)


@dataclass
class Script:
    turns: list[str]
    choices: int = 1
    endings: set[str] = field(default_factory=lambda: {"completed"})
    """The statuses or error codes with which it may end."""

    @property
    def message(self):
        return say(*self.turns)


def random_output(rng, words, calls):
    def text():
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, words)))

    reasoning = think(text()) if rng.random() < 0.5 else ""
    made = [call("search", query=text(), limit=rng.randrange(99)) for _ in range(calls)]
    return reasoning + (text() if not made or rng.random() < 0.3 else "") + "\n".join(made)


def unmarked(text):
    return re.sub(r"~\d+~", MARK, text)


class ChaosEngine(ScriptedEngine):
    def __init__(self, mark, die, **options):
        super().__init__(**options)
        self._mark, self._die = f"~{mark}~", die

    def plan(self, chat, prompting):
        if POISON_PROMPT in self.script(chat):
            self._die()
        return super().plan(chat, prompting)

    async def step(self):
        progress = await super().step()
        for each in progress:
            if POISON in each.texts:
                self._die()
            each.texts[:] = [text.replace(MARK, self._mark) for text in each.texts]
        return progress


def _load(settings, *, shares_process):
    step_seconds = float(os.environ["SCRIPTED_STEP_SECONDS"])
    return ChaosEngine(os.getpid(), lambda: os._exit(9), step_seconds=step_seconds)


if __name__ == "__main__":
    from tokentape.streams import cli, launch

    launch.load_engine = _load
    cli.main()
