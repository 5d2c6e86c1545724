"""Driving an engine as the worker does."""

from dataclasses import dataclass, field

from tokentape.models.load import load_engine
from tokentape.schemas.chat import Chat, Message, Sampling
from tokentape.schemas.settings import EngineSettings

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_STOP = {1: -100.0}


def tool(name, description, *, strict=False, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def json_schema(**properties):
    schema = tool("", "", **properties)["function"]["parameters"]
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}


WEATHER = tool("get_weather", "Get the weather in a city.", city={"type": "string"})
TICKET = json_schema(
    customer={"type": "string", "maxLength": 6},
    requested_action={"enum": ["refund", "replacement"]},
    is_urgent={"type": "boolean"},
)


def load(model, **settings):
    settings = {"threads": 1, "device": "cpu", "dtype": "float32", "cache_tokens": 4096} | settings
    return load_engine(EngineSettings(model=str(model), **settings), shares_process=False)


def chat(text="hello", **options):
    sampling = {name: options.pop(name) for name in Sampling.model_fields if name in options}
    messages = options.pop("messages", None) or [Message(role="user", content=text)]
    return Chat(messages=messages, sampling=Sampling(**{"seed": 1} | sampling), **options)


def endless(text="hello", **options):
    """A request on which a tiny model never stops by itself."""
    return chat(text, **{"logit_bias": NO_STOP, "max_tokens": 30} | options)


@dataclass
class Output:
    ids: list = field(default_factory=list)
    texts: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """The numbers of the steps that reported it."""
    end: object = None

    @property
    def text(self):
        return "".join(self.texts)


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.outputs = {}
        self.steps = 0

    def add(self, request, *, logged=(), tenant="acme", live=True, choice=0):
        key = object()
        plan = self.engine.plan(request, self.engine.render(request))
        self.engine.add(key, plan, choice=choice, logged=logged, tenant=tenant, live=live)
        self.outputs[key] = Output()
        return self.outputs[key]

    def drop(self, output):
        key = next(key for key, each in self.outputs.items() if each is output)
        del self.outputs[key]
        return self.engine.drop(key)

    async def step(self):
        self.steps += 1
        for key, ids, texts, logprobs, end in await self.engine.step():
            output = self.outputs[key]
            assert len(ids) == len(texts)
            output.ids += ids
            output.texts += texts
            output.logprobs += logprobs or []
            output.steps.append(self.steps)
            if end is not None:
                output.end = end
                del self.outputs[key]

    async def finish(self):
        while self.outputs:
            await self.step()


async def generate_all(engine, requests, **how):
    driver = Driver(engine)
    outputs = [driver.add(request, **how) for request in requests]
    await driver.finish()
    return outputs


async def generate(engine, request, **how):
    return (await generate_all(engine, [request], **how))[0]
