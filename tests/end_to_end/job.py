"""The main job, as the official SDK sees it, for each way of running the service."""

import json
import signal

import jsonschema
import openai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Weather in a city.", "parameters": PARAMETERS}
OPTIONS = {
    "model": MODEL,
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "temperature": 0,
}


def client_of(edge):
    return openai.OpenAI(base_url=f"{edge.url}/v1", api_key="unused", max_retries=0)


def dumped(events):
    return [event.model_dump(mode="json", exclude_unset=True) for event in events]


def check_call(name, arguments):
    assert name == "get_weather"
    jsonschema.validate(json.loads(arguments), PARAMETERS)


def stream_chat_call(client, city):
    with client.chat.completions.stream(
        **OPTIONS,
        messages=[{"role": "user", "content": f"What is the weather in {city}?"}],
        tools=[{"type": "function", "function": FUNCTION}],
    ) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    check_call(call.function.name, call.function.arguments)
    assert choice.finish_reason == "tool_calls"
    assert len(pieces) > 1


def stream_reasoned_call(client, city):
    stream = client.responses.create(
        **OPTIONS,
        input=f"What is the weather in {city}?",
        tools=[{"type": "function", **FUNCTION}],
        stream=True,
        extra_body={"reasoning_budget": 16},
    )
    events = dumped(stream)
    response = events[-1]["response"]
    assert response["status"] == "completed"
    reasoning, call = response["output"]
    assert reasoning["content"][0]["text"].strip()
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    check_call(call["name"], call["arguments"])
    return events


def check_replays(client, events):
    response_id, middle = events[0]["response"]["id"], len(events) // 2
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert dumped(client.responses.retrieve(response_id, stream=True)) == events
    resumed = client.responses.retrieve(response_id, stream=True, starting_after=middle)
    assert dumped(resumed) == events[middle + 1 :]
    with client.responses.connect() as socket:
        socket.send({"type": "response.subscribe", "response_id": response_id})
        assert dumped(socket.recv() for _ in events) == events


def do_the_job(client, city="Lisbon"):
    stream_chat_call(client, city)
    events = stream_reasoned_call(client, city)
    check_replays(client, events)
    return events


def stop_cleanly(role):
    assert role.stop(signal.SIGINT) == 0
    assert "Traceback" not in role.printed()
    assert "leaked" not in role.printed()
