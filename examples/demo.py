"""A real tool call from a real model, over a connection that drops halfway.

Starts `tokentape serve` on a free port and talks to it with the official OpenAI SDK.
Usage: python examples/demo.py [MODEL]
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "What is the weather in Lisbon?"
TOOL = {
    "type": "function",
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}
COMMON = {"model": MODEL, "tools": [TOOL], "temperature": 0, "max_output_tokens": 100}


def get_weather(city: str) -> str:
    return f"It is sunny and 21 degrees in {city}."


def main(client: openai.OpenAI) -> None:
    print(f"\n> {QUESTION}\n")
    with client.responses.create(
        **COMMON, input=QUESTION, tool_choice="required", background=True, stream=True
    ) as stream:
        for event in stream:
            show(event)
            if event.type == "response.created":
                response_id = event.response.id
            if event.type == "response.function_call_arguments.delta":
                cursor = event.sequence_number
                break

    print(f"\n    connection dropped; resuming after event {cursor}\n")
    for event in client.responses.retrieve(response_id, stream=True, starting_after=cursor):
        show(event)

    calls = [item for item in event.response.output if item.type == "function_call"]
    results = []
    for call in calls:
        output = get_weather(**json.loads(call.arguments))
        print(f"\n{call.name}({call.arguments}) -> {output}")
        results.append({"type": "function_call_output", "call_id": call.call_id, "output": output})

    answer = client.responses.create(
        **COMMON, previous_response_id=response_id, input=results, tool_choice="none"
    )
    print(f"\nAnswer: {answer.output_text.strip()}")


def show(event) -> None:
    detail = getattr(event, "delta", None) or getattr(getattr(event, "item", None), "name", "")
    print(f"{event.sequence_number:3} {event.type:42}{detail and repr(detail)}".rstrip())


@contextmanager
def server() -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
    tokentape = Path(sys.executable).with_name("tokentape")
    with tempfile.TemporaryDirectory() as data:
        options = ["--model", MODEL, "--port", str(port), "--data", data, "--log-level", "warning"]
        process = subprocess.Popen([tokentape, "serve", *options])
        try:
            while not is_up(client):
                if process.poll() is not None:
                    sys.exit(process.returncode)
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()
            process.wait()


def is_up(client: openai.OpenAI) -> bool:
    with suppress(openai.APIConnectionError):
        return bool(client.with_options(max_retries=0).models.list().data)
    return False


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), server() as client:
        main(client)
