"""Tiny checkpoints with random weights. Needs only torch and transformers."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 352,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [4.0] * 6,
    "original_max_position_embeddings": 768,
}
_ONE_SLIDING_LAYER = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, **_ONE_SLIDING_LAYER},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "mistral": {"sliding_window": 24},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 24, **_ONE_SLIDING_LAYER},
    "phi3": {
        "num_key_value_heads": 4,
        "rope_parameters": _LONG_ROPE,
        "original_max_position_embeddings": 768,
    },
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **(SHAPE | FAMILIES.get(family, {}) | changes))


def tiny_model(config, dtype=torch.float32):
    """Gains and biases are random too: at their usual 1 and 0 they would hide mistakes."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
        parameter.data = parameter.data.to(dtype)
    return model.requires_grad_(False)


def tiny_tokenizer(template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        'the user and the assistant call a tool with {"name": "weather", "arguments": {"city": 1}}'
    )
    tokenizer.train_from_iterator(
        [text, "system prompts say hello to people in Paris"] * 4, trainer
    )
    tokenizer.add_tokens([AddedToken(each, normalized=True) for each in ("<think>", "</think>")])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=template,
    )


def save_tiny(folder, family="llama", template=CHATML, **changes):
    model = tiny_model(tiny_config(family, **changes))
    model.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return model
