import itertools
import random

import pytest

from tests.streams.audit.support import QWEN3, START, call_ids, notes, record, search
from tests.support.scripted import call, think
from tokentape.schemas.audit import CallQuery
from tokentape.schemas.chat import Message, ToolCall


def answer(earlier, text, **fields):
    result = Message(role="tool", tool_call_id=call_ids(earlier)[0], content=text)
    return record("Done.", messages=[result], **fields)


async def test_a_row_traces_a_call_to_its_tokens(embedded):
    made = record(think("Fair.") + "On it.\n" + call("refund", order=881), conversation="c1")
    await embedded.publish(made)
    async with embedded.archive() as archive:
        [row] = await search(archive)
    start, end = row.pop("tokens")
    assert "".join(made["generations"][0]["texts"][start:end]).strip() == call("refund", order=881)
    assert row == {
        "response_id": made["id"],
        "call_id": call_ids(made)[0],
        "at": START,
        "model": "scripted",
        "batch": None,
        "conversation": "c1",
        "turn": 0,
        "choice": 0,
        "name": "refund",
        "arguments": '{"order": 881}',
        "outcome": "unanswered",
        "anomalies": [],
        "approval": None,
        "result": None,
    }


@pytest.mark.parametrize(
    ("pair", "found"),
    [
        ("order.id=881", True),
        ("order.id=881.0", True),
        ("order.id=88", False),
        ("id=881", False),
        ("code=007", True),
        ("code=7", False),
        ("price=12.50", True),
        ("tags=b c", True),
        ('tags="b c"', True),
        ("tags=b", False),
        ("lines.sku=x", True),
        ("rush=true", True),
        ("rush=1", False),
        ("gift=null", True),
        ("gift=NaN", False),
        ("note=a=b", True),
        ("empty=", True),
        ("big=123456789012345678901234567890", True),
        ("big=123456789012345678901234567891", False),
        ('città=Zürich" OR *', True),
    ],
)
async def test_arguments_match_by_path_and_value(embedded, pair, found):
    arguments = {
        "order": {"id": 881},
        "code": "007",
        "price": 12.5,
        "tags": ["a", "b c"],
        "lines": [{"sku": "x"}],
        "rush": True,
        "gift": None,
        "note": "a=b",
        "empty": "",
        "big": 123456789012345678901234567890,
        "città": 'Zürich" OR *',
    }
    await embedded.publish(record(call("anything", **arguments)))
    async with embedded.archive() as archive:
        assert len(await search(archive, arg=[pair])) == found


async def test_anomalies_are_named_and_searchable(embedded):
    await embedded.publish(
        record(call("refund", order=1)),
        record(call("refund", order="soon"), at=START + 1),
        record(call("wipe_disk"), at=START + 2),
        record('<tool_call>\n{"name": "refund", "arguments": {"order": 7, "a', reason="length"),
    )
    async with embedded.archive() as archive:
        undeclared, broken, cut = await search(archive, anomaly="any")
        assert await search(archive, anomaly="breaks_schema") == [broken]
        assert await search(archive, outcome="truncated", arg=["order=7"]) == [cut]
    assert undeclared["anomalies"] == [{"name": "undeclared", "detail": None}]
    assert broken["anomalies"][0]["detail"] == "$.order: 'soon' is not of type 'integer'"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_the_earliest_result_reaches_its_call_in_any_order(embedded, order):
    asked = record(call("refund", order=881))
    second, third = answer(asked, "refunded", at=START + 1), answer(asked, "edited", at=START + 2)
    await embedded.publish(answer(asked, "forged", tenant="other"))
    async with embedded.archive() as archive:
        for number in order:
            await embedded.publish([asked, second, third][number])
            await archive.catch_up()
        [row] = await search(archive, outcome="returned")
        assert await search(archive, outcome="unanswered") == []
    assert (row["result"]["text"], row["result"]["response_id"]) == ("refunded", second["id"])


@pytest.mark.parametrize("step", [1, -1])
async def test_call_ids_that_only_count_get_their_own_results(embedded, step):
    counting = QWEN3 | {"call_id": "functions.{name}:{n}"}

    def conversation(asker, order, result):
        opening = [Message(role="user", content=f"This is {asker}.")]
        asked = record(call("refund", order=order), messages=opening, format=counting)
        assert call_ids(asked) == ["functions.refund:0"]
        made = ToolCall(id="functions.refund:0", name="refund", arguments=f'{{"order":{order}}}')
        messages = [
            *opening,
            Message(role="assistant", tool_calls=[made]),
            Message(role="tool", tool_call_id=made.id, content=result),
        ]
        return [asked, record("Done.", messages=messages, format=counting)][: 2 if result else 1]

    cases = [("Ann", 1, "paid"), ("Bo", 1, "refused"), ("Ann", 2, "too late"), ("Cy", 1, None)]
    talks = [conversation(*case) for case in cases]
    await embedded.publish(*[turn for talk in talks for turn in talk][::step])
    async with embedded.archive() as archive:
        rows = await search(archive)
        assert len(await search(archive, outcome="unanswered")) == 1
    assert {row["response_id"]: row["result"] and row["result"]["text"] for row in rows} == {
        talk[0]["id"]: result for talk, (*_, result) in zip(talks, cases, strict=True)
    }


@pytest.mark.parametrize("step", [1, -1])
async def test_a_hosted_call_shows_its_approval_and_result(embedded, step):
    turn = record(call("refund", order=881), hosted={"refund": "shop"})
    steps = notes(
        turn,
        {"state": "approval_requested"},
        {"state": "approved", "by": "dana"},
        {"state": "dispatched", "by": "runner-1"},
        {"state": "failed", "text": "no such order", "by": "runner-1"},
    )
    await embedded.publish(*[turn, *steps, answer(turn, "as a later turn retold it")][::step])
    async with embedded.archive() as archive:
        [row] = await search(archive, outcome="failed")
    assert row["approval"] == {"state": "approved", "by": "dana", "reason": None}
    assert (row["result"]["state"], row["result"]["text"]) == ("failed", "no such order")


@pytest.mark.parametrize("seed", range(3))
async def test_every_mix_of_filters_agrees_with_a_scan(embedded, seed):
    rng, facts = random.Random(seed), []
    for _ in range(150):
        fact = {
            "tenant": rng.choice(["acme", "other"]),
            "at": START + rng.randrange(20),
            "batch": rng.choice([None, "b1", "b2"]),
            "conversation": rng.choice([None, "c1", "c2"]),
        }
        made = [
            (rng.choice(["refund", "lookup"]), rng.randrange(3)) for _ in range(rng.randrange(4))
        ]
        output = "\n".join(call(name, order=order) for name, order in made)
        turn = record(output, partition=rng.randrange(2), **fact)
        await embedded.publish(*[turn] * rng.choice([1, 2]))
        for call_id, (name, order) in zip(call_ids(turn), made, strict=True):
            facts.append({**fact, "id": call_id, "tool": name, "arg": [f"order={order}"]})

    async with embedded.archive() as archive:
        for _ in range(60):
            like = rng.choice(facts)
            names = rng.sample(["tool", "arg", "batch", "conversation"], rng.randrange(4))
            filters = {name: like[name] for name in names if like[name]}
            since, until = START + rng.randrange(8), START + rng.randrange(12, 22)
            expected = [
                fact["id"]
                for fact in facts
                if (filters | {"tenant": like["tenant"]}).items() <= fact.items()
                and since <= fact["at"] < until
            ]
            query, rows = CallQuery(**filters, since=since, until=until, limit=7), []
            while query:
                page, after = archive.index.calls.search(like["tenant"], query)
                rows += page
                query = after and query.model_copy(update={"after": after})
            assert sorted(row["call_id"] for row in rows) == sorted(expected)
            assert rows == sorted(rows, key=lambda row: -row["at"])
