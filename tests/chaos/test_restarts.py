"""What a restart and an unreadable entry cost, on both logs."""

from tests.chaos.checker import values
from tests.streams.log.helpers import held
from tests.support.scripted import STALL, ScriptedEngine, say
from tests.support.spine import Spine, text_of
from tokentape.schemas.codec import encode
from tokentape.streams.catalog import register
from tokentape.streams.log.base import Entry, Topic
from tokentape.streams.metrics import UNREADABLE
from tokentape.streams.readers import DeltaReader


async def test_a_processor_restarts_from_its_table_and_garbage_stops_nothing(log, log_settings):
    topics = await register(log, "scripted", 1)
    spine, engine = Spine(log, log_settings, topics), ScriptedEngine()
    damaged = (topics.requests, topics.tokens, topics.deltas)

    def counts():
        return [UNREADABLE.labels(topic.name)._value.get() for topic in damaged]

    before = counts()
    async with spine.worker(engine):
        async with spine.processor():
            request = await spine.submit(say(f"one {STALL}two"), background=True)
            await spine.deltas(request, until=lambda deltas: deltas[-1][0] == "content")
        for topic in damaged:
            await log.append(topic, 0, b"\xff not ours")
        engine.release()
        later = await spine.submit(say("three"), background=True)
        async with spine.processor():
            assert text_of(await spine.deltas(request), "content") == "one two"
            assert text_of(await spine.deltas(later), "content") == "three"
    starts = [frame["start"] for _, frame in values(await held(log, topics.deltas))]
    assert starts.count(0) == 1
    assert all(now > then for now, then in zip(counts(), before, strict=True))


def test_only_an_unreadable_frame_lets_a_reader_jump_a_gap():
    def taken(*frames):
        reader = DeltaReader(Topic("deltas", "retention"))
        shape = {"at": 0, "requests": 0, "groups": []}
        written = [n if n == b"?" else encode({"start": n, "end": n + 1, **shape}) for n in frames]
        found = [reader.take(Entry(0, offset, None, each)) for offset, each in enumerate(written)]
        return [frame["start"] for frame in found if frame]

    assert taken(0, 2, 3, 1, 2, 3) == [0, 1, 2, 3]
    assert taken(0, b"?", 2, 3) == [0, 2, 3]
