"""Weight matrices in the layout that this processor multiplies fastest, every value unchanged."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor], Tensor]

_HALF_TOP_EXPONENT = 15
_TYPICAL_ROWS = 16


def has_native_bfloat16() -> bool:
    """Elsewhere torch emulates bfloat16, several times slower than it computes float32."""
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and _onednn_takes(torch.bfloat16)


def pack(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """`x @ weight.T + bias`. The packing operators are private to torch, hence the last resort."""
    packed = (_half_storage(weight, bias) or _onednn(weight, bias)) if weight.is_cpu else None
    return packed or (lambda x: functional.linear(x, weight, bias))


def _half_storage(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """float32 arithmetic over 16-bit storage, since a decoding step waits on memory.

    A bfloat16 checkpoint has fewer digits than float16 but more range, so it fits once scaled by
    a power of two. A matrix that would lose even one bit is left to the next layout.
    """
    if weight.dtype != torch.float32 or "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    if not hasattr(torch.ops.quantized, "linear_prepack_fp16"):
        return None
    gain = 2.0 ** (_HALF_TOP_EXPONENT - math.frexp(weight.abs().max().item())[1])
    scaled = weight * gain
    if not torch.equal(scaled.half().float(), scaled):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * gain)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default.op
    loss = torch.tensor(1 / gain)
    return lambda x: multiply(x, packed).mul_(loss)


def _onednn_takes(dtype: torch.dtype) -> bool:
    """Some builds, such as that for Apple's processors, have no oneDNN."""
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear | None:
    if not _onednn_takes(weight.dtype):
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default.op
    return lambda x: multiply(x, packed, bias, "none", [], "")
