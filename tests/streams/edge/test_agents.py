"""Agent frameworks run a tool loop of several turns, unchanged."""

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.streams.edge.wire import THOUGHT, TWO_CALLS
from tests.support.scripted import MODEL, call, say, think

TASK = say(TWO_CALLS, think("One more.") + call("weather", city="Lima"), "It is cold.")
CITIES = {"Zürich", 'Oslo "%d"', "Lima"}

agents.set_tracing_disabled(True)


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """The weather."""
        weather.asked.append(city)
        return f"-3 in {city}"

    weather.asked = []
    return weather


def check_loop(server, weather, answer):
    assert answer == "It is cold."
    assert sorted(weather.asked) == sorted(CITIES)
    messages = server.engine.chats[-1].messages
    assert {m.content for m in messages if m.role == "tool"} == {f"-3 in {c}" for c in CITIES}
    assert [m.reasoning for m in messages if m.role == "assistant"] == [THOUGHT, "One more."]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("transport", ["chat", "responses", "websocket"])
async def test_openai_agents(server, weather, transport, streams):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        provider = agents.OpenAIProvider(
            openai_client=client,
            use_responses=transport != "chat",
            use_responses_websocket=transport == "websocket",
        )
        agent = agents.Agent(
            name="Forecaster",
            instructions="Be brief.",
            model=provider.get_model(MODEL),
            tools=[agents.function_tool(weather)],
        )
        if streams:
            result = agents.Runner.run_streamed(agent, TASK)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, TASK)
        await provider.aclose()
    check_loop(server, weather, result.final_output)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
async def test_pydantic_ai(server, weather, kind, streams):
    if kind is AnthropicModel:
        provider = AnthropicProvider(base_url=server.url, api_key="unused")
    else:
        provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused")
    agent = pydantic_ai.Agent(kind(MODEL, provider=provider), tools=[weather])

    seen = []

    async def drain(_, events):
        seen.extend([event async for event in events])

    async with agent:
        result = await agent.run(TASK, event_stream_handler=drain if streams else None)
    assert bool(seen) == streams
    check_loop(server, weather, result.output)


async def test_pydantic_ai_in_the_background(server, weather):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused")
    model = OpenAIResponsesModel(MODEL, provider=provider, settings={"openai_background": True})
    async with pydantic_ai.Agent(model, tools=[weather]) as agent:
        result = await agent.run(TASK)
    check_loop(server, weather, result.output)
