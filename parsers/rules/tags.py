"""Arguments written as raw values between tags, with no escaping and often no type.

A value's closer counts only where the next parameter or the end of the call follows it, so a
value may mention any marker. A string streams at once, and so does a container that cannot be a
string. A number or a constant is held until its closer shows that it is all of the value.
"""

import re
from functools import partial

from tokentape.parsers import templates
from tokentape.parsers.format import CallForm, Parameter
from tokentape.parsers.json_types import ARRAY, OBJECT, STRING, hinted_types, scalar_fits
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
    NOTHING,
    SPACE,
    STOPPED,
    Pattern,
    ahead,
    capture,
    chars,
    cuttable,
    either,
    ending,
    literal,
    starting,
)
from tokentape.parsers.rules.calls import header
from tokentape.parsers.rules.literals import BLANKS, MAX_NUMBER, PYTHON_CONSTANTS, escaped, scalar
from tokentape.parsers.rules.outcomes import end_call, fail
from tokentape.parsers.templates import framing, pattern, shortened, trailing

_NUMBER = chars(r"0-9.+\-") + chars(r"0-9.eE+\-", 0, MAX_NUMBER - 1)
_SCALAR = capture("scalar", either([*map(literal, PYTHON_CONSTANTS), _NUMBER]))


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


def _after_value(form: CallForm, parameter: Parameter) -> Pattern:
    openers = [literal(templates.lead(opener)) for opener in parameter.open]
    next_parameter = cuttable(either(openers))
    return SPACE + either([next_parameter, _call_closer(form, parameter)])


def _value_closer(parameter: Parameter) -> Pattern:
    start = starting(parameter.close.strip()[:2])
    return framing(parameter.close) + start + cuttable(pattern(parameter.close), STOPPED)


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
    openers = sorted(parameter.open, key=lambda opener: -len(opener))
    rules: list[Rule] = [(BLANKS, ignore), *((pattern(o), _read_key(o)) for o in openers)]
    rules.append((either([_call_closer(form, parameter), ending(STOPPED)]), _complete))
    return Mode(rules, fail)


def _start_string(run: Run) -> None:
    run.emit(ARGUMENTS, '"')
    run.mode, run.types = "raw_text", 0


def _take_types(run: Run) -> None:
    run.mode, run.types = "raw_start", int(run.captures["answer"])
    if run.types == STRING:
        _start_string(run)


def _read_scalar(run: Run) -> None:
    json = scalar(run.captures["scalar"], lenient=not run.types & STRING)
    json = json or PYTHON_CONSTANTS.get(run.captures["scalar"])
    if json is None or (run.types & STRING and not scalar_fits(json, run.types)):
        run.position = run.start
        _start_string(run)
        return
    if not scalar_fits("0.5", run.types):
        json = re.sub(r"\.0+$", "", json)
    run.emit(ARGUMENTS, json)
    run.mode, run.types = "value_closer", 0


def _start_container(run: Run) -> None:
    run.mode, run.types = "value", 0


def _raw_start(context: Context) -> Mode:
    """A value that may be something other than a string."""
    form, parameter = _parts(context)
    ends = [
        _value_closer(parameter) + _after_value(form, parameter),
        literal(line_start(parameter)) + either(map(pattern, parameter.open)),
    ]
    if context.types & STRING:  # Then white space is part of a string, and so may be a bracket.
        space, container = NOTHING, goto("raw_text")
        brackets = "{" * bool(context.types & OBJECT) + "[" * bool(context.types & ARRAY)
    else:
        space, container, brackets = SPACE, _start_container, "{["
        ends = [SPACE + end for end in [*ends, _call_closer(form, parameter)]] + ends
    rules: list[Rule] = [
        (space + _SCALAR + ahead(either(ends)), _read_scalar),
        (space + ahead(either(map(literal, brackets))), container),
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
    if int(run.captures["answer"]):
        _end_text(run)
    else:
        run.read_to(run.position + 1)
        _emit_text(run)
        run.mode = "raw_text"


def _raw_text(context: Context, *, forgiving: bool) -> Mode:
    """A missing closer is forgiven only while the value has mentioned none."""
    form, parameter = _parts(context)
    rules: list[Rule] = [
        (_value_closer(parameter) + ahead(_after_value(form, parameter)), _end_text)
    ]
    next_parameter = literal(line_start(parameter)) + either(map(pattern, parameter.open))
    if parameter.close_optional:
        rules.append((ahead(next_parameter), _end_text))
    elif forgiving:
        rules.append((ahead(next_parameter), _ask_key))
    rules.append((quoted_call(form, parameter), _enter_example))
    if forgiving:
        afterwards = [header(form, opener) for opener in form.open] + [ending(STOPPED)]
        afterwards += [pattern(form.end)] if form.end else []
        closer = framing(line_start(parameter)) + ahead(
            either(map(pattern, form.close)) + SPACE + either(afterwards)
        )
        rules += [(closer, _end_text), (pattern(parameter.close), _mention_closer)]
    return Mode(rules, fail, text=_emit_text)


def quoted_call(form: CallForm, parameter: Parameter) -> Pattern:
    """The start of a call with arguments, as a value that documents the format would hold."""
    headers = [pattern(opener) for opener in form.open if opener.lstrip().startswith("<")]
    first = either(literal(templates.lead(opener)) for opener in parameter.open)
    return either(headers) + SPACE + first


def _enter_example(run: Run) -> None:
    _emit_text(run)
    run.mode = "example"


def _example(context: Context) -> Mode:
    """A call inside a value. Its closers are its own, or the value would be silently cut short."""
    closers = either(map(pattern, shortened(_parts(context)[0].close)))
    return Mode([(closers, _mention_closer)], fail, text=_emit_text)


def _after_literal(context: Context) -> Mode:
    """A number, a constant or a container is whole, whether or not its closer follows."""
    closer = SPACE + cuttable(pattern(_parts(context)[1].close))
    return Mode([(closer, goto("parameters"))], goto("parameters"))


MODES: ModeTable = {
    "parameters": _parameters,
    "await_types": lambda context: Mode([], _take_types),
    "await_key": lambda context: Mode([], _take_key),
    "raw_start": _raw_start,
    "raw_text": partial(_raw_text, forgiving=True),
    "raw_text_with_closer": partial(_raw_text, forgiving=False),
    "example": _example,
    "value_closer": _after_literal,
}
