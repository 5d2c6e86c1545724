"""From a chat request to everything an engine needs to generate it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

from llguidance import LLMatcher, LLParserLimits

from tokentape.models.checkpoint import Checkpoint
from tokentape.parsers import PARSER_VERSION, FormatError, GrammarError, build_grammar, load_format
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.chat import Chat, ModelCard, Prompting, Sampling

_CACHED_GRAMMARS = 128
_FROM_CHECKPOINT = ("top_p", "top_k", "min_p", "repetition_penalty")
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, 20),
}
_LARGEST_BIAS = 100
_UNTRAINED_BUDGET = 64


@dataclass(frozen=True, slots=True)
class Turn:
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    """The request's limit or the room left in the context, whichever is less."""
    stop_tokens: frozenset[int]
    grammar: str | None
    matcher: LLMatcher | None
    """At the grammar's start, and shared: copy it."""

    def seed(self, choice: int) -> int:
        digest = blake2b(f"{self.sampling.seed}:{choice}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1


class Planner:
    def __init__(
        self, checkpoint: Checkpoint, engine: str, context_length: int, *, hold_shape: bool
    ) -> None:
        self.card = ModelCard(
            name=checkpoint.name,
            engine=engine,
            revision=checkpoint.revision,
            template_digest=checkpoint.template.digest,
            context_length=context_length,
        )
        self._checkpoint = checkpoint
        self._vocabulary = checkpoint.vocabulary
        self._format_data = checkpoint.format.to_data()
        self._hold_shape = hold_shape
        self._matcher = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def render(self, chat: Chat) -> Prompting:
        format_ = self._checkpoint.format
        tools = [] if chat.tool_choice == "none" else chat.tools
        if tools and not format_.has_tools:
            raise Refusal(
                f"No tool-call format is known for {self.card.name}, so it cannot take tools. "
                "The operator can name one with --format.",
                param="tools",
            )
        if _must_reason(chat) and not format_.has_reasoning:
            raise Refusal(
                f"{self.card.name} has no way to reason before it answers.",
                param="reasoning_budget" if chat.reasoning_budget else "thinking",
            )
        sampling = self._settle(chat)
        marked = self._checkpoint.template.render(chat, tools, _switches(chat))
        try:
            prompt_ids = self._vocabulary.encode(marked)
        except TypeError as error:
            raise Refusal("The request holds text that is not valid Unicode.") from error
        return Prompting(
            model=self.card,
            prompt=self._vocabulary.readable(marked),
            prompt_ids=prompt_ids,
            sampling=sampling,
            format=self._format_data,
            parser_version=PARSER_VERSION,
        )

    def plan(self, chat: Chat, prompting: Prompting) -> Turn:
        length, context_length = len(prompting.prompt_ids), self.card.context_length
        if length >= context_length:
            raise Refusal(
                f"The prompt is {length} tokens long, but the model's context holds "
                f"{context_length}, the reply included.",
                code="context_length_exceeded",
                param="messages",
            )
        if not length or max(prompting.prompt_ids) >= self._vocabulary.size:
            raise Refusal("The prompt is empty, or holds a token that this model lacks.")
        grammar = self._grammar(chat, prompting)
        return Turn(
            prompt_ids=prompting.prompt_ids,
            sampling=prompting.sampling,
            max_tokens=min(
                prompting.sampling.max_tokens or context_length, context_length - length
            ),
            stop_tokens=self._vocabulary.stop_tokens,
            grammar=grammar,
            matcher=self._matcher(grammar, _constraint(chat)) if grammar else None,
        )

    def _settle(self, chat: Chat) -> Sampling:
        asked, config = chat.sampling, self._checkpoint.generation_config
        for name, (low, high) in _RANGES.items():
            if (value := getattr(asked, name)) is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise Refusal(f"{name} must be {bounds}, not {value}.", param=name)
        for token, bias in asked.logit_bias.items():
            if not (0 <= token < self._vocabulary.size and abs(bias) <= _LARGEST_BIAS):
                raise Refusal(
                    f"logit_bias takes token ids below {self._vocabulary.size} and biases within "
                    f"±{_LARGEST_BIAS}, not {token}: {bias}.",
                    param="logit_bias",
                )
        # As in transformers, a checkpoint that says nothing of sampling is greedy. A request that
        # makes no sense without sampling gets it all the same.
        samples = config.get("do_sample", "temperature" in config) or (
            chat.choices > 1 or any((asked.top_p, asked.top_k, asked.min_p))
        )
        defaults = {name: config.get(name) for name in _FROM_CHECKPOINT}
        defaults["temperature"] = config.get("temperature", 1.0) if samples else 0.0
        return asked.model_copy(
            update={name: value for name, value in defaults.items() if getattr(asked, name) is None}
        )

    def _grammar(self, chat: Chat, prompting: Prompting) -> str | None:
        is_own = prompting.format == self._format_data
        try:
            return build_grammar(
                self._checkpoint.format if is_own else load_format(prompting.format),
                prompt=prompting.prompt,
                tools=chat.tools,
                tool_choice=chat.tool_choice,
                parallel_tool_calls=chat.parallel_tool_calls,
                response_format=chat.response_format,
                reasoning_budget=self._reasoning_budget(chat),
                force_reasoning=_must_reason(chat),
                hold_shape=self._hold_shape,
                special_tokens=self._vocabulary.special_tokens,
            )
        except (GrammarError, FormatError) as error:
            raise Refusal(str(error), param=_constraint(chat)) from error

    def _reasoning_budget(self, chat: Chat) -> int | None:
        # A model on a shipped template never learnt to reason. Offered an opener by a grammar, it
        # takes it and never closes it.
        is_untrained = self._checkpoint.has_shipped_template
        if chat.reasoning_budget is not None:
            return chat.reasoning_budget
        if chat.thinking:
            return _UNTRAINED_BUDGET if is_untrained else None
        is_constrained = chat.tools or chat.response_format
        return 0 if is_constrained and (is_untrained or chat.thinking is False) else None

    def _compile(self, grammar: str, param: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary.for_grammars, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            reason = matcher.get_error().strip().partition("\n")[0]
            raise Refusal(f"The schema cannot be enforced: {reason}", param=param)
        return matcher


def _must_reason(chat: Chat) -> bool:
    return bool(chat.thinking or chat.reasoning_budget)


def _switches(chat: Chat) -> Json:
    """The request's reasoning options, under the names that templates know them by."""
    switches: Json = {}
    if chat.reasoning_effort is not None:
        switches["reasoning_effort"] = chat.reasoning_effort
    if chat.thinking is not None or chat.reasoning_budget is not None:
        switches |= dict.fromkeys(("enable_thinking", "thinking"), _must_reason(chat))
    return switches


def _constraint(chat: Chat) -> str:
    return "response_format" if chat.response_format else "tools"
