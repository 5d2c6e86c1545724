"""The simulation finds nothing in the service, and does find each bug planted in it."""

import secrets
from collections import Counter
from dataclasses import fields

import pytest

from tests.chaos.checker import Truth, check
from tests.chaos.faulty_log import Risks
from tests.chaos.simulation import simulate
from tokentape.schemas.codec import decode
from tokentape.schemas.tokens import Checkpoint
from tokentape.streams import readers
from tokentape.streams.outbox import Outbox
from tokentape.streams.processor import response
from tokentape.streams.processor.fold import TapeFold
from tokentape.streams.processor.join import RecordJoin
from tokentape.streams.worker import first_submit, generation, recovery, reign

SEEDS, BLOCK = 1000, 100


@pytest.mark.parametrize(
    "first", range(0, SEEDS, BLOCK), ids=lambda n: f"seeds {n}-{n + BLOCK - 1}"
)
def test_no_seed_has_an_anomaly(first):
    faults, in_call = Counter(), 0
    for seed in range(first, first + BLOCK):
        result = simulate(seed)
        truth = Truth(result.evidence.tapes)
        assert check(result.evidence, truth=truth) == [], f"seed {seed}"
        faults += result.faults
        in_call += len(truth.taken_over_in_call)
    assert faults.keys() == {*(risk.name for risk in fields(Risks)), "stop", "garbage", "poison"}
    assert in_call >= 10


def test_a_seed_is_one_run():
    first, again = simulate(7).evidence, simulate(7).evidence
    assert (first.tapes, first.deltas) == (again.tapes, again.deltas)


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))


def snapshot_before_confirming(patch):
    async def confirm(self):
        pass

    patch.setattr(Outbox, "confirm", confirm)


def random_call_ids(patch):
    patch.setattr(response, "CallStart", lambda id, name: {"id": secrets.token_hex(), "name": name})


def snapshot_without_the_number(patch):
    wrap(patch, response.Response, "dump", lambda dump, self: dump(self) | {"seq": 1})


def void_frames_count(patch):
    def take(original, self, entry):
        self.at = Checkpoint(self.at.offset, -1, self.at.requests)
        return original(self, entry)

    wrap(patch, readers.TapeReader, "take", take)


def readers_take_any_frame(patch):
    def take(original, self, entry):
        if entry.value.startswith(b'{"v":1,"start"'):
            self.cursor = decode(entry.value)["start"]
        return original(self, entry)

    wrap(patch, readers.DeltaReader, "take", take)


def takeovers_start_over(patch):
    def start(original, self, turn, prompting, plan, choices, **named):
        blank = {index: recovery.LoggedTokens() for index in choices}
        original(self, turn, prompting, plan, blank, **named)

    wrap(patch, generation.Generations, "start", start)


def repeated_submits_are_served(patch):
    async def is_repeat(*_):
        return False

    patch.setattr(first_submit.SubmitKeys, "is_repeat", is_repeat)


def a_cancel_leaves_the_call_open(patch):
    patch.setattr(response.Response, "close", lambda self, outcome, at: [self.ending(outcome, at)])


def ended_responses_stay(patch):
    def emit(original, self, id, state, deltas):
        original(self, id, state, deltas)
        if deltas and deltas[-1][0] == "ended":
            self.paused[id] = state

    wrap(patch, TapeFold, "_emit", emit)


def the_mark_passes_open_responses(patch):
    patch.setattr(RecordJoin, "oldest", None)


def crashes_are_blamed_on_everyone(patch):
    patch.setattr(reign, "SUSPECT_ATTEMPTS", 99)
    patch.setattr(reign, "MAX_ATTEMPTS", 2)


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (snapshot_before_confirming, "stuck"),
        (random_call_ids, "divergent"),
        (snapshot_without_the_number, "divergent"),
        (void_frames_count, "phantom"),
        (readers_take_any_frame, "duplicated"),
        (readers_take_any_frame, "reordered"),
        (takeovers_start_over, "restarted"),
        (repeated_submits_are_served, "duplicated"),
        (a_cancel_leaves_the_call_open, "torn"),
        (ended_responses_stay, "leaked"),
        (the_mark_passes_open_responses, "lost"),
        (crashes_are_blamed_on_everyone, "wrong"),
    ],
)
def test_a_planted_bug_is_caught(plant, kind):
    def kinds_found(seed):
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            evidence = simulate(seed).evidence
        return {anomaly.kind for anomaly in check(evidence)}

    assert any(kind in kinds_found(seed) for seed in range(SEEDS))
