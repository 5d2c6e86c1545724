"""What a model is asked to do, neutral between the three APIs."""

from typing import Literal

from tokentape.schemas.base import Json, Value


class ToolCall(Value):
    id: str
    name: str
    arguments: str


class Message(Value):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    name: str | None = None


class Sampling(Value):
    """A field left at None takes the checkpoint's default."""

    seed: int
    """Drawn by the edge if the client gave none, so that any worker continues alike."""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    """How many alternatives to report beside each token's log probability; None reports none."""
    stop: list[str] = []


class Chat(Value):
    """One turn to generate. Tools, tool choice and format have their Chat Completions shape."""

    messages: list[Message]
    sampling: Sampling
    choices: int = 1
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    thinking: bool | None = None
    """True makes the model reason first, False asks it not to, None leaves it to the template."""
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    """The most tokens of reasoning. A positive budget implies `thinking`."""
    template_kwargs: Json = {}

    @property
    def earlier_calls(self) -> int:
        return sum(len(message.tool_calls) for message in self.messages)


class ModelCard(Value):
    """What a worker loaded. The audit shows it beside each response."""

    name: str
    engine: str
    """The engine and its precision, such as `torch cpu bfloat16` or `upstream`."""
    revision: str | None = None
    template_digest: str
    context_length: int


class Prompting(Value):
    """Everything a worker decided about a turn. Another worker continues from this alone."""

    model: ModelCard
    prompt: str
    prompt_ids: list[int]
    sampling: Sampling
    """The request's sampling with the checkpoint's defaults filled in."""
    format: Json
    """The output format as data, so a later change to the format leaves this turn alone."""
    parser_version: int
