"""Checking a whole call against its tool's schema, off the token path.

The schema is a user's, and the check runs in shared processes. So it fetches nothing, its regular
expressions take linear time, and its references have a budget. None of that reads a clock: the
same call always has the same faults.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokentape.parsers.tools import Tools, functions

MAX_FAULTS = 16
MAX_FAULT_TEXT = 300
BASE_REFERENCES, REFERENCES_PER_CHARACTER = 5_000, 4

_references_left: ContextVar[int] = ContextVar("references_left")


def schema_faults(tools: Tools | None, name: str, arguments: str) -> list[str]:
    """Why a whole call breaks its tool's schema. The list is empty if it does not.

    Any value passes the patterns that `unchecked_patterns` lists.
    """
    faults = islice(_faults(functions(tools).get(name), name, arguments), MAX_FAULTS)
    return [_abridged(fault) for fault in faults]


def unchecked_patterns(tools: Tools | None, name: str) -> list[str]:
    """The patterns in a tool's schema that cannot be checked in linear time, and so are not."""
    found, pending = [], [functions(tools).get(name, {}).get("parameters")]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            keyed = part.get("patternProperties")
            found += [part.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
        pending += (
            part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        )
    return sorted({p for p in found if isinstance(p, str) and _linear_searcher(p) is None})


def _abridged(fault: str) -> str:
    """A message quotes the value in its middle, and says what is wrong at its end."""
    half = MAX_FAULT_TEXT // 2
    short = fault if len(fault) <= MAX_FAULT_TEXT else f"{fault[:half]} ... {fault[-half:]}"
    return short.encode(errors="replace").decode()


def _faults(function: Mapping[str, Any] | None, name: str, arguments: str) -> Iterator[str]:
    if function is None:
        yield f"no tool is named {name!r}"
        return
    try:
        value, keys = _read(arguments)
    except (ValueError, RecursionError) as error:
        yield f"the arguments are not valid JSON: {error}"
        return
    if not isinstance(value, dict):
        yield "the arguments are not a JSON object"
        return
    _references_left.set(BASE_REFERENCES + REFERENCES_PER_CHARACTER * len(arguments))
    try:
        schema = json.dumps(function.get("parameters") or {})
        validator = _validator(schema, frozenset(keys if "patternProperties" in schema else ()))
        for fault in validator.iter_errors(value):
            # `nullable` is OpenAPI's keyword, which JSON Schema lacks and tools use all the same.
            nullable = isinstance(fault.schema, dict) and fault.schema.get("nullable") is True
            if fault.instance is not None or not nullable:
                yield f"{fault.json_path}: {fault.message}"
    except Exception as error:  # A bad schema can fail in any way at all.
        yield f"the tool's schema cannot be applied: {error}"


def _read(arguments: str) -> tuple[object, set[str]]:
    """The arguments, and every key in them."""
    keys: set[str] = set()

    def unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
        value: dict[str, Any] = {}
        for key, member in members:
            # Readers disagree on which one counts, so checking one proves nothing.
            if key in value:
                raise ValueError(f"the key {key!r} is repeated")
            value[key] = member
        keys.update(value)
        return value

    value = json.loads(
        arguments, object_pairs_hook=unique, parse_float=_finite, parse_constant=_finite
    )
    return value, keys


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


@lru_cache(maxsize=256)
def _linear_searcher(pattern: str) -> Callable[[str], bool] | None:
    """Python's `re` can take hours over a careless pattern; pydantic's engine is linear."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return None  # It has lookaround or backreferences, or is broken.


def _searcher(pattern: str) -> Callable[[str], bool]:
    if searcher := _linear_searcher(pattern):
        return searcher
    re.compile(pattern)  # A broken pattern is a fault of the schema.
    return lambda text: True


@lru_cache(maxsize=256)
def _validator(schema: str, keys: frozenset[str]) -> Any:
    # jsonschema takes a tenth of a second to import, and most processes never check a call.
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    def tamed(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("$schema"), str):  # It would switch to a validator without bounds.
            del part["$schema"]
        if isinstance(patterns := part.get("patternProperties"), dict):
            # Three keywords give these to `re`, so each becomes a list of the keys it matches.
            part["patternProperties"] = {
                _any_of(filter(_searcher(pattern), sorted(keys)), number): (
                    subschema if _linear_searcher(pattern) else {}
                )
                for number, (pattern, subschema) in enumerate(patterns.items())
            }
        return part

    dialect = _bounded(validator_for(json.loads(schema), Draft202012Validator))
    # With a registry of its own, the validator fetches no remote reference.
    return dialect(json.loads(schema, object_hook=tamed), registry=Registry())


def _any_of(keys: Iterator[str], number: int) -> str:
    return rf"(?#{number})\A(?:{'|'.join([*map(re.escape, keys), '(?!)'])})\Z"


@cache
def _bounded(dialect: Any) -> Any:
    from jsonschema import ValidationError
    from jsonschema.validators import extend

    def pattern(_: object, regex: str, value: object, schema: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and not _searcher(regex)(value):
            yield ValidationError(f"{value!r} does not match {regex!r}")

    def counted(keyword: str) -> Callable[..., Any]:
        def follow(*arguments: object) -> Any:
            _references_left.set(left := _references_left.get() - 1)
            if left < 0:
                raise ValueError("it follows too many references")
            return dialect.VALIDATORS[keyword](*arguments)

        return follow

    references = {"$ref", "$dynamicRef", "$recursiveRef"} & dialect.VALIDATORS.keys()
    keywords = {keyword: counted(keyword) for keyword in references}
    return extend(dialect, {"pattern": pattern, **keywords})  # type: ignore[no-untyped-call]
