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
    """The median relative error of a row of logits, over a prefill and then a step on the cache.

    Not the largest: in bfloat16 a rounding may send one token to another expert.
    """
    pages = list(range(-(-len(tokens) // runner.page_size)))
    cut = len(tokens) - 8
    rows = []
    for start, part in ((0, tokens[:cut]), (cut, tokens[cut:])):
        rows.append(runner.logits([Span(part, start, pages, list(range(len(part))))]).float())
    spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
    errors = (torch.cat(rows) - expected).norm(dim=1) / spread
    return torch.maximum(errors[:cut].median(), errors[cut:].median()).item()
