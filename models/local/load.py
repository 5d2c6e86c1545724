"""From a checkpoint to a running torch engine."""

import ctypes
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from tokentape.models.checkpoint import Checkpoint, first_line
from tokentape.models.local import cuda, parity
from tokentape.models.local.batch import Runner
from tokentape.models.local.container import free_memory
from tokentape.models.local.cpu import CpuRunner
from tokentape.models.local.decoder import Decoder, longest_context, unsupported
from tokentape.models.local.engine import TorchEngine
from tokentape.models.local.generator import Generator
from tokentape.models.local.linear import has_native_bfloat16
from tokentape.models.local.scheduler import Limits
from tokentape.models.local.threads import ThreadGovernor
from tokentape.models.turn import Planner
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import EngineSettings

log = logging.getLogger(__name__)

_LIMITS = {
    "cpu": Limits(sequences=32, prefill_tokens=96, draft_tokens=96, free_rows=10),
    "cuda": Limits(sequences=256, prefill_tokens=2048, draft_tokens=256, free_rows=128),
}
_CPU_CACHE_TOKENS = 16384
_PROBE = "The tape keeps every token, so a stream can go on from wherever it was cut, by anyone. "
_PROBE_TOKENS = {"cpu": 16, "cuda": cuda.PAGE_SIZE + 32}
"""On a GPU, enough to cross a page and to be read without a graph."""
_USE_UPSTREAM = "Serve it with vLLM or SGLang and pass --upstream."


def load_torch_engine(
    checkpoint: Checkpoint, settings: EngineSettings, *, shares_process: bool
) -> TorchEngine:
    if lacking := unsupported(checkpoint.config):
        raise OperatorError(
            f"{checkpoint.name} needs {lacking}, which the torch engine lacks. {_USE_UPSTREAM}"
        )
    device, dtype = _placement(settings)
    checkpoint.fetch_weights()
    governor = ThreadGovernor(settings.threads, shares_process=shares_process)
    # All torch work stays on one thread: each thread that computes gets its own team of helpers.
    thread = ThreadPoolExecutor(1, "tokentape-engine")

    def load() -> tuple[Generator, int]:
        torch.set_num_threads(1)  # Loading is mostly serial, and how busy the cores are is unknown.
        with torch.inference_mode():
            runner, context_length = _load_runner(checkpoint, settings, device, dtype)
        limits = _limits(settings, device)
        return Generator(runner, checkpoint.vocabulary, limits, device), context_length

    try:
        generator, context_length = thread.submit(load).result()
    except BaseException:
        thread.shutdown(wait=False)
        raise
    engine = f"torch {device.type} {str(dtype).removeprefix('torch.')}"
    planner = Planner(checkpoint, engine, context_length, hold_shape=settings.hold_tool_shape)
    return TorchEngine(planner, generator, thread, governor.apply)


def _placement(settings: EngineSettings) -> tuple[torch.device, torch.dtype]:
    # The flash kernel and bfloat16 both start with the Ampere generation.
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    if settings.device == "cuda" and not has_gpu:
        raise OperatorError("--device cuda needs a GPU of compute capability 8.0 or later.")
    if has_gpu and settings.device != "cpu":
        if settings.dtype == "float32":
            raise OperatorError("On a GPU the engine computes in bfloat16 only; drop --dtype.")
        return torch.device("cuda"), torch.bfloat16
    if settings.dtype == "auto":
        return torch.device("cpu"), torch.bfloat16 if has_native_bfloat16() else torch.float32
    return torch.device("cpu"), getattr(torch, settings.dtype)


def _limits(settings: EngineSettings, device: torch.device) -> Limits:
    usual = _LIMITS[device.type]
    return replace(
        usual,
        sequences=settings.max_batch or usual.sequences,
        prefill_tokens=settings.prefill_tokens or usual.prefill_tokens,
        draft_tokens=usual.draft_tokens if settings.drafts else 0,
    )


def _load_runner(
    checkpoint: Checkpoint, settings: EngineSettings, device: torch.device, dtype: torch.dtype
) -> tuple[Runner, int]:
    probe = checkpoint.vocabulary.encode(_PROBE * 32)[: _PROBE_TOKENS[device.type]]
    try:
        longest = longest_context(AutoConfig.from_pretrained(checkpoint.folder))
        context_length = checkpoint.context_length(settings, longest)
        del probe[min(context_length, settings.cache_tokens or context_length) :]
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        model, report = loaded
        # transformers fills what is missing with random numbers, and only warns.
        if missing := sorted(report["missing_keys"]):
            raise OperatorError(f"{checkpoint.name} lacks weights, such as {missing[0]}.")
        expected = parity.reference_logits(model.to(device), probe)
        decoder = Decoder(model, context_length)
        del model, loaded
        _return_freed_memory()
        runner = _runner(decoder, settings)
    except torch.OutOfMemoryError as error:
        raise OperatorError(f"{checkpoint.name} does not fit: {first_line(error)}") from error
    except (OSError, SafetensorError) as error:
        raise OperatorError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error

    capacity = runner.page_count * runner.page_size
    if capacity < (settings.context_length or len(probe)):
        raise OperatorError(
            f"The cache holds {capacity} tokens, too few for one context. "
            "Raise --cache-tokens or lower --context-length."
        )
    if capacity < context_length:
        log.warning("The context is cut to the cache's %d tokens; see --cache-tokens", capacity)
    deviation = parity.deviation(runner, probe, expected)
    if not deviation <= parity.TOLERANCE[dtype]:
        raise OperatorError(
            f"The torch engine's logits for {checkpoint.name} differ from transformers' by "
            f"{deviation:.1%}, so its output would be wrong. {_USE_UPSTREAM}"
        )
    return runner, min(context_length, capacity)


def _return_freed_memory() -> None:
    """glibc would keep what the unpacked weights took, which is more than the packed ones."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _runner(decoder: Decoder, settings: EngineSettings) -> Runner:
    if decoder.device.type == "cuda":
        return cuda.CudaRunner(decoder, settings.cache_tokens or cuda.affordable_tokens(decoder))
    affordable = free_memory() // 2 // decoder.bytes_per_token
    usual = settings.context_length or 0
    return CpuRunner(
        decoder, settings.cache_tokens or min(max(usual, _CPU_CACHE_TOKENS), affordable)
    )
