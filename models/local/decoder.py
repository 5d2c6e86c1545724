"""One forward pass for every supported family, over the weights that transformers loaded.

The families differ only in which optional parts a layer has. Running them here rather than through
their own classes allows fused projections and a third of the operator calls, and those calls are
much of a small model's step. `parity` checks each checkpoint against its own class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokentape.models.local.linear import Linear, pack

ARCHITECTURES = (
    "gemma3",
    "gemma3_text",
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)

Transform = Callable[[Tensor], Tensor]

Attend = Callable[[int, int | None, Tensor, Tensor], Tensor]
"""Takes a layer's number and window, queries [tokens, heads, width], and keys followed by values
[tokens, 2 * kv_heads, width]. Stores the latter and returns [tokens, heads * width]."""


def unsupported(config: dict[str, Any]) -> str | None:
    """What this checkpoint needs that the decoder lacks, if anything."""
    if config.get("model_type") not in ARCHITECTURES:
        return f"the {config.get('model_type', 'unnamed')} architecture"
    if config.get("quantization_config"):
        return "quantised weights"
    for feature in (
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ):
        if config.get("text_config", config).get(feature):
            return feature
    return None


def longest_context(config: Any) -> int:
    """LongRoPE turns earlier keys differently past its first length, which no cache can follow."""
    text = config.get_text_config()
    if text.rope_parameters.get("rope_type") == "longrope":
        return int(text.rope_parameters["original_max_position_embeddings"])
    return int(text.max_position_embeddings)


@dataclass(frozen=True, slots=True)
class _Layer:
    window: int | None
    rotation: str | None
    before_attention: Transform
    project: Linear
    head_norm: Transform | None
    output: Transform
    feed_forward: Transform


class Decoder:
    """Takes the model apart as it goes, so that the weights are never in memory twice."""

    def __init__(self, model: Any, context_length: int) -> None:
        config = model.config.get_text_config()
        body = model.get_decoder()
        attention = body.layers[0].self_attn
        self.context_length = context_length
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.width: int = attention.head_dim
        self.scale: float = attention.scaling
        self.vocabulary_size: int = config.vocab_size
        self.depth = len(body.layers)
        self.has_experts = any(hasattr(layer.mlp, "experts") for layer in body.layers)
        self._config = config
        self._is_gemma = config.model_type == "gemma3_text"

        self._rotations: dict[str | None, Tensor] = {}
        for kind in set(config.layer_types) if self._is_gemma else [None]:
            self._rotations[kind], self._pairing = self._rotation(body.rotary_emb, kind)
        self._embed = body.embed_tokens
        self._layers = [self._layer(body.layers.pop(0), index) for index in range(self.depth)]
        self._final_norm = self._norm(body.norm.weight)
        self._head = pack(model.lm_head.weight.detach())
        self.windows = {layer.window for layer in self._layers}

    @property
    def bytes_per_token(self) -> int:
        return self.depth * 2 * self.kv_heads * self.width * self.dtype.itemsize

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        """The logits that follow the `wanted` rows, or every row."""
        rotations = {kind: table[positions] for kind, table in self._rotations.items()}
        count, turned = len(tokens), self.heads + self.kv_heads
        hidden: Tensor = self._embed(tokens)
        for index, layer in enumerate(self._layers):
            heads = layer.project(layer.before_attention(hidden)).view(count, -1, self.width)
            queries_and_keys = heads[:, :turned]
            if layer.head_norm:
                queries_and_keys.copy_(layer.head_norm(queries_and_keys))
            _rotate(queries_and_keys, rotations[layer.rotation])
            attended = attend(index, layer.window, heads[:, : self.heads], heads[:, self.heads :])
            if wanted is not None and index == self.depth - 1:
                # The other rows were needed only for their keys and values.
                if not len(wanted):
                    return hidden.new_empty((0, self.vocabulary_size))
                hidden, attended = hidden[wanted], attended[wanted]
            hidden += layer.output(attended)
            hidden += layer.feed_forward(hidden)
        return self._head(self._final_norm(hidden))

    def _rotation(self, rotary: Any, kind: str | None) -> tuple[Tensor, Tensor]:
        """Each position's rotation as complex factors, and the order of a head that suits them.

        transformers rotates element i with element i + half. Putting those side by side, in queries
        and keys alike, changes no score and makes the rotation one complex product.
        """
        positions = torch.arange(self.context_length, device=self.device)[None]
        like = torch.empty(0, device=self.device)
        cos, sin = rotary(like, positions, kind) if kind else rotary(like, positions)
        half = cos.shape[-1] // 2
        table = like.new_ones((self.context_length, 1, self.width // 2), dtype=torch.complex64)
        table[:, 0, :half] = torch.complex(cos[0, :, :half], sin[0, :, :half])
        order = torch.arange(self.width, device=self.device)
        order[: 2 * half] = order[: 2 * half].view(2, half).T.flatten()
        return table, order

    def _layer(self, layer: Any, index: int) -> _Layer:
        attention = layer.self_attn
        names = ["qkv_proj"] if hasattr(attention, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        rows = torch.arange((self.heads + 2 * self.kv_heads) * self.width, device=self.device)
        turned = rows.view(-1, self.width)[: self.heads + self.kv_heads]
        turned.copy_(turned[:, self._pairing])

        head_norm = None
        if hasattr(attention, "q_norm"):
            query = attention.q_norm.weight.expand(self.heads, -1)
            key = attention.k_norm.weight.expand(self.kv_heads, -1)
            head_norm = self._norm(torch.cat([query, key])[:, self._pairing])

        output, mlp = _fuse(attention, ["o_proj"]), _mlp(layer.mlp)
        second_norm = self._norm(layer.post_attention_layernorm.weight)
        if self._is_gemma:
            output = _chain(output, second_norm)
            before = self._norm(layer.pre_feedforward_layernorm.weight)
            after = self._norm(layer.post_feedforward_layernorm.weight)
            feed_forward = _chain(before, _chain(mlp, after))
        else:
            feed_forward = _chain(second_norm, mlp)
        return _Layer(
            window=self._window(attention),
            rotation=self._config.layer_types[index] if self._is_gemma else None,
            before_attention=self._norm(layer.input_layernorm.weight),
            project=_fuse(attention, names, rows),
            head_norm=head_norm,
            output=output,
            feed_forward=feed_forward,
        )

    def _window(self, attention: Any) -> int | None:
        whole_model = self._config.model_type in ("mistral", "phi3")
        window = getattr(self._config if whole_model else attention, "sliding_window", None)
        return window if window and window < self.context_length else None

    def _norm(self, weight: Tensor) -> Transform:
        shape, epsilon = [weight.shape[-1]], self._config.rms_norm_eps
        # Gemma stores its gains less one, and adding that back in bfloat16 would round them.
        gain = weight.detach().float() + 1 if self._is_gemma else weight.detach()
        if gain.ndim == 1 and gain.dtype == self.dtype:
            return lambda x: torch.rms_norm(x, shape, gain, epsilon)
        return lambda x: (torch.rms_norm(x.float(), shape, None, epsilon) * gain).to(x.dtype)


def _rotate(heads: Tensor, rotation: Tensor) -> None:
    exact = heads.float()
    exact.view(torch.complex64).mul_(rotation)
    if exact is not heads:
        heads.copy_(exact)


def _chain(first: Transform, second: Transform) -> Transform:
    return lambda x: second(first(x))


def _fuse(module: Any, names: list[str], rows: Tensor | slice = slice(None)) -> Linear:
    parts = [getattr(module, name) for name in names]
    weight = torch.cat([part.weight.detach() for part in parts])[rows]
    if parts[0].bias is None:
        return pack(weight)
    return pack(weight, torch.cat([part.bias.detach() for part in parts])[rows])


def _mlp(mlp: Any) -> Transform:
    if hasattr(mlp, "experts"):
        return lambda x: mlp(x[None])[0]
    is_fused = hasattr(mlp, "gate_up_proj")
    widen = _fuse(mlp, ["gate_up_proj"] if is_fused else ["gate_proj", "up_proj"])
    narrow = _fuse(mlp, ["down_proj"])
    activate = (mlp.activation_fn if is_fused else mlp.act_fn).forward

    def run(x: Tensor) -> Tensor:
        gate, up = widen(x).chunk(2, dim=1)
        return narrow(activate(gate).mul_(up))

    return run
