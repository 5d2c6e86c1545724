import gzip
import io
import json

import pytest

from tests.streams.jobs.support import jsonl, line
from tokentape.streams.jobs.lines import MAX_LINE_CHARACTERS, MAX_LINES, BadFile, InputFile

REQUESTS = [line("a", "Café"), line("b", "One\u2028line\x85only")]
CLEAN = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in REQUESTS)


def read(data):
    return list(InputFile(io.BytesIO(data)))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \t\n" + CLEAN.replace("\n", " \n\n"),
        CLEAN.replace("\n", "\n\ufeff"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    found = [(each.custom_id, each.body, each.failure) for each in read(text.encode())]
    assert found == [(each["custom_id"], each["body"], None) for each in REQUESTS]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "no requests"),
        (json.dumps(REQUESTS).encode(), "JSON array"),
        (b"\xef\xbb\xbf[\n" + CLEAN.replace("\n", ",\n", 1).encode() + b"]\n", "JSON array"),
        (json.dumps(REQUESTS[0], indent=2).encode(), "spread over many lines"),
        (b"custom_id;prompt\na;Hello\n", "CSV"),
        (b"custom_id,prompt\n" + b"a,b\n" * MAX_LINES, "CSV"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("utf-16-le"), "UTF-16"),
        (CLEAN.encode("utf-16-be"), "UTF-16"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        (gzip.compress(CLEAN.encode()), "gzip"),
        (b"{'custom_id': 'a'}\n", "not JSON"),
        (b"{}\n" * (MAX_LINES + 1), "more than 50,000"),
        (CLEAN.encode() + b"\n" * 1_000_001, "1,000,000 blank lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(data, cause):
    with pytest.raises(BadFile, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        ('{"custom_id": "é"}'.encode("latin-1"), "invalid_encoding"),
        (b"[1]", "invalid_json_line"),
        (b"[" * 5000, "invalid_json_line"),
        (b'{"custom_id": "\\ud800"}', "invalid_json_line"),
        (b'{"custom_id": 7}', "invalid_custom_id"),
        (b'{"custom_id": "c", "method": "GET"}', "invalid_method"),
        (b'{"custom_id": "c", "url": ["/v1/responses"]}', "invalid_url"),
        (b'{"custom_id": "c", "url": "/v1/chat/completions"}', "invalid_url"),
        (b'{"custom_id": "c", "body": "hello"}', "invalid_request"),
        (b'{"custom_id": "c", "body": {}}', "invalid_request"),
        (b'{"custom_id": "' + b"c" * 3 * MAX_LINE_CHARACTERS + b'"}', "line_too_long"),
        (b" " * (MAX_LINE_CHARACTERS + 9) + b'{"custom_id": "c"}', "line_too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_leaves_its_neighbours_alone(bad, code):
    found = read(jsonl(REQUESTS[:1]) + b"\r\n" + bad + b"\n" + jsonl(REQUESTS[1:]))
    codes = [(each.number, each.failure and each.failure.code) for each in found]
    assert codes == [(1, None), (3, code), (4, None)]
