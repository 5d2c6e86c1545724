"""The torch engine under long and uneven load, with SmolLM2-135M-Instruct.

Memory: resident size over 2,000 mixed requests from 20 tenants, some with a schema of their own
and some dropped half way. Stalls: the gaps in four running streams while a long prompt is read.
"""

import argparse
import asyncio
import statistics
import time
from itertools import pairwise
from random import Random

import psutil

from tests.models.support import SMALL_MODEL, Driver, chat, json_schema, load

WORDS = ["tape", "token", "stream", "replay", "audit", "parser", "broker", "worker", "edge"]


def mixed_request(rng):
    field = f"field_{rng.randrange(1000)}"
    return chat(
        " ".join(rng.choices(WORDS, k=3)),
        seed=rng.randrange(1 << 30),
        temperature=rng.choice((0, 1)),
        logprobs=rng.choice((None, None, 2)),
        max_tokens=rng.randint(1, 8),
        response_format=rng.choice((None, json_schema(**{field: {"type": "boolean"}}))),
    )


async def memory(engine, requests):
    rng, driver, sizes = Random(0), Driver(engine), []
    for number in range(1, requests + 1):
        output = driver.add(mixed_request(rng), tenant=f"tenant-{rng.randrange(20)}")
        while len(driver.outputs) >= 16:
            await driver.step()
        if rng.random() < 0.1 and not output.end:
            driver.drop(output)
        if number % (requests // 8) == 0:
            sizes.append(f"{number}: {psutil.Process().memory_info().rss / 2**20:.0f}")
    await driver.finish()
    print("MiB resident after so many requests:", ", ".join(sizes))


async def stalls(engine, prompt_tokens):
    driver, rng = Driver(engine), Random(1)
    endless = {"temperature": 1, "logit_bias": {2: -100}}
    streams = [driver.add(chat("Tell a story.", seed=n, **endless)) for n in range(4)]

    async def gaps_until(is_done):
        times = [time.perf_counter()]
        while not is_done():
            before = len(streams[0].ids)
            await driver.step()
            if len(streams[0].ids) > before:
                times.append(time.perf_counter())
        return [1e3 * (later - earlier) for earlier, later in pairwise(times)]

    usual = statistics.median(await gaps_until(lambda: len(streams[0].ids) >= 30))
    long = driver.add(chat(" ".join(rng.choices(WORDS[:3], k=prompt_tokens)), max_tokens=1))
    gaps = await gaps_until(lambda: long.end)
    print(
        f"Gap between tokens: {usual:.0f} ms as a rule. While {prompt_tokens} prompt tokens were "
        f"read, in {sum(gaps) / 1e3:.1f} s: median {statistics.median(gaps):.0f} ms, "
        f"longest {max(gaps):.0f} ms"
    )
    for stream in streams:
        driver.drop(stream)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=2000, help="0 skips the memory run")
    parser.add_argument("--prompt-tokens", type=int, default=4000, help="0 skips the stall run")
    options = parser.parse_args()
    engine = load(SMALL_MODEL, threads=None, dtype="auto", cache_tokens=None)
    if options.requests:
        await memory(engine, options.requests)
    if options.prompt_tokens:
        await stalls(engine, options.prompt_tokens)
    await engine.close()


if __name__ == "__main__":
    asyncio.run(main())
