"""Arguments written as literals, checked and turned into JSON as they arrive.

There are three dialects: JSON, Python, and JSON with bare keys and a quote of its own. What is
emitted is always the beginning of a valid JSON object.
"""

import re
from functools import partial

import orjson

from tokentape.parsers.format import CallForm
from tokentape.parsers.machine import ARGUMENTS, Action, Context, Mode, ModeTable, Rule, Run, ignore
from tokentape.parsers.patterns import (
    MAX_SPACE,
    SPACE,
    STOPPED,
    ahead,
    capture,
    chars,
    either,
    ending,
    literal,
    maybe,
    sequence,
)
from tokentape.parsers.rules.outcomes import fail
from tokentape.parsers.templates import MAX_NAME

MAX_DEPTH = 128
MAX_NUMBER = 400

BLANKS = chars(r" \t\r\n", 1, MAX_SPACE)
KEYWORD_NAME = chars(r"""^\s=()\[\]{},'"\\""", 1, MAX_NAME)
KEYWORD = capture("key", KEYWORD_NAME) + SPACE + literal("=")
BARE_KEY = chars(r"""^\s:,{}\[\]<\"""") + chars(r"""^:,{}\[\]<"\n""", 0, MAX_NAME - 1)
CONSTANTS = {"true": "true", "false": "false", "null": "null"}
PYTHON_CONSTANTS = CONSTANTS | {"True": "true", "False": "false", "None": "null"}
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")

_PYTHON_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])([0-9]*)(?:(\.)([0-9]*))?([eE][+-]?[0-9]+)?")
_WORD = r"\w.+\-"
_SCALAR = chars(_WORD, 1, MAX_NUMBER) + ahead(either([chars("^" + _WORD), ending(STOPPED)]))
_HEX, _OCTAL = chars("0-9a-fA-F"), chars("0-7")
_UNICODE = literal("\\u") + sequence([_HEX] * 4)
_HIGH, _LOW = (literal("\\u") + chars("dD") + chars(c) + _HEX + _HEX for c in ("89abAB", "c-fC-F"))
_PYTHON_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_PYTHON_QUOTES = ('"""', "'''", '"', "'")

# The stack holds each open container's closer, or one of these.
_KEYWORDS, _KEY = "=", ":"


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return orjson.dumps(text).decode()[1:-1]


def emit_escaped(run: Run) -> None:
    run.emit(ARGUMENTS, escaped(run.matched))


def _emit_verbatim(run: Run) -> None:
    run.emit(ARGUMENTS, run.matched)


def _dialect(form: CallForm) -> str:
    # Between tags, templates write containers as JSON or as Python's repr.
    return "python" if form.parameter else form.arguments


def scalar(word: str, lenient: bool) -> str | None:
    """The JSON for a number or a constant, or None if the word is neither."""
    if constant := (PYTHON_CONSTANTS if lenient else CONSTANTS).get(word):
        return constant
    if lenient and (number := _PYTHON_NUMBER.fullmatch(word)):
        sign, whole, point, fraction, exponent = number.groups("")
        word = f"{sign}{whole.lstrip('0') or 0}{point}{fraction or '0' * len(point)}{exponent}"
    return word if JSON_NUMBER.fullmatch(word) else None


def _end_value(run: Run) -> None:
    form = run.format.calls[run.variant]
    if run.stack.endswith(_KEY):
        run.mode, run.stack = "colon", run.stack[:-1]
    elif run.stack:
        run.mode = "comma"
    else:
        run.mode = "value_closer" if form.parameter else "object" if form.object else "closing"


def _open(awaited: str, json: str, mode: str) -> Action:
    def action(run: Run) -> None:
        if len(run.stack) >= MAX_DEPTH:
            fail(run)
        else:
            run.emit(ARGUMENTS, json)
            run.mode, run.stack = mode, run.stack + awaited

    return action


def _close(run: Run) -> None:
    awaited = run.stack[-1]
    if run.matched[-1] != awaited.replace(_KEYWORDS, ")"):
        fail(run)
        return
    run.emit(ARGUMENTS, "}" if awaited in ("}", _KEYWORDS) else "]")
    run.stack = run.stack[:-1]
    _end_value(run)


def _read_scalar(run: Run) -> None:
    json = scalar(run.matched, _dialect(run.format.calls[run.variant]) != "json")
    if json is None:
        fail(run)
    else:
        run.emit(ARGUMENTS, json)
        _end_value(run)


def _read_key(run: Run) -> None:
    run.emit(ARGUMENTS, f'"{escaped(run.captures["key"].rstrip())}": ')
    run.mode = "value"


def _string_openers(form: CallForm, awaited: str) -> list[Rule]:
    modes = {'"': "json_string"}
    if _dialect(form) == "python":
        modes = {quote: f"string {quote}" for quote in _PYTHON_QUOTES}
    elif form.quote:
        modes = {form.quote: "raw_string", **modes}
    return [(literal(quote), _open(awaited, '"', mode)) for quote, mode in modes.items()]


def _value(context: Context, *, first: bool = False) -> Mode:
    form = context.format.calls[context.variant]
    rules: list[Rule] = [
        (BLANKS, ignore),
        (literal("{"), _open("}", "{", "first_key")),
        (literal("["), _open("]", "[", "first_item")),
        *_string_openers(form, ""),
        (_SCALAR, _read_scalar),
    ]
    if _dialect(form) == "python":
        rules.append((literal("("), _open(")", "[", "first_item")))
    return Mode([*rules, (chars(r"\])"), _close)] if first else rules, fail)


def _key(context: Context, *, first: bool = False) -> Mode:
    form = context.format.calls[context.variant]
    rules: list[Rule] = [(BLANKS, ignore), *_string_openers(form, _KEY)]
    if form.arguments == "bare_keys":
        rules.append((capture("key", BARE_KEY) + literal(":"), _read_key))
    return Mode([*rules, (literal("}"), _close)] if first else rules, fail)


def _keyword(context: Context, *, first: bool = False) -> Mode:
    rules: list[Rule] = [(BLANKS, ignore), (KEYWORD, _read_key)]
    return Mode([*rules, (literal(")"), _close)] if first else rules, fail)


def _read_comma(run: Run) -> None:
    run.emit(ARGUMENTS, ", ")
    run.mode = {"}": "key", _KEYWORDS: "keyword"}.get(run.stack[-1], "value")


def _comma(context: Context) -> Mode:
    closer = chars(r"}\])")
    if _dialect(context.format.calls[context.variant]) != "json":
        closer = maybe(literal(",") + SPACE) + closer
    return Mode([(BLANKS, ignore), (closer, _close), (literal(","), _read_comma)], fail)


def _colon(context: Context) -> Mode:
    return Mode([(BLANKS, ignore), (literal(":"), _open("", ": ", "value"))], fail)


def _close_string(run: Run) -> None:
    run.emit(ARGUMENTS, '"')
    _end_value(run)


def _read_code_point(run: Run) -> None:
    digits = run.matched.lstrip("\\xuU")
    code = int(digits, 8 if run.matched[1].isdigit() else 16)
    valid = code < 0xD800 or 0xDFFF < code < 0x110000
    run.emit(ARGUMENTS, escaped(chr(code)) if valid else "\\ufffd")


def _unicode_escapes() -> list[Rule]:
    """Half a surrogate pair is no text, and strict JSON readers refuse it."""
    return [
        (_HIGH + _LOW, _emit_verbatim),
        (either([_HIGH, _LOW]), _read_code_point),
        (_UNICODE, _emit_verbatim),
    ]


def _json_string(context: Context) -> Mode:
    rules: list[Rule] = [
        (literal('"'), _close_string),
        (literal("\\") + chars(r'"\\/bfnrt'), _emit_verbatim),
        *_unicode_escapes(),
        (chars(r"\\\x00-\x1f"), fail),
    ]
    return Mode(rules, fail, text=_emit_verbatim)


def _python_string(quote: str, context: Context) -> Mode:
    known = _PYTHON_ESCAPES | ({"/": "/"} if quote == '"' else {})  # It may be JSON's string.

    def read_escape(run: Run) -> None:
        run.emit(ARGUMENTS, escaped(known.get(run.matched[1], run.matched)))

    code_points = [
        literal("\\x") + _HEX + _HEX,
        literal("\\U") + sequence([_HEX] * 8),
        literal("\\") + _OCTAL + maybe(_OCTAL, 2),
    ]
    rules: list[Rule] = [
        (literal(quote), _close_string),
        *_unicode_escapes(),
        (either(code_points), _read_code_point),
        (literal("\\") + chars("^"), read_escape),
    ]
    return Mode(rules, fail, text=emit_escaped)


def _raw_string(context: Context) -> Mode:
    quote = literal(context.format.calls[context.variant].quote)
    return Mode([(quote, _close_string)], fail, text=emit_escaped)


MODES: ModeTable = {
    "value": _value,
    "first_item": partial(_value, first=True),
    "key": _key,
    "first_key": partial(_key, first=True),
    "keywords": lambda _: Mode([(literal("("), _open(_KEYWORDS, "{", "first_keyword"))], fail),
    "keyword": _keyword,
    "first_keyword": partial(_keyword, first=True),
    "colon": _colon,
    "comma": _comma,
    "json_string": _json_string,
    "raw_string": _raw_string,
    **{f"string {quote}": partial(_python_string, quote) for quote in _PYTHON_QUOTES},
}
