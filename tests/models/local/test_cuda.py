"""What can be shown of the GPU path without a GPU. test_runners.py compares its logits."""

import ast
from importlib import import_module
from inspect import getsource
from sys import stdlib_module_names

import pytest
import torch

from tests.benchmarks import generation_cuda
from tests.models.local.fake_gpu import OneDevice
from tests.models.local.test_sampler import SIZE, row
from tests.models.support import TICKET, chat, endless, generate, generate_all
from tests.models.tiny import SHAPE, tiny_config, tiny_model
from tokentape.models.local import cuda, load
from tokentape.models.local.batch import Span
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.decoder import Decoder
from tokentape.models.local.sampler import Sampler
from tokentape.schemas.base import OperatorError


@pytest.fixture
def calls(monkeypatch):
    """The most queries and the window of each call to the kernel that no graph makes."""
    seen, attend = [], cuda.varlen_attn

    def spy(*args, **options):
        seen.append((args[5], options["window_size"]))
        return attend(*args, **options)

    monkeypatch.setattr(cuda, "varlen_attn", spy)
    return seen


def load_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(load, "CpuRunner", cuda.CudaRunner)
    monkeypatch.setitem(load._LIMITS, "cpu", load._LIMITS["cuda"])
    monkeypatch.setitem(load._PROBE_TOKENS, "cpu", load._PROBE_TOKENS["cuda"])


async def test_the_engine_gives_the_same_tokens_over_the_gpus_pages(tiny, gpu, monkeypatch):
    requests = [
        endless("0123456789" * 24 + "x" * size, max_tokens=20, response_format=form)
        for size, form in [(1, None), (30, TICKET), (40, None), (245, None), (248, None)]
    ]
    expected = await generate_all(tiny(), requests)
    load_as_on_a_gpu(monkeypatch)
    outputs = await generate_all(tiny(cache_tokens=1024), requests)
    assert [output.ids for output in outputs] == [output.ids for output in expected]
    assert outputs[-1].end.cached_tokens == 512


@pytest.mark.parametrize("is_wrong", [lambda most: most > 1, lambda most: most == 1])
async def test_the_check_at_load_tries_the_kernel_with_and_without_a_graph(
    tiny, gpu, monkeypatch, is_wrong
):
    load_as_on_a_gpu(monkeypatch)
    attend = cuda.varlen_attn
    monkeypatch.setattr(cuda, "varlen_attn", lambda *a, **o: attend(*a, **o) * (1 + is_wrong(a[5])))
    with pytest.raises(OperatorError, match="differ from transformers'"):
        tiny()


@torch.inference_mode()
def test_a_graph_takes_small_steps_unless_it_would_reread_too_much(gpu, calls, monkeypatch):
    decoder = Decoder(tiny_model(tiny_config("qwen2")), 512)
    monkeypatch.setattr(cuda, "_MOST_REREAD_BYTES", 1000 * decoder.bytes_per_token)
    runner = cuda.CudaRunner(decoder, 512)
    assert set(calls) == {(1, (19, 0)), (1, (-1, -1))}
    calls.clear()
    runner.logits([Span([5], 500, [0, 1], [0])])
    runner.logits([Span([5] * 10, 50, [0], [9])])
    assert not calls
    runner.logits([Span([5] * 10, 500, [0, 1], [9])])
    assert calls == [(10, (19, 0)), (10, (-1, 0))]


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3_text"])
@torch.inference_mode()
def test_a_step_keeps_to_its_device_and_reads_nothing_back(gpu, monkeypatch, family):
    """Meta tensors have no values, so reading one raises."""
    monkeypatch.setattr(cuda, "GRAPH_SIZES", (2,))
    model = tiny_model(tiny_config(family), torch.bfloat16).to("meta")
    runner = cuda.CudaRunner(Decoder(model, 512), 512)
    with OneDevice():
        for count, wanted in [(300, []), (300, [299]), (2, [0, 1]), (1, [])]:
            logits = runner.logits([Span([5] * count, 0, [0, 1], wanted)])
            assert (logits.shape, logits.dtype) == ((len(wanted), 352), torch.bfloat16)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "top_p": 0.9},
        {"temperature": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.1},
        {"produced": [3], "repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {4: 1}},
        {"mask": bytes(250)},
    ],
)
def test_sampling_keeps_to_its_device_and_reads_nothing_back(options):
    sampler = Sampler(SIZE, torch.device("meta"))
    logits = torch.empty((2, SIZE + 8), dtype=torch.bfloat16, device="meta")
    with OneDevice():
        assert sampler._draw(logits, [row(**options), row()], 3).shape == (2, 9)


@torch.inference_mode()
def test_the_cache_leaves_room_for_a_step(monkeypatch):
    decoder = Decoder(tiny_model(tiny_config("llama")), 64)

    def left_over(free, total):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free << 30, total << 30))
        return free - cuda.affordable_tokens(decoder) * decoder.bytes_per_token / 2**30

    assert left_over(64, 80) == pytest.approx(8, abs=0.01)
    assert left_over(1, 16) == 1
    decoder.vocabulary_size = 262144
    assert 3 < left_over(8, 16) < 4


async def test_a_broken_device_stops_the_worker_rather_than_fail_every_request(tiny, monkeypatch):
    def broken(self, spans):
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    engine = tiny()
    monkeypatch.setattr(CpuRunner, "logits", broken)
    with pytest.raises(torch.AcceleratorError):
        await generate(engine, chat())


def test_the_benchmark_runs_on_a_tiny_shape(gpu, capsys):
    shape = SHAPE | {"initializer_range": 0.02}
    assert generation_cuda.measure(shape, "cpu", 1e9, batches=(1, 3), context=300, steps=2)
    assert capsys.readouterr().out.count("of the limit") == 2


def libraries(module):
    """The top-level packages that a module imports, itself or through tokentape."""
    for node in ast.walk(ast.parse(getsource(module))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("tokentape"):
            source = import_module(node.module)
            is_package = hasattr(source, "__path__")
            for each in [getattr(source, a.name) for a in node.names] if is_package else [source]:
                yield from libraries(each)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_the_benchmark_needs_only_torch_and_transformers():
    needed = set(libraries(generation_cuda)) - stdlib_module_names
    assert needed == {"numpy", "torch", "transformers"}
