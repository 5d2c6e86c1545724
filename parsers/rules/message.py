"""Free text: reasoning, content, and the places between them."""

from functools import partial

from tokentape.parsers import templates
from tokentape.parsers.format import Format
from tokentape.parsers.machine import (
    ASK_TOOL,
    CONTENT,
    DRAFT,
    REASONING,
    THINK,
    THOUGHT,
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
    SPACE,
    Pattern,
    ahead,
    chars,
    cuttable,
    either,
    ending,
    literal,
    starting,
)
from tokentape.parsers.rules.calls import marked_call_rules, unmarked_call_rules
from tokentape.parsers.rules.literals import BLANKS
from tokentape.parsers.templates import framing, pattern, shortened, trailing


def _emit_reasoning(run: Run) -> None:
    run.emit(REASONING, run.matched)


def _emit_content(run: Run) -> None:
    run.emit(CONTENT, run.matched)


def _open_reasoning(variant: int, template: str) -> Action:
    def action(run: Run) -> None:
        run.signal(THINK, number=run.first_age)
        run.mode, run.variant, run.framing = "reasoning", variant, trailing(template)

    return action


def _close_reasoning(template: str) -> Action:
    def action(run: Run) -> None:
        run.signal(THOUGHT, number=run.last_age)
        run.mode, run.variant, run.framing = "between", 0, trailing(template)

    return action


def _draft(run: Run) -> None:
    run.signal(DRAFT, run.matched, run.first_age)


def _region_openers(format: Format) -> list[Rule]:
    rules = [
        (SPACE + pattern(template), _open_reasoning(variant, template))
        for variant, region in enumerate(format.reasoning)
        for template in region.openers
    ]
    if format.content:
        mode = "answer" if format.content.close else "content"
        for template in format.content.openers:
            rules.append((SPACE + pattern(template), goto(mode, trailing(template))))
    return rules


def _turn_end(format: Format) -> list[Rule]:
    """A stop token is dropped where it ends the output. Anywhere else it is only text."""
    return [(framing(end) + pattern(end) + SPACE + ending(), ignore) for end in format.turn_end]


def _closer(template: str) -> Pattern:
    """Once its first tag is whole, a cut in the rest must not show markup as text."""
    return framing(template) + starting(templates.lead(template)) + cuttable(pattern(template), CUT)


def _ask_tool(run: Run) -> None:
    run.ask(ASK_TOOL, run.captures.get("name", ""), 0, "await_tool")


def _take_tool(run: Run) -> None:
    run.mode = "unmarked_call" if run.answer else "content"


def _between(context: Context, *, json: bool = False) -> Mode:
    format = context.format
    rules = unmarked_call_rules(format)
    if json:  # The answer may have the very shape of a call, so only a tool's name makes it one.
        rules = [(ahead(found), _ask_tool) for found, _ in rules]
    rules += _region_openers(format)
    # A closer with nothing to close is a repeat, or answers a block that the prompt closed.
    strays = [region.close[0] for region in format.reasoning]
    rules += [(SPACE + pattern(stray), goto("between", trailing(stray))) for stray in strays]
    if format.has_only_messages:
        rules += [(SPACE + pattern(header), ignore) for header in format.turn_start]
        headers = either(map(pattern, [*format.region_openers, *format.turn_start]))
        rules += [(SPACE + cuttable(headers, CUT), goto("stopped")), (BLANKS, ignore)]
    return Mode(rules, goto("content"))


def _opened_reasoning(context: Context) -> Mode:
    """The prompt opened reasoning, and the model may open it once more."""
    openers = context.format.reasoning[context.variant].open
    rules = [(SPACE + pattern(opener), goto("reasoning", trailing(opener))) for opener in openers]
    return Mode(rules, goto("reasoning"))


def _reasoning(context: Context) -> Mode:
    format = context.format
    rules: list[Rule] = [
        (_closer(closer), _close_reasoning(closer))
        for closer in shortened(format.reasoning[context.variant].close)
    ]
    markers = [
        templates.lead(opener)
        for form in format.calls
        if not form.only_at_start
        for opener in form.first_openers
    ]
    rules += [(literal(marker), _draft) for marker in dict.fromkeys(markers) if marker[0] in "<["]
    return Mode(rules + _turn_end(format), text=_emit_reasoning)


def _emit_and_goto(mode: str) -> Action:
    def action(run: Run) -> None:
        _emit_content(run)
        run.mode = mode

    return action


def _content(context: Context, *, json: bool = False) -> Mode:
    format = context.format
    rules = marked_call_rules(format)
    if format.has_only_messages and format.content and format.content.close:
        rules += _region_openers(format)  # This text strayed outside the format's regions.
    if json:
        rules.append((literal('"'), _emit_and_goto("content_string")))
    return Mode(rules + _turn_end(format), text=_emit_content)


def _answer(context: Context, *, json: bool = False) -> Mode:
    """Content that has its own markers. Only its closer ends it."""
    format = context.format
    rules: list[Rule] = [
        (_closer(closer), goto("between", trailing(closer)))
        for closer in shortened(format.content.close if format.content else ())
    ]
    if json:
        rules.append((literal('"'), _emit_and_goto("answer_string")))
    return Mode(rules + _turn_end(format), text=_emit_content)


def _string(outside: str, context: Context) -> Mode:
    """A string of a JSON answer, in which markers are data. A newline shows that it is none."""
    rules: list[Rule] = [
        (literal("\\") + chars(r'"\\'), _emit_content),
        (literal('"'), _emit_and_goto(outside)),
        (ahead(literal("\n")), goto(outside)),
    ]
    return Mode(rules, text=_emit_content)


MODES: ModeTable = {
    "between": _between,
    "opened_reasoning": _opened_reasoning,
    "reasoning": _reasoning,
    "content": _content,
    "answer": _answer,
    "stopped": lambda context: Mode([], text=ignore),
}
JSON_ANSWER_MODES: ModeTable = {
    "between": partial(_between, json=True),
    "await_tool": lambda context: Mode([], _take_tool),
    "unmarked_call": lambda context: Mode(unmarked_call_rules(context.format), goto("content")),
    "content": partial(_content, json=True),
    "content_string": partial(_string, "content"),
    "answer": partial(_answer, json=True),
    "answer_string": partial(_string, "answer"),
}
