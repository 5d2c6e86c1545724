"""What surrounds a call's arguments: its section, its header, its JSON envelope, its closer."""

from collections.abc import Iterator, Mapping

from tokentape.parsers import templates
from tokentape.parsers.format import CallForm, Format
from tokentape.parsers.machine import (
    ARGUMENTS,
    ASK_DECODED,
    ENCODED,
    NAME,
    RAW,
    START,
    UNNAMED,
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
    CUT,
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
    maybe,
    starting,
)
from tokentape.parsers.rules.literals import BLANKS, KEYWORD
from tokentape.parsers.rules.outcomes import end_call, fail
from tokentape.parsers.templates import (
    MAX_NAME,
    PLACEHOLDERS,
    framing,
    pattern,
    shortened,
    trailing,
)

_QUOTE, _COMMA = literal('"'), SPACE + literal(",") + SPACE
_STRING_BODY = r'^"\\\x00-\x1f'
QUOTED_NAME = capture("name", chars(_STRING_BODY, 1, MAX_NAME))
_SHORT_STRING = _QUOTE + chars(_STRING_BODY, 0, MAX_NAME) + _QUOTE
_SCALAR = either([_SHORT_STRING, chars(r"\w.+\-", 1, 64)])
_COLON = SPACE + literal(":") + SPACE
_ARGUMENTS_START = maybe(_QUOTE) + literal("{")


def _member(*keys: str) -> Pattern:
    return _QUOTE + either(map(literal, keys)) + _QUOTE + _COLON


def _object_start(form: CallForm) -> Pattern:
    """The opening brace, and any id or type that comes before the members that matter."""
    written = [part.split('"')[1] for part in form.object.split(",") if '"' in part]
    others = [key for key in written if key not in (form.name_key, *form.arguments_keys)]
    return (
        SPACE + literal("{") + SPACE + maybe(_member("id", "type", *others) + _SCALAR + _COMMA, 2)
    )


def header(form: CallForm, template: str, name: Pattern | None = None) -> Pattern:
    """A call up to its name, and as much more as tells it from prose."""
    if form.object:
        named = _member(form.name_key) + _QUOTE + (name or QUOTED_NAME) + _QUOTE
        found = pattern(template) + _object_start(form) + named
        if form.only_at_start:  # An answer in JSON may start in the same way.
            proof = _COMMA + _member(*form.arguments_keys)
            return found + (proof if name else ahead(proof + _ARGUMENTS_START))
        return found
    fields: Mapping[str, Pattern] = PLACEHOLDERS | ({"{name}": name} if name else {})
    found = pattern(template, fields)
    ends_in_name = template.rstrip().endswith("{name}")
    if form.parameter:
        if "|" in template and not ends_in_name:  # Special tokens: prose does not spell those.
            return found
        parameter = either(literal(templates.lead(opener)) for opener in form.parameter.openers)
        body = [parameter, *_closers(form)]
        if not ends_in_name:
            return found + ahead(SPACE + either([*body, ending(STOPPED)]))
        spaced = pattern(template.replace("{name}", " {name}"), fields)
        return either([found + ahead(SPACE + either(body)), spaced + ahead(SPACE + parameter)])
    if form.arguments == "python":
        return found + ahead(literal("(") + SPACE + either([KEYWORD, literal(")")]))
    return found + ahead(SPACE + either([literal("{"), *_closers(form)])) if ends_in_name else found


def unnamed_header(form: CallForm, template: str) -> Pattern:
    return pattern(template) + _object_start(form) + _member(*form.arguments_keys)


def _start_call(variant: int, template: str = "") -> Action:
    marker = templates.lead(template) or "{"

    def action(run: Run) -> None:
        form, name = run.format.calls[variant], run.captures.get("name", "")
        if run.cut and run.text.endswith(name):  # Half a name could be another tool's whole one.
            if name or marker in run.text:
                run.signal(START, "", run.first_age)
                end_call(run, "truncated")
            run.read_to(len(run.text))
            run.mode = "stopped"
            return
        run.signal(START, name, run.first_age)
        run.variant = variant
        run.mode = "parameters" if form.parameter else "object" if form.object else "arguments"

    return action


def _start_unnamed_call(variant: int) -> Action:
    def action(run: Run) -> None:
        run.signal(UNNAMED, number=run.first_age)
        run.emit(RAW, run.matched)
        run.mode, run.variant, run.unnamed, run.begun = "arguments", variant, True, True

    return action


def _call_rules(form: CallForm, variant: int, template: str) -> Iterator[Rule]:
    yield header(form, template), _start_call(variant, template)
    if form.object:
        yield unnamed_header(form, template) + ahead(_ARGUMENTS_START), _start_unnamed_call(variant)


def unmarked_call_rules(format: Format) -> list[Rule]:
    """The calls that count only at the start of the answer."""
    return [
        (SPACE + found, action)
        for variant, form in enumerate(format.calls)
        if form.only_at_start
        for template in form.first_openers
        for found, action in _call_rules(form, variant, template)
    ]


def marked_call_rules(format: Format) -> list[Rule]:
    """The first call after a marker, which may stand anywhere in content."""
    rules: list[Rule] = []
    for variant, form in enumerate(format.calls):
        if form.only_at_start:
            continue
        for template in form.first_openers:
            # Once the marker is whole, a cut in the header must not show markup as content.
            marked = framing(template) + starting(templates.lead(template))
            for found, action in _call_rules(form, variant, template):
                rules.append((marked + cuttable(found, CUT), action))
        for begin in form.begin:
            if begin.rstrip().endswith("["):  # An empty list: no call is needed.
                ends = [pattern(form.end), literal("]") + SPACE + ending()]
                empty = framing(begin) + pattern(begin) + SPACE + either(ends)
                rules.append((empty, goto("content")))
    return rules


def _closers(form: CallForm) -> list[Pattern]:
    return [pattern(closer) for closer in shortened(form.close)]


def end_of_turn(format: Format) -> Pattern:
    return either(map(pattern, format.turn_end)) + SPACE + ending()


def _no_arguments(run: Run) -> None:
    run.emit(ARGUMENTS, "{}")
    run.mode = "closing"


def _arguments(context: Context) -> Mode:
    form = context.format.calls[context.variant]
    opener, mode = ("(", "keywords") if form.arguments == "python" else ("{", "value")
    rules: list[Rule] = [(BLANKS, ignore), (ahead(literal(opener)), goto(mode))]
    if form.arguments == "json":
        rules.append((_QUOTE + ahead(chars('{"')), goto("encoded_arguments")))
    after = _closers(form)
    if not form.object:
        after += [ending(STOPPED), end_of_turn(context.format)]
        after += [header(form, opener) for opener in form.open]
    return Mode([*rules, (ahead(either(after)), _no_arguments)], fail)


def _emit_encoded(run: Run) -> None:
    run.emit(ENCODED, run.matched)


def _encoded_arguments(context: Context) -> Mode:
    """`"arguments": "{\\"a\\": 1}"`, as models learn it from the OpenAI API."""
    rules: list[Rule] = [
        (_QUOTE, lambda run: run.ask(ASK_DECODED, "", 0, "await_decoded")),
        (literal("\\") + chars("^"), _emit_encoded),
        (chars(r"\x00-\x1f"), fail),
    ]
    return Mode(rules, fail, text=_emit_encoded)


def _take_decoded(run: Run) -> None:
    if run.answer:
        run.mode = "object" if run.format.calls[run.variant].object else "closing"
    else:
        fail(run)


def _name_last(run: Run) -> None:
    if run.unnamed:
        run.signal(NAME, run.captures["name"])
        run.unnamed = False
    else:
        fail(run)


def _enter_arguments(run: Run) -> None:
    if run.begun:
        fail(run)
    else:
        run.mode, run.begun = "arguments", True


def _close_object(run: Run) -> None:
    if run.unnamed:
        fail(run)
        return
    run.emit(ARGUMENTS, "" if run.begun else "{}")
    run.mode = "closing"


def _leave_object_open(run: Run) -> None:
    """The last brace is forgiven once the name and the arguments are whole."""
    (_close_object if run.begun else fail)(run)


def _object(context: Context) -> Mode:
    """The members of `{"name": ..., "arguments": ...}` that follow the first."""
    form = context.format.calls[context.variant]
    arguments = _COMMA + _member(*form.arguments_keys)
    after = [*_closers(form), *map(pattern, form.ends), ending()]
    rules: list[Rule] = [
        (arguments + literal("null"), ignore),
        (arguments, _enter_arguments),
        (_COMMA + _member(form.name_key) + _QUOTE + QUOTED_NAME + _QUOTE, _name_last),
        (_COMMA + _SHORT_STRING + _COLON + _SCALAR + ahead(chars(r"^\w.+\-")), _other_member),
        (SPACE + literal("}"), _close_object),
        (ahead(SPACE + cuttable(either(after))), _leave_object_open),
        (BLANKS, ignore),
    ]
    return Mode(rules, fail)


def _other_member(run: Run) -> None:
    """Beside no arguments at all, a strange member may be an argument that lost its place."""
    form, key = run.format.calls[run.variant], run.matched.split('"')[1]
    if not run.begun and key not in ("id", "type") and f'"{key}"' not in form.object:
        fail(run)


def _complete(run: Run) -> None:
    end_call(run, "complete")


def _closing(context: Context) -> Mode:
    """The arguments are whole, so only debris of more JSON can still spoil the call."""
    form = context.format.calls[context.variant]
    if not form.close:
        return Mode([(NOTHING, _complete)])
    rules: list[Rule] = [(SPACE + cuttable(closer), _complete) for closer in _closers(form)]
    if form.object:
        rules.append((ahead(_next_object(form)), _complete_before_object))
    return Mode([*rules, (ahead(SPACE + chars(r'}\],"')), fail)], _complete)


def _next_object(form: CallForm) -> Pattern:
    """Another call inside the tags of the last."""
    return maybe(_COMMA) + header(form, "")


def _complete_before_object(run: Run) -> None:
    _complete(run)
    run.mode = "next_object"


def _before_object(context: Context) -> Mode:
    form = context.format.calls[context.variant]
    return Mode([(_next_object(form), _start_call(context.variant))], goto("after_call"))


def _leave_calls(framing: str = "") -> Action:
    def action(run: Run) -> None:
        run.mode, run.variant, run.framing = "between", 0, framing

    return action


def _next_call_rules(context: Context) -> list[Rule]:
    """Forms that have the same wrapper may be mixed inside it."""
    last = context.format.calls[context.variant]
    separator = either([cuttable(pattern(last.separator.strip() or ","), CUT), literal(",")])
    before = SPACE + maybe(separator) + SPACE
    return [
        (before + cuttable(found, CUT), action)
        for variant, form in enumerate(context.format.calls)
        if form is last or (last.end and (form.begin, form.end) == (last.begin, last.end))
        for opener in form.openers
        for found, action in _call_rules(form, variant, opener)
    ]


def _after_call(context: Context) -> Mode:
    format = context.format
    form = format.calls[context.variant]
    separator = form.separator.strip()
    space = SPACE + maybe(literal(separator)) + SPACE if len(separator) == 1 else SPACE
    rules: list[Rule] = [(space + either([end_of_turn(format), ending()]), _leave_calls())]
    if form.ends:
        end = cuttable(either(map(pattern, shortened(form.ends))))
        rules.append((space + end, _leave_calls(trailing(form.end))))
    if format.has_only_messages:  # The header of a message may start like that of a call.
        message = cuttable(either(map(pattern, format.region_openers)), CUT)
        rules.append((ahead(SPACE + message), _leave_calls()))
    rules += _next_call_rules(context)
    rules.append((SPACE + either(_closers(form)), ignore))  # A repeat.
    if len(separator) > 1:
        rules.append((SPACE + cuttable(pattern(separator)), _leave_calls()))
    return Mode(rules, _leave_calls())


def _end_malformed(run: Run) -> None:
    end_call(run, "malformed")


def _malformed(context: Context) -> Mode:
    """Pass over the rest of a broken call, up to a marker that cannot be part of it."""
    form = context.format.calls[context.variant]
    rules: list[Rule] = [(closer, _end_malformed) for closer in _closers(form)]
    resumes = [header(form, opener) for opener in form.open if form.arguments != "python"]
    resumes += [pattern(end) for end in form.ends if len(end.strip()) > 1]
    return Mode([*rules, (ahead(either(resumes)), _end_malformed)], _end_malformed, text=ignore)


MODES: ModeTable = {
    "arguments": _arguments,
    "encoded_arguments": _encoded_arguments,
    "await_decoded": lambda context: Mode([], _take_decoded),
    "object": _object,
    "next_object": _before_object,
    "closing": _closing,
    "after_call": _after_call,
    "malformed": _malformed,
}
