"""The Messages API through Anthropic's own client, in front of a scripted upstream and on the engine."""

import json
import re
import threading

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from kvgate.engine.text.tools import HERMES
from support.batches import QUICK, ended, results, start
from support.server import CHAT, CONTRACT, user
from support.tools import PLACE, closed
from support.upstream import DIE, DONE, error, event, fronting, usage

WEATHER = {"name": "weather", "description": "The forecast.", "input_schema": PLACE}
OSLO = {"city": "Oslo", "days": 2}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
EVENTS = pydantic.TypeAdapter(RawMessageStreamEvent)
HI = {"model": "chat", "max_tokens": 100, "messages": user("Hi")}


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    classes = {
        "chat": CHAT | {"max_prompt_tokens": 8000, "max_output_tokens": 64_000},
        "small": CHAT | {"max_prompt_tokens": 100},
    }
    quotas = {"slow": {"requests_per_minute": 1}, "poor": {"tokens_per_day": 70}}
    tenants = CONTRACT["tenants"] | {name: {"quotas": each} for name, each in quotas.items()}
    settings = {"traffic_classes": classes, "tenants": tenants, "limits": QUICK | {"keep_alive_s": 0.2}}
    with fronting(tmp_path_factory.mktemp("messages"), **settings) as both:
        yield both


@pytest.fixture
def gateway(fronted):
    return fronted[0]


@pytest.fixture
def upstream(fronted):
    return fronted[1]


@pytest.fixture
def client(gateway):
    return client_of(gateway)


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, http_client=server.http)


def piece(finish_reason=None, **delta):
    return event({"choices": [{"delta": delta, "finish_reason": finish_reason}]})


def call(index, arguments="", name=None, call_id=None, **more):
    head = {"id": call_id or f"call_{index}"} if name else {}
    return piece(tool_calls=[{"index": index, **head, "function": {"name": name, "arguments": arguments}, **more}])


def reply(*pieces, finish="stop"):
    return [*pieces, piece(finish), usage(30, 7, prompt_tokens_details={"cached_tokens": 16}), DONE]


def text(words):
    return {"type": "text", "text": words}


def use(call_id, arguments=OSLO):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": arguments}


def result(call_id, content="Rain", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def post(server, headers=None, path="/v1/messages", **body):
    return server.http.post(path, json=HI | body, headers=headers)


def events_of(response):
    """Checked against the client's types, and against the order that the format demands."""
    assert response.status_code == 200, response.text
    assert response.content.isascii()
    named = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [each["type"] for each in events]
    events = [each for each in events if each["type"] != "ping"]
    if events[-1]["type"] != "error":
        for each in events:
            EVENTS.validate_python(each)
        order = "".join(f"{each['type'].removeprefix('content_block_')}{each.get('index', '')} " for each in events)
        assert re.fullmatch(r"message_start (start(\d+) (delta\2 )+stop\2 )*message_delta message_stop ", order)
        starts = [each["index"] for each in events if each["type"] == "content_block_start"]
        assert starts == list(range(len(starts)))
    return events


def both_ways(gateway, upstream, script, **body):
    """The reply, which must be the same whole as the client's helper builds it from a stream."""
    upstream.script.extend([script] * 3)
    whole = Message.model_validate(post(gateway, **body).json())
    events_of(post(gateway, stream=True, **body))
    with client_of(gateway).messages.stream(**HI | body) as stream:
        built = stream.get_final_message()
    assert summary(built) == summary(whole)
    return whole


def summary(message):
    blocks = [block.model_dump(include={"type", "text", "thinking", "signature", "input"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.to_dict()


def sent(gateway, upstream, **body):
    response = post(gateway, **body)
    assert response.status_code == 200, response.text
    return upstream.requests[-1]


def test_thinking_text_and_calls_come_as_blocks_and_cached_tokens_are_counted_apart(gateway, upstream):
    pieces = piece(reasoning_content="Hm"), piece(reasoning="m."), piece(content="東京"), piece(content="\u2028!")
    script = reply(*pieces, call(0, '{"city": "Oslo", ', "weather"), call(0, '"days": 2}'))
    message = both_ways(gateway, upstream, script, tools=[WEATHER])
    thought, words, called = message.content
    assert (thought.thinking, bool(thought.signature), words.text) == ("Hmm.", True, "東京\u2028!")
    assert (called.id, called.name, called.input, message.stop_reason) == ("call_0", "weather", OSLO, "tool_use")
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens, message.usage.output_tokens) == (
        14,
        16,
        7,
    )


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        (piece("stop"), "end_turn", None),
        (piece("length"), "max_tokens", None),
        (piece("content_filter"), "refusal", None),
        (piece("stop", refusal="No."), "refusal", None),
        (event({"choices": [{"delta": {}, "finish_reason": "stop", "stop_reason": "END"}]}), "stop_sequence", "END"),
    ],
)
def test_the_stop_reason_says_what_ended_the_reply(gateway, upstream, ending, reason, sequence):
    message = both_ways(gateway, upstream, [piece(content="a"), ending, usage(9, 2), DONE], stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence, upstream.requests[-1]["stop"]) == (reason, sequence, ["END"])


@pytest.mark.parametrize("is_eager", [False, True])
def test_calls_whose_pieces_interleave_are_sent_one_after_the_other(gateway, upstream, is_eager):
    pieces = (
        call(0, '{"a"', "weather"),
        call(1, '{"b"', "weather"),
        call(0, ": 1"),
        call(1, ": 2}"),
    )
    script = reply(*pieces, call(0, "}"), call(2, "", "weather"))
    message = both_ways(gateway, upstream, script, tools=[WEATHER | {"eager_input_streaming": is_eager}])
    assert [block.input for block in message.content if block.type == "tool_use"] == [{"a": 1}, {"b": 2}, {}]


def test_an_eager_tool_gets_its_arguments_before_the_call_ends(client, upstream):
    seen = threading.Event()
    upstream.script.append(reply(call(0, '{"city"', "weather"), seen, call(0, ': "Oslo"}')))
    with client.messages.stream(**HI, tools=[WEATHER | {"eager_input_streaming": True}]) as stream:
        first = next(each for each in stream if each.type == "input_json")
        seen.set()
        assert (first.partial_json, stream.get_final_message().content[0].input) == ('{"city"', {"city": "Oslo"})


@pytest.mark.parametrize(
    ("arguments", "finish", "reason"),
    [
        ("{city: Oslo}", "stop", "tool_use"),
        ("[1]", "stop", "tool_use"),
        ('{"days": NaN}', "stop", "tool_use"),
        ('{"city": "Oslo", "da', "length", "max_tokens"),
        ("", "length", "max_tokens"),
    ],
)
def test_broken_arguments_neither_crash_the_client_nor_pass_for_a_call(gateway, upstream, arguments, finish, reason):
    message = both_ways(gateway, upstream, reply(call(0, arguments, "weather"), finish=finish), tools=[WEATHER])
    assert (message.content[0].input, message.stop_reason) == ({"INVALID_JSON": arguments}, reason)


def test_an_id_that_clients_would_reject_is_replaced_and_the_upstream_gets_its_own_back(gateway, client, upstream):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    ids = ["functions.weather:0", "old", "twice", "twice", "signed"]
    calls = [call(at, "{}", "weather", each, **signed if each == "signed" else {}) for at, each in enumerate(ids)]
    upstream.script.append(reply(*calls))
    history = [*user("Hi"), *assistant([use("old")]), *user([result("old")])]
    blocks = client.messages.create(**HI | {"messages": history}, tools=[WEATHER]).content
    given = [block.id for block in blocks]
    assert len({"old", *given}) == 6
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", each) for each in given)
    history += [*assistant([block.to_dict() for block in blocks]), *user([result(each) for each in given])]
    called, *results = sent(gateway, upstream, messages=history)["messages"][3:]
    assert [each["id"] for each in called["tool_calls"]] == [each["tool_call_id"] for each in results] == ids
    assert called["tool_calls"][-1]["extra_content"] == signed["extra_content"]


def test_the_clients_tool_runner_finishes_a_streamed_loop(client, upstream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The forecast."""
        return f"Rain in {city}"

    upstream.script.extend([reply(call(0, '{"city": "Oslo"}', "weather")), reply(piece(content="Wet."))])
    final = client.beta.messages.tool_runner(**HI, tools=[weather], stream=True).until_done()
    assert final.content[0].text == "Wet."
    assert upstream.requests[-1]["messages"][-1] == {
        "role": "tool",
        "content": "Rain in Oslo",
        "tool_call_id": "call_0",
    }


def test_a_history_of_blocks_reaches_the_upstream_as_a_chat(gateway, upstream):
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "D"},
    }
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    history = [
        *user([document, text("Hi")]),
        *user("Well?"),
        *assistant([thought, text("One moment."), use("a"), use("b")]),
        *user([text("Be brief."), result("a", [text("Rain"), text("Wind")]), result("b", "No city", is_error=True)]),
    ]
    system, asked, called, *rest = sent(gateway, upstream, system="Help.", messages=history)["messages"]
    assert [system, asked] == [{"role": "system", "content": "Help."}, *user("Notes\nD\nHi\nWell?")]
    assert (called["content"], called["reasoning"]) == ("One moment.", "Hm.")
    assert [json.loads(each["function"]["arguments"]) for each in called["tool_calls"]] == [OSLO, OSLO]
    assert rest == [
        {"role": "tool", "content": "Rain\nWind", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: No city", "tool_call_id": "b"},
        *user("Be brief."),
    ]


def test_images_reach_the_upstream_from_a_message_and_from_a_tools_result(gateway, upstream):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
    history = [*user([image, text("What?")]), *assistant([use("a")]), *user([result("a", [image])])]
    first, _, *rest = sent(gateway, upstream, messages=history)["messages"]
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    assert first["content"] == [part, text("What?")]
    assert part in rest[-1]["content"]


def test_claude_codes_turns_share_a_prefix_and_have_one_system_message(gateway, upstream):
    history = [*user("Hi"), {"role": "system", "content": "It is Monday."}]
    later = [*history, *assistant([use("a")]), *user([result("a")]), {"role": "system", "content": [text("Hurry.")]}]
    first, second = (
        sent(gateway, upstream, system=[text(f"x-anthropic-billing-header: cch={at};"), text("Help.")], messages=each)
        for at, each in enumerate((history, later))
    )
    assert first["messages"] == [{"role": "system", "content": "Help."}, *user("Hi\nIt is Monday.")]
    assert (second["messages"][:2], second["messages"][-1:]) == (first["messages"], user("Hurry."))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 0.5, "top_k": 3}, {"temperature": 0.5, "top_k": 3}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, {"thinking_token_budget": 50}),
        ({"messages": [*user("Hi"), *assistant("Well,")]}, {"continue_final_message": True}),
        ({"messages": [*user("Hi"), *assistant("")]}, {"messages": user("Hi")}),
        ({"tools": [WEATHER], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
         {"parallel_tool_calls": False, "tool_choice": "auto"}),
    ],
)  # fmt: skip
def test_a_field_reaches_the_upstream_under_a_chats_name(gateway, upstream, fields, expected):
    assert sent(gateway, upstream, **fields).items() >= expected.items()


def test_server_tools_and_unknown_fields_are_left_out_and_named(gateway, upstream):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, WEATHER | {"cache_control": {"type": "ephemeral"}}]
    response = post(gateway, tools=tools, context_management={"edits": []}, messages=user([text("Hi") | {"mood": 1}]))
    assert response.headers["x-kvgate-ignored"] == "tools[0],messages[].content[].mood,context_management"
    assert [tool["function"]["name"] for tool in upstream.requests[-1]["tools"]] == ["weather"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [{"role": "system", "content": "Help."}]}, "messages"),
        ({"messages": user([use("a")])}, "messages[0].content[0]"),
        (
            {"messages": user([{"type": "document", "source": {"type": "base64"}}])},
            "messages[0].content[0].source.type",
        ),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124"}, {"name": "x"}]}, "tools[1].input_schema"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "clock"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ],
)
def test_a_bad_request_names_the_field_as_this_api_has_it(client, fields, name):
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**HI | fields)
    assert refused.value.body["error"]["message"].startswith(f"`{name}` ")
    assert refused.value.request_id == refused.value.response.headers["x-request-id"]


def test_a_server_tools_past_call_is_left_out_and_named(gateway, upstream):
    searched = [use("a") | {"type": "server_tool_use"}, result("a") | {"type": "web_search_tool_result"}, text("Wet.")]
    response = post(gateway, messages=[*user("Hi"), *assistant(searched), *user("Sure?")])
    assert response.headers["x-kvgate-ignored"] == "messages[1].content[0],messages[1].content[1]"
    assert upstream.requests[-1]["messages"][1:2] == assistant("Wet.")


def test_a_batch_job_may_use_this_api(gateway, upstream):
    upstream.script.append(reply(call(0, json.dumps({"big": 10**30}), "weather")))
    line = {"custom_id": "a", "method": "POST", "url": "/v1/messages", "body": HI | {"tools": [WEATHER]}}
    batch = ended(gateway.openai, start(gateway.openai, json.dumps(line).encode(), endpoint="/v1/messages"))
    [answer] = results(gateway.openai, batch.output_file_id)
    assert answer["response"]["body"]["content"][0]["input"] == {"big": 10**30}


def test_max_tokens_is_lowered_to_what_the_prompt_leaves_of_the_window(gateway, client, upstream):
    room = 4096 - client.messages.count_tokens(model="chat", messages=user("Hi")).input_tokens
    response = post(gateway, {"x-request-id": "ceiling"}, max_tokens=32_000)
    assert response.headers["x-kvgate-reduced"] == f"max_tokens=32000->{room}"
    assert upstream.requests[-1]["max_tokens"] == room
    assert gateway.record("ceiling")["max_tokens_is_ceiling"]


@pytest.mark.parametrize(("model", "length", "most"), [("small", 200, 100), ("chat", 5000, 4095)])
def test_a_long_prompt_is_refused_in_the_words_that_make_clients_compact(gateway, model, length, most):
    body = {"model": model, "messages": user("x" * length), "max_tokens": 32_000}
    tokens = post(gateway, path="/v1/messages/count_tokens", **body).json()["input_tokens"]
    response = post(gateway, **body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"prompt is too long: {tokens} tokens > {most} maximum. ")


def test_an_upstreams_own_overflow_makes_clients_compact_too(gateway, upstream):
    upstream.script.append(error(400, "This model's maximum context length is 10 tokens."))
    assert post(gateway).json()["error"]["message"].startswith("prompt is too long")


def test_max_tokens_is_lowered_to_what_is_left_of_the_day_until_the_prompt_no_longer_fits(gateway, upstream):
    poor, prompt = {"x-tenant-id": "poor"}, post(gateway, path="/v1/messages/count_tokens").json()["input_tokens"]
    upstream.script.extend([reply(piece(content="A reply"))] * 2)  # each is billed as 37 tokens
    assert post(gateway, poor).headers["x-kvgate-reduced"] == f"max_tokens=100->{70 - prompt}"
    decided = post(gateway, poor, "/kvgate/decide", max_tokens_is_ceiling=True).json()
    assert (decided["reason"], decided["max_tokens"]) == ("quota_exceeded", 33 - prompt)
    assert post(gateway, poor, "/v1/chat/completions", max_tokens=40).status_code == 429
    assert post(gateway, poor).headers["x-kvgate-reduced"] == f"max_tokens=100->{33 - prompt}"
    spent = post(gateway, poor)
    assert (spent.status_code, spent.json()["error"]["rule"]) == (429, "tenants.poor.quotas.tokens_per_day")


def test_a_spent_quota_says_when_to_retry(gateway):
    _, refused = (post(gateway, {"x-tenant-id": "slow"}) for _ in range(2))
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 0 < int(refused.headers["retry-after"]) <= 60


def test_a_stream_pings_while_it_waits_and_ends_with_an_error_event_if_the_upstream_dies(gateway, upstream):
    pinged = threading.Event()
    upstream.script.append([pinged, piece(content="a"), 0.05, DIE])
    with gateway.http.stream("POST", "/v1/messages", json=HI | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines) == "event: ping"
        pinged.set()
        *_, name, data = filter(None, lines)
    assert (name, json.loads(data.removeprefix("data: "))["error"]["type"]) == ("event: error", "overloaded_error")


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "kind"),
    [
        ("POST", "/v1/messages", {"host": "evil.example"}, 403, "permission_error"),
        ("POST", "/v1/messages", {"origin": "https://evil.example"}, 403, "permission_error"),
        ("POST", "/v1/messages/batches", {}, 404, "not_found_error"),
        ("GET", "/v1/models/nothing", {"anthropic-version": "2023-06-01"}, 404, "not_found_error"),
        ("GET", "/v1/messages", {}, 405, "invalid_request_error"),
        ("POST", "/v1/messages/count_tokens", {"content-encoding": "br"}, 415, "invalid_request_error"),
        ("POST", "/v1/messages/count_tokens", {}, 400, "invalid_request_error"),
    ],
)
def test_the_routers_own_errors_have_anthropics_shape(gateway, method, path, headers, status, kind):
    response = gateway.http.request(method, path, headers=headers)
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (status, "error", kind)


def test_the_client_lists_the_models(gateway, client):
    listed = [ModelInfo.model_validate(model.to_dict()).id for model in client.models.list()]
    assert listed == [model.id for model in gateway.openai.models.list()]
    assert client.models.retrieve("chat").display_name == "chat"


def test_the_engine_calls_a_tool_and_then_answers(server):
    client, written = client_of(server), f"{HERMES.head('weather')}{json.dumps(OSLO)}{HERMES.tail}"
    with client.messages.stream(**HI | {"messages": user(f"[[{written}]]")}, tools=[WEATHER]) as stream:
        [called] = stream.get_final_message().content
    assert called.input == OSLO
    history = [*user("Hi"), *assistant([called]), *user([result(called.id, "[[Wet. END Dry.]]")])]
    answer = client.messages.create(**HI | {"messages": history}, tools=[WEATHER], stop_sequences=[" END"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("Wet.", "stop_sequence", " END")


def test_the_engine_keeps_to_a_forced_tool_and_to_a_format(server):
    client = client_of(server)
    forced = client.messages.create(**HI, tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    assert forced.content[0].input.keys() == OSLO.keys()
    output = {"format": {"type": "json_schema", "schema": closed(a={"const": 1})}}
    assert json.loads(client.messages.create(**HI, output_config=output).content[0].text) == {"a": 1}


def test_overload_is_a_529_that_says_whether_to_retry(server):
    server.occupy(max_tokens=900)
    response = post(server, {"x-deadline-ms": "1"})
    assert (response.status_code, response.json()["error"]["type"]) == (529, "overloaded_error")
    assert {"retry-after", "x-should-retry"} & set(response.headers)


def test_max_tokens_may_be_left_out_as_on_llama_cpp(server):
    reply = server.http.post("/v1/messages", json={"messages": [{"role": "user", "content": "Hi"}]})
    assert (reply.status_code, reply.json()["type"]) == (200, "message")
