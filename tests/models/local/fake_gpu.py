"""Stand-ins for the two things that only a GPU has: the flash kernel and CUDA graphs.

Everything above them is the real code, torch's `varlen_attn` included.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_OPERATORS = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "lift_fresh"}


def flash_attention(
    queries, keys, values, query_starts, key_starts, most_queries, most_keys, dropout, is_causal,
    return_debug_mask, *, scale, window_size_left, window_size_right, seqused_k, block_table,
    num_splits,
):  # fmt: skip
    """What the kernel computes, and what its source demands of the arguments."""
    assert keys.shape[1] % 256 == 0 and keys.shape == values.shape and num_splits == 1
    assert queries.dtype == keys.dtype == values.dtype and queries.shape[2] % 8 == 0
    assert queries.stride(-1) == keys.stride(-1) == values.stride(-1) == 1
    for indices in (query_starts, key_starts, seqused_k, block_table):
        assert indices.dtype == torch.int32 and indices.is_contiguous()
    assert key_starts.diff().equal(seqused_k) and seqused_k.max() <= most_keys
    results = []
    for own, length, pages in zip(
        queries.split(query_starts.diff().tolist()), seqused_k, block_table, strict=True
    ):
        assert len(own) <= most_queries and length > 0
        distance = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        visible = (distance <= window_size_left) | (window_size_left < 0)
        visible &= (-distance <= window_size_right) | (window_size_right < 0)
        seen = [each[pages].flatten(0, 1)[:length].transpose(0, 1) for each in (keys, values)]
        result = torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1), *seen, visible, scale=scale, enable_gqa=True
        )
        results.append(result.transpose(0, 1))
    return torch.cat(results), *(torch.empty(0) for _ in range(4))


class Graph(TorchDispatchMode):
    """As on a GPU, a replay repeats the operators on the same memory and runs none of the Python
    around them, and a recording may neither read a value nor take one from the host."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in HOST_OPERATORS, f"{operator} in a graph"
        result = operator(*args, **kwargs or {})
        self._calls.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self._calls:
            for old, new in zip(recorded, tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class OneDevice(TorchDispatchMode):
    """Refuses, as CUDA does, an operator whose tensors are on two devices."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if operator is not torch.ops.aten.copy_.default:
            assert len({each.device for each in tensors if each.ndim}) < 2, operator
        return operator(*args, **kwargs or {})


@contextmanager
def installed(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "CUDAGraph": Graph,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "graph": lambda cuda_graph, pool, stream: cuda_graph,
        "graph_pool_handle": tuple,
        "stream": nullcontext,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_attention, "CPU")
        yield
