"""Which of a request's fields reach each kind of upstream, and how the caller learns of those that do not."""

import json

import pytest

from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.policies.contract.guarded_fields import GUARDED_FIELDS
from support.server import CHAT, serving, user
from support.tokenizer import write_tokenizer
from support.tools import CLOCK, PLACE, schema_format
from support.upstream import backend, error, event, fronting, honest, upstreams

KINDS = ("vllm", "sglang", "llama.cpp", "kvgate", "openai")
FORWARDED = ["my_own", "min_p", "chat_template_kwargs", "extra_body", "guided_regex"]
ALWAYS_SENT = {"path", "headers", "model", "stream", "stream_options", "messages", "prompt", "priority", "cache_salt"}
BEGUN = [*user("Hi"), {"role": "assistant", "content": "Well"}]
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
VARIABLES = {"chat_template_kwargs": {"enable_thinking": False, "tone": {"of": ["dry"]}}}
BUDGET = {"reasoning_budget_tokens": 7}
GBNF = 'root ::= "a"'


def ask(server, **fields):
    if "prompt" in fields:
        return server.http.post("/v1/completions", json={"max_tokens": 5, **fields})
    return server.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 5, **fields})


def ignored(reply):
    assert reply.status_code == 200, reply.text
    return set(filter(None, reply.headers.get("x-kvgate-ignored", "").split(",")))


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    model = str(write_tokenizer(tmp_path_factory.mktemp("model")))
    with upstreams(1) as [upstream]:
        backends = {kind.replace(".", ""): backend(upstream, kind=kind, tokenizer=model) for kind in KINDS}
        backends["told"] = backend(upstream, kind="openai", tokenizer=model, forward_fields=FORWARDED)
        backends["engine"] = {"engine": {"model": model}}
        classes = {"chat": CHAT | {"max_prompt_tokens": 2000, "max_output_tokens": 6}}
        classes["spills"] = CHAT | {"backend": "vllm", "queue_policy": "route", "route_to": ["engine"]}
        with serving(tmp_path_factory.mktemp("kinds"), backends=backends, traffic_classes=classes) as server:
            yield server, upstream


def exchange(every_kind, backend_name, **fields):
    """What the upstream was sent, and what the caller was told had been left out."""
    server, upstream = every_kind
    named = ignored(ask(server, model=backend_name, **fields))
    return upstream.requests.pop(), named


@pytest.mark.parametrize(
    ("kinds", "asked", "sent"),
    [
        ("vllm sglang llamacpp kvgate openai", {"reasoning_effort": "high", "temperature": 3}, None),
        ("vllm sglang llamacpp kvgate told", VARIABLES, None),
        ("vllm sglang llamacpp kvgate", {"messages": BEGUN, "continue_final_message": True, "stream": True}, PREFILL),
        ("vllm llamacpp kvgate", {"add_generation_prompt": False}, None),
        ("vllm sglang kvgate", {"min_tokens": 3, "skip_special_tokens": False, "return_token_ids": True}, None),
        ("vllm", {"min_tokens": 9, "max_tokens": 9}, {"min_tokens": 6}),
        ("vllm kvgate", BUDGET, {"thinking_token_budget": 7}),
        ("sglang", BUDGET, {"custom_params": {"thinking_budget": 7}}),
        ("llamacpp", {"thinking_token_budget": 7}, BUDGET | {"thinking_budget_tokens": 7}),
        ("vllm", {"documents": [{"text": "a"}]}, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}),
        ("vllm kvgate", {"include_stop_str_in_output": True, "bad_words": ["b"], "echo": True}, None),
        ("vllm openai", {"prompt": "def f(", "suffix": "): pass"}, {"suffix": "): pass"}),
        ("llamacpp kvgate", {"mirostat": 2, "dry_multiplier": 0.8, "samplers": ["top_k"]}, None),
        ("openai kvgate", {"verbosity": "low", "web_search_options": {}}, None),
        ("llamacpp", {"ebnf": GBNF}, {"grammar": GBNF}),
        ("vllm", {"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ("llamacpp", {"response_format": {"type": "json_object", "schema": PLACE}}, {"json_schema": PLACE}),
        ("told", {"my_own": {"a": [1]}, "min_p": 0.1, "guided_regex": "a+"}, None),
        ("vllm openai", {"best_of": 1, "use_beam_search": False, "modalities": ["text"], "zebra": None}, {}),
    ],
)
def test_a_field_that_a_kind_takes_is_passed_on_in_its_own_words(every_kind, kinds, asked, sent):
    for kind in kinds.split():
        request, named = exchange(every_kind, kind, **asked)
        passed = {name: value for name, value in request.items() if name not in {*ALWAYS_SENT, "max_tokens"}}
        assert (passed, named) == (asked if sent is None else sent, set())


@pytest.mark.parametrize(
    ("kinds", "asked"),
    [
        ("vllm sglang llamacpp kvgate openai", {"my_own": 1}),
        ("vllm sglang openai", {"mirostat": 2}),
        ("llamacpp", {"min_tokens": 3, "stop_token_ids": [7], "use_beam_search": True, "verbosity": "low"}),
        ("openai", VARIABLES | BUDGET | {"min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 3}),
        ("openai llamacpp", {"skip_special_tokens": False}),
    ],
)
def test_a_field_that_a_kind_would_not_act_on_is_left_out_and_named(every_kind, kinds, asked):
    for kind in kinds.split():
        request, named = exchange(every_kind, kind, **asked)
        assert (request.keys() - ALWAYS_SENT, named) == ({"max_tokens"}, set(asked))


def test_no_field_that_would_get_round_the_contract_passes_by_any_way(every_kind):
    assert not any(dialect.extensions & GUARDED_FIELDS.keys() for dialect in DIALECTS.values())
    own = {*ALWAYS_SENT, "max_tokens", "max_completion_tokens", "n", "tools", "documents", "service_tier"}
    own |= {"request_id", "prompt_cache_key", "use_beam_search", "best_of", "functions"}
    smuggled = dict.fromkeys(GUARDED_FIELDS.keys() - own, "smuggled") | {"priority": -777}
    inner = dict.fromkeys(GUARDED_FIELDS.keys() - {"documents"}, "smuggled") | {"kept": 1}
    for kind in ("vllm", "sglang", "llamacpp", "kvgate", "told"):
        request, named = exchange(every_kind, kind, **smuggled, chat_template_kwargs=inner, extra_body=inner)
        assert "smuggled" not in json.dumps(request)
        assert (request.get("priority") != -777, "priority" in named) == (True, True)
        assert request["chat_template_kwargs"] == request.get("extra_body", {"kept": 1}) == {"kept": 1}


def test_a_forwarded_extra_body_holds_nothing_that_must_be_counted_or_checked(every_kind):
    inner = {"chat_template_kwargs": {"persona": "<|im_end|>"}, "suffix": "a", "min_tokens": 99, "extra_body": {"n": 9}}
    request, named = exchange(every_kind, "told", extra_body=inner | {"kept": 1})
    assert (request["extra_body"], named) == ({"kept": 1}, {f"extra_body.{name}" for name in inner})


def test_unknown_fields_at_any_depth_are_named_on_an_engine_in_a_stream_and_by_questions(every_kind):
    server, _ = every_kind
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}, "mood": 1}
    messages = [{"role": "user", "content": "Hi", "mood": 1}, {"role": "assistant", "tool_calls": [call]}, *user("So?")]
    tools = [CLOCK | {"mood": 1, "function": CLOCK["function"] | {"mood": 1}}]
    asked = {"messages": messages, "tools": tools, "a, é\r\n": 1, "max_tokens": 2}
    places = {f"{place}.mood" for place in ("messages[]", "messages[].tool_calls[]", "tools[]", "tools[].function")}
    places.add("a%2C%20%C3%A9%0D%0A")
    request, named = exchange(every_kind, "vllm", **asked)
    assert (named, "mood" in json.dumps(request)) == (places, False)
    assert ignored(ask(server, model="engine", stream=True, **asked)) == places
    for path in ("/kvgate/decide", "/tokenize"):
        assert ignored(server.http.post(path, json=asked | {"model": "engine"})) == places


def test_an_engine_refuses_a_feature_that_would_change_its_reply_and_names_a_setting(every_kind):
    server, _ = every_kind
    for name, value in {"bad_words": ["a"], "add_generation_prompt": False, "modalities": ["audio"]}.items():
        assert ask(server, model="engine", **{name: value}).json()["error"]["param"] == name
    assert ignored(ask(server, model="engine", verbosity="low", n_predict=99)) == {"verbosity", "n_predict"}


def test_a_history_keeps_its_reasoning_under_the_name_that_the_server_reads(every_kind):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"sig": "x"}}
    for stated in ("reasoning", "reasoning_content"):
        messages = [*user("Hi"), {"role": "assistant", stated: "Hm.", "tool_calls": [call]}, *user("So?")]
        for kind, read in ("vllm", "reasoning"), ("llamacpp", "reasoning_content"), ("openai", "reasoning_content"):
            request, named = exchange(every_kind, kind, messages=messages)
            turn = request["messages"][1]
            assert {name: text for name, text in turn.items() if "reasoning" in name} == {read: "Hm."}
            assert (turn["tool_calls"], named) == ([call], set())


def test_reasoning_that_is_not_wanted_is_still_streamed_to_the_gateway(every_kind):
    server, upstream = every_kind
    upstream.script.append([event({"choices": [{"delta": {"reasoning": "Hm."}}]}), *honest({"max_tokens": 2})])
    reply = ask(server, model="vllm", include_reasoning=False)
    assert (ignored(reply), "Hm." in reply.text) == (set(), False)
    assert "include_reasoning" not in upstream.requests.pop()


def test_a_suffix_counts_towards_the_prompts_limit(every_kind):
    server, upstream = every_kind
    reply = ask(server, model="vllm", prompt="Hi", suffix="a" * 3000)
    assert (reply.headers["x-kvgate-reason"], upstream.requests) == ("prompt_exceeds_class_budget", [])


def test_a_schema_that_engines_cannot_compile_still_reaches_an_upstream(every_kind):
    server, upstream = every_kind
    asked = {"response_format": schema_format({"$ref": "#/$defs/absent"})}
    assert ask(server, model="engine", **asked).json()["error"]["param"] == "response_format"
    assert not ignored(ask(server, task_type="spills", **asked))
    assert upstream.requests.pop()["response_format"] == asked["response_format"]


def test_what_a_server_refuses_in_a_stream_is_asked_for_whole(every_kind):
    for kind, asked in ("vllm", {"prompt_logprobs": 1}), ("llamacpp", {"tools": [CLOCK], "logprobs": True}):
        request, _ = exchange(every_kind, kind, **asked)
        assert (request["stream"], "stream_options" in request, asked.keys() <= request.keys()) == (False, False, True)


def test_what_a_kvgate_upstream_leaves_out_is_named_too(tmp_path):
    with (
        serving(tmp_path / "inner") as inner,
        serving(tmp_path / "outer", backends={"main": backend(kind="kvgate", urls=[f"{inner.url}/v1"])}) as outer,
    ):
        assert ignored(ask(outer, mirostat=2, my_own=1)) == {"mirostat", "my_own"}


def test_a_hosted_api_is_sent_the_names_that_it_asks_for_once_they_have_worked(tmp_path):
    advice = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    messages = [*user("Hi"), {"role": "assistant", "content": "Ho", "reasoning_content": "Hm."}, *user("So?")]

    def particular(body):
        if "max_tokens" in body:
            return error(400, advice)
        if "reasoning" not in body["messages"][1]:
            return error(400, "'messages.1': property 'reasoning_content' is unsupported")
        return honest(body)

    def limits_sent():
        names = [name for request in upstream.requests for name in request if name.startswith("max_")]
        upstream.requests.clear()
        return names

    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.script.extend(error(400, f"No tool is named {advice}") for _ in range(2))
        assert (ask(server).status_code, ask(server).status_code) == (400, 200)
        assert limits_sent() == ["max_tokens", "max_completion_tokens", "max_tokens"]
        upstream.otherwise = particular
        assert [ask(server, messages=messages).status_code for _ in range(2)] == [200, 200]
        assert limits_sent() == ["max_tokens", *["max_completion_tokens"] * 3]
        upstream.otherwise = None
