"""One incremental parser for every model's output, where a format is data."""

from tokentape.parsers.catalog import detect_format, format_names, load_format
from tokentape.parsers.format import Format, FormatError
from tokentape.parsers.grammar import GrammarError, build_grammar
from tokentape.parsers.message import Call, Message, parse_message
from tokentape.parsers.parser import PARSER_VERSION, CallFacts, Event, Parser
from tokentape.parsers.validation import schema_faults, unchecked_patterns

__all__ = [
    "PARSER_VERSION",
    "Call",
    "CallFacts",
    "Event",
    "Format",
    "FormatError",
    "GrammarError",
    "Message",
    "Parser",
    "build_grammar",
    "detect_format",
    "format_names",
    "load_format",
    "parse_message",
    "schema_faults",
    "unchecked_patterns",
]
