"""Structured output and tool calls, over HTTP."""

import json

import jsonschema
import pytest

from kvgate.engine.text.tools import HERMES
from kvgate.gateway.api.structured import MAX_TOOLS
from kvgate.gateway.fields import MAX_CONSTRAINT_CHARS
from support.server import serving, user
from support.tools import CLOCK, PLACE, WEATHER, closed, named, schema_format, tool

JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("structured")) as server:
        yield server


def chat(server, text="Hi", **fields):
    return server.http.post("/v1/chat/completions", json={"messages": user(text), "max_tokens": 200, **fields})


def outputs(**kind):
    return {"structured_outputs": kind}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (JSON, '{"a": 1}'),
        ({"response_format": schema_format(PLACE)}, '{"city": "東京", "days": 3}'),
        (outputs(json=json.dumps(closed(a={"const": 1}))), '{"a":1}'),
        (outputs(regex="[0-9]{2}-x"), "42-x"),
        (outputs(choice=["yes", "no"]), "no"),
        (outputs(grammar='root ::= "(" root ")" | "x"'), "((x))"),
    ],
)
def test_a_reply_that_fits_is_left_alone_and_one_that_does_not_is_steered(server, fields, text):
    fitting, steered = (chat(server, f"[[{said}]]", **fields).json()["choices"][0] for said in (text, "Well"))
    assert (fitting["message"]["content"], fitting["finish_reason"]) == (text, "stop")
    assert not steered["message"]["content"].startswith("Well")


def test_a_model_that_would_only_talk_makes_the_named_call_within_its_schema(server):
    [choice] = chat(server, tools=[CLOCK, WEATHER], tool_choice=named("weather")).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call["function"]["arguments"]), PLACE)


def test_a_call_is_one_only_if_the_choice_of_tools_allows_it(server):
    call = f"{HERMES.head('clock')}{{}}{HERMES.tail}"
    auto, none = (
        chat(server, f"[[{call}]]", tools=[CLOCK], tool_choice=c).json()["choices"][0] for c in ("auto", "none")
    )
    assert [call["function"] for call in auto["message"]["tool_calls"]] == [{"name": "clock", "arguments": "{}"}]
    assert (none["message"]["content"], none["finish_reason"]) == (call, "stop")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object", "schema": []}}, "response_format.schema"),
        ({"response_format": schema_format([])}, "response_format.json_schema.schema"),
        ({"response_format": schema_format({"not": {}})}, "response_format"),
        (JSON | outputs(regex="a"), "structured_outputs"),
        (outputs(regex="a", choice=["a"]), "structured_outputs"),
        (outputs(structural_tag="{}"), "structured_outputs.structural_tag"),
        (outputs(json="{"), "structured_outputs.json"),
        (outputs(choice=[]), "structured_outputs.choice"),
        (outputs(regex="(a"), "structured_outputs.regex"),
        (outputs(regex="a" * (MAX_CONSTRAINT_CHARS + 1)), "structured_outputs.regex"),
        (outputs(regex="a") | {"tools": [CLOCK]}, "structured_outputs.regex"),
        (JSON | {"stop": "}"}, "stop"),
        (JSON | {"stop_token_ids": [34]}, "stop_token_ids"),
        ({"tools": [CLOCK], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [tool(f"f{number}") for number in range(MAX_TOOLS + 1)]}, "tools"),
        ({"tools": [tool("f", {"not": {}}, strict=True)]}, "tools"),
        ({"tools": [tool("f", {"properties": 1, "required": [{}]})], "tool_choice": "required"}, "tools"),
        ({"tools": [CLOCK], "tool_choice": named("weather")}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": ["auto"]}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_or_a_tool_that_cannot_be_honoured_is_refused_by_name(server, fields, param):
    reply = chat(server, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_stop_string_ends_the_text_beside_constrained_calls_and_cuts_no_call(server):
    arguments = '{"city": "Oslo", "days": 1}'
    call, stop = f"{HERMES.head('weather')}{arguments}{HERMES.tail}", ["Oslo", "Observation:"]
    [forced] = chat(server, f"[[{call}]]", tools=[WEATHER], tool_choice="required", stop=stop).json()["choices"]
    assert forced["message"]["tool_calls"][0]["function"]["arguments"] == arguments
    assert forced["finish_reason"] == "tool_calls"
    reply = chat(server, "[[In Oslo it rains]]", tools=[WEATHER], parallel_tool_calls=False, stop=stop).json()
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("In ", "stop")
    assert reply["usage"]["completion_tokens"] == len("In Oslo")


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "[1, 1]", "uniqueItems"),
        ({"type": "string", "pattern": r"^(?!.*\.\.)[a-z.]+$"}, '"a.b"', '"a..b"', "pattern"),
    ],
)
def test_a_reply_that_breaks_what_no_grammar_can_enforce_is_an_error(server, schema, good, bad, keyword):
    offer = {"tools": [tool("f", closed(v=schema), strict=True)], "response_format": schema_format(closed(v=schema))}
    for form, finish in (('{"v": §}', "stop"), (f'{HERMES.head("f")}{{"v": §}}{HERMES.tail}', "tool_calls")):
        kept, broken = (chat(server, f"[[{form.replace('§', value)}]]", **offer) for value in (good, bad))
        assert kept.json()["choices"][0]["finish_reason"] == finish
        assert (broken.status_code, f"`{keyword}`" in broken.json()["error"]["message"]) == (503, True)


def test_a_keyword_or_a_format_that_means_nothing_here_is_named(server):
    schema = closed(v={"type": "string", "format": "path", "ui": 1})
    reply = chat(server, '[[{"v": "a"}]]', response_format=schema_format(schema))
    assert reply.json()["choices"][0]["message"]["content"] == '{"v": "a"}'
    assert reply.headers["x-kvgate-ignored"] == "response_format.format.path,response_format.ui"


def test_parallel_tool_calls_is_unused_without_tools(server):
    assert chat(server, parallel_tool_calls=0, tools=[], max_tokens=1).status_code == 200


def test_tools_need_a_chat(server):
    assert server.complete(tools=[CLOCK]).json()["error"]["param"] == "tools"


def test_a_schema_that_would_crash_or_hang_the_compiler_is_a_400_and_others_are_served_meanwhile(tmp_path):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(4000)}
    overflows_the_stack = {"$defs": links | {"d4000": {}}, "$ref": "#/$defs/d0"}
    runs_on = {"properties": {f"p{number}": {} for number in range(15000)}}
    with serving(tmp_path) as server:
        for schema in (overflows_the_stack, runs_on):
            call = server.begin(response_format=schema_format(schema), tenant_id="careless")
            assert server.complete(**outputs(choice=["yes"]), tenant_id="other").json()["choices"][0]["text"] == "yes"
            assert (call.response.status, "Make it simpler" in call.json()["error"]["message"]) == (400, True)
        assert server.complete(**outputs(choice=["no"]), tenant_id="careless").json()["choices"][0]["text"] == "no"
