"""Both runners against transformers, over random schedules of sequences that share prefixes."""

import copy
import subprocess
import sys
from random import Random

import pytest
import torch
from transformers import AutoConfig

from tests.benchmarks import generation_cuda
from tests.models.tiny import FAMILIES, SHAPE, tiny_config, tiny_model
from tokentape.models.local import cuda, linear
from tokentape.models.local.batch import Span
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.decoder import Decoder
from tokentape.models.local.pages import PagePool, PageTable
from tokentape.models.local.parity import TOLERANCE, deviation, reference_logits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def paged_attention(
    queries, keys, values, query_starts, key_starts, most_queries, most_keys, *,
    scale, window_size, enable_gqa, seqused_k, block_table, num_splits,
):  # fmt: skip
    """What `varlen_attn` documents, and what its kernel demands of its arguments."""
    assert keys.shape[1] % 256 == 0 and enable_gqa and num_splits == 1 and window_size[1] == 0
    for indices in (query_starts, key_starts, seqused_k, block_table):
        assert indices.dtype == torch.int32 and indices.is_contiguous()
    assert key_starts.diff().equal(seqused_k) and seqused_k.max() <= most_keys
    results = []
    for own, length, pages in zip(
        queries.split(query_starts.diff().tolist()), seqused_k, block_table, strict=True
    ):
        assert len(own) <= most_queries
        distance = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & ((distance <= window_size[0]) | (window_size[0] < 0))
        seen = [each[pages].flatten(0, 1)[:length].transpose(0, 1) for each in (keys, values)]
        result = torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1), *seen, visible, scale=scale, enable_gqa=True
        )
        results.append(result.transpose(0, 1))
    return torch.cat(results)


@pytest.fixture(params=["cpu", "cuda-on-cpu"])
def runner_class(request, monkeypatch):
    """The second runs all of the GPU runner but the kernel and the recording of graphs."""
    if request.param == "cpu":
        return CpuRunner
    monkeypatch.setattr(cuda, "varlen_attn", paged_attention)
    monkeypatch.setattr(cuda, "capture", list)
    monkeypatch.setattr(cuda, "GRAPH_SIZES", (1, 4, 16))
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


@pytest.mark.parametrize("smallest", [2.0**-26, 1e-20, 1 / 3])
def test_packing_changes_no_weight(smallest):
    weight = torch.randn(48, 32, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[3, 5] = smallest
    assert linear.pack(weight)(torch.eye(32)).T.equal(weight)


@pytest.mark.parametrize("runner_class", ["cuda-on-cpu"], indirect=True)
def test_the_gpu_benchmark_runs_on_a_tiny_shape(runner_class, capsys):
    shape = SHAPE | {"initializer_range": 0.02}
    assert generation_cuda.measure(shape, "cpu", 1e9, batches=(1, 3), context=300, steps=2)
    assert capsys.readouterr().out.count("of the limit") == 2


def test_the_gpu_benchmark_needs_only_torch_and_transformers():
    barred = "dict.fromkeys(['llguidance', 'orjson', 'psutil', 'tokentape.schemas'])"
    code = f"import sys; sys.modules.update({barred}); import tests.benchmarks.generation_cuda"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
