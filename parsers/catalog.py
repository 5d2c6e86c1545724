"""Finding a format: by name, in a file, or from a checkpoint's metadata."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from tokentape.parsers.format import Format, FormatError
from tokentape.parsers.response_template import import_response_template
from tokentape.parsers.templates import pieces

MAX_FILE_BYTES = 1 << 20

_PACKAGE = files("tokentape.parsers")


@cache
def _built_in_data() -> dict[str, dict[str, Any]]:
    paths = sorted(_PACKAGE.joinpath("formats").iterdir(), key=lambda path: path.name)
    return {p.name.removesuffix(".toml"): tomllib.loads(p.read_text("utf-8")) for p in paths}


def format_names() -> list[str]:
    return list(_built_in_data())


@cache
def _built_in(name: str) -> Format:
    return _validate({"name": name, **_built_in_data()[name]}, f"format {name}")


def _validate(data: dict[str, Any], origin: str) -> Format:
    if "extends" in data:
        base = data.pop("extends")
        if not isinstance(base, str) or base not in _built_in_data():
            raise FormatError(f"{origin}: extends: {base!r} is not a built-in format")
        data = _built_in(base).to_data() | data
    try:
        return Format.model_validate(data)
    except ValidationError as error:
        faults = [
            (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))
            for fault in error.errors()
        ]
        details = "; ".join(f"{key}: {why}" if key else why for key, why in faults)
        raise FormatError(f"{origin}: {details}") from None


@lru_cache(maxsize=256)
def _from_json(serialized: bytes) -> Format:
    return _validate(orjson.loads(serialized), "format")


def _from_file(path: Path) -> Format:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError(f"a format file holds at most {MAX_FILE_BYTES} bytes")
        text = raw.decode("utf-8-sig")
        data = orjson.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except FileNotFoundError:
        known = ", ".join(format_names())
        raise FormatError(f"{str(path)!r} is no file and no built-in format ({known})") from None
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(f"{path}: {error}") from None
    if not data:
        raise FormatError(f"{path}: the file is empty")
    return _validate({"name": path.stem, **data}, str(path))


def load_format(source: str | Path | Mapping[str, Any] | Format) -> Format:
    """A format from a built-in name, a TOML or JSON file, or what `Format.to_data` gave."""
    if isinstance(source, str) and source in _built_in_data():
        return _built_in(source)
    if isinstance(source, Format):
        return source
    if isinstance(source, str | Path):
        return _from_file(Path(source))
    try:
        return _from_json(orjson.dumps(source))
    except orjson.JSONEncodeError as error:
        raise FormatError(f"format: not plain JSON: {error}") from None


@cache
def _detection_rules() -> list[dict[str, Any]]:
    return list(tomllib.loads(_PACKAGE.joinpath("detection.toml").read_text("utf-8"))["rules"])


def detect_format(
    *, name: str, chat_template: str, response_template: dict[str, Any] | None, model_type: str
) -> Format | None:
    """The format of a checkpoint, or None if nothing gives it away.

    Raises FormatError if the checkpoint depends on a `response_template` that cannot be imported.
    """
    rules = _detection_rules()
    fitting = (r for r in rules if all(marker in chat_template for marker in r["template"]))
    revealed = next((_built_in(rule["format"]) for rule in fitting), None)
    if response_template is not None:
        try:
            data = import_response_template(response_template)
            imported = _validate({"name": "response_template", **data}, "response_template")
        except FormatError:
            if revealed is None:
                raise
        else:
            # A built-in format knows the exact white space, and more of the model's mistakes.
            return revealed if revealed and _tags(imported) <= _tags(revealed) else imported
    for rule in () if revealed else rules:
        named = "name" in rule and re.search(rule["name"], name, re.IGNORECASE)
        if named or model_type in rule.get("model_types", ()):
            return _built_in(rule["format"])
    return revealed


def _tags(format: Format) -> set[str]:
    """The tags that open the format's reasoning and calls."""
    openers = [opener for region in format.reasoning for opener in region.open]
    openers += [opener for form in format.calls for opener in form.begin + form.openers]
    return {piece for opener in openers for piece in pieces(opener) if piece[0] in "<["}
