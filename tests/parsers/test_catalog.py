import json
from pathlib import Path

import pytest

from tests.parsers.support import parse_any_way
from tokentape.parsers import FormatError, detect_format, format_names, load_format

DOCS = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
EXAMPLE = DOCS.split("```toml\n")[1].split("```")[0]


def formats_table():
    rows = ["| Format | Models | Reasoning | Tools | Arguments |", "|---|---|---|---|---|"]
    for format in map(load_format, format_names()):
        names = {"json": "JSON", "python": "Python", "bare_keys": "bare keys"}
        forms = [form for form in format.calls if not form.read_only]
        syntaxes = ["tags" if form.parameter else names[form.arguments] for form in forms]
        flags = ["yes" if has else "no" for has in (format.has_reasoning, format.has_tools)]
        cells = [f"`{format.name}`", format.models, *flags, ", ".join(dict.fromkeys(syntaxes))]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def test_the_table_in_the_docs_is_current():
    assert formats_table() in DOCS, "replace it with: python -m tests.parsers.test_catalog"


@pytest.mark.parametrize("name", format_names())
def test_a_format_survives_the_log(name):
    data = json.loads(json.dumps(load_format(name).to_data()))
    assert load_format(data) == load_format(name)
    assert load_format(data) is load_format(data)
    assert "extends" not in data


@pytest.mark.parametrize("saved", ["toml", "windows", "json"])
def test_the_example_in_the_docs_is_a_working_format(tmp_path, saved):
    path = tmp_path / "acme.toml"
    path.write_text(EXAMPLE)
    if saved == "windows":
        path.write_text("\n" + EXAMPLE, "utf-8-sig", newline="\r\n")
    elif saved == "json":
        path.write_text(json.dumps(load_format(path).to_data()))
    text = '<plan>\nHm\n</plan>\n<use tool="get_weather">\n<arg name="days">2</arg>\n</use>'
    parsed = parse_any_way(str(path), text)
    assert (parsed.reasoning, parsed.complete) == ("Hm", [("get_weather", {"days": 2})])
    assert load_format(path).name == "acme"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("colour = 1", "colour: Extra inputs"),
        ("version = 2", "version: Input should be 1"),
        ("extends = 'nope'", "extends: 'nope' is not"),
        ("[reasoning]\nopen = '<a>'", "reasoning needs close"),
        ("[reasoning]\nopen = ' '\nclose = '<b>'", "reasoning.0.open"),
        ("[calls]\nopen = '<a>'", r"calls.0: open '<a>' needs \{name\}"),
        ("[calls]\nopen = '{name}'", "must start with a marker"),
        ("[calls]\nopen = '<a>'\nobject = '{}'", "calls.0: object needs"),
        ("[calls]\nopen = '<a {name}>'\nparameter = {open = '<b>', close = 'c'}", r"needs \{key\}"),
        ("[calls\n", "line 1"),
        ('{"calls": }', "line 1"),
    ],
)
def test_a_bad_file_is_refused_by_its_key(tmp_path, text, cause):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(FormatError, match=f"bad.toml: .*{cause}"):
        load_format(path)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FormatError, match=r"'qwen9' is no file.*qwen3_xml"):
        load_format("qwen9")


@pytest.mark.parametrize(
    ("clues", "expected"),
    [
        ({"chat_template": '<tool_call>{"arguments"'}, "hermes"),
        ({"chat_template": '<think><tool_call>{"arguments"'}, "qwen3"),
        ({"chat_template": "<think><tool_call><function=<parameter="}, "qwen3_xml"),
        ({"chat_template": "<|channel|><rfl:parameter", "model_type": "gpt_oss"}, "beam"),
        ({"chat_template": "<tool_call><arg_key></arg_key>\n<arg_value>"}, "glm45"),
        ({"chat_template": "<tool_call><arg_key></arg_key><arg_value>"}, "glm47"),
        ({"chat_template": "<｜DSML｜ calls>"}, "deepseek_v41"),
        ({"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "model_type": "llama"}, "smollm2"),
        ({"model_type": "k2_horizon"}, "ifm"),
        ({"chat_template": "<|im_start|>", "model_type": "llama"}, None),
    ],
)
def test_detection(clues, expected):
    nothing = {"name": "", "chat_template": "", "response_template": None, "model_type": ""}
    found = detect_format(**nothing | clues)
    assert (found and found.name) == expected


if __name__ == "__main__":
    print(formats_table(), end="")
