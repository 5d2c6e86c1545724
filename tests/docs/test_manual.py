"""The README and the manual: examples run, commands exist, links lead somewhere."""

import re
import shlex
import subprocess
import sys

import openai
import pytest
import typer

from tests.docs import settings_page
from tests.support.scripted import ScriptedEngine, call
from tests.support.service import REAL, ROOT, get_json, service, wait_until
from tests.support.spine import tool
from tokentape.schemas.settings import DEFAULT_MODEL, LogSettings
from tokentape.streams.cli import app

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `tokentape` command in the page's shell examples."""
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    found = re.findall(r"(?:^|[|&] )tokentape ([^\n|&<>]*)", script, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


def pages_with(find):
    return pytest.mark.parametrize("page", [p for p in PAGES if find(p)], ids=lambda p: p.name)


def use_the_last_tool(chat):
    if chat.tools and chat.messages[-1].role == "user":
        return call(chat.tools[-1]["function"]["name"], order_number=881)
    return "Done. " * 30


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A service with the example's MCP server attached."""
    settings = LogSettings(data=tmp_path_factory.mktemp("data"))
    with service(settings, ScriptedEngine(use_the_last_tool, name=DEFAULT_MODEL)) as running:
        shop = (sys.executable, ROOT / "examples" / "shop" / "server.py")
        command = [*REAL, "tools", "--url", running.url, "--label", "shop", "--", *shop]
        with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("runner")) as runner:
            try:
                wait_until(lambda: get_json(f"{running.url}/v1/tool_runners")["data"])
                yield running.url
            finally:
                runner.terminate()


@pages_with(lambda page: blocks(page, "python"))
def test_python_examples_run(page, url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    taken_for_granted = {
        "client": client,
        "model": DEFAULT_MODEL,
        "response_id": client.responses.create(input="Hello").id,
        "rendered_prompt": "<|im_start|>assistant\n",
        "chat_tools": [tool("refund", order="integer")],
        "piece": "Hello",
    }
    for example in blocks(page, "python"):
        exec(example.replace("http://127.0.0.1:8000", url), taken_for_granted)


@pages_with(commands)
def test_commands_and_their_options_exist(page):
    for arguments in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        known = {name for param in command.params for name in (*param.opts, *param.secondary_opts)}
        own = arguments[: arguments.index("--")] if "--" in arguments else arguments
        assert {word.partition("=")[0] for word in own if word.startswith("-")} <= known


def test_the_readme_finds_the_refund(url, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for arguments in commands(ROOT / "README.md"):
        if arguments[0] in ("chat", "batch", "audit"):
            command = [*REAL, *arguments, "--url", url]
            printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "refund_order" in printed


@pages_with(lambda page: "](" in page.read_text())
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.page()
