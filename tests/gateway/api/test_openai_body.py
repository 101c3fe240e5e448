import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionMessage
from openai.types.chat import completion_create_params as chat_create_params

from kvgate.engine.scheduling.job import Sampling
from kvgate.gateway.api.conversation import MAX_MESSAGES
from kvgate.gateway.api.openai import refusal_response
from kvgate.gateway.api.openai_body import (
    ChatBody,
    CompletionBody,
    parse_description,
    parse_generation,
)
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.bounded_json import MAX_DEPTH, MAX_PROMPT_IDS, MAX_VALUES
from kvgate.gateway.extensions import FEATURES, check_for_engine
from kvgate.gateway.fields import check_request_id, known_fields
from kvgate.gateway.generation import MAX_PROMPT_BYTES, Chat
from kvgate.policies.contract.model import Priority, UpstreamKind
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import AdmissionParams
from support.damage import examples

PRIVATE = "a private prompt"
HELLO = [{"role": "user", "content": PRIVATE}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": PRIVATE}]}]


def chat(headers=None, **fields):
    return parse_generation(json.dumps({"messages": HELLO, **fields}).encode(), headers or {}, "messages")


def completion(**fields):
    return parse_generation(json.dumps({"prompt": PRIVATE, **fields}).encode(), {}, "prompt")


def describe(headers=None, **fields):
    return parse_description(json.dumps(fields).encode(), headers or {})


def refusal(parse, *args, **fields):
    with pytest.raises(RefusedError) as raised:
        parse(*args, **fields)
    ruling = raised.value.ruling
    assert ruling.reason is Reason.INVALID_REQUEST
    assert PRIVATE.encode() not in ruling.message.encode()
    assert ruling.param is None or ruling.param.encode() in ruling.message.encode()
    return ruling


def nested(depth):
    return [nested(depth - 1)] if depth else []


def test_a_bare_request_gets_openais_defaults_and_a_seed_of_its_own():
    request = chat()
    assert (request.params, request.prompts, request.stop) == (
        AdmissionParams(),
        (Chat(tuple(HELLO), may_repeat_prefill=True),),
        (),
    )
    assert request.sampling == Sampling(temperature=1.0, top_p=1.0, top_k=0, seed=request.sampling.seed)
    assert not any((request.stream, request.include_usage, request.ignore_eos))
    assert request.sampling.seed != chat().sampling.seed


def test_stated_values_arrive():
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = chat(temperature=0, top_p=0.5, top_k=7.0, seed=0, stop="\n", stream=True, stream_options=options)
    assert request.sampling == Sampling(0.0, 0.5, 7, 0)
    assert (request.stop, request.stream, request.include_usage, request.continuous_usage) == (("\n",), *[True] * 3)
    shaping = {"min_p": 0.1, "presence_penalty": -1, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    shaping["temperature"] = 0.7
    assert chat(seed=0, logit_bias={"7": -100}, **shaping).sampling == Sampling(logit_bias=((7, -100),), **shaping)
    assert chat(top_k=-1).sampling.top_k == 0
    assert chat(top_p=0).sampling.top_k == 1


def test_of_two_output_caps_the_lower_holds():
    assert chat(max_tokens=5, max_completion_tokens=9).params.max_tokens == 5
    assert chat(max_tokens=9, max_completion_tokens=5).params.max_tokens == 5


def test_a_header_beats_its_body_field_unless_it_is_blank():
    body = {"model": "m", "task_type": "a", "priority": "low", "deadline_ms": 10, "request_id": "body"}
    headers = {"x-traffic-class": "b", "x-priority": "High", "x-deadline-ms": "250.5", "x-request-id": "header"}
    request = chat(headers, **body)
    assert (request.params, request.request_id) == (AdmissionParams("m", "b", Priority.HIGH, None, 250.5), "header")
    request = chat(dict.fromkeys(headers, ""), **body)
    assert (request.params, request.request_id) == (AdmissionParams("m", "a", Priority.LOW, None, 10), "body")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X-Priority", "urgent"),
        ("X-Traffic-Class", "c" * 300),
        ("X-Request-Id", "é"),
        *(("X-Deadline-Ms", value) for value in ("nan", "inf", "-1", "0", "5s", "9" * 5000, "1_0", "\udcff")),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_header_is_named(name, value):
    assert refusal(chat, {name.lower(): value}).param == name


def test_a_request_id_is_safe_in_a_header():
    assert check_request_id("req 1/a") == "req 1/a"
    for label in ("", "a\r\nSet-Cookie: x", "a\n", " a", "a\0", "日本", "a" * 129):
        assert refusal(check_request_id, label).param == "X-Request-Id"


def test_every_field_of_the_openai_client_is_known_and_null_is_absent():
    for parse, params in ((chat, chat_create_params), (completion, completion_create_params)):
        names = set(params.CompletionCreateParamsBase.__annotations__) - {"messages", "prompt"}
        assert parse(**dict.fromkeys(names)).params == AdmissionParams()
        assert names - known_fields(ChatBody if parse is chat else CompletionBody) <= HOSTED_EXTENSIONS


HOSTED_EXTENSIONS = {"prediction", *DIALECTS[UpstreamKind.OPENAI].extensions, *DIALECTS[UpstreamKind.OPENAI].uncarried}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
CLIENT_DEFAULTS = {
    "langchain chat": (chat, {"stream": False, "n": 1, "temperature": 0.7, "max_completion_tokens": 9}),
    "langchain completions": (
        completion,
        {"prompt": [PRIVATE], "top_p": 1, "n": 1, "best_of": 1, "frequency_penalty": 0, "presence_penalty": 0}
        | {"logit_bias": {}, "logprobs": None, "seed": None, "max_tokens": 9},
    ),
    "litellm": (chat, {**STREAMED, "max_tokens": 9, "user": "u", "metadata": {"a": "b"}, "tools": [], "store": False}),
    "guidellm": (
        chat,
        {"messages": PARTS, "stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        | {"max_completion_tokens": 9, "max_tokens": 9, "stop": None, "ignore_eos": True},
    ),
    "vllm bench chat": (chat, {**STREAMED, "messages": PARTS, "temperature": 0.0, "max_completion_tokens": 9}),
    "vllm bench": (completion, {**STREAMED, "repetition_penalty": 1.0, "logprobs": None, "max_tokens": 9}),
}


@pytest.mark.parametrize(("parse", "fields"), CLIENT_DEFAULTS.values(), ids=CLIENT_DEFAULTS)
def test_what_clients_send_by_default_passes(parse, fields):
    request = parse(model="m", **fields)
    assert request.params == AdmissionParams(model="m", max_tokens=9)
    assert request.prompts[0] in (PRIVATE, Chat(tuple(HELLO), may_repeat_prefill=not request.stream))


UNSUPPORTED = [
    *[("best_of", 2), ("best_of", True), ("echo", True), ("suffix", "end"), ("prompt_logprobs", 0)],
    *[("functions", [{"name": "f"}]), ("modalities", ["audio"]), ("use_beam_search", True)],
]
OUT_OF_BOUNDS = [
    *[("n", value) for value in (0, 129, 10**400, True, 1.5)],
    *[("logprobs", 0), ("top_logprobs", 21), ("top_logprobs", 1), ("min_p", 1.1), ("min_p", -0.1)],
    *[("presence_penalty", 2.1), ("frequency_penalty", -2.1), ("repetition_penalty", 0), ("repetition_penalty", 1e-40)],
    ("repetition_penalty", 100.1),
    *[("logit_bias", value) for value in ([], {"a": 1}, {"-1": 1}, {"01": 1}, {"1": 101}, {"1": None}, {"1": True})],
    *[("logit_bias", {"9" * 5000: 1}), ("logit_bias", dict.fromkeys(range(1025), 1))],
    *[("stop_token_ids", value) for value in (1, [-1], [2**31], [1.0], ["1"], [1] * 257)],
    *[("max_tokens", value) for value in (0, -2, 2**31, 10**400, 1.5, "5", True)],
    *[("temperature", value) for value in (-0.1, 100.1, 10**400, "1", float("nan"), float("inf"))],
    *[("stop", value) for value in (["a"] * 17, "a" * 257, [1], {"a": 1}, [None])],
    *[("seed", 2**64), ("seed", -(2**63) - 1), ("top_k", -2), ("top_k", 2**31), ("top_p", 1.01), ("stream", "true")],
    *[("model", "m" * 257), ("tenant_id", 7), ("priority", "urgent"), ("deadline_ms", 0), ("request_id", "a\nb")],
    *[("cache_salt", "s" * 1025), ("stream_options", []), ("prompt", "on the wrong route")],
    *[("metadata", value) for value in (nested(MAX_DEPTH), {"a": [float("nan")]}, {"\ud800": 1}, ["\udfff"])],
]


def test_a_feature_that_engines_lack_is_refused_by_name_unless_it_asks_for_nothing():
    for name, value in UNSUPPORTED:
        ruling = refusal(check_for_engine, chat(**{name: value}))
        assert (ruling.param, "not supported" in ruling.message) == (name, True)
    assert chat(**{name: ok[0] for name, ok in FEATURES.items() if ok}).extensions == {}


@pytest.mark.parametrize(("name", "value"), OUT_OF_BOUNDS, ids=lambda value: ascii(value)[:20])
def test_a_value_out_of_bounds_is_refused_by_name(name, value):
    assert refusal(chat, **{name: value}).param == name


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 0}, "`n` must be a whole number from 1 to 128."),
        ({"top_p": "1"}, "`top_p` must be a number from 0 to 1."),
        ({"stream_options": {"include_usage": 1}}, "`stream_options.include_usage` must be true or false."),
        (
            {"tool_choice": "` - at `$.n`"},
            "`tool_choice` must be `auto`, `required`, `none` or an object that names a function.",
        ),
        ({"response_format": 1}, "`response_format` must be an object."),
        ({"tools": [{"type": "function"}]}, "`tools[0].function.name` is required."),
    ],
)
def test_a_refusal_states_the_whole_range_and_quotes_no_value(fields, message):
    assert refusal(chat, **fields).message == message


def test_a_null_is_absent_even_in_an_unknown_field():
    assert chat(zebra=None, messages=[HELLO[0] | {"name": None, "zebra": None}]).prompts == chat().prompts


def test_a_tool_keeps_the_callers_order_of_keys():
    function = {"parameters": {"b": None, "a": 1.0}, "strict": None, "name": "f"}
    [tool] = chat(tools=[{"function": function, "type": "function"}]).tools.definitions
    assert json.dumps(tool["function"]) == '{"parameters": {"b": null, "a": 1.0}, "name": "f"}'


def test_unknown_fields_are_set_aside_and_each_place_is_named_once():
    request = chat(max_tokns=5, stream_options={"includeUsage": True}, messages=[HELLO[0] | {"mood": "glad"}] * 3)
    assert request.extensions == {"max_tokns": 5}
    assert set(request.ignored) == {"stream_options.includeUsage", "messages[].mood"}
    assert request.prompts == (Chat(tuple(HELLO * 3), may_repeat_prefill=True),)


def test_what_a_template_is_told_arrives_without_the_names_that_would_replace_the_prompt():
    variables = {"enable_thinking": False, "chat_template": "{{ 1 }}", "messages": [], "eos_token": "x"}
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    fields = {"reasoning_effort": "high", "thinking_token_budget": 9, "continue_final_message": True, "min_tokens": 3}
    request = chat(messages=begun, chat_template_kwargs=variables, **fields)
    told = {"reasoning_effort": "high", "thinking_budget": 9, "template_variables": {"enable_thinking": False}}
    assert (request.prompts, request.min_tokens) == (
        (Chat(tuple(begun), is_prefilled=True, may_repeat_prefill=True, **told),),
        3,
    )
    assert request.ignored == tuple(f"chat_template_kwargs.{name}" for name in list(variables)[1:])
    assert refusal(chat, messages=begun, add_generation_prompt=True, **fields).param == "continue_final_message"
    assert refusal(chat, min_tokens=3, max_tokens=2).param == "min_tokens"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "' + PRIVATE.encode(), "line 1, column 12"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid UTF-8"),
        (b'{"prompt": "\xed\xa0\x80"}', "surrogate"),
        (b'{"prompt": "a", "top_p": 1e999}', "not finite"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "too many digits"),
        (b"[" * 100_000, "nested more than"),
        (b'{"metadata": [' + b"[]," * MAX_VALUES + b"[]]}", "values"),
        (b'{"prompt": [' + b"1," * MAX_PROMPT_IDS + b"1]}", "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_says_what_is_wrong(body, complaint):
    assert complaint in refusal(parse_generation, body, {}, "prompt").message


def test_a_body_is_utf_8_with_or_without_a_byte_order_mark():
    body = '{"prompt": "é"}'
    assert parse_generation(body.encode("utf-8-sig"), {}, "prompt").prompts == ("é",)
    assert "not valid UTF-8" in refusal(parse_generation, body.encode("utf-16"), {}, "prompt").message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("item", ["[]", "{}", '""', "0"])
def test_a_crowded_body_is_refused_before_it_is_parsed(item, encoding):
    never_closed = '{"user": "\\\\", "metadata": [' + f"{item}," * (MAX_VALUES + MAX_PROMPT_IDS + 1)
    assert "too many values" in refusal(parse_generation, never_closed.encode(encoding), {}, "prompt").message


def test_json_inside_a_prompt_is_only_text():
    prompt = '\\"[{,' * (MAX_VALUES + 2)
    assert completion(prompt=prompt).prompts == (prompt,)


def test_the_longest_list_of_token_ids_is_read():
    request = completion(prompt=[7] * MAX_PROMPT_IDS, temperature=0.5)
    assert (*request.prompts, request.sampling.temperature) == ((7,) * MAX_PROMPT_IDS, 0.5)


def test_the_arguments_of_all_tool_calls_share_one_allowance_of_values():
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"rows": [[]] * (MAX_VALUES // 2)})}}
    assert chat(messages=[{"role": "assistant", "tool_calls": [call]}])
    assert "tool calls" in refusal(chat, messages=[{"role": "assistant", "tool_calls": [call] * 3}]).message


def test_a_prompt_is_a_text_or_a_list_of_ids_or_several_of_one_kind():
    assert [completion(prompt=p).prompts[0] for p in ("a", ["a"], [1, 2], [[1, 2]])] == ["a", "a", (1, 2), (1, 2)]
    assert [completion(prompt=p).prompts for p in (["a", "b"], [[1], [2, 3]])] == [("a", "b"), ((1,), (2, 3))]
    for prompt in (None, [], [[]], ["a", [1]], [[1], []], [1, "a"], [True], [1.0], [-1], [2**31], 5, [[[1]]]):
        assert refusal(completion, prompt=prompt).param == "prompt"
    assert refusal(completion, prompt=[["a"], ["b"]]).param == "prompt"


def test_the_prompts_of_a_list_share_the_limits_of_one_request():
    assert completion(prompt=["a"] * 64, n=2).params.n == 2
    assert refusal(completion, prompt=["a"] * 65, n=2).param == "n"
    for prompt in (["a"] * 129, ["a" * MAX_PROMPT_BYTES, "a"], [[1] * MAX_PROMPT_IDS, [1]]):
        assert refusal(completion, prompt=prompt).param == "prompt"


def test_each_route_asks_for_logprobs_in_its_own_way():
    asked = [chat(logprobs=True), chat(logprobs=True, top_logprobs=3), completion(logprobs=0), completion(logprobs=3)]
    assert [request.sampling.logprobs for request in asked] == [0, 3, 0, 3]
    assert (
        chat(logprobs=False, top_logprobs=0).sampling.logprobs is completion(logprobs=False).sampling.logprobs is None
    )
    for name, value in (("logprobs", True), ("logprobs", 21), ("top_logprobs", 2)):
        assert refusal(completion, **{name: value}).param == name


def test_more_text_than_is_safe_to_tokenize_is_refused():
    half = "é" * (MAX_PROMPT_BYTES // 4)
    assert completion(prompt=half * 2).prompts == (half * 2,)
    assert refusal(completion, prompt=half * 2 + "a").param == "prompt"
    calls = [{"id": "c", "function": {"name": "f", "arguments": half}}]
    assert refusal(chat, messages=[{"role": "assistant", "content": half, "tool_calls": calls}]).param == "messages"


def test_a_history_is_put_in_the_shape_that_templates_expect():
    def call(arguments):
        return {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}

    written = [call('{"city": "Oslo"}'), call('{"cut'), call('{"a": "\\ud800"}')]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        ChatCompletionMessage(role="assistant", tool_calls=written, annotations=[]).model_dump(),
        {"role": "tool", "tool_call_id": "c", "content": "cold"},
        {"role": "assistant", "content": "Cold.", "tool_calls": []},
    ]
    assert chat(messages=messages).prompts[0].messages == (
        {"role": "system", "content": "a\nb", "parts": messages[0]["content"], "is_developer": True},
        {"role": "assistant", "content": "", "tool_calls": [call({"city": "Oslo"}), *written[1:]]},
        messages[2],
        {"role": "assistant", "content": "Cold."},
    )


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        *((messages, "messages") for messages in (None, [], PRIVATE, HELLO * (MAX_MESSAGES + 1))),
        ([{"role": "user", "content": PRIVATE + "\ud800"}], "messages"),
        ([*HELLO, PRIVATE], "messages[1]"),
        ([{"role": PRIVATE, "content": ""}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "contents": ""}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_embeds"}]}], "messages[0].content[0].type"),
        ([{"role": "assistant", "tool_calls": [{"id": "c"}]}], "messages[0].tool_calls[0].function.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_message_is_named_by_its_path(messages, param):
    assert refusal(chat, messages=messages).param == param


def test_a_description_states_a_count_or_carries_a_prompt():
    described = describe({"x-priority": "low"}, tenant_id="acme", task_type="x", prompt_tokens=18400, stream=True)
    assert (described.stated_tokens, described.tenant_id) == (18400, "acme")
    assert described.params == AdmissionParams(traffic_class="x", priority=Priority.LOW)
    assert describe(messages=HELLO).prompts == (Chat(tuple(HELLO), may_repeat_prefill=True),)
    assert describe(prompt=[1]).prompts == ((1,),)
    for fields in ({}, {"prompt_tokens": 0}, {"prompt_tokens": 5, "prompt": "a"}):
        assert refusal(describe, **fields).param == "prompt_tokens"
    assert chat(prompt_tokens=5).stated_tokens is None


VALID = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "n"},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "a"},
    ],
    "stream_options": {"include_usage": True},
    "stop": ["a"],
    "stop_token_ids": [1],
    "logit_bias": {"1": 1},
    "logprobs": True,
    **dict.fromkeys(["top_logprobs", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"], 1),
    **dict.fromkeys(["max_tokens", "temperature", "top_p", "top_k", "seed", "n", "deadline_ms"], 1),
    **dict.fromkeys(["model", "priority", "request_id", "tenant_id", "task_type", "cache_salt"], "low"),
}
ODD_TEXT = st.sampled_from(["", "a", "\ud800", "\r\n", "text", "🙂", "[1]", '{"a": NaN}'])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ODD_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ODD_TEXT, inner, max_size=2),
    max_leaves=3,
)


def with_each_value_replaced(value, other):
    yield other
    if isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: changed} for changed in with_each_value_replaced(item, other))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], changed, *value[i + 1 :]] for changed in with_each_value_replaced(item, other))


@examples(100)
@given(JSON)
def test_any_value_in_any_place_is_a_sound_request_or_a_400(value):
    for body in with_each_value_replaced(VALID, value):
        try:
            request = parse_generation(json.dumps(body).encode(), {}, "messages")
        except RefusedError as error:
            reply = refusal_response(error.ruling)
            assert reply.status_code == 400
            assert json.dumps(json.loads(reply.body), ensure_ascii=False).encode()
        else:
            assert 0 <= request.sampling.temperature <= 2
            assert 0 < request.sampling.top_p <= 1
            texts = [
                request.prompts[0].messages,
                request.stop,
                request.tenant_id,
                request.cache_salt,
                request.params.model,
            ]
            assert json.dumps(texts, ensure_ascii=False, allow_nan=False).encode()
