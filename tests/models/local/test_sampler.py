"""The sampler's draws against the distributions that transformers' own processors give."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers.generation import logits_process as reference

from tokentape.models.local.sampler import Row, Sampler
from tokentape.schemas.chat import Sampling

SIZE = 2000
LOGITS = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)) * 2


@pytest.fixture(scope="module")
def sampler():
    return Sampler(SIZE, torch.device("cpu"))


def row(position=0, *, seed=0, mask=None, prompt=(), produced=(), **options):
    sequence = SimpleNamespace(
        sampling=Sampling(seed=0, **options),
        seed=seed,
        tally=lambda: ({*prompt, *produced}, Counter(produced)),
    )
    return Row(sequence, position, mask)


def draw(sampler, rows, logits=LOGITS):
    return [pick.token for pick in sampler.sample(logits.repeat(len(rows), 1), rows)]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 7}, [reference.TopKLogitsWarper(7)]),
        ({"top_p": 0.5}, [reference.TopPLogitsWarper(0.5)]),
        ({"top_p": 0.99}, [reference.TopPLogitsWarper(0.99)]),
        ({"top_p": 0.0}, [reference.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [reference.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 20, "top_p": 0.7, "min_p": 0.05},
            [
                reference.TopKLogitsWarper(20),
                reference.TopPLogitsWarper(0.7),
                reference.MinPLogitsWarper(0.05),
            ],
        ),
    ],
)
@pytest.mark.parametrize("varied", ["position", "seed"])
def test_draws_follow_the_distribution(sampler, options, warpers, varied):
    scores = LOGITS[None] / 0.9
    for warper in warpers:
        scores = warper(None, scores)
    expected, order = scores[0].softmax(0).sort(descending=True)
    draws = 3000
    tokens = draw(sampler, [row(temperature=0.9, **options, **{varied: n}) for n in range(draws)])
    seen = torch.bincount(torch.tensor(tokens), minlength=SIZE)[order] / draws
    assert not seen[expected == 0].any()
    assert seen[expected > 0.005].all()
    # Kolmogorov and Smirnov's bound at one in a thousand.
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 1.95 / draws**0.5


def test_a_row_is_drawn_alike_whatever_it_is_batched_with(sampler):
    kinds = [{}, {"top_k": 3}, {"top_p": 0.999}, {"top_p": 0.3}, {"min_p": 0.1}, {"top_k": 900}]
    rows = [row(n, temperature=n % 5, **kinds[n % 6]) for n in range(90)]
    assert draw(sampler, rows) == [draw(sampler, [each])[0] for each in rows]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"logit_bias": {2: 2.5}}, 2),
        ({"prompt": [0], "repetition_penalty": 1.4}, 1),
        ({"prompt": [0], "repetition_penalty": 1.3}, 0),
        ({"prompt": [0], "presence_penalty": 2}, 0),
        ({"produced": [0], "presence_penalty": 1.1}, 1),
        ({"produced": [0, 0], "presence_penalty": 0.6}, 0),
        ({"produced": [0, 0], "frequency_penalty": 0.6}, 1),
        ({"mask": bytes([0b11000]) + bytes(249)}, 3),
        ({"mask": bytes([0b11000]) + bytes(249), "prompt": [3], "repetition_penalty": 3}, 4),
        ({"mask": bytes([0b10000]) + bytes(249), "logit_bias": {4: -100}, "temperature": 1}, 4),
    ],
)
def test_penalties_biases_and_masks(sampler, options, expected):
    logits = torch.full((SIZE,), -9.0)
    logits[:5] = torch.tensor([4, 3, 2, -1, -2])
    assert draw(sampler, [row(**options), row()] * 40, logits) == [expected, 0] * 40


def test_each_row_gets_as_many_alternatives_as_it_asked_for(sampler):
    counts = [None, 0, 3] * 30 + [5]
    picks = sampler.sample(LOGITS.repeat(91, 1), [row(logprobs=count) for count in counts])
    best = LOGITS.log_softmax(0).topk(5)
    for count, pick in zip(counts, picks, strict=True):
        assert [token for token, _ in pick.alternatives] == best.indices[: count or 0].tolist()
        values = [pick.logprob, *(value for _, value in pick.alternatives)]
        assert values == pytest.approx(best.values[[0, *range(count or 0)]].tolist(), abs=1e-5)
