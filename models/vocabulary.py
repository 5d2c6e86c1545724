"""Text to tokens and back, with people's text kept apart from the model's control tokens."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import orjson
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from tokentape.schemas.base import Json

_BREAK = "\ufdd0\ufdef"
"""Two noncharacters. Put inside a control token's spelling, they hide it from the template and
from the tokenizer's search for added tokens, and the tokenizer's next stage removes them."""
_MARKER_SHAPE = re.compile(r"<.+>|\[.+\]")
_LOWEST_LOGPROB = -9999.0


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int], rows: int | None) -> None:
        """`rows` is the size of the model's embedding, which need not be the tokenizer's."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        text_only = TokenizerWrapper(_TextOnly(tokenizer, stop_tokens[0]))
        self.for_grammars = LLTokenizer(text_only, eos_token=list(stop_tokens))
        self.stop_tokens = frozenset(stop_tokens)
        self.size = min(self.for_grammars.vocab_size, rows or self.for_grammars.vocab_size)

        added = tokenizer.get_added_tokens_decoder()
        self.special_tokens = {
            token.content: id_
            for id_, token in added.items()
            if self.for_grammars.is_special_token(id_)
        }
        """The tokens that a grammar has to name by id."""
        controls = [
            token.content
            for token in added.values()
            if len(token.content) > 1 and (token.special or _MARKER_SHAPE.fullmatch(token.content))
        ]
        starts = (f"{first}(?={_any_of(rests)})" for first, rests in _by_first(controls))
        self._control_start = re.compile("|".join(starts) or "(?!)")

    def defuse(self, value: Any) -> Any:
        """A copy of JSON-like data in whose strings `encode` finds no control token."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.defuse(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        """Undo what printing a defused string as Python or as ASCII JSON does to its breaks."""
        return text.replace(ascii(_BREAK)[1:-1], _BREAK)

    def readable(self, text: str) -> str:
        """Text that holds defused parts, as people wrote it."""
        return text.replace(_BREAK, "")

    def encode(self, text: str) -> list[int]:
        tokenizer = self._mending_tokenizer if _BREAK in text else self._tokenizer
        # The batch form is the one that lets other threads run.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def bytes_of(self, token: int) -> bytes:
        return self.for_grammars.decode_bytes([token])

    def logprob(self, token: int, value: float, others: Iterable[tuple[bytes, float]]) -> Json:
        """An entry of Chat's `logprobs.content`."""
        alternatives = [_logprob(*other) for other in others]
        return _logprob(self.bytes_of(token), value) | {"top_logprobs": alternatives}

    @cached_property
    def _mending_tokenizer(self) -> Tokenizer:
        data = orjson.loads(self._tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += filter(None, [data["normalizer"]])
        data["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in data["added_tokens"]:
            token["normalized"] = False  # Or it would be looked for after the mending.
        return Tokenizer.from_str(orjson.dumps(data).decode())


class _TextOnly:
    """How llguidance is to tokenise the text that a grammar forces.

    Left to itself it reads a control token's spelling, say in a schema's `enum`, as that token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_token: int) -> None:
        self._usual = usual = LLTokenizer(tokenizer.to_str(), eos_token=stop_token, slices=[])
        ids = range(usual.vocab_size)
        self.eos_token_id = stop_token
        self.special_token_ids = list(filter(usual.is_special_token, ids))
        # A vocabulary may skip ids.
        self.tokens = [usual.decode_bytes([n]) if tokenizer.id_to_token(n) else b"" for n in ids]

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._usual.tokenize_bytes(text):
            spelling = self.tokens[token]
            if self._usual.is_special_token(token) and len(spelling) > 1:
                tokens += self(spelling[:1]) + self(spelling[1:])
            else:
                tokens.append(token)
        return tokens


class Speller:
    """Turns one sequence's tokens into text, holding back a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary, earlier: list[int]) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(vocabulary.for_grammars.decode_bytes(earlier))

    def spell(self, tokens: Iterable[int]) -> list[str]:
        return [self._decoder.decode(self._bytes_of(token)) for token in tokens]


def _logprob(raw: bytes, value: float) -> Json:
    return {
        "token": raw.decode(errors="replace"),
        "logprob": max(value, _LOWEST_LOGPROB),
        "bytes": list(raw),
    }


def _any_of(words: list[str]) -> str:
    """A pattern shaped as a tree, since some tokenizers have thousands of control tokens."""
    if "" in words:
        return ""
    return f"(?:{'|'.join(first + _any_of(rests) for first, rests in _by_first(words))})"


def _by_first(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in groupby(sorted(words), key=lambda word: word[0]):
        yield re.escape(first), [word[1:] for word in group]
