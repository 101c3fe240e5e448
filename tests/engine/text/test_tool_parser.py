"""Reading calls out of a reply."""

import json

import pytest

from kvgate.engine.text.tool_parser import ToolParser
from kvgate.engine.text.tools import HERMES, LLAMA3, MISTRAL, MISTRAL_LIST, QWEN3_CODER, SMOLLM2, Tools, whole_calls
from support.tools import CLOCK, WEATHER, closed, tool

AUTO, FORCED = Tools((WEATHER, CLOCK)), Tools((WEATHER, CLOCK), "required")
ARGUMENTS = json.dumps({"city": '東京 } \\" </tool_call>', "more": {"a": [1.5, None]}}, ensure_ascii=False)
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
ASKED, CLOCKED = ("weather", ARGUMENTS), ("clock", "{}")
LISTED = f'[{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "clock", "arguments": {{}}}}]'
NAMED = f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{{}}"


def xml_call(name, **texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


XML, IN_OSLO = xml_call("weather", city="Oslo", days=2), ("weather", '{"city": "Oslo", "days": 2}')


def read(style, tools, pieces, stop=()):
    stream = ToolParser(style, tools, stop)
    parts = [*map(stream.push, pieces), stream.flush()]
    deltas = [delta for _, some in parts for delta in some]
    calls = whole_calls(deltas)
    assert [(delta.position, delta.id) for delta in deltas if delta.id or delta.name] == [
        (position, call["id"]) for position, call in enumerate(calls)
    ]
    assert len({call["id"] for call in calls}) == stream.calls
    return "".join(text for text, _ in parts), [tuple(call["function"].values()) for call in calls]


def read_at_every_split(style, tools, text, stop=()):
    whole = read(style, tools, [text], stop)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert read(style, tools, pieces, stop) == whole
    return whole


@pytest.mark.parametrize(
    ("style", "tools", "text", "content", "calls"),
    [
        (HERMES, AUTO, CALL, "", [ASKED]),
        (HERMES, AUTO, f"I will look.\n\n{CALL}\n{CALL}\n", "I will look.", [ASKED, ASKED]),
        (HERMES, AUTO, f"a <{CALL} b", "a < b", [ASKED]),
        (HERMES, AUTO, '<tool_call>{"arguments":"{\\"a\\":1}","name":"clock"}', "", [("clock", '{"a": 1}')]),
        (HERMES, AUTO, '<tool_call>{"name":"clock"}</tool_call>', "", [("clock", "{}")]),
        (HERMES, AUTO, f'<tool_call>{{"name":\n{CALL}', '<tool_call>{"name":', [ASKED]),
        (HERMES, FORCED, f"{CALL}\n{CALL}", "", [ASKED, ASKED]),
        (HERMES, FORCED, CALL[: CALL.index("京")], "", [("weather", '{"city": "東')]),
        (HERMES, FORCED, f"{CALL}\n{CALL[:25]}", "", [ASKED]),
        (LLAMA3, AUTO, f" {LLAMA_CALL}; {LLAMA_CALL}", "", [ASKED, ASKED]),
        (LLAMA3, AUTO, '{"type": "function", "name": "clock", "parameters": {}}', "", [("clock", "{}")]),
        (LLAMA3, FORCED, LLAMA_CALL, "", [ASKED]),
        (SMOLLM2, AUTO, f"<tool_call>{LISTED}</tool_call>", "", [ASKED, CLOCKED]),
        (SMOLLM2, AUTO, '<tool_call>[\n{"name": "clock", "arguments": {}},\n]', "", [CLOCKED]),
        (SMOLLM2, AUTO, "No need. <tool_call>[]</tool_call>", "No need.", []),
        (SMOLLM2, FORCED, f"<tool_call>{LISTED}</tool_call>", "", [ASKED, CLOCKED]),
        (MISTRAL_LIST, AUTO, '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "a1b2c3d4e"}]', "", [CLOCKED]),
        (MISTRAL_LIST, FORCED, f"[TOOL_CALLS] {LISTED}", "", [ASKED, CLOCKED]),
        (MISTRAL, AUTO, f"See [1].{NAMED}", "See [1].", [ASKED, CLOCKED]),
        (MISTRAL, AUTO, "[TOOL_CALLS]clock{}", "", [CLOCKED]),
        (MISTRAL, FORCED, NAMED, "", [ASKED, CLOCKED]),
        (QWEN3_CODER, AUTO, f"I will look.\n\n{XML}\n{xml_call('clock')}", "I will look.", [IN_OSLO, CLOCKED]),
        (QWEN3_CODER, AUTO, XML.replace("\n", ""), "", [IN_OSLO]),
        (QWEN3_CODER, FORCED, f"{XML}\n{xml_call('clock')}", "", [IN_OSLO, CLOCKED]),
        (QWEN3_CODER, FORCED, XML[: XML.index("lo\n")], "", [("weather", '{"city": "Os')]),
    ],
)
def test_calls_and_content_are_the_same_at_every_split(style, tools, text, content, calls):
    assert read_at_every_split(style, tools, text) == (content, calls)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        (HERMES, " plain < text <tool_cal \n"),
        (HERMES, CALL.replace("weather", "unknown")),
        (HERMES, CALL[:60]),
        (HERMES, CALL.replace("1.5", "1e999")),
        (HERMES, CALL.replace("東", "\\ud800")),
        (HERMES, CALL.replace("}\n</", "} and </")),
        (HERMES, "<tool_call>weather(city='Oslo')</tool_call>"),
        (HERMES, '<tool_call>{"name": "clock", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["clock"]}</tool_call>'),
        (HERMES, LLAMA_CALL),
        (SMOLLM2, f"<tool_call>{LISTED.replace('clock', 'unknown')}</tool_call>"),
        (MISTRAL_LIST, f"[TOOL_CALLS]{LISTED[:-1]}"),
        (MISTRAL, "[TOOL_CALLS]unknown[ARGS]{}"),
        (MISTRAL, "[TOOL_CALLS]clock[ARGS]"),
        (QWEN3_CODER, XML[:60]),
        (QWEN3_CODER, xml_call("unknown")),
        (LLAMA3, '{"name": "clock"}'),
        (LLAMA3, f"Like this: {LLAMA_CALL}"),
    ],
)
def test_what_is_no_whole_call_of_a_tool_stays_text(style, text):
    assert read_at_every_split(style, AUTO, text) == (text, [])


def test_text_and_a_forced_calls_arguments_are_not_held_back():
    assert ToolParser(HERMES, AUTO).push("Hello there <tool") == ("Hello there", [])
    stream = ToolParser(HERMES, FORCED)
    [first] = stream.push(CALL[: CALL.index("京")])[1]
    [second] = stream.push("京")[1]
    assert first.as_json()["function"] == {"name": "weather", "arguments": '{"city": "東'}
    assert second.as_json() == {"index": 0, "function": {"arguments": "京"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  a "<b>"\n', '  a "<b>"\n'),
        ({"type": "string"}, "null", "null"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "three", "three"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/properties/v"}, "1", 1),
        ({"type": [{}], "anyOf": 1, "enum": 2}, "a", "a"),
    ],
)
def test_an_xml_parameter_takes_its_type_from_the_schema(schema, text, value):
    tools = Tools((tool("f", closed(v=schema) | {"$defs": {"digit": {"enum": ["1", "2"]}}}),))
    assert read(QWEN3_CODER, tools, xml_call("f", v=text)) == ("", [("f", json.dumps({"v": value}))])


@pytest.mark.parametrize("tools", [AUTO, Tools((WEATHER, CLOCK), parallel=False)], ids=["free", "constrained"])
def test_a_stop_string_ends_the_content_and_never_a_call(tools):
    stop = ["東京", "}", "Seen:"]
    assert read_at_every_split(HERMES, tools, f"See{CALL}n: a Seen: {CALL}", stop) == ("Seen: a ", [ASKED])
    assert read_at_every_split(HERMES, tools, "Seen", stop) == ("Seen", [])
