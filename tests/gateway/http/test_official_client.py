"""The official Python client's helpers, against a live server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.server import CHAT, serving, user
from support.upstream import DONE, event, fronting


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    cold: bool


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]
OSLO = '{"city": "Oslo", "cold": true}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    classes = {"chat": CHAT | {"max_prompt_tokens": 1800}}
    with serving(tmp_path_factory.mktemp("client"), traffic_classes=classes) as server:
        yield server


def test_parse_gives_an_object_whatever_the_model_would_rather_say(server):
    chat = server.openai.chat.completions
    asked = {"model": "", "messages": user("Say anything."), "response_format": Weather, "n": 2}
    assert [type(choice.message.parsed) for choice in chat.parse(**asked).choices] == [Weather] * 2
    with chat.stream(**asked) as stream:
        assert [type(e.parsed) for e in stream if e.type == "content.done"] == [Weather] * 2
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**asked, max_tokens=3)


def test_a_schema_that_cannot_be_compiled_is_a_400_before_any_stream(server):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string", "pattern": "("}}}
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.chat.completions.create(model="", messages=user("Hi"), response_format=schema, stream=True)
    assert raised.value.param.startswith("response_format")


def test_a_tool_is_called_and_its_result_is_read(server):
    chat, asked = server.openai.chat.completions, {"model": "", "tools": TOOLS}
    [choice] = chat.create(messages=user(f"[[{CALL}]]"), **asked).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) == json.loads(OSLO)
    history = [*user("Weather?"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "[[Cold.]]"}]
    [choice] = chat.create(messages=history, **asked).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "Cold.", None)


def test_streamed_calls_add_up_and_text_before_them_stays_text(server):
    messages = user(f"[[Let me see.\n{CALL}\n{CALL}]]")
    with server.openai.chat.completions.stream(model="", messages=messages, tools=TOOLS) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [json.loads(OSLO)] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "Weather"}}], ids=str)
def test_a_forced_call_fits_the_tools_schema(server, tool_choice):
    asked = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": tool_choice}
    with server.openai.chat.completions.stream(model="", messages=user("Say anything."), **asked) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert type(choice.message.tool_calls[0].function.parsed_arguments) is Weather


def test_with_no_choice_of_tool_a_call_is_only_text(server):
    asked = {"messages": user(f"[[{CALL}]]"), "tools": TOOLS, "tool_choice": "none"}
    [choice] = server.openai.chat.completions.create(model="", **asked).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (CALL, None, "stop")


def test_an_upstreams_calls_arrive_streamed_or_whole(tmp_path):
    def delta(finish_reason=None, **call):
        return event({"choices": [{"delta": {"tool_calls": [{"index": 0, **call}]}, "finish_reason": finish_reason}]})

    head = delta(id="call_1", type="function", function={"name": "weather", "arguments": OSLO[:9]})
    with fronting(tmp_path) as (server, upstream):
        upstream.script += [[head, delta("tool_calls", function={"arguments": OSLO[9:]}), DONE]] * 2
        chat, asked = server.openai.chat.completions, {"model": "", "messages": user("Hi"), "tools": TOOLS}
        with chat.stream(**asked) as stream:
            replies = [stream.get_final_completion(), chat.create(**asked)]
        for [choice] in (reply.choices for reply in replies):
            [call] = choice.message.tool_calls
            assert (call.id, call.function.arguments, choice.finish_reason) == ("call_1", OSLO, "tool_calls")
        assert upstream.requests[0]["tools"] == TOOLS


@pytest.mark.parametrize(
    ("sections", "status"),
    [
        ({"tenants": {"*": {"quotas": {"max_concurrent_requests": 1}}}}, 429),
        ({"traffic_classes": {"chat": CHAT | {"queue_policy": "refuse"}}, "sizes": {"step_sequences": 1}}, 503),
    ],
    ids=["quota", "load"],
)
def test_a_refusal_that_may_pass_is_retried_until_it_does(tmp_path, sections, status):
    with serving(tmp_path, **sections) as server:
        occupant, statuses = server.occupy(max_tokens=3), []

        def make_room(response):
            if response.url.path == "/v1/chat/completions":
                statuses.append(response.status_code)
                if len(statuses) == 1:
                    server.gate.open()
                    occupant.events()

        server.http.event_hooks = {"response": [make_room]}
        chat = server.openai.with_options(max_retries=2).chat.completions
        assert chat.create(model="", messages=user("[[Yes.]]")).choices[0].message.content == "Yes."
        assert statuses == [status, 200]


def test_tokenize_gives_the_tokens_that_a_request_would_be_charged_for(server):
    def tokenize(**fields):
        return server.http.post("/tokenize", json=fields).json()

    assert tokenize(prompt="é" * 20_000) == {"count": 40_000, "max_model_len": 2048, "tokens": [0xC3, 0xA9] * 20_000}
    for fields in ({"messages": user("Hi")}, {"messages": user("Hi"), "tools": TOOLS}):
        used = server.openai.chat.completions.create(model="", max_tokens=1, **fields).usage.prompt_tokens
        assert tokenize(**fields)["count"] == used
    assert b"weather" in bytes(token for token in tokenize(**fields)["tokens"] if token < 256)
    for param, fields in {
        "prompt": {"prompt": ["a", "b"]},
        "add_special_tokens": {"prompt": "a", "add_special_tokens": False},
    }.items():
        assert tokenize(**fields)["error"]["param"] == param
