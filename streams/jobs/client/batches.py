"""The edge's batch API, from the command line's side."""

import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx
import orjson

from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.client import Unavailable, connect, lines
from tokentape.streams.cli.terminal import print_json
from tokentape.streams.jobs.client.terminal import tell
from tokentape.streams.jobs.lines import InputFile

T = TypeVar("T")

FINISHED = ("completed", "failed", "cancelled", "expired")
PATIENCE_SECONDS = 600
"""How long the edge may be away once it has answered. A batch outlives such gaps."""


@contextmanager
def open_batches(settings: ClientSettings) -> Iterator["Batches"]:
    with connect(settings) as client:
        yield Batches(client)


def patiently(request: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return request()
        except (httpx.TransportError, Unavailable):
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class Batches:
    def __init__(self, client: httpx.Client) -> None:
        self.client = client

    def path(self, batch_id: str) -> str:
        return f"/v1/batches/{quote(batch_id, safe='')}"

    def get(self, batch_id: str) -> Json:
        batch: Json = self.client.get(self.path(batch_id)).json()
        return batch

    def pages(self, path: str, **params: Any) -> Iterator[Json]:
        while True:
            page = self.client.get(path, params={"limit": 10_000, **params}).json()
            yield from page["data"]
            if not page["has_more"]:
                return
            params["after"] = page["last_id"]

    def submit(self, name: str, content: IO[bytes], endpoint: str, window: str) -> str:
        files = {"file": (name, content)}
        file = self.client.post("/v1/files", data={"purpose": "batch"}, files=files).json()
        body = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": window}
        # Without the key, a request that is sent again would run every line twice.
        key = {"Idempotency-Key": secrets.token_hex(16)}
        batch = patiently(lambda: self.client.post("/v1/batches", json=body, headers=key)).json()
        return str(batch["id"])

    def print_results(self, batch_id: str) -> None:
        with self.client.stream("GET", f"{self.path(batch_id)}/results") as response:
            for row in lines(response):
                if sys.stdout.isatty():
                    print_json(orjson.loads(row))
                else:
                    sys.stdout.buffer.write(row)

    def save_results(self, batch_id: str, output: Path) -> None:
        """A download that breaks off leaves the output as it was."""
        with self._fetched(f"{self.path(batch_id)}/results") as results:
            try:
                with output.open("wb") as target:
                    shutil.copyfileobj(results, target)
            except OSError as error:
                raise OperatorError(f"cannot write {output}: {error.strerror}") from None

    def retry(self, batch_id: str, window: str, repeat_side_effects: bool) -> str:
        batch = self.get(batch_id)
        if batch["status"] not in FINISHED:
            raise OperatorError(f"{batch_id} is {batch['status']}: wait for it, or cancel it")
        if not batch["error_file_id"]:
            raise OperatorError(f"{batch_id} has no failed lines")
        with self._fetched(f"/v1/files/{batch['error_file_id']}/content") as errors:
            rows = (row for row in map(orjson.loads, errors) if row["custom_id"] is not None)
            acted = {row["error"]["line"]: row["error"]["side_effects"] for row in rows}
        numbers = {number for number, did in acted.items() if repeat_side_effects or not did}
        if held_back := len(acted) - len(numbers):
            tell(
                f"Left out {held_back} lines that may have run a tool with side effects. "
                "--repeat-side-effects runs them again from the start."
            )
        input_path = f"/v1/files/{batch['input_file_id']}/content"
        with self._fetched(input_path) as source, TemporaryFile() as again:
            for line in InputFile(source, batch["endpoint"]):
                if line.number in numbers and not line.failure:
                    again.write(f"{line.text}\n".encode())
            if not again.tell():
                raise OperatorError(f"{batch_id} has no line that can be run again")
            again.seek(0)
            return self.submit(f"{batch_id}_retry.jsonl", again, batch["endpoint"], window)

    def parked(self, batch_id: str | None) -> list[Json]:
        if batch_id is None:
            return list(self.pages("/v1/parked_calls"))
        self.get(batch_id)  # A mistyped id is an error, not an empty list.
        return list(self.pages("/v1/parked_calls", batch=batch_id))

    def decide(self, call_ids: list[str], action: str, **fields: Any) -> bool:
        """Whether all were decided. One that someone else got to first does not stop the rest."""
        is_clean = True
        for call_id in call_ids:
            path = f"/v1/parked_calls/{quote(call_id, safe='')}/{action}"
            try:
                print(call_id, self.client.post(path, json=fields).json()["decision"])
            except Unavailable:
                raise
            except OperatorError as error:
                tell(f"{call_id}: {error}")
                is_clean = False
        return is_clean

    @contextmanager
    def _fetched(self, path: str) -> Iterator[IO[bytes]]:
        with TemporaryFile() as file:
            with self.client.stream("GET", path) as response:
                file.writelines(response.iter_bytes())
            file.seek(0)
            yield file
