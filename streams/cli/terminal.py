"""Text from models and users must not steer the terminal."""

import json
import re
import sys

_UNSAFE = (
    "\x00-\x08\x0b-\x1f\x7f-\x9f"  # Controls, but for tab and newline.
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # These change the direction of text.
    "\ud800-\udfff"  # What Python makes of bytes that are not UTF-8.
)
_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_IN_JSON = re.compile(f"[{_UNSAFE}\u2028\u2029]")  # Some readers of JSON Lines split at these.


def printable(text: str) -> str:
    """The text with control and direction-changing characters spelled out."""
    return _IN_TEXT.sub(lambda found: _spelled(found, short=found[0] <= "\xff"), text)


def print_json(value: object, *, indent: int | None = None) -> None:
    text = _IN_JSON.sub(_spelled, json.dumps(value, ensure_ascii=False, indent=indent))
    sys.stdout.buffer.write(f"{text}\n".encode())
    sys.stdout.buffer.flush()


def _spelled(found: re.Match[str], *, short: bool = False) -> str:
    return f"\\x{ord(found[0]):02x}" if short else f"\\u{ord(found[0]):04x}"
