"""`tokentape parse`."""

import json

import pytest
from typer.testing import CliRunner

from tests.parsers.support import TOOLS
from tokentape.schemas.base import OperatorError
from tokentape.streams.cli import app

OUTPUT = (
    'Hm</think>Hi\n<tool_call>\n{"name": "get_weather", "arguments": {"days": 2}}\n</tool_call>'
)


def run(*arguments, text=OUTPUT):
    command = ["parse", "--format", "qwen3", *map(str, arguments)]
    return CliRunner().invoke(app, command, input=text, catch_exceptions=False).stdout


def test_it_prints_the_message_of_standard_input():
    message = json.loads(run("--prompt", "<think>"))
    assert (message["reasoning"], message["content"]) == ("Hm", "Hi")
    (call,) = message["tool_calls"]
    assert (call["name"], call["arguments"], call["marks"]) == ("get_weather", '{"days": 2}', [])


def test_it_checks_a_files_calls_against_a_requests_tools(tmp_path):
    (tmp_path / "out.txt").write_text(OUTPUT, "utf-8-sig")
    (tmp_path / "request.json").write_text(json.dumps({"tools": TOOLS}), "utf-8-sig")
    message = json.loads(run(tmp_path / "out.txt", "--tools", tmp_path / "request.json", text=""))
    assert message["content"] == "Hm</think>Hi"
    assert message["tool_calls"][0]["faults"] == ["$: 'city' is a required property"]


def test_a_file_saved_on_windows_reads_alike_but_a_models_own_line_ends_are_kept(tmp_path):
    (tmp_path / "out.txt").write_text("<think>\n" + OUTPUT, newline="\r\n")
    assert run(tmp_path / "out.txt") == run(text="<think>\n" + OUTPUT)
    assert json.loads(run(text=b"a\r\nb\n"))["content"] == "a\r\nb\n"


def test_it_prints_events():
    lines = run("--events", "--stop-reason", "length", text=OUTPUT[:-16]).splitlines()
    assert json.loads(lines[-1]) == {"kind": "call_end", "index": 0, "text": "truncated"}


def test_terminal_escapes_stay_text():
    text = "\x1b[2J \x9b \u202e"
    printed = run(text=text)
    assert printed.isascii() and "\x1b" not in printed
    assert json.loads(printed)["content"] == text


@pytest.mark.parametrize(
    ("tools", "cause"), [("[", "is not JSON"), ("{}", "a list of tools"), ("[1]", "tool 0 has no")]
)
def test_bad_tools_are_refused(tmp_path, tools, cause):
    (tmp_path / "tools.json").write_text(tools)
    with pytest.raises(OperatorError, match=cause):
        run("--tools", tmp_path / "tools.json")
