"""The command line, run as users run it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.scripted import FAIL, call, say, think
from tests.support.service import REAL, free_port, service
from tokentape.schemas.settings import LogSettings
from tokentape.streams import cli


def tokentape(*arguments, stdin="", **env):
    return subprocess.run(
        [*REAL, *map(str, arguments)],
        input=stdin,
        env=os.environ | env,
        capture_output=True,
        text=True,
        check=False,
    )


def complaint(*arguments):
    done = tokentape(*arguments)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


@pytest.fixture
def early_complaint(monkeypatch, capsys):
    """The same without a new process, for mistakes that start no role."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tokentape", *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^1$"):
            cli.main()
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with service(LogSettings(data=tmp_path_factory.mktemp("data"))) as running:
        yield running.url


def test_chat_prints_the_answer_and_keeps_reasoning_aside(url):
    done = tokentape("chat", "--url", url, say(think("Hmm.") + "Hello\u2028there."))
    assert (done.returncode, done.stdout) == (0, "Hello\u2028there.\n")
    assert "Hmm." in done.stderr


def test_chat_reads_standard_input_and_ignores_other_commands_variables(url):
    done = tokentape(
        "chat", stdin="\ufeffhi", TOKENTAPE_URL=f"{url}/v1/", TOKENTAPE_PORT="not a port"
    )
    assert done.stdout == "You said: hi\n"


def test_escapes_from_the_model_stay_text(url):
    assert tokentape("chat", "--url", url, say("\x1b[2Jgone\r")).stdout == "\\x1b[2Jgone\\x0d\n"


def test_a_failed_response_fails_the_command(url):
    done = tokentape("chat", "--url", url, say(f"Well{FAIL}"))
    assert done.returncode == 1
    assert "The script failed." in done.stderr


def test_tail_replays_a_response(url):
    response = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses.create(
        model="scripted",
        input=say(call("refund", order=881)),
        tools=[{"type": "function", "name": "refund", "parameters": {"type": "object"}}],
    )
    name, arguments = tokentape("tail", response.id, "--url", url).stdout.split(" ", 1)
    assert (name, json.loads(arguments)) == ("refund", {"order": 881})

    lines = tokentape("tail", response.id, "--url", url, "--json", "--after", 2).stdout.splitlines()
    assert [json.loads(line)["sequence_number"] for line in lines] == list(range(3, 3 + len(lines)))
    assert json.loads(lines[-1])["type"] == "response.completed"


def test_client_mistakes_take_one_line(url, early_complaint):
    assert "404" in early_complaint("tail", "resp_none", "--url", url)
    assert "nobody" in early_complaint("chat", "hi", "--url", url, "--model", "nobody")
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "cannot reach" in early_complaint("chat", "hi", "--url", nowhere)


def test_wrong_settings_take_one_line(early_complaint, monkeypatch):
    assert "--kafka" in early_complaint("worker")
    assert "finite" in early_complaint("worker", "--retention-hours", "inf")
    monkeypatch.setenv("TOKENTAPE_PORT", "eighty")
    assert "TOKENTAPE_PORT" in early_complaint("edge")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_takes_one_line(url):
    with Path("/dev/full").open("wb") as full:
        command = [*REAL, "audit", "export", "--url", url]
        env = os.environ | {"PYTHONUNBUFFERED": ""}
        done = subprocess.run(command, env=env, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "tokentape: cannot write: No space left on device\n",
    )


def test_server_mistakes_take_one_line(tmp_path):
    data = ("--data", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in complaint("serve", *data, "--port", port)
    nowhere = f"127.0.0.1:{free_port()}"
    assert nowhere in complaint("processor", *data, "--kafka", nowhere)


@pytest.mark.weights
def test_a_wrong_model_name_takes_one_line(tmp_path):
    missing = tmp_path / "no-such-model"
    assert missing.name in complaint("serve", "--data", tmp_path, "--port", 0, "--model", missing)


def test_help_imports_nothing_heavy():
    program = "import sys, tokentape.streams.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "faust", "aiokafka", "starlette", "mcp"} & set(modules)
