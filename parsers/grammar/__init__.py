"""Grammars for llguidance, derived from the same data as the parser."""

from tokentape.parsers.grammar.lark import GrammarError
from tokentape.parsers.grammar.request import build_grammar

__all__ = ["GrammarError", "build_grammar"]
