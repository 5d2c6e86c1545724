"""Free text: reasoning, content, and the places between them."""

from tokentape.parsers import templates
from tokentape.parsers.format import Format
from tokentape.parsers.machine import (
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
from tokentape.parsers.patterns import SPACE, ending, literal
from tokentape.parsers.rules.calls import first_call_rules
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
        for template in region.open + region.also
    ]
    if format.content:
        mode = "answer" if format.content.close else "content"
        for template in format.content.open + format.content.also:
            rules.append((SPACE + pattern(template), goto(mode, trailing(template))))
    return rules


def _turn_end(format: Format) -> list[Rule]:
    """A stop token is dropped where it ends the output. Anywhere else it is only text."""
    return [(framing(end) + pattern(end) + SPACE + ending(), ignore) for end in format.turn_end]


def _between(context: Context) -> Mode:
    format = context.format
    # A closer with nothing to close is a repeat, or answers a block that the prompt closed.
    strays = [region.close[0] for region in format.reasoning]
    rules = first_call_rules(format, at_start=True) + _region_openers(format)
    rules += [(SPACE + pattern(stray), goto("between", trailing(stray))) for stray in strays]
    if format.content and not format.content.optional:  # Here are only headers, and no text.
        rules += [(SPACE + pattern(header), ignore) for header in format.turn_start]
        rules.append((BLANKS, ignore))
    return Mode(rules, goto("content"))


def _opened_reasoning(context: Context) -> Mode:
    """The prompt opened reasoning, and the model may open it once more."""
    openers = context.format.reasoning[context.variant].open
    rules = [(SPACE + pattern(opener), goto("reasoning", trailing(opener))) for opener in openers]
    return Mode(rules, goto("reasoning"))


def _reasoning(context: Context) -> Mode:
    format = context.format
    rules: list[Rule] = [
        (framing(closer) + pattern(closer), _close_reasoning(closer))
        for closer in shortened(format.reasoning[context.variant].close)
    ]
    markers = [
        templates.lead(begin + opener)
        for form in format.calls
        if not form.only_at_start
        for begin in form.begin
        for opener in form.open
    ]
    rules += [(literal(marker), _draft) for marker in dict.fromkeys(markers) if marker[0] in "<["]
    return Mode(rules + _turn_end(format), text=_emit_reasoning)


def _content(context: Context) -> Mode:
    format = context.format
    rules = first_call_rules(format, at_start=False)
    if format.content and format.content.close:  # This text strayed outside the format's regions.
        rules += _region_openers(format)
    return Mode(rules + _turn_end(format), text=_emit_content)


def _answer(context: Context) -> Mode:
    """Content that has its own markers. Only its closer ends it."""
    format = context.format
    rules: list[Rule] = [
        (framing(closer) + pattern(closer), goto("between", trailing(closer)))
        for closer in shortened(format.content.close if format.content else ())
    ]
    return Mode(rules + _turn_end(format), text=_emit_content)


MODES: ModeTable = {
    "between": _between,
    "opened_reasoning": _opened_reasoning,
    "reasoning": _reasoning,
    "content": _content,
    "answer": _answer,
    "stopped": lambda context: Mode([], text=ignore),
}
