"""The tape's fold, on frames written by hand."""

import random

import orjson
import pytest

from tests.support.scripted import ScriptedEngine, call, think, token_id, tokenize
from tests.support.spine import text_of, tool
from tokentape.parsers import PARSER_VERSION
from tokentape.schemas.chat import Chat, Message, Sampling
from tokentape.schemas.requests import Close, Note, Outcome, Submit
from tokentape.schemas.tokens import Checkpoint, Opened, Stopped
from tokentape.streams.processor.fold import TapeFold

TOOLS = [tool("refund", order="integer")]
OUTPUT = think("Order 881 came broken.") + "Sorry!\n" + call("refund", order=881)


def opened(id="a", *, turn=0, choices=1, hosted=(), **prompting):
    messages = [Message(role="user", content="Help")]
    chat = Chat(messages=messages, sampling=Sampling(seed=0), tools=TOOLS, choices=choices)
    request = Submit(
        id=id,
        turn=turn,
        at=0,
        tenant="t",
        model="m",
        api="chat",
        chat=chat,
        salt="",
        hosted=dict(hosted),
    )
    prompting = ScriptedEngine().render(chat).model_copy(update=prompting)
    return Opened(request=request, prompt_tokens=7, prompting=prompting).to_json()


def runs(text, id="a", *, turn=0, choice=0):
    return [
        [id, turn, choice, position, [token_id(piece)], [piece], None]
        for position, piece in enumerate(tokenize(text))
    ]


def stopped(text, id="a", *, turn=0, choice=0, reason="stop"):
    return Stopped(
        id=id, turn=turn, choice=choice, tokens=len(tokenize(text)), reason=reason, stop_token=0
    ).to_json()


def whole(text, id="a", *, turn=0, **options):
    return [
        opened(id, turn=turn, **options),
        *runs(text, id, turn=turn),
        stopped(text, id, turn=turn),
    ]


def cancel(id="a"):
    return Close(id=id, outcome=Outcome(status="cancelled")).to_json()


def frame(entries, since=0):
    return {"at": 5, "since": Checkpoint(since), "entries": entries}


def fold_all(entries, *, restore=False):
    """Each response's deltas, with a frame for each entry."""
    fold, responses = TapeFold(), {}
    for offset, entry in enumerate(entries):
        for id, seq, deltas in fold.apply(frame([entry]), offset):
            assert seq in (None, len(responses.setdefault(id, [])))
            responses[id] += deltas
        if restore:
            fold = TapeFold(orjson.loads(orjson.dumps(fold.dump())))
    return responses, fold


def kinds(deltas):
    return list(dict.fromkeys(delta[0] for delta in deltas))


def test_reasoning_content_and_a_call():
    responses, fold = fold_all(whole(OUTPUT))
    deltas = responses["a"]
    assert kinds(deltas) == [
        *("opened", "reasoning", "content", "call_start", "call_args", "call_end"),
        *("stopped", "ended"),
    ]
    assert text_of(deltas, "reasoning").strip() == "Order 881 came broken."
    assert orjson.loads(text_of(deltas, "call_args")) == {"order": 881}
    assert deltas[-2][3]["reason"] == "tool_calls"
    ending = deltas[-1][3]
    assert ending["status"] == "completed"
    assert ending["usage"]["input"] == 7
    assert ending["usage"]["output"] == len(tokenize(OUTPUT)) + 1
    assert 0 < ending["usage"]["reasoning"] < ending["usage"]["output"]
    assert not fold.running


@pytest.mark.parametrize("seed", range(10))
def test_neighbours_and_restores_change_nothing(seed):
    rng = random.Random(seed)
    tapes = {id: whole(OUTPUT, id) for id in "abc"}
    alone = {id: fold_all(entries)[0][id] for id, entries in tapes.items()}
    order = [id for id, entries in tapes.items() for _ in entries]
    rng.shuffle(order)
    assert fold_all([tapes[id].pop(0) for id in order], restore=True)[0] == alone


def test_the_snapshot_holds_no_emitted_text():
    _, fold = fold_all([opened(), *runs("<think>" + "confidential " * 2000)])
    state = orjson.dumps(fold.dump())
    assert b"confidential" not in state
    assert len(state) < 3000


@pytest.mark.parametrize("cut", ["length", "cancel"])
def test_a_cut_call_never_looks_complete(cut):
    text = OUTPUT[: OUTPUT.rindex("881") + 2]
    last = stopped(text, reason="length") if cut == "length" else cancel()
    deltas = fold_all([opened(), *runs(text), last])[0]["a"]
    assert [value["status"] for kind, _, _, value in deltas if kind == "call_end"] == ["truncated"]
    assert deltas[-2][3]["reason"] == "length"
    assert deltas[-1][3]["status"] == {"length": "incomplete", "cancel": "cancelled"}[cut]


@pytest.mark.parametrize("lost", [3, -2])
def test_a_lost_run_fails_its_response_alone(lost):
    damaged = whole(OUTPUT)
    del damaged[lost]
    responses, _ = fold_all([*damaged, *whole(OUTPUT, "b")])
    assert responses["a"][-1][3]["error"]["code"] == "tokens_lost"
    assert responses["b"][-1][3]["status"] == "completed"


def test_misshapen_entries_fail_their_response_alone():
    junk = [["a", 0, 9, 0, [1], ["x"], None], {"type": "what"}, [], 7, None]
    responses, _ = fold_all([opened(), opened("b"), *junk, *whole(OUTPUT, "b")[1:]])
    assert responses["a"][-1][3]["error"]["code"] == "processing_failed"
    assert responses["b"][-1][3]["status"] == "completed"


def test_a_response_that_the_worker_no_longer_holds_is_ended():
    _, fold = fold_all([opened()])
    assert fold.apply(frame([], since=0), 1) == []
    [(id, _, [ending])] = fold.apply(frame([], since=1), 2)
    assert (id, ending[3]["error"]["code"]) == ("a", "tokens_lost")
    assert not fold.running


def test_choices_have_their_own_parsers_and_call_ids():
    second = [*runs(OUTPUT, choice=1), stopped(OUTPUT, choice=1)]
    deltas = fold_all([*whole(OUTPUT, choices=2), *second])[0]["a"]
    assert len({value["id"] for kind, _, _, value in deltas if kind == "call_start"}) == 2
    assert [delta[0] for delta in deltas].count("ended") == 1
    assert deltas[-1][3]["usage"]["input"] == 7


def test_a_tool_loop_pauses_and_ignores_repeats():
    hosted = {"refund": "shop"}
    first, second = whole(OUTPUT, hosted=hosted), whole("Done.", turn=1, hosted=hosted)
    note = Note(id="a", number=0, call_id="c", state="returned", text="ok").to_json()
    tape = [*first, note, note, *first, *second, note, *second, cancel()]
    responses, fold = fold_all(tape, restore=True)
    marks = [d[0] for d in responses["a"] if d[0] in ("opened", "paused", "note", "ended")]
    assert marks == ["opened", "paused", "note", "opened", "ended"]
    assert responses["a"][-1][3]["usage"]["input"] == 14
    assert not fold.running
    assert not fold.paused


def test_another_parser_version_gives_an_error_and_never_other_events():
    responses, _ = fold_all(whole(OUTPUT, parser_version=PARSER_VERSION + 1))
    assert kinds(responses["a"]) == ["opened", "ended"]

    entries = whole(OUTPUT)
    state = fold_all(entries[:5])[1].dump() | {"parser_version": PARSER_VERSION + 1}
    [(_, seq, [ending])] = TapeFold(state).apply(frame([entries[5]]), 5)
    assert (seq, ending[3]["error"]["code"]) == (None, "parser_changed")
