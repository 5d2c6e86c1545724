import asyncio

import orjson
import pytest

from tests.support.scripted import MODEL, REFUSE, ScriptedEngine, say
from tokentape.streams.edge.translate import translate
from tokentape.streams.worker import admission


def submit(text, batch="batch_1"):
    draft = translate("responses", {"input": say(text)})
    return draft.submit(id=text, tenant="a", model=MODEL, batch=batch)


@pytest.mark.parametrize(("seconds", "trips"), [(60, 2), (-1, 4)])
async def test_batch_lines_share_a_trip_while_it_is_short(monkeypatch, seconds, trips):
    made, to_thread = [], asyncio.to_thread
    monkeypatch.setattr(asyncio, "to_thread", lambda *call: made.append(call) or to_thread(*call))
    monkeypatch.setattr(admission, "TRIP_SECONDS", seconds)
    wanted = [submit("a"), submit("live", None), submit(REFUSE), submit("b")]
    admitter = admission.Admitter(ScriptedEngine())
    admitter.expect([submit("repeat"), None, *wanted])
    admitted = [await admitter.admit(request) for request in wanted]
    assert [orjson.loads(each.opened)["request"]["id"] for each in admitted] == [
        request.id for request in wanted
    ]
    assert [each.plan is None for each in admitted] == [False, False, True, False]
    assert len(made) == trips
