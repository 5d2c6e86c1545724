"""Baseline: what vLLM's front end does for each token, with no durability.

FastAPI on uvicorn, a queue for each stream, then DecodeStream, vLLM's parser and its chunk model.
A timer stands in for the engine. Runs in the peers' venv. Usage: direct_server PORT
"""

import asyncio
import gc
import sys
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from tokenizers.decoders import DecodeStream
from vllm.entrypoints.openai.chat_completion import protocol

from tests.benchmarks import workloads
from tests.benchmarks.parsers_peers import Vllm

FORMAT = "qwen3_xml"
TOKENS = workloads.make(FORMAT, "agent").ids
STEPS_PER_SECOND = 50
parsers = Vllm()
running = {}
generated = [0]


async def engine():
    loop = asyncio.get_running_loop()
    due = loop.time()
    while True:
        due = max(due + 1 / STEPS_PER_SECOND, loop.time())
        await asyncio.sleep(due - loop.time())
        for queue, tokens in list(running.items()):
            if (token := next(tokens, None)) is None:
                del running[queue]
            else:
                queue.put_nowait(token)
        generated[0] += len(running)


@asynccontextmanager
async def lifespan(_):
    task = asyncio.create_task(engine())
    yield
    task.cancel()


app = FastAPI(lifespan=lifespan)


async def chunks():
    queue = asyncio.Queue()
    running[queue] = iter(TOKENS)
    tokenizer, decoder = workloads.tokenizer(), DecodeStream(skip_special_tokens=True)
    parse = parsers.open(FORMAT)
    for position in range(1, len(TOKENS) + 1):
        token, last = await queue.get(), position == len(TOKENS)
        if delta := parse(decoder.step(tokenizer, token) or "", [token], last):
            choice = protocol.ChatCompletionResponseStreamChoice(
                index=0, delta=delta, logprobs=None, finish_reason="tool_calls" if last else None
            )
            chunk = protocol.ChatCompletionStreamResponse(
                id="chatcmpl-0",
                object="chat.completion.chunk",
                created=0,
                choices=[choice],
                model="m",
            )
            yield f"data: {chunk.model_dump_json(exclude_unset=True)}\n\n"
    yield "data: [DONE]\n\n"


@app.get("/generated")
async def count():
    return {"tokens": generated[0]}


@app.post("/v1/chat/completions")
async def complete(request: protocol.ChatCompletionRequest):
    return StreamingResponse(chunks(), media_type="text/event-stream")


if __name__ == "__main__":
    gc.freeze()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
