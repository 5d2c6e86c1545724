"""The `tokentape` command with a timer for a model, which plays one output to every request.

The output is the `agent` workload: 200 tokens of reasoning, then three calls. BENCH_LENGTH
multiplies the reasoning. With BENCH_STAMPS, reasoning tokens say when they were made.
"""

import os

from tests.benchmarks import workloads
from tests.benchmarks.pipeline.load import stamp
from tests.support.scripted import ScriptedEngine
from tokentape.streams import cli, launch

FORMAT = "qwen3_xml"  # The one for which vLLM's parser takes linear time.
STAMP = "@"


def agent_tokens(length=1, seed=0):
    """Texts of the tokens, about `length` times as many as the workload has."""
    pieces = workloads.make(FORMAT, "agent", seed).pieces[:-1]
    end = pieces.index("</think>")
    more = (length - 1) * len(pieces)
    return [*pieces[: end - 1], *(pieces[2 : end - 1] * 2 * length)[:more], *pieces[end - 1 :]]


def stamped(pieces):
    end = pieces.index("</think>")
    return [STAMP if 2 <= n < end - 1 else piece for n, piece in enumerate(pieces)]


class PacedEngine(ScriptedEngine):
    def __init__(self, name):
        super().__init__(
            name=name, format=FORMAT, step_seconds=1 / float(os.environ.get("BENCH_RATE", 50))
        )
        self._tokens = agent_tokens(int(os.environ.get("BENCH_LENGTH", 1)))
        self._has_stamps = "BENCH_STAMPS" in os.environ
        if self._has_stamps:
            self._tokens = stamped(self._tokens)

    def plan(self, chat, prompting):
        return self._tokens, prompting.sampling

    async def step(self):
        reports = await super().step()
        if self._has_stamps:
            now = stamp()
            for report in reports:
                if report.texts == [STAMP]:
                    report.texts[0] = now
        return reports


if __name__ == "__main__":
    launch.load_engine = lambda settings, **_: PacedEngine(settings.model)
    cli.main()
