"""Hugging Face's `response_template`, imported as format data."""

from typing import Any

from tokentape.parsers.format import FormatError


def import_response_template(template: dict[str, Any]) -> dict[str, Any]:
    raise FormatError("response_template: cannot be imported")
