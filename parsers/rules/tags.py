"""Arguments written as raw values between tags, with no escaping and often no type.

A value's closer counts only where the next parameter or the end of the call follows it, so a
value may mention any marker. A string streams at once, and so does a container that cannot be a
string. A number or a constant is held until its closer shows that it is all of the value.
"""

import re
from functools import partial

from tokentape.parsers import templates
from tokentape.parsers.format import CallForm, Parameter
from tokentape.parsers.json_types import ARRAY, BOOLEAN, OBJECT, STRING, hinted_types, scalar_fits
from tokentape.parsers.machine import (
    ARGUMENTS,
    ASK_KEY,
    ASK_TYPES,
    TRIAL,
    TRIED,
    Action,
    Context,
    Mode,
    ModeTable,
    Rule,
    Run,
    goto,
    ignore,
)
from tokentape.parsers.patterns import (
    SPACE,
    STOPPED,
    Pattern,
    ahead,
    capture,
    chars,
    cuttable,
    either,
    ending,
    gap,
    literal,
    maybe,
    starting,
)
from tokentape.parsers.rules.calls import end_of_turn, header
from tokentape.parsers.rules.literals import BLANKS, MAX_NUMBER, PYTHON_CONSTANTS, escaped, scalar
from tokentape.parsers.rules.outcomes import end_call, fail
from tokentape.parsers.templates import framing, pattern, shortened, trailing

MAX_LOOKAHEAD = 256

_CONSTANTS = PYTHON_CONSTANTS | {"TRUE": "true", "FALSE": "false", "NULL": "null"}
_BITS = {"1": "true", "0": "false"}
_NUMBER = chars(r"0-9.+\-") + chars(r"0-9.eE+\-", 0, MAX_NUMBER - 1)
_SCALAR = capture("scalar", either([*map(literal, _CONSTANTS), _NUMBER]))
_ITEM_START = either([chars(r"""\]\[{("'0-9.+\-"""), *map(literal, PYTHON_CONSTANTS)])
_LITERAL_START = either(
    [literal("{") + SPACE + chars("""}"'"""), literal("[") + SPACE + _ITEM_START, literal('"')]
)


def _parts(context: Context) -> tuple[CallForm, Parameter]:
    form = context.format.calls[context.variant]
    assert form.parameter, "only a form with parameters leads to these modes"
    return form, form.parameter


def line_start(parameter: Parameter) -> str:
    """What stands before a parameter when the closer of the value before it is missing."""
    return "\n" if "\n" in parameter.close else ""


def _call_closer(form: CallForm, parameter: Parameter) -> Pattern:
    """A closer of the call, or enough of one at the end of the output to be sure of it."""
    options = []
    for closer in shortened(form.close):
        text, opener = closer.strip(), parameter.open[0].strip()
        shared = next((i for i, (a, b) in enumerate(zip(text, opener, strict=False)) if a != b), 0)
        options.append(starting(text[: shared + 1]) + cuttable(pattern(closer)))
    return either(options)


def _parameter_start(parameter: Parameter) -> Pattern:
    return either(literal(templates.lead(opener)) for opener in parameter.openers)


def _next_parameter(parameter: Parameter) -> Pattern:
    return literal(line_start(parameter)) + either(map(pattern, parameter.openers))


def _after_call(context: Context) -> Pattern:
    """What can only come once the call is over, whether or not it was closed."""
    form, _ = _parts(context)
    next_calls = [header(form, opener) for opener in form.openers]
    return either([*next_calls, *map(pattern, form.ends), end_of_turn(context.format)])


def _after_value(context: Context) -> Pattern:
    form, parameter = _parts(context)
    next_parameter = cuttable(_parameter_start(parameter))
    return SPACE + either([next_parameter, _call_closer(form, parameter), _after_call(context)])


def _value_closer(parameter: Parameter) -> Pattern:
    start = starting(parameter.close.strip()[:2])
    return framing(parameter.close) + start + cuttable(pattern(parameter.close), STOPPED)


def _quoted_call_end(context: Context) -> Pattern:
    """What would end the call, were it not that the value's closer comes soon after it."""
    form, parameter = _parts(context)
    call_end = either(map(pattern, shortened(form.close + form.ends)))
    text = gap(MAX_LOOKAHEAD, without=map(templates.lead, form.openers + parameter.openers))
    return call_end + ahead(text + pattern(parameter.close) + _after_value(context))


def _quoted_closers(context: Context) -> Pattern:
    close = _parts(context)[1].close
    return framing(close) + pattern(close) + SPACE + _quoted_call_end(context)


def _read_key(template: str) -> Action:
    def action(run: Run) -> None:
        key = run.captures["key"].strip()
        run.emit(ARGUMENTS, f'{", " if run.begun else "{"}"{escaped(key)}": ')
        run.begun, run.framing = True, trailing(template)
        hint = hinted_types(run.captures.get("string"), run.captures.get("type"))
        run.ask(ASK_TYPES, key, hint, "await_types")

    return action


def _complete(run: Run) -> None:
    run.emit(ARGUMENTS, "}" if run.begun else "{}")
    end_call(run, "complete")


def _parameters(context: Context) -> Mode:
    form, parameter = _parts(context)
    openers = sorted(parameter.openers, key=lambda opener: -len(opener))
    rules: list[Rule] = [(BLANKS, ignore), *((pattern(o), _read_key(o)) for o in openers)]
    rules.append((either([_call_closer(form, parameter), ending(STOPPED)]), _complete))
    rules.append((ahead(_after_call(context)), _complete))
    return Mode(rules, fail)


def _start_string(run: Run) -> None:
    run.emit(ARGUMENTS, '"')
    run.mode, run.types = "raw_text", 0


def _take_types(run: Run) -> None:
    run.mode, run.types = "raw_start", run.answer
    if run.types == STRING:
        _start_string(run)


def _read_scalar(run: Run) -> None:
    word = run.captures["scalar"]
    if run.types & STRING:
        json = scalar(word, lenient=False) or PYTHON_CONSTANTS.get(word)
    elif word in _BITS and run.types & BOOLEAN and not scalar_fits(word, run.types):
        json = _BITS[word]
    else:
        json = scalar(word, lenient=True) or _CONSTANTS.get(word)
    if json is None or (run.types & STRING and not scalar_fits(json, run.types)):
        run.position = run.start
        _start_string(run)
        return
    if not scalar_fits("0.5", run.types):
        json = re.sub(r"\.0+$", "", json)
    run.emit(ARGUMENTS, json)
    run.mode, run.types = "value_closer", 0


def _start_literal(run: Run) -> None:
    run.mode, run.types = "value", 0


def _raw_start(context: Context) -> Mode:
    """A value that may be something other than a string."""
    form, parameter = _parts(context)
    closer = _value_closer(parameter)
    ends = [closer + _after_value(context), _next_parameter(parameter)]
    if context.types & STRING:  # Then white space is part of a string, and so may be a bracket.
        brackets = "{" * bool(context.types & OBJECT) + "[" * bool(context.types & ARRAY)
        rules: list[Rule] = [
            (_SCALAR + ahead(either(ends)), _read_scalar),
            (ahead(either(map(literal, brackets))), goto("raw_text")),
        ]
    else:
        ends += [closer + SPACE + pattern(parameter.close), _call_closer(form, parameter)]
        rules = [
            (SPACE + _SCALAR + ahead(either([SPACE + either(ends), *ends])), _read_scalar),
            (SPACE + ahead(_LITERAL_START), _start_literal),
        ]
    return Mode(rules, _start_string)


def _emit_text(run: Run) -> None:
    """`types` is left set while a value is on trial as a container."""
    if run.types:
        run.emit(TRIAL, run.matched)
    else:
        run.emit(ARGUMENTS, escaped(run.matched))


def _end_text(run: Run) -> None:
    if run.types:
        run.signal(TRIED, number=run.types)
    else:
        run.emit(ARGUMENTS, '"')
    run.mode, run.types = "parameters", 0


def _mention_closer(run: Run) -> None:
    _emit_text(run)
    run.mode = "raw_text_with_closer"


def _ask_key(run: Run) -> None:
    run.ask(ASK_KEY, run.captures["key"].strip(), 0, "await_key")


def _take_key(run: Run) -> None:
    if run.answer:
        _end_text(run)
    else:
        run.read_to(run.position + 1)
        _emit_text(run)
        run.mode = "raw_text"


def _raw_text(context: Context, *, forgiving: bool) -> Mode:
    """A missing closer is forgiven only while the value has mentioned none."""
    form, parameter = _parts(context)
    rules: list[Rule] = [
        (_quoted_closers(context), _mention_closer),
        (_value_closer(parameter) + ahead(_after_value(context)), _end_text),
    ]
    if parameter.close_optional:
        rules.append((ahead(_next_parameter(parameter)), _end_text))
    elif forgiving:
        rules.append((ahead(_next_parameter(parameter)), _ask_key))
    rules.append((quoted_call(form, parameter), _enter_example))
    if forgiving:
        call_closer = either(map(pattern, shortened(form.close)))
        proof = call_closer + SPACE + either([_after_call(context), ending(STOPPED)])
        before = framing(line_start(parameter))
        rules.append((before + _quoted_call_end(context), _emit_text))
        rules.append((before + ahead(proof), _end_text))
        rules.append((pattern(parameter.close), _mention_closer))
    return Mode(rules, fail, text=_emit_text)


def quoted_call(form: CallForm, parameter: Parameter) -> Pattern:
    """The start of a call with arguments, as a value that documents the format would hold."""
    headers = [pattern(opener) for opener in form.openers if opener.lstrip().startswith("<")]
    return either(headers) + SPACE + _parameter_start(parameter)


def _enter_example(run: Run) -> None:
    _emit_text(run)
    run.mode = "example" if "\n" in run.matched else "inline_example"


def _example(context: Context, *, inline: bool) -> Mode:
    """A call inside a value. Its closers are its own, or the value would be silently cut short.

    Prose may open one and never close it. If that is done within a line, then a closer with the
    template's own newlines is the value's.
    """
    form, parameter = _parts(context)
    rules: list[Rule] = [(either(map(pattern, shortened(form.close))), _mention_closer)]
    if inline and line_start(parameter):
        rules.append((_quoted_closers(context), _emit_text))
        rules.append((literal(parameter.close) + ahead(_after_value(context)), _end_text))
    return Mode(rules, fail, text=_emit_text)


def _after_literal(context: Context) -> Mode:
    """A number, a constant or a container is whole, whether or not its closer follows."""
    close = pattern(_parts(context)[1].close)
    closer = maybe(SPACE + close) + SPACE + cuttable(close)  # Models repeat it.
    return Mode([(closer, goto("parameters"))], goto("parameters"))


MODES: ModeTable = {
    "parameters": _parameters,
    "await_types": lambda context: Mode([], _take_types),
    "await_key": lambda context: Mode([], _take_key),
    "raw_start": _raw_start,
    "raw_text": partial(_raw_text, forgiving=True),
    "raw_text_with_closer": partial(_raw_text, forgiving=False),
    "example": partial(_example, inline=False),
    "inline_example": partial(_example, inline=True),
    "value_closer": _after_literal,
}
