"""A replay that keeps its steps: what each token became, and when the parser said so."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from tokentape.schemas.audit import Trace
from tokentape.streams.audit.replay import Take, differences, gathered


def trace(take: Take) -> Trace:
    parser, texts = take.parser(), take.generation["texts"]
    events = [
        (position, *event) for position, text in enumerate(texts) for event in parser.feed(text)
    ]
    events += [(len(texts), *event) for event in take.finish(parser)]

    # The parser holds back text that may be a marker, so an event's text can lie in earlier tokens.
    raw, ends = "".join(texts), list(accumulate(map(len, texts)))
    became, cursor, previous = ["markup"] * len(texts), 0, None
    for position, kind, index, text in events:
        if kind in ("reasoning", "content"):
            limit = ends[min(position, len(ends) - 1)] if ends else 0
            # Text goes on where it left off, unless a marker came between.
            goes_on = kind == previous and raw.startswith(text, cursor)
            if (start := cursor if goes_on else raw.rfind(text, cursor, limit)) >= 0:
                cursor, previous = start + len(text), kind
                for token in range(bisect_right(ends, start), bisect_left(ends, cursor) + 1):
                    became[token] = kind
        elif kind == "call_end":
            previous = None
            first, last = parser.call(index).tokens
            for token in range(first, min(last, len(texts))):
                became[token] = "call" if text == "complete" else "broken_call"
    message = gathered([event[1:] for event in events], parser.finish_reason)
    return Trace(became=became, events=events, differences=differences(take.told, message))
