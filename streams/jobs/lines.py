"""A batch's input file. A bad line fails alone; a file that is not JSON Lines at all is refused."""

import codecs
import io
import os
from collections.abc import Iterator
from typing import IO, NamedTuple, get_args

import orjson

from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.schemas.jobs import Endpoint

MAX_LINES = 50_000
MAX_BLANK_LINES = 1_000_000
MAX_LINE_CHARACTERS = 4 << 20
MAX_CUSTOM_ID = 512

_SHAPE = (
    'Each line must be one object: {"custom_id": ..., "method": "POST", "url": ..., "body": ...}.'
)
_SIGNATURES = {
    codecs.BOM_UTF32_LE: "is UTF-32. Save it as UTF-8",
    codecs.BOM_UTF32_BE: "is UTF-32. Save it as UTF-8",
    codecs.BOM_UTF16_LE: "is UTF-16. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16. Save it as UTF-8",
    b"{\0": "is UTF-16 or UTF-32. Save it as UTF-8",
    b"\0": "is UTF-16 or UTF-32. Save it as UTF-8",
    b"\x1f\x8b": "is compressed with gzip. Unpack it",
    b"PK\x03\x04": "is a zip archive or a workbook. Save it as JSON Lines",
}


class BadFile(Exception):
    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.fault = {"code": code, "message": message, "line": line}


class Line(NamedTuple):
    number: int
    text: str
    custom_id: str | None
    """None if it has no usable one, or an earlier line has the same."""
    body: Json
    failure: Failure | None


class InputFile:
    def __init__(self, source: IO[bytes], endpoint: Endpoint | None = None) -> None:
        self._source = source
        self.endpoint = endpoint
        """If none was given, that of the first line that names one."""
        self._numbers: dict[str, int] = {}
        self._has_objects = False

    def __iter__(self) -> Iterator[Line]:
        """Raises `BadFile`, perhaps only after the last line."""
        self._check_ends()
        first = None
        for count, (number, text) in enumerate(self._texts(), 1):
            first = first or text
            if count > MAX_LINES and self._has_objects:
                message = f"The file has more than {MAX_LINES:,} requests. Split it."
                raise BadFile("too_many_lines", message, number)
            if count > MAX_LINES or first == "{":
                break
            yield self._line(number, text)
        if first is None:
            raise BadFile("empty_file", "The file has no requests.")
        if not self._has_objects:
            raise BadFile("invalid_file_format", f"The file {self._diagnose(first)}. {_SHAPE}")

    def _check_ends(self) -> None:
        self._source.seek(max(0, self._source.seek(0, os.SEEK_END) - 256))
        tail = self._source.read().rstrip()
        self._source.seek(0)
        head = self._source.read(256)
        self._source.seek(0)
        for signature, cause in _SIGNATURES.items():
            if head.startswith(signature):
                raise BadFile("invalid_file_format", f"The file {cause}.")
        if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[") and tail.endswith(b"]"):
            message = f"The file is a JSON array. {_SHAPE} `jq -c '.[]'` converts it."
            raise BadFile("invalid_file_format", message)

    def _texts(self) -> Iterator[tuple[int, str]]:
        reader = io.TextIOWrapper(self._source, "utf-8", "surrogateescape")
        try:
            number = blank = 0
            while text := reader.readline(MAX_LINE_CHARACTERS + 2):
                number, rest = number + 1, text
                while rest and not rest.endswith("\n"):
                    rest = reader.readline(MAX_LINE_CHARACTERS)
                if len(text.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                    yield number, text  # As it is: without its spaces, a cut line might look whole.
                # Files that were joined have a byte order mark at each seam.
                elif text := text.lstrip("\ufeff").strip():
                    yield number, text
                elif (blank := blank + 1) > MAX_BLANK_LINES:
                    message = f"The file has more than {MAX_BLANK_LINES:,} blank lines."
                    raise BadFile("too_many_lines", message, number)
        finally:
            reader.detach()

    def _line(self, number: int, text: str) -> Line:
        custom_id = None
        try:
            request = self._object(text)
            custom_id = self._custom_id(request, number)
            return Line(number, text, custom_id, self._body(request), None)
        except Refusal as refusal:
            return Line(number, "", custom_id, {}, refusal.failure)

    def _object(self, text: str) -> Json:
        if len(text) > MAX_LINE_CHARACTERS:
            self._has_objects |= text.startswith("{")
            message = f"It is longer than {MAX_LINE_CHARACTERS:,} characters."
            raise Refusal(message, status=413, code="line_too_long")
        try:
            request = orjson.loads(text.encode())
        except UnicodeEncodeError as error:
            self._has_objects |= text.startswith("{")
            message = f"It is not UTF-8, at column {error.start + 1}. Save the file as UTF-8."
            raise Refusal(message, code="invalid_encoding") from None
        except orjson.JSONDecodeError as error:
            message = f"It is not JSON: {error.msg}, at column {error.colno}."
            raise Refusal(message, code="invalid_json_line") from None
        if not isinstance(request, dict):
            raise Refusal(f"It is not an object. {_SHAPE}", code="invalid_json_line")
        self._has_objects = True
        return request

    def _custom_id(self, request: Json, number: int) -> str:
        custom_id = request.get("custom_id")
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID:
            message = f"custom_id must be a string of 1 to {MAX_CUSTOM_ID} characters."
            raise Refusal(message, code="invalid_custom_id", param="custom_id")
        if (first := self._numbers.setdefault(custom_id, number)) != number:
            message = f"Line {first} has the custom_id {custom_id!r} already."
            raise Refusal(message, code="duplicate_custom_id", param="custom_id")
        return custom_id

    def _body(self, request: Json) -> Json:
        if request.get("method", "POST") != "POST":
            raise Refusal("method must be POST.", code="invalid_method", param="method")
        url = request.get("url", self.endpoint)
        if self.endpoint is None and url in get_args(Endpoint):
            self.endpoint = url
        if self.endpoint is None or url != self.endpoint:
            wanted = self.endpoint or " or ".join(get_args(Endpoint))
            message = f"url must be {wanted}: a batch has one endpoint."
            raise Refusal(message, code="invalid_url", param="url")
        body = request.get("body")
        if not isinstance(body, dict):
            raise Refusal("body must be an object.", param="body")
        if not isinstance(body.get("model"), str):
            raise Refusal("body.model must name a model.", param="body.model")
        return body

    def _diagnose(self, first: str) -> str:
        if first == "{":
            return "is JSON spread over many lines; `jq -c .` converts it"
        if not first.startswith("{") and any(separator in first for separator in ",;\t"):
            return "looks like CSV, not JSON Lines"
        failure = self._line(1, first).failure
        cause = failure.message.removesuffix(_SHAPE).rstrip(". ") if failure else ""
        return f"is not JSON Lines. Of its first line: {cause}"
