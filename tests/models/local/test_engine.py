"""The torch engine through the worker's interface, on tiny random weights."""

import asyncio
import gc
import json
from random import Random

import pytest
import torch

from tests.models.support import (
    NO_STOP,
    TICKET,
    WEATHER,
    Driver,
    chat,
    endless,
    generate,
    generate_all,
    json_schema,
)
from tests.models.tiny import FAMILIES, save_tiny
from tokentape.models.engine import Finish
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.sequence import Sequence

SHARED = "the user and the assistant say hello to people in Paris, 0123456789. " * 4


def prompts(count, seed=0):
    rng = Random(seed)
    return [SHARED + "".join(rng.choices("abcxyz ", k=rng.randint(1, 40))) for _ in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
async def test_greedy_output_is_that_of_transformers(tiny, tmp_path, spans, family):
    model = save_tiny(tmp_path, family)
    engine = tiny(tmp_path, cache_tokens=280, prefill_tokens=16)
    requests = [endless(text, max_tokens=40) for text in prompts(5)]
    outputs = await generate_all(engine, requests)

    unknown = list(range(322, 352))
    for request, output in zip(requests, outputs, strict=True):
        prompt = torch.tensor([engine.render(request).prompt_ids])
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=40,
            do_sample=False,
            suppress_tokens=[1, *unknown],
        )
        assert output.ids == expected[0, prompt.shape[1] :].tolist()
    assert all(output.end.cached_tokens >= 64 for output in outputs[2:])
    gaps = [max(b - a for a, b in zip(o.steps, o.steps[1:], strict=False)) for o in outputs]
    assert max(gaps) > 1, "no sequence was preempted"


async def test_a_seed_gives_the_same_tokens_alone_batched_and_without_drafts(tiny):
    requests = [
        endless(text, temperature=0.4, top_p=0.9, seed=seed) for seed, text in enumerate(prompts(6))
    ]
    plain = tiny(drafts=False)
    alone = [(await generate(plain, request)).ids for request in requests]
    engine = tiny()
    for _ in range(2):
        assert [output.ids for output in await generate_all(engine, requests)] == alone
    assert (await generate(engine, requests[0], choice=1)).ids != alone[0]


@pytest.mark.parametrize("options", [{}, {"response_format": TICKET}, {"logprobs": 2}])
async def test_drafts_save_steps_but_never_come_from_another_tenant(tiny, options):
    engine, request = tiny(), endless(temperature=1.0, max_tokens=60, **options)
    first = await generate(engine, request)
    stranger = await generate(engine, request, tenant="other")
    for _ in range(4):
        again = await generate(engine, request)
    assert first.ids == stranger.ids == again.ids
    assert len(again.steps) < 0.7 * len(stranger.steps)
    assert len(again.logprobs) == len(first.logprobs)


async def test_the_drafts_of_a_step_are_bounded_however_well_they_guess(tiny, spans):
    engine, request = tiny(), endless(max_tokens=80)
    for _ in range(8):
        await generate(engine, request)
    spans.clear()
    await generate_all(engine, [request] * 32)
    assert max(sum(len(span.wanted[1:]) for span in step) for step in spans) == 96


async def test_the_prefix_cache_serves_one_tenant_only(tiny):
    engine, request = tiny(), endless(SHARED, max_tokens=2)
    length = len(engine.render(request).prompt_ids)
    assert (await generate(engine, request)).end.cached_tokens == 0
    assert length - 8 <= (await generate(engine, request)).end.cached_tokens < length
    assert (await generate(engine, request, tenant="other")).end.cached_tokens == 0


async def test_equal_prompts_that_arrive_together_are_computed_once(tiny, spans):
    engine, request = tiny(), endless(SHARED, max_tokens=1)
    await generate_all(engine, [request] * 8)
    computed = sum(len(span.tokens) for step in spans for span in step)
    assert computed < len(engine.render(request).prompt_ids) + 8 * 16


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"response_format": TICKET},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"tools": [WEATHER], "tool_choice": "required", "reasoning_budget": 5},
    ],
    ids=["free", "schema", "penalties", "reasoning"],
)
async def test_a_sequence_goes_on_alike_from_every_cut(tiny, options):
    request = endless(temperature=1.0, max_tokens=70, **options)
    whole = await generate(tiny(), request)
    driver = Driver(tiny())
    rests = [driver.add(request, logged=whole.ids[:cut]) for cut in range(len(whole.ids) + 1)]
    await driver.finish()
    assert options or "" in whole.texts, "no cut falls inside a character"
    for cut, rest in enumerate(rests):
        assert (rest.ids, rest.texts) == (whole.ids[cut:], whole.texts[cut:])
        assert rest.end.reason == whole.end.reason


async def test_forced_tokens_take_no_step_of_their_own(tiny):
    output = await generate(tiny(drafts=False), chat(response_format=TICKET, max_tokens=200))
    assert set(json.loads(output.text)) == {"customer", "requested_action", "is_urgent"}
    assert output.end.reason == "stop"
    assert len(output.steps) < len(output.ids) / 2


@pytest.mark.parametrize("logprobs", [None, 0], ids=["forced", "masked"])
async def test_a_control_tokens_spelling_in_a_schema_comes_out_as_text(tiny, logprobs):
    text = "<|im_end|>a<|im_start|><think></think>"
    form = json_schema(**{text: {"const": text}})
    output = await generate(tiny(), chat(response_format=form, logprobs=logprobs))
    assert json.loads(output.text) == {text: text}
    assert {0, 1, 320, 321}.isdisjoint(output.ids)


async def test_the_limit_cuts_a_forced_run_and_spares_a_complete_result(tiny):
    engine = tiny()
    whole = await generate(engine, chat(response_format=TICKET, max_tokens=200))
    limits = range(1, len(whole.ids) + 1)
    cut = await generate_all(engine, [chat(response_format=TICKET, max_tokens=n) for n in limits])
    assert [output.ids for output in cut] == [whole.ids[:n] for n in limits]
    assert [output.end.reason for output in cut] == ["length"] * (len(cut) - 1) + ["stop"]


async def test_the_stop_token_is_reported_apart(tiny):
    output = await generate(tiny(), chat(logit_bias={1: 100.0}, logprobs=0))
    assert (output.ids, output.logprobs, output.end) == ([], [], Finish("stop", 1))


async def test_the_context_ends_a_sequence_that_has_no_limit(tiny):
    engine, request = tiny(cache_tokens=96), chat(logit_bias=NO_STOP)
    output = await generate(engine, request)
    assert len(engine.render(request).prompt_ids) + len(output.ids) == 96
    assert output.end.reason == "length"


async def test_logprobs_are_the_models_own_even_where_the_grammar_forces(tiny, tmp_path):
    model = save_tiny(tmp_path)
    engine = tiny(tmp_path)
    request = chat(response_format=TICKET, logprobs=3, temperature=0.5, max_tokens=200)
    output = await generate(engine, request)
    prompt = engine.render(request).prompt_ids
    logits = model(torch.tensor([prompt + output.ids])).logits[0, len(prompt) - 1 : -1, :322]
    for token, entry, row in zip(output.ids, output.logprobs, logits.log_softmax(1), strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        best = [other["logprob"] for other in entry["top_logprobs"]]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert b"".join(bytes(entry["bytes"]) for entry in output.logprobs).decode() == output.text


async def test_a_long_prompt_holds_up_neither_streams_nor_short_prompts(tiny, spans):
    driver = Driver(tiny(prefill_tokens=16, drafts=False))
    stream = driver.add(endless(max_tokens=80))
    while not stream.ids:
        await driver.step()
    spans.clear()
    long = driver.add(endless("0123456789" * 80, max_tokens=1))
    short = driver.add(endless("hi", max_tokens=1))
    await driver.finish()
    assert stream.steps == list(range(2, 82))
    assert short.steps[0] < 8 and long.steps[0] > 50
    assert max(sum(len(span.tokens) for span in step) for step in spans) == 17


@pytest.mark.parametrize("settings", [{"max_batch": 2}, {"cache_tokens": 128}])
async def test_live_work_displaces_batch_work(tiny, settings):
    requests = [endless(letter * 30, max_tokens=20) for letter in "0123"]
    expected = await generate_all(tiny(), requests)
    driver = Driver(tiny(drafts=False, **settings))
    outputs = [driver.add(request, live=False) for request in requests[:3]]
    for _ in range(3):
        await driver.step()
    outputs.append(driver.add(requests[3]))
    await driver.finish()
    assert outputs[3].steps == list(range(4, 24))
    assert [output.ids for output in outputs] == [output.ids for output in expected]


async def test_a_dropped_sequence_is_out_of_the_next_step(tiny, spans):
    driver = Driver(tiny())
    kept, dropped = driver.add(endless(SHARED)), driver.add(endless(SHARED, max_tokens=500))
    while not dropped.ids:
        await driver.step()
    assert driver.drop(dropped) > 64
    spans.clear()
    await driver.finish()
    assert {len(step) for step in spans} == {1}
    assert len(kept.ids) == 30


async def test_a_cancelled_wait_loses_no_tokens(tiny):
    engine = tiny()
    expected = await generate(engine, endless(), tenant="other")
    driver = Driver(engine)
    output = driver.add(endless())
    while driver.outputs:
        waiting = asyncio.create_task(driver.step())
        await asyncio.sleep(0)
        waiting.cancel()
        await driver.step()
    assert output.ids == expected.ids


async def test_logged_tokens_that_cannot_be_followed_end_only_their_sequence(tiny):
    driver = Driver(tiny())
    off_grammar = driver.add(chat(response_format=TICKET), logged=[70, 70, 70])
    unknown = driver.add(endless(), logged=[10**6])
    sound = driver.add(endless())
    await driver.finish()
    assert (off_grammar.end.code, unknown.end.code) == ("grammar_failed", "generation_failed")
    assert len(sound.ids) == 30


async def test_logits_that_are_not_finite_end_only_their_sequence(tiny, tmp_path):
    model = save_tiny(tmp_path)
    model.model.embed_tokens.weight[150] = torch.nan
    model.save_pretrained(tmp_path)
    driver = Driver(tiny(tmp_path))
    poisoned = driver.add(endless(SHARED), logged=[150])
    beside = driver.add(endless(logit_bias={1: -100, 150: -100}), tenant="other")
    await driver.finish()
    after = driver.add(endless(SHARED, logit_bias={1: -100, 150: -100}))
    await driver.finish()
    assert "not finite" in poisoned.end.message
    assert len(beside.ids) == len(after.ids) == 30


async def test_a_failed_step_leaves_nothing_wrong_in_the_cache(tiny, monkeypatch):
    engine, request = tiny(), endless(SHARED)
    with monkeypatch.context() as patch:
        patch.setattr(CpuRunner, "logits", lambda self, spans: 1 / 0)
        assert (await generate(engine, request)).end.status == 500
    assert (await generate(engine, request)).ids == (await generate(tiny(), request)).ids


@pytest.mark.parametrize("seed", range(3))
async def test_random_traffic_changes_no_output_and_leaves_nothing_behind(tiny, seed):
    rng = Random(seed)
    requests = [
        endless(
            text[rng.choice((0, 0, 200)) :],
            seed=number,
            temperature=rng.choice((0, 0.7)),
            max_tokens=rng.randint(1, 50),
            response_format=rng.choice((None, TICKET)),
        )
        for number, text in enumerate(prompts(30, seed))
    ]
    expected = await generate_all(tiny(drafts=False), requests)
    driver = Driver(tiny(cache_tokens=320, max_batch=5, prefill_tokens=rng.choice((3, 20))))
    outputs = []
    for request in requests:
        outputs.append(driver.add(request, live=rng.random() < 0.5, tenant=rng.choice("ab")))
        for _ in range(rng.randrange(8)):
            if driver.outputs:
                await driver.step()
        if driver.outputs and rng.random() < 0.2:
            driver.drop(rng.choice(list(driver.outputs.values())))
    driver.add(endless())
    await driver.finish()
    for output, whole in zip(outputs, expected, strict=True):
        assert output.ids == (whole.ids if output.end else whole.ids[: len(output.ids)])
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Sequence and each.tenant in "ab"]
