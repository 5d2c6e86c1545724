"""Generation speed of any Chat Completions server, as a client sees it. Needs aiohttp.

All requests share a system prompt of about 550 tokens, which a warm-up puts in the cache.
"chat" counts output tokens per second. "extract" fills a JSON schema from a short message,
as a tool call does, and counts valid results per second.
Usage: python -m tests.benchmarks.generation_load BASE_URL MODEL [SEED]
"""

from __future__ import annotations

import asyncio
import json
import random
import statistics
import sys
import time
from typing import Any

import aiohttp

SYSTEM = "You work at the help desk of a shop. " + " ".join(
    f"Rule {n}: answer politely, check the order number twice and never promise a delivery date."
    for n in range(1, 28)
)
NAMES = ["Alba", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana"]
CITIES = ["Lyon", "Porto", "Osaka", "Lima", "Cork", "Graz", "Quito", "Perth"]
ITEMS = ["kettle", "lamp", "backpack", "keyboard", "blanket", "umbrella"]
FIELDS = {
    "customer_name": {"type": "string", "maxLength": 20},
    "order_number": {"type": "string", "maxLength": 10},
    "delivery_city": {"type": "string", "maxLength": 20},
    "damaged_item": {"type": "string", "maxLength": 20},
    "requested_action": {"enum": ["refund", "replacement"]},
    "is_urgent": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


def request(workload: str, model: str, rng: random.Random) -> dict[str, Any]:
    ticket = (
        f"Order {rng.randrange(10**5, 10**6)}: I am {rng.choice(NAMES)} from {rng.choice(CITIES)}. "
        f"My {rng.choice(ITEMS)} arrived broken and I would like a refund. "
    )
    if workload == "chat":
        ask, options = "Write me a long letter about it.", {"max_tokens": 64}
    else:
        schema = {"name": "ticket", "schema": SCHEMA, "strict": True}
        ask = "Record this ticket as JSON."
        options = {
            "max_tokens": 160,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ticket + ask}]
    return {"model": model, "messages": messages, "temperature": 0, **options}


async def measure(url: str, model: str, seed: int = 0) -> dict[str, float]:
    """The median of three rounds for each workload at 1 and 16 requests at once."""
    rng, figures = random.Random(seed), {}
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def work_done(workload: str) -> int:
            async with http.post(
                f"{url}/chat/completions", json=request(workload, model, rng)
            ) as r:
                reply = await r.json()
            if workload == "chat":
                return int(reply["usage"]["completion_tokens"])
            choice = reply["choices"][0]
            is_whole = choice["finish_reason"] == "stop"
            return is_whole and json.loads(choice["message"]["content"]).keys() == FIELDS.keys()

        async def rate(workload: str, at_once: int) -> float:
            start = time.perf_counter()
            done = await asyncio.gather(*(work_done(workload) for _ in range(at_once)))
            return sum(done) / (time.perf_counter() - start)

        for workload in ("chat", "extract"):
            for at_once in (1, 16):
                rates = [await rate(workload, at_once) for _ in range(4)][1:]
                figures[f"{workload}@{at_once}"] = round(statistics.median(rates), 2)
    return figures


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))))
