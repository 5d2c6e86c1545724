import pytest

from tokentape.schemas.codec import NewerVersion, encode
from tokentape.schemas.tokens import Checkpoint
from tokentape.streams.log.base import Entry, Topic
from tokentape.streams.readers import DeltaReader, TapeReader

TOPIC = Topic("topic", "retention")
CLAIM = encode({"type": "claim"})


def frame(claim, requests=0):
    fields = {"at": 0, "claim": claim, "requests": requests, "since": [0, 0, 0], "entries": []}
    return encode({"type": "frame", **fields})


def deltas(start, end):
    return encode({"start": start, "end": end, "at": 0, "requests": 0, "groups": []})


def taken(reader, values, first=0):
    entries = [Entry(0, offset, None, value) for offset, value in enumerate(values, first)]
    return [entry.offset for entry in entries if reader.take(entry)]


def test_a_frame_is_void_once_a_later_claim_stands_before_it():
    reader = TapeReader(TOPIC, Checkpoint())
    assert taken(reader, [CLAIM, frame(0, 1), CLAIM, frame(0, 9), frame(2, 2), frame(0, 9)]) == [
        1,
        4,
    ]
    assert reader.at == Checkpoint(offset=6, claim=2, requests=2)


@pytest.mark.parametrize(
    "junk", [None, b"", b"\xff", b"[]", b'{"v":"x"}', encode({"type": "frame"})]
)
def test_junk_is_stepped_over(junk):
    assert taken(TapeReader(TOPIC, Checkpoint()), [CLAIM, junk, frame(0)]) == [2]
    assert taken(DeltaReader(TOPIC), [deltas(0, 2), junk, deltas(0, 2), deltas(2, 3)]) == [0, 3]


def test_a_damaged_delta_frame_is_not_waited_for():
    assert taken(DeltaReader(TOPIC), [deltas(0, 2), b"\xff", deltas(3, 4), deltas(4, 5)]) == [
        0,
        2,
        3,
    ]


def test_a_later_format_stops_the_reader_rather_than_being_skipped():
    with pytest.raises(NewerVersion, match="format 2"):
        taken(TapeReader(TOPIC, Checkpoint()), [b'{"v": 2}'])


def test_repeats_are_dropped_and_a_gap_waits_for_its_frame():
    values = [deltas(0, 2), deltas(3, 4), deltas(0, 2), deltas(2, 3), deltas(3, 4)]
    assert taken(DeltaReader(TOPIC), values) == [0, 3, 4]


def test_a_reader_whose_start_has_expired_goes_on_from_what_is_left():
    assert taken(DeltaReader(TOPIC), [deltas(70, 71), deltas(71, 72)], first=50) == [50, 51]
