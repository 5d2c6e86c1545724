"""A check, made at every load, that the decoder computes what the checkpoint's own class does."""

from typing import Any

import torch
from torch import Tensor

from tokentape.models.local.batch import Runner, Span

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def reference_logits(model: Any, tokens: list[int]) -> Tensor:
    logits: Tensor = model(torch.tensor([tokens], device=model.device), use_cache=False).logits
    return logits[0].float()


def deviation(runner: Runner, tokens: list[int], expected: Tensor) -> float:
    """The median relative error of a row of logits, in the worst of a prefill, a step of several
    tokens on the cache, and steps of one.

    Not the largest: in bfloat16 a rounding may send one token to another expert.
    """
    pages = list(range(-(-len(tokens) // runner.page_size)))
    spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)

    def errors(start: int, end: int) -> Tensor:
        span = Span(tokens[start:end], start, pages, list(range(end - start)))
        wrong_by = (runner.logits([span]).float() - expected[start:end]).norm(dim=1)
        return torch.div(wrong_by, spread[start:end])

    last = len(tokens)
    stages = [errors(0, last - 8), errors(last - 8, last - 3)]
    stages.append(torch.cat([errors(start, start + 1) for start in range(last - 3, last)]))
    return torch.stack([stage.median() for stage in stages]).max().item()
