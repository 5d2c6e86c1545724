"""The parser's cost per token, and the size of its state, as one string argument grows.

The argument is the source of Python's standard library, in SmolLM2's tokens. `first` is a parser
that has seen no text before; `again` is the same process reading other files of the same kind.
"""

import argparse
import gc
import random
import sysconfig
import time
from pathlib import Path

from tokenizers.decoders import DecodeStream

from tests.benchmarks.workloads import TOOLS, encode, tokenizer
from tests.parsers.support import tool, write_message, written
from tokentape.parsers import Parser, load_format
from tokentape.parsers.rules import machine_for

FAMILIES = {
    "JSON object": "qwen3",
    "header and JSON": "kimi_k2",
    "tagged values": "qwen3_xml",
    "channels": "beam",
    "bare keys": "gemma4",
    "Python": "pythonic",
}
WORDS = ["get", "list", "create", "update", "delete", "search", "read", "write", "user", "file"]
WORDS += ["issue", "repo", "branch", "order", "invoice", "customer", "page", "query", "limit"]
WORDS += ["path", "id", "name", "status", "owner", "title", "body", "cursor", "date"]
SIZES = (2_000, 20_000, 200_000)


def source(tokens, half):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[half::2]
    random.Random(tokens).shuffle(files)
    text = "".join(path.read_text("utf-8") for path in files)[: tokens * 6]
    return tokenizer().decode(encode(text)[:tokens])


def output(name, content):
    format, call = load_format(name), ("write_file", {"path": "a.py", "content": content})
    text = write_message(format, format.calls[0], "", "", [call], random.Random(0))
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer(), token) or "" for token in encode(text)]


def microseconds(name, pieces):
    start = time.process_time()
    parser = Parser(name, tools=TOOLS)
    feed = parser.feed
    for piece in pieces:
        feed(piece)
    parser.finish("stop")
    spent = time.process_time() - start
    assert parser.finish_reason == "tool_calls"
    return spent * 1e6 / len(pieces)


def largest_state(name, pieces):
    parser, largest = Parser(name, tools=TOOLS), 0
    for position, piece in enumerate(pieces):
        parser.feed(piece)
        if position % 7 == 0:
            largest = max(largest, len(parser.snapshot()))
    return largest


def many_tools(count):
    rng = random.Random(count)

    def parameters():
        kinds = ["string", "string", "integer", "boolean"]
        return {"_".join(rng.sample(WORDS, rng.choice([1, 2]))): kind for kind in kinds}

    return [tool("_".join(rng.sample(WORDS, 3)), **parameters()) for _ in range(count)]


def print_cost_of_tools():
    print("\ntools  format     snapshot  making a parser")
    for tools in map(many_tools, (20, 50, 100)):
        for name in ("qwen3", "qwen3_xml"):
            start = time.process_time()
            for _ in range(1000):
                parser = Parser(name, tools=tools)
            spent = (time.process_time() - start) * 1000
            parser.feed(written(name, (tools[0]["function"]["name"], {"a": "@"})).split("@")[0])
            print(f"{len(tools):5}  {name:11}{len(parser.snapshot()):6} B{spent:14.0f} us")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    texts = {size: source(size, 0) for size in SIZES}
    other = source(SIZES[-1], 1)
    print("CPU microseconds per token: first / again")
    print(f"{'':28}" + "".join(f"{size:>14,}" for size in SIZES) + "  largest state")
    for family, name in FAMILIES.items():
        warm_up, outputs = output(name, other), [output(name, texts[size]) for size in SIZES]
        gc.collect()
        gc.freeze()
        cells = []
        for pieces in outputs:
            costs = []
            for seen in (output(name, "x"), warm_up):  # The first only compiles the format's rules.
                machine_for.cache_clear()
                microseconds(name, seen)
                costs.append(microseconds(name, pieces))
            cells.append(f"{costs[0]:.2f} / {costs[1]:.2f}")
        state = largest_state(name, outputs[-1])
        print(f"{family:17}{name:11}" + "".join(f"{c:>14}" for c in cells) + f"{state:>13} B")
    print_cost_of_tools()


if __name__ == "__main__":
    main()
