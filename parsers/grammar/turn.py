"""The grammar of one turn: reasoning, then an answer or calls."""

from typing import NamedTuple

import orjson

from tokentape.parsers import patterns, templates
from tokentape.parsers.format import CallForm, Format, Region
from tokentape.parsers.grammar.lark import GrammarError, Lark, quoted, readable
from tokentape.parsers.grammar.schemas import closed, json_rule
from tokentape.parsers.grammar.values import arguments_rule, shape_of
from tokentape.parsers.patterns import SPACE, escape
from tokentape.parsers.prompt import Opening
from tokentape.parsers.rules.calls import QUOTED_NAME, header, unnamed_header
from tokentape.parsers.templates import lead, leading

# What a malformed schema raises when a keyword has a value of the wrong kind.
_BAD_SCHEMA = (ValueError, TypeError, AttributeError, RecursionError)
_NEWLINE = '"\\n"?'


class Function(NamedTuple):
    name: str
    schema: bytes
    held: bool  # To as much of its schema as can be enforced.
    strict: bool  # To all of it, or the request is refused.


class Demands(NamedTuple):
    functions: tuple[Function, ...]
    has_tools: bool
    must_call: bool
    one_call: bool
    answer: tuple[bytes, bool] | None
    budget: int | None
    force_reasoning: bool


class Turn:
    def __init__(self, lark: Lark, format: Format, opening: Opening, demands: Demands) -> None:
        self._lark, self._format, self._opening, self._demands = lark, format, opening, demands
        content = format.content
        self._marked_answer = content if content and opening.place != "content" else None
        self._bare_answer = self._marked_answer is None or self._marked_answer.optional
        # Where free text may stand, markers have to be told from it.
        self._free = self._bare_answer and not demands.must_call and not demands.answer
        self._arguments: dict[tuple[CallForm, Function], str] = {}

    def start(self) -> str:
        if self._opening.place == "answer":
            if self._demands.must_call:
                raise GrammarError("tool_choice requires a call, but the prompt began an answer")
            return self._answer_to_its_end()
        return f"{self._reasoning()} {self._next_message()} {self._body()}"

    def _next_message(self) -> str:
        """An imported format of messages may leave the header between two of them unsaid."""
        format, lark = self._format, self._lark
        if not format.loose_space or self._bare_answer or not format.turn_start:
            return ""
        return f"({lark.choice(map(lark.literal, format.turn_start))})? " + lark.literal("\n")

    def _reasoning(self) -> str:
        lark, format, demands = self._lark, self._format, self._demands
        place, index, framing = self._opening
        owed = "" if self._free or not framing else f"({lark.literal(framing)})?"
        if place == "reasoning":
            return self._thought(format.reasoning[index])
        wanted = demands.force_reasoning or (format.always_reasons and place == "start")
        possible = place == "start" or (wanted and place == "after_reasoning")
        if not possible or not format.reasoning or demands.budget == 0:
            return owed
        regions = format.reasoning[:1] if demands.force_reasoning else format.reasoning
        thought = lark.choice(
            f"{self._opener(opener)} {self._thought(region)}"
            for region in regions
            for opener in region.open
        )
        return thought if wanted else f"({thought})?"

    def _thought(self, region: Region) -> str:
        lark, budget = self._lark, self._demands.budget
        if budget == 0:
            return lark.literal(region.close[0])
        text = lark.text(lead(closer) for closer in region.close)
        closers = region.close if budget is None else region.close[:1]
        # Free text on either side takes in the closer's framing, however the model writes it.
        bare = [closer.strip() if self._free else closer.lstrip() for closer in closers]
        return lark.choice(lark.until(text, closer, budget) for closer in bare)

    def _opener(self, template: str) -> str:
        """A marker where the turn or one of its messages starts."""
        lark, blanks = self._lark, leading(template)
        if "\n" not in blanks and not self._free:
            return lark.literal(template)
        announcement, rest = lark.split(template.lstrip())
        before = f"({quoted(blanks)})?" if blanks else ""
        if self._free and announcement:
            return f"{lark.terminal(f'{before} {quoted(announcement)}')} {lark.literal(rest)}"
        return f"{before} {lark.literal(template.lstrip())}"

    def _body(self) -> str:
        lark, demands = self._lark, self._demands
        text = self._free_text() if self._free else None
        options = self._calls(text)
        if demands.must_call:
            return lark.choice(options)
        if self._bare_answer:
            options.append(text or self._json_answer())
        if content := self._marked_answer:
            opener = lark.choice(map(self._opener, content.open))
            options.append(f"{opener} {self._answer_to_its_end()}")
            goes_on = [closer for closer in content.close if closer not in self._format.turn_end]
            if demands.functions and goes_on and not demands.answer:
                preamble = lark.until(self._answer_text(), goes_on[0].lstrip())
                options.append(f"{opener} {preamble} {lark.choice(self._calls(None))}")
        return lark.choice(options)

    def _json_answer(self) -> str:
        assert self._demands.answer, "only a response format leads here"
        serialized, strict = self._demands.answer
        try:
            schema = closed(orjson.loads(serialized))
            return self._lark.rule(json_rule(schema, schema, strict=strict))
        except _BAD_SCHEMA as error:
            raise GrammarError(f"response_format: the schema cannot be enforced: {error}") from None

    def _answer_text(self) -> str:
        closers = self._format.content.close if self._format.content else ()
        return self._lark.text(map(lead, (*closers, *self._format.turn_end)))

    def _answer_to_its_end(self) -> str:
        """The closer is optional, since a stop token may stand in its place."""
        lark, content = self._lark, self._format.content
        closers = [lead(closer) for closer in content.close] if content else []
        if self._demands.answer:
            return f"{self._json_answer()} ({lark.choice(map(lark.literal, closers))})?"
        text = self._answer_text() if closers else self._free_text()
        return lark.choice([text, *(lark.until(text, closer) for closer in closers)])

    def _free_text(self) -> str:
        """Content in which the parser finds no marker that this grammar did not write."""
        format = self._format
        forms = format.calls if self._demands.has_tools else ()
        openers = format.region_openers
        anywhere = list(openers) if format.content else []
        at_start = [escape(lead(o)) for o in openers + [r.close[0] for r in format.reasoning]]
        for form in forms:
            for template in form.first_openers:
                if not form.only_at_start:
                    anywhere.append(template)
                    continue
                bracket = escape("(") if form.arguments == "python" else r"\x22?\x7b"
                name = QUOTED_NAME if form.object else templates.NAME
                at_start.append(header(form, template, name).plain + bracket)
                if form.object:
                    at_start.append(unnamed_header(form, template).plain + bracket)
        text = self._lark.text(map(lead, anywhere))
        if not at_start:
            return text
        return self._lark.terminal(f"{text} & ~/{SPACE.plain}(?:{'|'.join(at_start)})(?s:.*)/")

    def _calls(self, text: str | None) -> list[str]:
        """Each way to write one or more calls, after free text if that is given."""
        lark, options = self._lark, []
        for form in self._format.calls if self._demands.functions else ():
            for begin in () if form.read_only else form.begin:
                first = lark.choice(self._first_call(form, begin + o, text) for o in form.open)
                end = lark.literal(form.end) if begin else ""
                # A model that ends its calls with a newline must not be forced into one more.
                last = _NEWLINE if "\n" in form.separator + "".join(form.open) else ""
                options.append(f"{first} {self._later_calls(form)} {end} {last}")
                if text and begin.rstrip().endswith("[") and not form.only_at_start:
                    options.append(lark.until(text, begin.strip() + form.end.strip()))
        return options

    def _first_call(self, form: CallForm, template: str, text: str | None) -> str:
        lark = self._lark
        if text and form.only_at_start:  # Only the whole header tells such a call from an answer.
            return lark.choice(
                f"/{SPACE.plain}{header(form, template, patterns.literal(f.name)).plain}/ "
                + self._rest_of_call(form, f)
                for f in self._demands.functions
            )
        if text:
            announcement, rest = lark.split(template.lstrip())
            return f"{lark.after(text, announcement)} {self._call(form, rest)}"
        blanks = leading(template)
        if (
            "\n" in blanks and not self._format.loose_space
        ):  # It parts a call from content, and there is none.
            return self._call(form, template.lstrip())
        return self._call(form, template)

    def _later_calls(self, form: CallForm) -> str:
        lark, turn_end = self._lark, self._format.turn_end
        closer = form.close[0] if form.close else ""
        stops = [closer for closer in form.close if closer in turn_end]
        last = f"({lark.literal(stops[0])})?" if stops else lark.literal(closer)
        if self._demands.one_call:
            return last
        between = next((closer for closer in form.close if closer not in turn_end), closer)
        openers = [form.separator + o.lstrip() if form.separator else o for o in form.open]
        call = lark.choice(self._call(form, opener) for opener in openers)
        gap = _NEWLINE if openers[0].startswith("\n") else ""
        return f"({lark.literal(between)} {gap} {call})* {last}"

    def _call(self, form: CallForm, opener: str) -> str:
        """A call to any of the functions, less its closer."""
        template = opener + form.object.partition("{arguments}")[0]
        return self._lark.choice(
            f"{self._lark.literal(template.replace('{name}', function.name))} "
            + self._rest_of_call(form, function)
            for function in self._demands.functions
        )

    def _rest_of_call(self, form: CallForm, function: Function) -> str:
        if (form, function) not in self._arguments:
            self._arguments[form, function] = self._write_arguments(form, function)
        after = form.object.partition("{arguments}")[2]
        return f"{self._arguments[form, function]} {self._lark.literal(after)}"

    def _write_arguments(self, form: CallForm, function: Function) -> str:
        lark, name = self._lark, function.name
        if not readable(name, QUOTED_NAME if form.object else templates.NAME):
            raise GrammarError(f"the format {self._format.name} cannot write the name {name!r}")
        schema = orjson.loads(function.schema) or {"type": "object", "properties": {}}
        attempts = [schema] if function.held or function.strict else []
        if not function.strict:
            attempts += [shape_of(form, schema), shape_of(form, {})]
        fault: Exception | None = None
        for attempt in attempts:
            try:
                with lark.attempt():
                    return arguments_rule(lark, form, attempt, strict=function.strict)
            except _BAD_SCHEMA as error:
                fault = error
        raise GrammarError(f"the schema of the tool {name!r} cannot be enforced: {fault}")
