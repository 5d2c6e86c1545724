"""A whole service for tests: in a thread of the test's process, or as processes that can die."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM
from typing import Any

import httpx
import uvloop

from tests.support.scripted import MODEL, ScriptedEngine
from tokentape.infra.kafka.broker import free_port
from tokentape.schemas.settings import EdgeSettings, WorkerSettings
from tokentape.streams.edge.server import bind
from tokentape.streams.launch import run_all
from tokentape.streams.log.connect import open_log

ROOT = Path(__file__).parents[2]
SCRIPTED = (sys.executable, "-m", "tests.support.scripted")
REAL = (str(Path(sys.executable).with_name("tokentape")),)


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up on {what} after {seconds} s"
        time.sleep(0.02)
    return result


def get_json(url, api_key=None):
    """The body of a 200, or None."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with suppress(httpx.TransportError):
        reply = httpx.get(url, headers=headers, timeout=1)
        return reply.json() if reply.is_success else None


def serves(url, model, api_key=None):
    models = get_json(f"{url}/v1/models", api_key)
    return bool(models) and model in [entry["id"] for entry in models["data"]]


@dataclass
class Service:
    url: str
    engine: Any
    log: Any
    loop: asyncio.AbstractEventLoop

    def run(self, coroutine):
        """Run a coroutine on the service's event loop, as anything that touches `log` must."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def release(self):
        """Let the scripted engine pass `STALL`."""
        self.loop.call_soon_threadsafe(self.engine.release)


@contextmanager
def service(log_settings, engine=None, *, edge=None, worker=None, api_key=None):
    """What `tokentape serve` runs, in a thread, for sync and async tests alike.

    `edge` and `worker` are dicts of settings. `api_key` is needed if the edge has keys.
    """
    engine = engine or ScriptedEngine()
    edge_settings = EdgeSettings(**{"port": 0, **(edge or {})})
    listener = bind(edge_settings)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    started, ended = Future(), Future()

    async def main():
        async with open_log(log_settings) as log:
            started.set_result((log, asyncio.current_task()))
            worker_settings = WorkerSettings(**worker or {})
            await run_all(log, log_settings, engine, worker_settings, edge_settings, listener)

    def thread():
        try:
            uvloop.run(main())
        except asyncio.CancelledError:
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    def unless_ended(condition):
        return lambda: ended.result() if ended.done() else condition()

    threading.Thread(target=thread, daemon=True).start()
    wait_until(unless_ended(started.done), what="the log")
    log, task = started.result()
    try:
        wait_until(unless_ended(lambda: serves(url, engine.card.name, api_key)), what="the service")
        yield Service(url, engine, log, task.get_loop())
    finally:
        if not ended.done():
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.result(60)
        listener.close()


class Role:
    """One `tokentape` process, which can be stopped, killed and started again."""

    def __init__(self, command, env, output, url=None):
        self.command, self.env, self.output, self.url = command, env, output, url
        self.start()

    def start(self):
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, env=self.env, cwd=ROOT, stdout=output, stderr=output
            )
        return self

    @property
    def is_alive(self):
        return self.process.poll() is None

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, number=SIGTERM):
        """Ask it to stop, and return its exit status."""
        self.signal(number)
        return self.process.wait(60)

    def printed(self):
        return self.output.read_text()


class Cluster:
    """Starts roles as processes on one log, and kills what is left on exit.

    `command` is `SCRIPTED`, `REAL` or another installation's `tokentape`. The scripted engine
    takes its pace from `env`: `SCRIPTED_STEP_SECONDS` and `SCRIPTED_SLOTS`.
    """

    def __init__(self, log_settings, folder, *, command=SCRIPTED, model=MODEL, env=None):
        self.folder, self.command, self.model, self.roles = Path(folder), command, model, []
        settings = log_settings.model_dump(mode="json", exclude_defaults=True) | {"model": model}
        self.env = {
            **os.environ,
            **{f"TOKENTAPE_{name.upper()}": str(value) for name, value in settings.items()},
            **(env or {}),
        }

    def start(self, role, *options, env=None, command=None):
        url = None
        if role in ("serve", "edge"):
            port = free_port()
            options, url = (*options, "--port", str(port)), f"http://127.0.0.1:{port}"
        output = self.folder / f"{role}-{len(self.roles)}.out"
        command = [*(command or self.command), role, *options]
        self.roles.append(Role(command, self.env | (env or {}), output, url))
        return self.roles[-1]

    def wait_until_serving(self, edge, seconds=180, api_key=None):
        def is_ready():
            assert edge.is_alive, edge.printed()
            return serves(edge.url, self.model, api_key)

        wait_until(is_ready, seconds, f"{self.model} at {edge.url}")

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for role in self.roles:
            role.kill()
            if error_type:
                print(f"--- {role.output.name}\n{role.printed()[-4000:]}")
