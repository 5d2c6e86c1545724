import asyncio
import shutil
import sqlite3
from contextlib import aclosing, closing

import orjson
import pytest

from tests.streams.audit.support import KEY, START, Audit, exported, faults, notes, record, search
from tests.support.scripted import call
from tokentape.schemas import records
from tokentape.schemas.chat import Message
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.ids import place_of
from tokentape.schemas.settings import LogSettings
from tokentape.streams.audit.export import export
from tokentape.streams.audit.ledger import LEDGER, Sealer
from tokentape.streams.audit.terms import term
from tokentape.streams.log.base import Entry
from tokentape.streams.log.connect import open_log

SECRET = "jane@example.org"


async def eventually(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.02)


def links(lines):
    return [line for line in map(orjson.loads, lines) if line["type"] in ("record", "erasure")]


def index_bytes(audit):
    return b"".join(path.read_bytes() for path in (audit.data / "index").iterdir())


async def test_repeats_pieces_and_notes_make_one_chain_on_every_edge(audit, monkeypatch):
    monkeypatch.setattr(records, "PIECE_BYTES", 700)
    turn = record(call("refund", order=881), hosted={"refund": "shop"}, partition=1)
    loop = [turn, *notes(turn, {"state": "dispatched"}, {"state": "returned", "text": "ok"})]
    plain, foreign = record("Hello."), record("Hello.", tenant="other")
    async with audit.sealer(), audit.archive() as one, audit.archive() as other:
        await audit.publish(plain, *loop, foreign)
        before = await exported(one)
        await audit.publish(*loop, plain)  # A stale processor wakes up.
        ledger = audit.log.read(LEDGER, 0, *await audit.log.bounds(LEDGER, 0))
        for entry in [entry async for batch in ledger for entry in batch][::-1]:
            await audit.log.append(LEDGER, 0, entry.value)
        assert links(await exported(one)) == links(await exported(other)) == links(before)
        assert await other.records(turn["id"]) == [decode(encode(each)) for each in loop]
        assert len(await search(one)) == 1
        assert [link["id"] for link in links(await exported(one, "other"))] == [foreign["id"]]
    assert faults(before) == []
    assert len(links(before)) == 4

    shutil.rmtree(audit.data / "index")
    async with audit.archive() as rebuilt:
        assert links(await exported(rebuilt)) == links(before)
        assert len(await search(rebuilt, outcome="returned")) == 1


async def test_the_sealer_can_restart_between_any_two_entries(embedded, monkeypatch):
    monkeypatch.setattr(records, "PIECE_BYTES", 700)
    turn = record(call("lookup", query=SECRET), hosted={"lookup": "shop"})
    last = record("Done.", id=turn["id"], turn=1, first=99)
    await embedded.publish(turn, *notes(turn, {"state": "returned", "text": SECRET}), last)
    log, topic, state = embedded.log, embedded.topics.records, None
    async for batch in log.read(topic, 0, *await log.bounds(topic, 0)):
        for entry in batch:
            sealer = await Sealer.open(log, embedded.topics, 0, state)
            await sealer.apply(entry)
            state = orjson.loads(saved := orjson.dumps(await sealer.snapshot()))
            assert SECRET.encode() not in saved
    assert state == {"loops": {}, "pieces": {}}
    async with embedded.archive() as archive:
        lines = await exported(archive)
    assert (len(links(lines)), faults(lines)) == (3, [])


async def test_an_erasure_wins_everywhere_and_for_good(audit):
    doomed = record(call("lookup", query=SECRET), messages=[Message(role="user", content=SECRET)])
    kept = record(call("refund", order=1))

    async def is_off_the_topic():
        return list((await audit.standing()).values()) == [encode(kept)]

    async with audit.sealer(), audit.archive() as one, audit.archive() as other:
        told = []
        other.on_erased.append(told.append)
        await audit.publish(doomed, kept)
        before = await exported(one)
        await one.erase("acme", doomed["id"])
        assert await one.records(doomed["id"]) == []
        await eventually(is_off_the_topic)
        await audit.publish(doomed)
        await eventually(is_off_the_topic)
        assert [row["name"] for row in await search(other)] == ["refund"]
        assert told == [doomed["id"]]
        after = await exported(other)

    assert faults(after) == []
    assert SECRET.encode() in b"".join(before)
    assert SECRET.encode() not in b"".join(after)
    assert [link["chain"] for link in links(after)[:2]] == [link["chain"] for link in links(before)]
    assert (links(after)[2]["type"], links(after)[2]["id"]) == ("erasure", doomed["id"])
    assert "salt" not in links(after)[0]

    shutil.rmtree(audit.data / "index")
    await audit.publish(doomed)  # No edge runs, so it stands until one does.
    async with audit.archive() as rebuilt:
        assert [row["name"] for row in await search(rebuilt)] == ["refund"]
        await eventually(is_off_the_topic)
        assert SECRET.encode() not in index_bytes(audit)


async def test_erased_text_and_its_search_terms_leave_the_index_file(embedded):
    doomed = record(call("lookup", query=SECRET))
    traces = [SECRET.encode(), term("acme", "arg", "query", SECRET)[3:].encode()]

    async def is_clean():
        return not any(trace in index_bytes(embedded) for trace in traces)

    async with embedded.archive() as archive:
        for made in [doomed, *(record(call("refund", order=n)) for n in range(40))]:
            await embedded.publish(made)
            await archive.catch_up()
        assert all(trace in index_bytes(embedded) for trace in traces)
        await archive.erase("acme", doomed["id"])
        await eventually(is_clean)
        assert len(await search(archive, tool="refund")) == 40


async def test_an_erasure_may_come_before_the_record(embedded):
    late = record(call("lookup", query=SECRET))

    async def is_sealed_and_gone():
        return len(links(await exported(archive))) == 2 and not await embedded.standing()

    async with embedded.sealer(), embedded.archive() as archive:
        await archive.erase("acme", late["id"])
        await embedded.publish(late)
        await eventually(is_sealed_and_gone)
        assert await search(archive) == []
        assert faults(await exported(archive)) == []


class Lagging:
    """A log on which one topic reaches its followers late."""

    def __init__(self, log, late):
        self.log, self.late = log, late

    def __getattr__(self, name):
        return getattr(self.log, name)

    async def follow(self, topic, starts):
        async with aclosing(self.log.follow(topic, starts)) as batches:
            async for batch in batches:
                await asyncio.sleep(0.3 * topic.name.endswith(self.late))
                yield batch


@pytest.mark.parametrize("late", ["records", "ledger"])
async def test_an_export_verifies_whichever_topic_its_edge_hears_first(embedded, late):
    lagging, made = (
        Audit(Lagging(embedded.log, late), embedded.data, embedded.topics),
        record("Hi."),
    )

    async def export_now():
        return b"".join([chunk async for chunk in export(slow, "acme", KEY)]).splitlines()

    async def is_sealed():
        return slow.index.chain_length("acme") == 1

    async def is_deleted():
        return not slow.index.locate((made["id"], 0)).is_whole

    async with embedded.sealer(), embedded.archive() as quick, lagging.archive() as slow:
        await asyncio.sleep(0.1)  # By now it follows, and no longer reads a backlog.
        await embedded.publish(made)
        await eventually(is_sealed)
        assert faults(await export_now()) == []
        await quick.erase("acme", made["id"])
        await eventually(is_deleted)
        lines = await export_now()
    assert (faults(lines), links(lines)[-1]["type"]) == ([], "erasure")


async def test_a_record_changed_or_deleted_on_the_log_fails_to_verify(embedded):
    edited, deleted = record(call("refund", order=881)), record("Hello.")
    async with embedded.sealer(), embedded.archive() as archive:
        await embedded.publish(edited, deleted)
        await exported(archive)
        await embedded.publish(record(call("refund", order=1), id=edited["id"]))
        await embedded.log.append(
            embedded.topics.records, 0, None, f"{deleted['id']}/0/0/1".encode()
        )
        first, second = faults(await exported(archive))
    assert f"({edited['id']}) was edited" in first
    assert f"({deleted['id']}) is missing" in second


async def test_records_are_found_after_compaction(tmp_path):
    made = record(call("refund", order=881))

    async def is_compacted():
        batches = log.read(audit.topics.records, 0, 0, 2)
        return [entry.offset async for batch in batches for entry in batch] == [1]

    async with open_log(LogSettings(data=tmp_path, compaction_hours=0.0001)) as log:
        audit = await Audit.on(log, tmp_path)
        async with audit.archive() as archive:
            await audit.publish(made, made)
            await eventually(is_compacted)
            assert await archive.records(made["id"]) == [decode(encode(made))]


@pytest.mark.parametrize("harm", ["another log", "garbage", "format 1"])
async def test_an_index_that_does_not_fit_is_rebuilt(tmp_path, harm):
    for prefix in ("one", "two" if harm == "another log" else "one"):
        async with open_log(LogSettings(data=tmp_path, topic_prefix=prefix)) as log:
            audit = await Audit.on(log, tmp_path)
            await audit.publish(record(call("lookup", query=prefix)))
            async with audit.archive() as archive:
                found = [row["arguments"] for row in await search(archive)]
        if harm == "garbage":
            (tmp_path / "index/audit-0.sqlite").write_bytes(b"not a database" * 100)
        elif harm == "format 1":
            with closing(sqlite3.connect(tmp_path / "index/audit-0.sqlite")) as index:
                index.executescript("DROP TABLE results; PRAGMA user_version = 1")
    assert found == (['{"query": "two"}'] if harm == "another log" else ['{"query": "one"}'] * 2)


async def test_unreadable_entries_stop_nothing(embedded):
    await embedded.log.ensure(LEDGER, 1)
    good = record(call("refund", order=1))
    for entry in [Entry(0, 0, b"no key", b"{}"), Entry(0, 0, b"x/0/0/1", b'{"v":1,"id":"x"}')]:
        await embedded.log.append(embedded.topics.records, 0, entry.value, entry.key)
        await embedded.log.append(LEDGER, 0, entry.value)
    await embedded.publish(good)
    async with embedded.sealer(), embedded.archive() as archive:
        assert [link["id"] for link in links(await exported(archive))] == [good["id"]]


async def test_stored_responses_come_in_tape_order(embedded):
    made = [
        record(call("refund", order=n) if n % 2 else "Hi.", at=START + n // 3, batch=f"b{n % 3}")
        for n in range(600)
    ]
    hidden = [record("Hi.", store=False), record("Hi.", tenant="other"), record("Hi.", partition=1)]
    await embedded.publish(*made[::-1], *hidden)
    async with embedded.archive() as archive:

        def stored(**filters):
            found = list(archive.stored("acme", place_of(made[0]["id"]), **filters))
            assert found == sorted(found, key=lambda each: each.start)
            return sorted(each.id for each in found)

        def ids(some):
            return sorted(each["id"] for each in some)

        assert stored() == ids(made)
        assert stored(since=101) == ids(made[300:])
        assert stored(since=999) == []
        assert stored(with_calls=True) == ids(made[1::2])
        assert stored(batch="b1", since=101) == ids(made[301::3])
        assert stored(conversation=made[5]["id"]) == [made[5]["id"]]
        assert archive.is_final(made[0]["id"])
