"""A tool's arguments, in the syntax of one call form."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import orjson

from tokentape.parsers import templates
from tokentape.parsers.format import CallForm, Parameter
from tokentape.parsers.grammar.lark import GrammarError, Lark, quoted, readable
from tokentape.parsers.grammar.schemas import alternatives, check, closed, json_rule
from tokentape.parsers.json_types import (
    ANY,
    BY_NAME,
    STRING,
    Schema,
    branches,
    chosen_types,
    parameter_types,
    value_type,
)
from tokentape.parsers.patterns import SPACE, Pattern, escape
from tokentape.parsers.rules.literals import BARE_KEY, JSON_NUMBER, KEYWORD_NAME
from tokentape.parsers.rules.tags import line_start, quoted_call

_TRACKED_KEYS = 63  # A Lark parameter has 64 bits, and the last says that some key was written.
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_\-]{0,63}/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_STRING_LIMITS = ("pattern", "minLength", "maxLength", "format")
_NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PYTHON_WORDS = {True: "True", False: "False", None: "None"}
_NOT_A_STRING = rf"true|false|null|True|False|None|{JSON_NUMBER.pattern}"

Leaf = dict[str, Any]  # A schema with a `const` or a single `type`.
Member = Callable[[str, str, Schema], str]  # From a key or "{key}", its terminal, and its schema.


def arguments_rule(lark: Lark, form: CallForm, schema: Schema, *, strict: bool) -> str:
    """Arguments that follow the schema. Unless `strict`, what cannot be enforced is left out."""
    root = closed(schema)
    if not form.parameter and form.arguments == "json":
        root = root | {"type": "object"}
        return lark.rule(json_rule(root, root, strict=strict, compact=form.compact))
    writer = _Writer(lark, form, root, strict)
    objects = [leaf for leaf in writer.leaves(root) if leaf.get("type") == "object"]
    if not objects:
        raise GrammarError("the parameters must be an object")
    return lark.choice(map(writer.arguments, objects))


def shape_of(form: CallForm, schema: Schema) -> Schema:
    """The least that keeps a call well-formed. A raw value must be of a type that it is read as."""
    declared = parameter_types(schema) if form.parameter else {}
    names = {
        key: [name for name, mask in BY_NAME.items() if mask & (types or ANY) == mask]
        for key, types in declared.items()
    }
    others = {"type": names.pop("")} if "" in names else True
    properties = {key: {"type": allowed} for key, allowed in names.items()}
    return {"type": "object", "properties": properties, "additionalProperties": others}


def _json(value: object) -> str:
    return orjson.dumps(value).decode()


def _type_of(leaf: Leaf) -> str:
    if "const" not in leaf:
        return str(leaf["type"])
    return next(name for name, mask in BY_NAME.items() if mask == value_type(leaf["const"]))


def _raw_string(leaf: Leaf) -> str:
    """The terminal for a string's own characters."""
    if "const" in leaf:
        return quoted(leaf["const"])
    body = f"/(?s:.{{{int(leaf.get('minLength', 0))},{leaf.get('maxLength', '')}}})/"
    if "pattern" in leaf:
        source = re.sub(r"\\.|/|\n", lambda m: m[0] if m[0][1:] else escape(m[0]), leaf["pattern"])
        start = "" if source.startswith("^") else "(?s:.*)"
        end = "" if source.endswith("$") and not source.endswith(r"\$") else "(?s:.*)"
        inner = source[not start : len(source) - (not end)].replace(r"\d", "[0-9]")
        body += f" & /{start}(?:{inner}){end}/"
    check(f"start: T\nT: {body}")
    return body


@lru_cache(maxsize=64)
def _value_ends(form: CallForm, parameter: Parameter) -> tuple[str, ...]:
    """Regexes for all that the parser may take for the end of a raw value."""
    openers = "|".join(escape(templates.lead(opener)) for opener in parameter.openers)
    closers = "|".join(templates.pattern(text).plain for text in templates.shortened(form.close))
    next_calls = "|".join(escape(templates.lead(text)) for text in form.openers + form.ends)
    return (
        escape(parameter.close.rstrip()),
        f"{templates.pattern(parameter.close).plain}{SPACE.plain}(?:{openers}|{closers}|{next_calls})",
        f"{escape(line_start(parameter))}(?:{openers})",
        f"(?:{closers}){SPACE.plain}(?:{next_calls})",
        quoted_call(form, parameter).plain,
    )


class _Writer:
    def __init__(self, lark: Lark, form: CallForm, root: Schema, strict: bool) -> None:
        self._lark, self._form, self._root, self._strict = lark, form, root, strict
        self._python = not form.quote
        self._comma, self._colon = (", ", ": ") if self._python else (",", ":")
        self._types = parameter_types(root)
        self._values: dict[bytes, str] = {}

    def leaves(self, schema: Schema) -> list[Leaf]:
        leaves = alternatives(schema, self._root, strict=self._strict)
        if not leaves:
            raise GrammarError("a part of the schema allows no value")
        return leaves

    def arguments(self, leaf: Leaf) -> str:
        if self._form.parameter:
            return self._members(leaf, self._tagged, "", templates.KEY)
        if self._python:
            return f'"(" {self._members(leaf, self._keyword, ", ", KEYWORD_NAME)} ")"'
        return self._object(leaf)

    def _members(self, leaf: Leaf, member: Member, separator: str, keys: Pattern | None) -> str:
        """Keys in any order, each at most once, with none of the required ones missing."""
        lark, others = self._lark, leaf.get("additionalProperties", True)
        required = dict.fromkeys(map(str, branches(leaf, "required")), others)
        properties = {
            k: v for k, v in (required | leaf.get("properties", {})).items() if v is not False
        }
        if len(required) > _TRACKED_KEYS:
            raise GrammarError(f"this format can require at most {_TRACKED_KEYS} keys of an object")
        for key in properties:
            if keys and not readable(key, keys):
                raise GrammarError(f"this format cannot write the key {key!r}")

        written = [member(key, "", schema) for key, schema in properties.items()]
        if others is not False:
            declared = " | ".join(map(quoted, properties))
            terminal = lark.terminal(f"{_ANY_KEY} & ~({declared})" if declared else _ANY_KEY)
            written.append(member("{key}", terminal, others))
        if not written:
            return ""
        name, gap = lark.name(), ""
        if separator:
            gap = lark.name() + "::_"
            used = f"{lark.literal(separator)} %if not(is_zeros([0:64]))"
            lark.define(gap, f'"" %if is_zeros([0:64]) | {used}')
        options = ['""' + (f" %if is_ones([0:{len(required)}])" if required else "")]
        for bit, body in enumerate(written):
            if bit < min(len(properties), _TRACKED_KEYS):
                options.append(f"{gap} {body} {name}::set_bit({bit}) %if bit_clear({bit})")
            else:
                options.append(f"{gap} {body} {name}::set_bit({_TRACKED_KEYS})")
        lark.define(f"{name}::_", "\n  | ".join(options))
        return f"{name}::0x0"

    def _key(self, key: str, terminal: str, ending: str) -> str:
        return self._lark.terminal(f"{terminal or quoted(key)} {quoted(ending)}")

    def _keyword(self, key: str, terminal: str, schema: Schema) -> str:
        return f"{self._key(key, terminal, '=')} {self._value(schema)}"

    def _entry(self, key: str, terminal: str, schema: Schema) -> str:
        if not self._python:
            return f"{self._key(key, terminal, ':')} {self._value(schema)}"
        if terminal:
            spellings = f"""("'" {terminal} "'" | "\\"" {terminal} "\\"")"""
        else:
            spellings = f"({quoted(_json(key))} | {quoted(repr(key))})"
        return f"{self._key(key, spellings, ': ')} {self._value(schema)}"

    def _object(self, leaf: Leaf) -> str:
        keys = None if self._python else BARE_KEY
        return f'"{{" {self._members(leaf, self._entry, self._comma, keys)} "}}"'

    def _value(self, schema: Schema) -> str:
        """A literal in Python's syntax, or in the one with bare keys."""
        identity = orjson.dumps(schema)
        if identity not in self._values:  # Named before it is written, since it may hold itself.
            name = self._values[identity] = self._lark.name()
            self._lark.define(name, " | ".join(map(self._literal, self.leaves(schema))))
        return self._values[identity]

    def _literal(self, leaf: Leaf) -> str:
        lark, kind, value = self._lark, _type_of(leaf), leaf.get("const")
        if kind == "string":
            return self._string(leaf)
        if kind in ("null", "boolean"):
            return lark.terminal(self._constant(leaf))
        if kind in ("integer", "number"):
            limits = {key: leaf[key] for key in (*_NUMBER_LIMITS, "type", "const") if key in leaf}
            return lark.rule(json_rule(limits, limits, strict=self._strict))
        if isinstance(value, dict):
            properties = {key: {"const": member} for key, member in value.items()}
            leaf = {"properties": properties, "required": [*value], "additionalProperties": False}
        if kind == "object":
            return self._object(leaf)
        comma = lark.literal(self._comma)
        if isinstance(value, list):
            return f'"[" {f" {comma} ".join(self._value({"const": item}) for item in value)} "]"'
        least, most = int(leaf.get("minItems", 0)), leaf.get("maxItems")
        if most == 0 or leaf.get("items") is False:
            return '"[" "]"'
        item = self._value(leaf.get("items", True))
        times = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f"{item} ({comma} {item}){times}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _constant(self, leaf: Leaf) -> str:
        values = [True, False] if leaf.get("type") == "boolean" else [leaf.get("const")]
        words = [*map(_json, values), *(_PYTHON_WORDS[v] for v in values)]
        return " | ".join(map(quoted, words))

    def _string(self, leaf: Leaf) -> str:
        lark, quote = self._lark, self._form.quote
        if quote:
            text = lark.terminal(f"({_raw_string(leaf)}) & {lark.text([quote])}")
            return f"{lark.literal(quote)} {lark.until(text, quote)}"
        if "const" in leaf:
            return lark.terminal(f"{quoted(_json(leaf['const']))} | {quoted(repr(leaf['const']))}")
        limits = {key: leaf[key] for key in (*_STRING_LIMITS, "type") if key in leaf}
        double_quoted = lark.rule(json_rule(limits, limits, strict=self._strict))
        return double_quoted if len(limits) > 1 else lark.choice([double_quoted, _SINGLE_QUOTED])

    def _tagged(self, key: str, terminal: str, schema: Schema) -> str:
        """One parameter, whose value is of a type that the parser will take it for."""
        lark, parameter = self._lark, self._form.parameter
        assert parameter, "only a form with parameters has tagged values"
        declared = self._types.get(key, self._types.get("", ANY))
        all_leaves = self.leaves(schema)
        options = []
        for opener in parameter.open:
            by_opener: dict[str, list[Leaf]] = {}
            says_type = "{string}" in opener or "{type}" in opener
            types = ANY if says_type else chosen_types(declared, 0)
            for leaf in all_leaves:
                if BY_NAME[kind := _type_of(leaf)] & types:
                    typed = opener.replace("{string}", _json(kind == "string"))
                    by_opener.setdefault(typed.replace("{type}", kind), []).append(leaf)
            for typed, leaves in by_opener.items():
                mixed = not says_type and types != STRING and bool(types & STRING)
                value = self._raw_value(parameter, leaves, mixed)
                # The value's framing is always written, so that the parser strips nothing else.
                tags = lark.literal(typed.replace("{key}", key).rstrip(), terminal)
                options.append(f"{tags} {' '.join(map(quoted, templates.trailing(typed)))} {value}")
        return lark.choice(options)

    def _raw_value(self, parameter: Parameter, leaves: list[Leaf], mixed: bool) -> str:
        """`mixed` says that the parser takes text that looks like another type for that type."""
        lark = self._lark
        strings = [f"({_raw_string(leaf)})" for leaf in leaves if _type_of(leaf) == "string"]
        words, literals = [], []
        if strings:
            unlike = f" & ~/{_NOT_A_STRING}|[\\[{{](?s:.*)/" if mixed else ""
            text = lark.text(regexes=_value_ends(self._form, parameter))
            words.append(f"({' | '.join(strings)}) & {text}{unlike}")
        for leaf in leaves:
            kind = _type_of(leaf)
            if kind in ("null", "boolean"):
                words.append(self._constant(leaf))
            elif kind in ("object", "array"):
                as_python = parameter.values == "python" and not mixed
                rule = "" if as_python else json_rule(leaf, self._root, strict=self._strict)
                literals.append(self._literal(leaf) if as_python else lark.rule(rule))
            elif kind != "string" and not strings:
                literals.append(self._literal(leaf))
            elif kind != "string" and not any(limit in leaf for limit in _NUMBER_LIMITS):
                # Beside free text, a number has to be part of the same lexeme.
                digits = "-?(0|[1-9][0-9]{0,17})" + (
                    r"(\.[0-9]{1,17})?" if kind == "number" else ""
                )
                words.append(quoted(_json(leaf["const"])) if "const" in leaf else f"/{digits}/")
        options = [f"{literal} {lark.literal(parameter.close)}" for literal in literals]
        if words:
            options.append(lark.until(lark.terminal(" | ".join(words)), parameter.close))
        return lark.choice(options)
