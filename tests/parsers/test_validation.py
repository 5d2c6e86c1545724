import http.server
import threading

import pytest

from tests.parsers.support import TOOLS, tool, written
from tokentape.parsers import GrammarError, build_grammar, parse_message, schema_faults


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("get_weather", "{}", "'city' is a required property"),
        ("get_weather", '{"city": "a", "city": "b"}', "the key 'city' is repeated"),
        ("save", '{"ratio": 1e999}', "not a finite number"),
        ("save", '{"ratio": NaN}', "not a finite number"),
        ("save", '{"items": ' + "[" * 100_000, "not valid JSON"),
        ("ping", "[]", "not a JSON object"),
        ("pong", "{}", "no tool is named 'pong'"),
        ("get_weather", '{"city": ["' + "x" * 9000 + '"]}', "is not of type 'string'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_briefly(name, arguments, fault):
    (found,) = schema_faults(TOOLS, name, arguments)
    assert fault in found and len(found) < 320


def test_a_valid_call_has_no_faults():
    assert schema_faults([{"type": "function", "function": {"name": "f"}}], "f", '{"a": 1}') == []
    nullable = tool("f", v={"type": "string", "nullable": True})
    assert schema_faults([nullable], "f", '{"v": null}') == []


@pytest.mark.parametrize(
    "schema", [{"type": "text"}, {"pattern": "("}, {"$ref": "#/properties/v"}, {"anyOf": 3}]
)
def test_a_bad_schema_is_a_fault_and_no_exception(schema):
    (fault,) = schema_faults([tool("f", v=schema)], "f", '{"v": "x"}')
    assert "the tool's schema cannot be applied" in fault


SLOW, STALLER = "^(a+)+$", "a" * 80 + "!"


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_careless_pattern_cannot_stall_the_check(dialect):
    tools = [tool("f", v={"pattern": SLOW} | dialect, w={"pattern": "^(?!b)(a+)+$"})]
    assert schema_faults(tools, "f", f'{{"v": "aa", "w": "{STALLER}"}}') == []
    assert "does not match" in schema_faults(tools, "f", f'{{"v": "{STALLER}"}}')[0]


def test_nor_can_a_pattern_for_keys():
    keyed = {"patternProperties": {SLOW: {"type": "integer"}}, "additionalProperties": False}
    tools = [tool("f", v=keyed)]
    assert schema_faults(tools, "f", '{"v": {"aa": 1}}') == []
    assert "is not of type" in schema_faults(tools, "f", '{"v": {"aa": "1"}}')[0]
    assert STALLER in schema_faults(tools, "f", f'{{"v": {{"{STALLER}": 1}}}}')[0]


def test_nor_can_references_that_multiply():
    levels = {f"n{i}": {"allOf": [{"$ref": f"#/properties/n{i + 1}"}] * 2} for i in range(40)}
    (fault,) = schema_faults([tool("f", n40="integer", **levels)], "f", '{"n0": 1}')
    assert "too many references" in fault


def test_a_remote_reference_is_never_fetched():
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tools = [tool("f", strict=True, v={"$ref": f"http://127.0.0.1:{server.server_port}/v"})]
        faults = schema_faults(tools, "f", '{"v": 1}')
        with pytest.raises(GrammarError):
            build_grammar("hermes", tools=tools, special_tokens={})
        server.shutdown()
    assert faults and not fetched


def test_a_pattern_that_cannot_be_checked_is_reported_and_faults_nothing():
    keyed = {"patternProperties": {"^(?!s)": {"type": "integer"}}}
    tools = [tool("f", v={"pattern": "^(?!b)"}, w=keyed, x={"pattern": "^a"})]
    text = written("hermes", ("f", {"v": "b", "w": {"s": "text"}}))
    (call,) = parse_message("hermes", [text], tools=tools).calls
    assert (call.faults, call.unchecked) == ((), ("^(?!b)", "^(?!s)"))
