"""A model's output format, as data. docs/formats.md describes every key."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tokentape.parsers.templates import PLACEHOLDER


class FormatError(ValueError):
    """A format cannot be found, read or imported. The message names the key at fault."""


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


Template = Annotated[str, Field(max_length=256)]
Marker = Annotated[str, Field(max_length=256, pattern=r"\S")]
Templates = Annotated[tuple[Template, ...], BeforeValidator(_listed), Field(max_length=32)]
Markers = Annotated[tuple[Marker, ...], BeforeValidator(_listed), Field(max_length=32)]

_NAME_KEY = re.compile(r'"([^"]+)": ?"\{name\}"')
_ARGUMENTS_KEY = re.compile(r'"([^"]+)": ?\{arguments\}')


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def _require_placeholder(key: str, templates: tuple[str, ...], placeholder: str) -> None:
    for template in templates:
        if placeholder not in template:
            raise ValueError(f"{key} {template!r} needs {placeholder}")


def _refuse_placeholders(key: str, templates: tuple[str, ...]) -> None:
    for template in templates:
        if found := PLACEHOLDER.search(template):
            raise ValueError(f"{key} {template!r} cannot hold {found[0]}")


class Region(_Data):
    """A span of free text: reasoning, or an answer that has markers of its own."""

    open: Annotated[Markers, Field(min_length=1)]
    also: Markers = ()
    close: Markers = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_placeholders("open", self.open)
        _refuse_placeholders("close", self.close)
        return self

    @property
    def openers(self) -> tuple[str, ...]:
        return self.open + self.also


class Content(Region):
    optional: bool = False


class Parameter(_Data):
    """The tags around one raw value."""

    open: Annotated[Markers, Field(min_length=1)]
    also: Markers = ()
    close: Marker
    close_optional: bool = False
    values: Literal["json", "python"] = "json"

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_placeholder("open", self.openers, "{key}")
        _refuse_placeholders("close", (self.close,))
        if any(PLACEHOLDER.match(template.strip()) for template in self.openers):
            raise ValueError("open must start with a marker, not with a placeholder")
        return self

    @property
    def openers(self) -> tuple[str, ...]:
        return self.open + self.also


class CallForm(_Data):
    """One way to write calls: `begin`, then calls with `separator` between them, then `end`.

    Grammars write no `also` spelling and no `read_only` form. Those are the model's known slips.
    """

    begin: Templates = ("",)
    also_begin: Templates = ()
    separator: Template = ""
    end: Template = ""
    also_end: Markers = ()
    only_at_start: bool = False
    read_only: bool = False

    open: Templates = ("",)
    also: Markers = ()
    close: Markers = ()

    object: Template = ""
    arguments: Literal["json", "python", "bare_keys"] = "json"
    quote: Template = ""
    compact: bool = False
    parameter: Parameter | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.begin or not self.open:
            raise ValueError("begin and open cannot be empty lists")
        _refuse_placeholders("begin", self.begin + self.also_begin)
        _refuse_placeholders("close", (*self.close, self.separator, *self.ends))
        if not self.object:
            _require_placeholder("open", self.openers, "{name}")
        elif not (_NAME_KEY.search(self.object) and _ARGUMENTS_KEY.search(self.object)):
            raise ValueError('object needs the members "KEY": "{name}" and "KEY": {arguments}')
        elif self.object.index("{name}") > self.object.index("{arguments}"):
            raise ValueError("object must give {name} before {arguments}")
        if self.parameter and not self.close:
            raise ValueError("calls with a parameter need a close of their own")
        if self.parameter and (self.object or self.arguments != "json"):
            raise ValueError("parameter excludes object and arguments")
        if (self.arguments == "bare_keys") != bool(self.quote):
            raise ValueError('quote goes with arguments = "bare_keys", which needs it')
        openers = [opener.strip() for opener in self.first_openers]
        if not self.only_at_start and any(not o or PLACEHOLDER.match(o) for o in openers):
            raise ValueError("begin or open must start with a marker, unless only_at_start is set")
        return self

    @property
    def openers(self) -> tuple[str, ...]:
        return self.open + self.also

    @property
    def first_openers(self) -> list[str]:
        """Every spelling of the first call's opener, with what comes before all the calls."""
        return [begin + opener for begin in self.begin + self.also_begin for opener in self.openers]

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.end, *self.also_end) if self.end else self.also_end

    @property
    def name_key(self) -> str:
        return str(_NAME_KEY.findall(self.object)[0])

    @property
    def arguments_keys(self) -> tuple[str, ...]:
        """Models drift between the two usual keys, so both are always read."""
        keys = [*_ARGUMENTS_KEY.findall(self.object), "arguments", "parameters"]
        return tuple(dict.fromkeys(keys))


class Format(_Data):
    """How one family of models writes reasoning, answers and tool calls."""

    version: Literal[1] = 1
    name: Annotated[str, Field(min_length=1, max_length=256)]
    models: Annotated[str, Field(exclude=True)] = ""
    turn_start: Markers = ()
    turn_end: Markers = ()
    reasoning: Annotated[tuple[Region, ...], BeforeValidator(_listed), Field(max_length=8)] = ()
    content: Content | None = None
    calls: Annotated[tuple[CallForm, ...], BeforeValidator(_listed), Field(max_length=8)] = ()
    call_id: Annotated[Template, Field(pattern=r"\{(hash|id|n)\}")] = "call_{hash}"
    loose_space: bool = False
    always_reasons: bool = False
    always_constrain: bool = False
    always_strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(region.close for region in self.reasoning):
            raise ValueError("reasoning needs close")
        if self.calls and self.calls[0].read_only:
            raise ValueError("the first form of calls cannot be read_only")
        return self

    @property
    def has_tools(self) -> bool:
        return bool(self.calls)

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning)

    @property
    def has_only_messages(self) -> bool:
        """Whether all text stands in regions, with nothing but their headers between them."""
        return self.content is not None and not self.content.optional

    @property
    def region_openers(self) -> list[str]:
        regions = [*self.reasoning, self.content] if self.content else self.reasoning
        return [opener for region in regions for opener in region.openers]

    @cached_property
    def serialized(self) -> bytes:
        """The format as JSON, which is also its identity in caches."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        return orjson.dumps({"version": self.version, **data})

    def to_data(self) -> dict[str, Any]:
        """Plain JSON from which `load_format` makes the same format."""
        return dict(orjson.loads(self.serialized))

    def __hash__(self) -> int:
        return hash(self.serialized)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self.serialized == other.serialized
