"""Both runners against transformers, over random schedules of sequences that share prefixes."""

import copy
from random import Random

import pytest
import torch
from transformers import AutoConfig

from tests.models.tiny import FAMILIES, tiny_config, tiny_model
from tokentape.models.local import cuda
from tokentape.models.local.batch import Span
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.decoder import Decoder
from tokentape.models.local.pages import PagePool, PageTable
from tokentape.models.local.parity import TOLERANCE, deviation, reference_logits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "cuda-on-cpu"])
def runner_class(request):
    if request.param == "cpu":
        return CpuRunner
    request.getfixturevalue("gpu")
    return cuda.CudaRunner


def errors_over_a_schedule(model, runner_class, seed):
    """The relative error of every row of logits that a random schedule asks for."""
    rng = Random(seed)

    def noise(count):
        return [rng.randrange(300) for _ in range(count)]

    stem = noise(300)
    texts = [stem[:cut] + noise(rng.randrange(20, 50)) for cut in (300, 300, 270, 100, 0, 3)]
    texts.append(noise(330))
    expected = [reference_logits(model, text) for text in texts]
    runner = runner_class(Decoder(copy.deepcopy(model), 512), 4096)
    pool = PagePool(runner.page_count, runner.page_size)
    tables, done, errors = [PageTable("") for _ in texts], [0] * len(texts), []
    while unfinished := [i for i, text in enumerate(texts) if done[i] < len(text)]:
        spans, rows = [], []
        for i in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = pool.reuse(tables[i], texts[i], done[i])
            is_early = len(texts[i]) - start > 30
            count = rng.choice((7, 40, 150) if is_early else (1, 1, 1, 2, 5))
            done[i] = min(start + count, len(texts[i]) - 20 * is_early)
            assert pool.grow(tables[i], len(texts[i]) if seed % 2 else done[i])
            pool.share(tables[i], texts[i], done[i])
            wanted = [offset for offset in range(done[i] - start) if rng.random() < 0.7]
            spans.append(Span(texts[i][start : done[i]], start, tables[i].pages, wanted))
            rows += [expected[i][start + offset] for offset in wanted]
        for got, row in zip(runner.logits(spans), rows, strict=True):
            errors.append(((got - row).norm() / row.norm()).item())
    return torch.tensor(errors)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_logits_match_transformers(family, runner_class, seed):
    model = tiny_model(tiny_config(family))
    assert errors_over_a_schedule(model, runner_class, seed).max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_bfloat16_stays_close(family, runner_class):
    model = tiny_model(tiny_config(family, initializer_range=0.05), torch.bfloat16)
    assert errors_over_a_schedule(model, runner_class, 0).quantile(0.9) < 0.04


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_logits_match_transformers_on_a_gpu(family):
    model = tiny_model(tiny_config(family, initializer_range=0.05), torch.bfloat16).cuda()
    assert errors_over_a_schedule(model, cuda.CudaRunner, 0).quantile(0.9) < 0.04


@torch.inference_mode()
def test_the_text_of_a_multimodal_gemma_is_decoded():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    assert errors_over_a_schedule(tiny_model(config), CpuRunner, 0).max() < 1e-4


@torch.inference_mode()
def test_the_check_at_load_notices_a_wrong_decoder():
    model, tokens = tiny_model(tiny_config("llama")), list(range(16))
    expected = reference_logits(model, tokens)
    decoder = Decoder(model, 64)
    assert deviation(CpuRunner(decoder, 64), tokens, expected) < TOLERANCE[torch.float32]
    decoder.scale *= 1.05
    assert deviation(CpuRunner(decoder, 64), tokens, expected) > TOLERANCE[torch.float32]
