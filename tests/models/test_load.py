"""Whatever an operator gets wrong is one line that names it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.support import chat, load
from tests.models.tiny import save_tiny
from tokentape.models.local import decoder
from tokentape.schemas.base import OperatorError


def complaint(model, **settings):
    with pytest.raises(OperatorError) as caught:
        load(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_importing_needs_neither_torch_nor_transformers():
    code = "import sys, tokentape.models.load; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gemma2"},
        {"model_type": "gpt_oss"},
        {"model_type": "qwen3_5"},
        {"quantization_config": {"quant_method": "awq"}},
        {"final_logit_softcapping": 30.0},
    ],
)
def test_an_architecture_that_would_be_wrong_points_to_upstream(folder, change):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert "--upstream" in complaint(folder)


def test_a_decoder_that_disagrees_with_transformers_is_refused(folder, monkeypatch):
    monkeypatch.setattr(decoder, "_rotate", lambda heads, rotation: None)
    assert "differ from transformers'" in complaint(folder)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"format": "qwen9"}, "--format: 'qwen9'"),
        ({"chat_template": "absent.jinja"}, "--chat-template absent.jinja"),
        ({"chat_template": os.devnull}, "never reads `messages`"),
        ({"context_length": 5000}, "at most 1024"),
        ({"context_length": 512, "cache_tokens": 256}, "Raise --cache-tokens"),
        pytest.param(
            {"device": "cuda"},
            "needs a GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_wrong_setting(folder, settings, expected):
    assert expected in complaint(folder, **settings)


def test_a_wrong_model_name(tmp_path):
    assert "neither a folder nor a model" in complaint(tmp_path / "absent")
    assert "not a chat model" in complaint(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", "{% for %}", "not valid Jinja: line 1"),
        ("config.json", "{", "Cannot read"),
        ("tokenizer.json", "{}", "Cannot load the tokenizer"),
        ("model.safetensors", None, "Cannot load"),
        ("model.safetensors", "cut short", "Cannot load"),
    ],
)
def test_a_missing_or_broken_file(folder, name, content, expected):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    assert expected in complaint(folder)


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "model.norm.weight" in complaint(folder)


async def test_a_template_saved_on_windows_reads_like_a_clean_one(tiny, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_bytes(b"\xef\xbb\xbfQ: {{ messages[0].content }}\r\nA:\r\n")
    assert tiny(chat_template=path).render(chat("hi")).prompt == "Q: hi\nA:"


async def test_longrope_is_served_up_to_where_it_changes(tiny, tmp_path):
    save_tiny(tmp_path, "phi3")
    assert tiny(tmp_path).card.context_length == 768


async def test_the_card_names_the_precision(tiny):
    assert tiny(dtype="bfloat16").card.engine == "torch cpu bfloat16"
