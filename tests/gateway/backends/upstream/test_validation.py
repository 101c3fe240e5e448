"""A finished reply is held to what the caller asked for, whatever the upstream made of it."""

import pytest

from support.llama import llama_server, write_gguf
from support.server import serving, user
from support.tools import CLOCK, PLACE, WEATHER, closed, named, schema_format, tool
from support.upstream import DONE, backend, chunk, event, fronting

EITHER = "^[a-c]{2}$|^[0-9]{2}$"
NEEDS_A = {"type": "object", "required": ["a"]}
NUMBERS = {"type": "array", "items": {"type": "number"}}
STRICT = tool("weather", PLACE, strict=True)
TREE = {"anyOf": [*(closed(op={"const": op}, of={"$ref": "#"}) for op in "abc"), {"type": "integer"}]}
OSLO = '{"city": "Oslo", "days": 1}'


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    with fronting(tmp_path_factory.mktemp("checks")) as (server, upstream):
        yield server, upstream
        assert server.backend()["replicas"][0]["ejections"] == 0


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 200, **fields})


def fault_of(fronted, steps, **fields):
    server, upstream = fronted
    upstream.script.append([*steps, chunk("", "stop"), DONE])
    reply = chat(server, **fields)
    assert reply.status_code in (200, 503), reply.text
    return reply.json().get("error", {}).get("message", "")


def calls(*pairs):
    pieces = [{"index": i, "function": {"name": name, "arguments": text}} for i, (name, text) in enumerate(pairs)]
    return [event({"choices": [{"delta": {"tool_calls": pieces}}]})]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (NEEDS_A, '{"a": null}', "{}"),
        (NUMBERS, " [1e3]\n", "[NaN]"),
        (NUMBERS, "[]", "[1e999]"),
        ({"type": "string", "pattern": EITHER}, '"12"', '"ab|12"'),
        ({"type": "string", "pattern": r"^\p{L}+$"}, r'"\u00e9"', r'"a\n"'),
        ({"type": "string", "pattern": "^(a+)+$"}, '"aa"', f'"{"a" * 80}!"'),  # backtracking would never end
        ({"type": "string", "format": "date"}, '"2024-01-31"', '"soon"'),
        ({"type": "string", "format": "ipv6"}, '"::ffff:1.2.3.4"', '"1.2.3.4"'),
        ({"type": "string", "format": "duration"}, '"PT1.5S"', '"PT"'),
        ({"type": "array", "uniqueItems": True, "not": {"maxItems": 0}}, "[1, 2]", "[1, 1]"),  # no grammar has these
        ({"$ref": "#/$defs/absent"}, "{}", "{"),
        ({"type": "number", "multipleOf": 0.1}, "0.3", "0.35"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"type": "array", "items": [{"type": "string", "nullable": True}], "additionalItems": False}, "[null]", "[1]"),
        ({"patternProperties": {"^x": NUMBERS}, "additionalProperties": False}, '{"x1": []}', '{"y": []}'),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", '"b"'),
        ({"propertyNames": {"type": "integer", "enum": [1, 2]}}, '{"1": 0}', '{"3": 0}'),
        ({"patternProperties": {"^x": NUMBERS}}, '{"y": 1}', '{"x": 1}'),
        (TREE, '{"op": "c", "of": ' * 25 + "0" + "}" * 25, '{"op": "d", "of": 0}'),
        ({"oneOf": [{"type": "string"}, NUMBERS]}, "[1]", "1"),
    ],
)
def test_a_reply_must_fit_its_schema(fronted, schema, good, bad):
    asked = {"response_format": schema_format(schema)}
    assert not fault_of(fronted, [chunk(good[:1]), chunk(good[1:])], **asked)
    assert "does not keep to `response_format`" in fault_of(fronted, [chunk(bad)], **asked)


@pytest.mark.parametrize(
    ("asked", "good", "bad", "param"),
    [
        ({"response_format": {"type": "json_object"}}, [chunk("{}")], [chunk("[]")], "response_format"),
        ({"structured_outputs": {"regex": "a{2}"}}, [chunk("aa")], [chunk("aaa")], "structured_outputs.regex"),
        ({"tools": [STRICT, CLOCK]}, calls(("weather", OSLO), ("clock", "?")), calls(("weather", "{}")), "tools"),
        ({"tools": [CLOCK], "tool_choice": "required"}, calls(("clock", "")), calls(("clock", "{")), "tools"),
        (
            {"tools": [WEATHER, CLOCK], "tool_choice": named("weather")},
            calls(("weather", OSLO)),
            calls(("clock", "{}")),
            "tool_choice",
        ),
        (
            {"tools": [CLOCK], "parallel_tool_calls": False},
            calls(("clock", "{}")),
            calls(("clock", "{}"), ("clock", "{}")),
            "parallel_tool_calls",
        ),
        ({"logprobs": True}, [], [chunk("a")], "logprobs"),
    ],
)
def test_a_reply_must_keep_to_its_other_terms(fronted, asked, good, bad, param):
    assert not fault_of(fronted, good, **asked)
    assert f"does not keep to `{param}`" in fault_of(fronted, bad, **asked)


def test_a_reply_that_a_stop_string_may_have_cut_fails_only_if_it_is_whole_and_wrong(fronted):
    asked = {"response_format": schema_format(NUMBERS), "stop": [","]}
    assert not fault_of(fronted, [chunk("[1")], **asked)
    assert "does not keep to `response_format`" in fault_of(fronted, [chunk("{}")], **asked)
    assert not fault_of(fronted, [chunk("Well")], tools=[CLOCK], tool_choice="required", stop=[","])


def test_a_stream_that_breaks_its_schema_ends_with_an_error_and_never_with_a_finish(fronted):
    server, upstream = fronted
    upstream.script.append([chunk("[NaN]", "stop"), DONE])
    call = server.begin_stream(response_format=schema_format(NUMBERS), request_id="nan")
    *chunks, last = call.events()
    assert [(each["choices"][0]["text"], each["choices"][0]["finish_reason"]) for each in chunks] == [("[NaN]", None)]
    assert "It is not JSON" in last["error"]["message"]
    assert server.record("nan")["finish_reason"] == "error"


def test_each_of_several_choices_is_checked_and_one_cut_at_max_tokens_is_not(fronted):
    server, upstream = fronted
    for second, status in [(chunk("[1", "length"), 200), (chunk("[1", "stop"), 503)]:
        upstream.script.extend([[chunk("[1]", "stop"), DONE], [second, DONE]])
        assert chat(server, n=2, response_format=schema_format(NUMBERS)).status_code == status


def test_a_check_that_would_never_end_is_stopped_and_the_next_is_made(fronted):
    twice = {"type": "array", "items": {"$ref": "#"}}
    asked = {"response_format": schema_format({"anyOf": [twice | {"maxItems": 1}, twice]})}
    assert "takes more than 2 s to check" in fault_of(fronted, [chunk("[" * 60 + "0" + "]" * 60)], **asked)
    assert not fault_of(fronted, [chunk("[[]]")], **asked)


def test_a_models_refusal_reaches_the_official_client_as_one_and_not_as_its_json(fronted):
    server, upstream = fronted
    declines = [event({"choices": [{"delta": {"refusal": word}}]}) for word in ("No", ".")]
    upstream.script.extend([[*declines, chunk("", "stop"), DONE]] * 2)
    asked = {"model": "", "messages": user("Hi"), "response_format": schema_format(PLACE)}
    with server.openai.chat.completions.stream(**asked) as stream:
        replies = [stream.get_final_completion(), server.openai.chat.completions.create(**asked)]
    for message in (reply.choices[0].message for reply in replies):
        assert (message.refusal, message.content or None) == ("No.", None)


def test_what_llama_server_lets_through_a_schema_is_no_success(tmp_path):
    with (
        llama_server(write_gguf(tmp_path / "gguf")) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server,
    ):
        for schema, last in [(NEEDS_A, "}"), ({"type": "string", "pattern": EITHER}, '"')]:
            reply = chat(server, response_format=schema_format(schema), logit_bias={str(ord(last)): 100}, temperature=0)
            assert reply.status_code == 503, reply.text
            assert "does not keep to `response_format`" in reply.json()["error"]["message"]


def test_a_call_may_be_for_either_of_two_tools_of_one_name(fronted):
    tools = [WEATHER, tool("weather", closed(zip={"type": "integer"}))]
    for arguments in (OSLO, '{"zip": 1}'):
        assert not fault_of(fronted, calls(("weather", arguments)), tools=tools, tool_choice="required")
