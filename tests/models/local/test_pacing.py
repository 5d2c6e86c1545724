"""How prompts and streams share steps, on a clock that runs by a made-up cost."""

from statistics import median

import pytest

from tests.models.support import Driver, endless
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.pacing import Pacer

LONG = "0123456789" * 90


def short(number, **options):
    return endless(f"{number:02}" * 10, **options)


def rows(step):
    return sum(len(span.tokens) for span in step)


@pytest.fixture
def costs(monkeypatch, clock):
    """Each step's time: 12 to start, and 1 for a token, and as much again for every 400 before."""
    seen, logits = [], CpuRunner.logits

    def run(self, spans):
        seen.append(12 + sum(len(span.tokens) * (1 + span.start / 400) for span in spans))
        clock.now += seen[-1]
        return logits(self, spans)

    monkeypatch.setattr(CpuRunner, "logits", run)
    return seen


async def streaming(engine, count, **how):
    driver = Driver(engine)
    streams = [driver.add(short(number, max_tokens=900), **how) for number in range(count)]
    while len(streams[-1].ids) < 5:
        await driver.step()
    return driver, streams


async def until_ended(driver, *outputs):
    before = driver.steps
    while not all(output.end for output in outputs):
        await driver.step()
    return driver.steps - before


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("prompts", [1, 3])
async def test_long_prompts_stretch_a_streams_gaps_at_most_fourfold(tiny, costs, live, prompts):
    driver, streams = await streaming(tiny(drafts=False), 2)
    quiet, _ = costs[-1], costs.clear()
    longs = [driver.add(endless(f"{n}{LONG}", max_tokens=1), live=live) for n in range(prompts)]
    await until_ended(driver, *longs)
    assert 2.5 * quiet < median(costs) and max(costs) < 4 * quiet
    assert streams[0].steps == list(range(1, driver.steps + 1))


@pytest.mark.parametrize("batch_streams", [0, 2])
async def test_a_prompt_is_read_at_full_speed_if_no_one_live_is_listening(
    tiny, costs, batch_streams
):
    driver = Driver(tiny(drafts=False))
    for number in range(batch_streams):
        driver.add(short(number), live=False)
        await driver.step()
    assert await until_ended(driver, driver.add(endless(LONG, max_tokens=1))) == 3


async def test_a_burst_of_short_prompts_is_not_held_up_by_its_first_stream(tiny, costs, spans):
    driver, _ = await streaming(tiny(drafts=False), 1)
    for number in range(1, 16):
        driver.add(short(number))
    await driver.step()
    assert rows(spans[-1]) == 1 + 96


async def test_a_short_prompt_passes_any_number_of_long_ones(tiny, costs):
    driver, _ = await streaming(tiny(drafts=False), 1)
    for number in range(3):
        driver.add(endless(f"{number}{LONG}"))
    assert await until_ended(driver, driver.add(short(9, max_tokens=1))) <= 3


async def test_a_batch_prompt_does_not_delay_a_live_first_token(tiny, spans):
    driver = Driver(tiny())
    driver.add(endless(LONG), live=False)
    live = driver.add(short(0))
    await driver.step()
    assert live.ids and len(spans[-1]) == 1


def paced(pacer, steps, cost):
    """The prompt tokens of each step, beside four streams."""
    counts = []
    for _ in range(steps):
        counts.append(pacer.prompt_tokens(4, 500))
        pacer.record(4, counts[-1], cost(counts[-1]))
    return counts


@pytest.mark.parametrize(("per_token", "expected"), [(0.001, 500), (0.5, 80), (2, 20), (900, 4)])
def test_the_chunk_follows_what_a_token_costs(per_token, expected):
    assert paced(Pacer(10), 8, lambda tokens: 20 + per_token * tokens)[-1] == expected


def test_neither_a_pause_nor_a_slower_machine_changes_the_chunk_for_long():
    pacer = Pacer(10)
    for _ in range(5):
        pacer.record(4, 0, 20)
    paced(pacer, 5, lambda tokens: 20 + tokens)
    pacer.record(4, 40, 9000)
    pacer.record(4, 0, 9000)
    assert pacer.prompt_tokens(4, 500) == 40
    assert max(paced(pacer, 80, lambda tokens: 5 * (20 + tokens))[-5:]) == 40
