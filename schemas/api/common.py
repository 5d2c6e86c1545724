"""What the APIs' requests share."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tokentape.schemas.base import Json, Refusal

MAX_MESSAGES = 16_384
MAX_TOOLS = 512
MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 16

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
"""To describe each of a million faults would hold up the edge for seconds."""

Cursor = Annotated[int, Field(ge=-1, lt=1 << 53)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
TokenCount = Annotated[int, Field(ge=1, lt=1 << 31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]
StopStrings = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


def as_text_part(content: Any) -> Any:
    """Read a bare string as a list of one part. A union would report both of its misfits."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def unsupported(name: str, advice: str) -> Refusal:
    return Refusal(f"`{name}` is not supported. {advice}", code="unsupported_parameter", param=name)


class Sent(BaseModel):
    """Clients send fields meant for other servers, and null for what they leave unset."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)

    REFUSED: ClassVar[dict[str, str]] = {}
    """Fields that would make the answer wrong if they were ignored, each with advice."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, advice in cls.REFUSED.items():
            if data.get(name) not in (None, False, "", []):
                raise unsupported(name, advice)
        return {name: value for name, value in data.items() if value is not None}


class Part(Sent):
    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _only_text(self) -> "Part":
        if self.text is None and self.refusal is None:
            raise ValueError(f"only text is supported, and this {self.type[:40]!r} part has none")
        return self


Parts = Annotated[Many[Part], Field(max_length=MAX_MESSAGES), BeforeValidator(as_text_part)]


class Function(Sent):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class JsonSchema(Sent):
    name: str = "response"
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class Delivery(Sent):
    stream: bool = False


class Generation(Sent):
    """The fields that all three APIs take, by their own standard or as an extension."""

    REFUSED = {
        "moderation": "This service moderates nothing.",
        # What the clients of vLLM and SGLang send.
        **dict.fromkeys(
            ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "regex", "ebnf"),
            "Give a JSON schema as the output format.",
        ),
        "structured_outputs": "Give a JSON schema as the output format.",
        "stop_token_ids": "Give stop strings.",
        "chat_template": "The operator can set one with --chat-template.",
        "continue_final_message": "A reply always begins a new message.",
        **dict.fromkeys(
            ("min_tokens", "ignore_eos", "bad_words", "allowed_token_ids", "use_beam_search"),
            "Leave it out.",
        ),
    }

    model: Name | None = None
    store: bool = True
    conversation: (
        Annotated[Name, BeforeValidator(lambda v: v.get("id") if isinstance(v, dict) else v)] | None
    ) = None
    prompt_cache_key: str | None = None
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    reasoning_budget: int | None = Field(None, ge=0, lt=1 << 31)
    chat_template_kwargs: Json = {}
