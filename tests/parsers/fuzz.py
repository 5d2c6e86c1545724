"""Coverage-guided fuzzing: `pip install atheris`, then `python -m tests.parsers.fuzz -runs=100000`.

The first bytes choose the format and the options. Each later byte is a character or a marker.
"""

import random
import sys

import atheris

with atheris.instrument_imports(include=["tokentape"]):
    from tests.parsers.support import JSON_ANSWER, cut, markers, parse
    from tests.parsers.test_properties import DEBRIS
    from tokentape.parsers import format_names, load_format, machine, templates

machine.MAX_REMEMBERED_TEXT = -1  # A remembered step would hide its rules from the fuzzer.
FORMATS = [load_format(name) for name in format_names()]
NAMES = ["save", "pick", "items", "label", "either", "record"]


def fragments(format):
    whole = markers(format)
    renamed = [
        m.replace("get_weather", "pick").replace("days", n) for m in whole for n in NAMES[3:5]
    ]
    parts = [piece for marker in whole for piece in templates.pieces(marker)]
    return list(dict.fromkeys([*whole, *renamed, *parts, *DEBRIS, *NAMES]))


FRAGMENTS = {format.name: fragments(format) for format in FORMATS}


def check(data):
    if len(data) < 3:
        return
    format, flags = FORMATS[data[0] % len(FORMATS)], data[1]
    words = FRAGMENTS[format.name]
    text = "".join(chr(b) if b < 128 else words[(b - 128) % len(words)] for b in data[2:])
    stop = "length" if flags & 1 else "stop"
    prompt = format.reasoning[0].open[0] if flags & 2 and format.reasoning else ""
    options = {"prompt": prompt, "response_format": JSON_ANSWER if flags & 24 == 24 else None}
    whole = parse(format, text, stop, **options)
    pieces = cut(text, random.Random(flags), 0.1)
    cut_up = parse(format, pieces, stop, restore=flags & 4, **options)
    assert cut_up == whole, (format.name, stop, options, pieces)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
