"""Random walks through a grammar, as a model with no sense at all would make."""

import codecs
import re
from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tests.parsers.support import markers
from tokentape.parsers import load_format

PIECES = ['": ', '", "', '"}', "}}", "\n\n", " the", "</", "null", "é", "\\n", "12", ">\n"]


class Vocabulary:
    """Bytes, a few longer pieces, and a format's tags: as special tokens, as text, or both."""

    bos_token_id = None

    def __init__(self, format, special):
        tags = sorted({t for m in markers(format) for t in re.findall(r"<[^<>]+>", m)})
        whole = [tag for tag in tags if special and not re.search("[ =]", tag)]
        spelled = [*PIECES, *tags, *(m for m in markers(format) if not special)]
        texts = [*dict.fromkeys(text for text in spelled if len(text.encode()) > 1)]
        self.tokens = [bytes([b]) for b in range(255)] + [text.encode() for text in texts]
        self.special = {tag: len(self.tokens) + i for i, tag in enumerate([*whole, "<eos!>"])}
        self._ids = {token: i for i, token in enumerate(self.tokens)}
        self._longest = re.compile(b"|".join(map(re.escape, sorted(self._ids, key=len)[::-1])))
        self.tokens += [tag.encode() for tag in self.special]
        self.special_token_ids = list(self.special.values())
        self.eos_token_id = len(self.tokens) - 1
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])

    def __call__(self, text):
        raw = text if isinstance(text, bytes) else text.encode()
        return [self._ids[token] for token in self._longest.findall(raw)]

    def encode(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.special))})", text)
        return [i for p in parts for i in ([self.special[p]] if p in self.special else self(p))]

    def matcher(self, grammar):
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, grammar, text):
        matcher = self.matcher(grammar)
        return all(map(matcher.consume_token, self.encode(text))) and matcher.is_accepting()

    def walk(self, grammar, rng, limit=600):
        """The text of each token, or None if the walk did not end in time."""
        matcher, taken = self.matcher(grammar), []
        for _ in range(limit):
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), (matcher.get_error(), self._texts(taken))
            allowed = [i for i, weight in enumerate(bias[: len(self.tokens)]) if weight]
            if self.eos_token_id in allowed and (len(allowed) == 1 or rng.random() < 0.3):
                assert matcher.is_accepting(), self._texts(taken)
                return self._texts(taken)
            allowed = [i for i in allowed if i != self.eos_token_id]
            lively = [i for i in allowed if i >= 255 or chr(i) in "\"'<>[]{}(),\n"]
            token = rng.choice(lively if lively and rng.random() < 0.75 else allowed)
            assert matcher.consume_token(token), (matcher.get_error(), self._texts(taken))
            taken.append(token)
        return None

    def _texts(self, tokens):
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.tokens[token]) for token in tokens]


@cache
def vocabulary(format, special):
    return Vocabulary(load_format(format), special)
