"""Checks the GPU path against transformers and times its decoding, on random weights.

Needs only torch and transformers. From a checkout, with nothing else installed:

    PYTHONPATH=.typing python -m tests.benchmarks.generation_cuda

A step must read every weight and every cached key and value once. Its time is given as a share of
that limit, at the memory bandwidth that a plain copy reaches on the same GPU.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokentape.models.local import cuda, parity
from tokentape.models.local.batch import Span
from tokentape.models.local.decoder import Decoder

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TARGET = 0.7


def copy_bandwidth():
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    target = source.clone()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(50):
        target.copy_(source)
    torch.cuda.synchronize()
    return 50 * 2 * source.nbytes / (time.perf_counter() - start)


def step_seconds(runner, sequences, context, steps):
    """The median greedy step, from building its inputs to holding its tokens on the host."""
    each = -(-(context + steps) // runner.page_size)
    tables = [list(range(n * each, (n + 1) * each)) for n in range(sequences)]
    tokens, times = [0] * sequences, []
    for position in range(context, context + steps):
        start = time.perf_counter()
        spans = [Span([t], position, pages, [0]) for t, pages in zip(tokens, tables, strict=True)]
        tokens = runner.logits(spans).argmax(1).tolist()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.inference_mode()
def measure(shape, device, bandwidth, *, batches=(1, 16, 64), context=1024, steps=64):
    """Prints the figures, and returns whether the logits matched."""
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model("llama", **shape)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    # Long enough to span pages and to prefill without a graph; its last tokens go through one.
    tokens = torch.randint(config.vocab_size, (600,)).tolist()
    expected = parity.reference_logits(model, tokens)
    decoder = Decoder(model, config.max_position_embeddings)
    del model
    runner = cuda.CudaRunner(decoder, max(batches) * (context + steps + cuda.PAGE_SIZE))
    deviation, tolerance = (
        parity.deviation(runner, tokens, expected),
        parity.TOLERANCE[decoder.dtype],
    )
    print(f"logits differ from transformers' by {deviation:.2%} (allowed: {tolerance:.0%})")
    for sequences in batches:
        seconds = step_seconds(runner, sequences, context, steps)
        share = (weights + sequences * context * decoder.bytes_per_token) / bandwidth / seconds
        print(
            f"{sequences:3} sequences of {context}: {seconds * 1e3:6.2f} ms a step, "
            f"{sequences / seconds:7.0f} tokens/s, {share:.0%} of the limit (target {TARGET:.0%})"
        )
    return deviation <= tolerance


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bandwidth", type=float, help="GB/s, in place of the measured copy")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    bandwidth = options.bandwidth * 1e9 if options.bandwidth else copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s, torch {torch.__version__}")
    if not measure(LLAMA_8B, "cuda", bandwidth):
        sys.exit("The logits do not match.")


if __name__ == "__main__":
    main()
