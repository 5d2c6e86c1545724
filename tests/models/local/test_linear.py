"""Each layout of the weights against a plain product."""

import pytest
import torch

from tests.models.support import TICKET, endless, generate_all
from tokentape.models.local import linear

ONEDNN = torch.ops.mkldnn
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def bfloat16_processor(monkeypatch):
    """Returns the inputs of the packed products. Where oneDNN has no bfloat16 kernel, its float32
    kernel stands in: both multiply exactly, sum in float32, and take the same arguments."""
    inputs = []
    reorder, product = ONEDNN._reorder_linear_weight, ONEDNN._linear_pointwise.default
    multiply = product.op
    kernel = torch.bfloat16 if ONEDNN._is_mkldnn_bf16_supported() else torch.float32

    def pack(weight, rows):
        assert weight.dtype == torch.bfloat16
        return reorder(weight.to(kernel), rows)

    def run(x, packed, bias, *rest):
        assert x.dtype == torch.bfloat16 and (bias is None or bias.dtype == x.dtype)
        inputs.append(x.shape)
        return multiply(x.to(kernel), packed, bias if bias is None else bias.to(kernel), *rest).to(
            x
        )

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(ONEDNN, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(ONEDNN, "_reorder_linear_weight", pack)
    monkeypatch.setattr(product, "_op", run)
    return inputs


@pytest.mark.parametrize("smallest", [2.0**-26, 1e-20, 1 / 3])
def test_packing_changes_no_weight(smallest):
    weight = torch.randn(48, 32, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[3, 5] = smallest
    assert linear.pack(weight)(torch.eye(32)).T.equal(weight)


@needs_onednn
@pytest.mark.parametrize("has_bias", [False, True])
def test_bfloat16_packed_for_one_batch_size_serves_every_other(bfloat16_processor, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(200, 72).bfloat16(), torch.randn(200).bfloat16() * has_bias
    multiply = linear.pack(weight, bias if has_bias else None)
    for rows in (1, 2, 16, 17, 400):
        x = torch.randn(rows, 144).bfloat16()[:, :72]  # As a gate's half is: not contiguous.
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(multiply(x), expected.bfloat16(), rtol=2**-7, atol=1e-4)
    assert len(bfloat16_processor) == 5


@needs_onednn
async def test_a_bfloat16_processor_generates_over_packed_weights(tiny, bfloat16_processor):
    engine = tiny(dtype="auto")
    assert engine.card.engine == "torch cpu bfloat16"
    bfloat16_processor.clear()
    requests = [endless(temperature=1.0, logprobs=2), endless(response_format=TICKET)]
    assert [len(output.ids) for output in await generate_all(engine, requests)] == [30, 30]
    assert bfloat16_processor


@needs_onednn
def test_bfloat16_is_not_chosen_where_onednn_could_not_multiply_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.setattr(ONEDNN, "_is_mkldnn_bf16_supported", lambda: False)
    assert not linear.has_native_bfloat16()
