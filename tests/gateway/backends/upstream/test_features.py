"""Structured output, tools, penalties and log-probabilities through an upstream."""

import asyncio
import json

import jsonschema
import pytest

from kvgate.gateway.backends.upstream import logprobs as logprobs_module
from kvgate.gateway.generation import LogprobEntry
from support.llama import llama_server, write_gguf
from support.server import CHAT, serving, user
from support.tokenizer import CHATML, LLAMA_TEMPLATE, write_tokenizer, write_trained_tokenizer
from support.tools import CLOCK, PLACE, WEATHER, named, schema_format
from support.upstream import DONE, backend, chunk, event, fronting, upstreams

KINDS = ("vllm", "sglang", "llama.cpp", "kvgate", "openai")
ALWAYS_SENT = {"path", "headers", "model", "stream", "stream_options", "messages", "prompt", "priority", "cache_salt"}
ALWAYS_SENT |= {"max_tokens", "max_completion_tokens"}
UNFILTERED = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
ALL_OFF = UNFILTERED | {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
NO_EFFORT = {"reasoning_effort": "none"}
NO_THINKING = {"enable_thinking": False, "thinking": False}
BOOKKEEPING = {"store": False, "prompt_cache_retention": "in_memory", "prompt_cache_options": {"mode": "explicit"}}
BOOKKEEPING |= {"metadata": {"a": "b"}, "user": "u", "safety_identifier": "s", "service_tier": "default"}
FORMAT = {"response_format": schema_format(PLACE)}
FORCED = {"tools": [CLOCK, WEATHER], "tool_choice": named("weather")}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": -1, "logit_bias": {"7": -100}}
EXTRAS = {"min_p": 0.1, "repetition_penalty": 1.2, "stop_token_ids": [7]}


def outputs(**kind):
    return {"structured_outputs": kind}


def ask(server, **fields):
    if "prompt" in fields:
        return server.http.post("/v1/completions", json={"max_tokens": 5, **fields})
    return server.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 5, **fields})


def calls_chunk(*pieces):
    return event({"choices": [{"delta": {"tool_calls": list(pieces)}}]})


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    model = str(write_tokenizer(tmp_path_factory.mktemp("model")))
    with upstreams(1) as [upstream]:
        backends = {
            kind.replace(".", ""): backend(upstream, kind=kind, tokenizer=model) | {"model_names": [f"{kind}-model"]}
            for kind in KINDS
        }
        with serving(tmp_path_factory.mktemp("kinds"), backends=backends) as server:
            yield server, upstream


@pytest.mark.parametrize(
    ("kinds", "asked", "sent"),
    [
        (KINDS, {}, {}),
        (KINDS, PENALTIES, None),
        (KINDS, {"top_k": 5}, None),
        (["vllm", "sglang", "llama.cpp"], NO_EFFORT, NO_EFFORT | {"chat_template_kwargs": NO_THINKING}),
        (["kvgate", "openai"], NO_EFFORT, None),
        (["kvgate", "openai"], BOOKKEEPING, None),
        (["vllm", "sglang", "llama.cpp"], BOOKKEEPING | {"service_tier": "priority"}, {}),
        (KINDS, {"top_p": 0}, {"temperature": 0}),
        (["vllm", "sglang", "kvgate"], ALL_OFF, ALL_OFF | {"top_k": -1}),
        (["llama.cpp"], ALL_OFF, UNFILTERED | {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        (["openai"], ALL_OFF, UNFILTERED),
        (KINDS, {"tools": [CLOCK], "tool_choice": "none", "parallel_tool_calls": False}, None),
        (KINDS, {"logprobs": True}, {"logprobs": True, "top_logprobs": 1}),
        (KINDS, {"tools": [CLOCK], "tool_choice": "auto", "parallel_tool_calls": False}, None),
        (["vllm", "sglang", "kvgate"], EXTRAS, None),
        (["vllm", "sglang", "kvgate"], {"prompt": "Hi", "logprobs": 2, "echo": True}, {"logprobs": 2, "echo": True}),
        (["vllm", "sglang", "kvgate", "openai"], FORMAT, None),
        (["vllm", "sglang", "kvgate", "openai"], FORCED, None),
        (["vllm", "sglang", "kvgate", "openai"], FORMAT | {"tools": [CLOCK], "tool_choice": "auto"}, None),
        (["vllm", "kvgate"], outputs(choice=["a"]), None),
        (["vllm", "kvgate"], outputs(grammar='start: "a"'), None),
        (["sglang"], outputs(regex="a+"), {"regex": "a+"}),
        (["sglang"], outputs(choice=["é", '"']), {"ebnf": r'root ::= "é" | "\u0022"'}),
        (["llama.cpp"], {"prompt": "Hi", "repetition_penalty": 1.2}, {"repeat_penalty": 1.2, "repeat_last_n": 7}),
        (["llama.cpp"], FORCED, {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}),
    ],
)
def test_each_kind_is_asked_in_its_own_words(every_kind, kinds, asked, sent):
    server, upstream = every_kind
    for kind in kinds:
        assert ask(server, model=f"{kind}-model", **asked).headers["x-kvgate-backend"] == kind.replace(".", "")
        request = upstream.requests.pop()
        assert {k: v for k, v in request.items() if k not in ALWAYS_SENT} == (asked if sent is None else sent)


@pytest.mark.parametrize(
    ("kind", "asked", "param"),
    [
        ("openai", {"prompt": "Hi", "best_of": 2}, "best_of"),
        ("vllm", {"use_beam_search": True}, "use_beam_search"),
        ("openai", {"service_tier": "priority"}, "service_tier"),
        ("openai", outputs(choice=["a"]), "structured_outputs.choice"),
        ("openai", FORMAT | {"prompt": "Hi"}, "response_format"),
        ("sglang", outputs(grammar='start: "a"'), "structured_outputs.grammar"),
        ("llama.cpp", {"prompt": "Hi", "echo": True, "logprobs": 0}, "echo"),
        ("llama.cpp", outputs(regex="a"), "structured_outputs.regex"),
    ],
)
def test_a_feature_that_a_kind_cannot_give_is_refused_by_name_and_never_sent(every_kind, kind, asked, param):
    server, upstream = every_kind
    reply = ask(server, model=f"{kind}-model", **asked)
    assert (reply.status_code, reply.json()["error"]["param"], upstream.requests) == (400, param, [])


@pytest.mark.parametrize(
    ("kind", "asked", "said"),
    [
        ("openai", {"regex": "a"}, "`regex` is not supported"),
        ("openai", FORMAT | {"prompt": "Hi"}, "`response_format` outside a chat is not"),
        ("sglang", outputs(grammar='start: "a"'), "`structured_outputs.grammar` in a form other than GBNF is not"),
        ("llama.cpp", {"prompt": "Hi", "echo": True, "logprobs": 0}, "`echo` beside `logprobs` is not"),
    ],
)
def test_a_parameter_that_a_kind_takes_only_in_part_is_refused_with_the_case(every_kind, kind, asked, said):
    server, _ = every_kind
    assert ask(server, model=f"{kind}-model", **asked).json()["error"]["message"].startswith(said)


def test_calls_reach_the_official_client_whole_whatever_the_server_repeats_or_leaves_out(tmp_path):
    first = {"index": 3, "id": "x", "function": {"name": "weather", "arguments": '{"days"'}}
    steps = [calls_chunk(first), 0.01, calls_chunk(first | {"function": {"name": "weather", "arguments": ": 1}"}})]
    steps += [calls_chunk({"function": {"name": "clock"}}, {"function": {"arguments": "{}"}}), chunk("", "stop"), DONE]
    with fronting(tmp_path) as (server, upstream):
        upstream.script.extend([steps] * 2)
        asked = {"model": "", "messages": user("Hi"), "tools": [WEATHER, CLOCK]}
        with server.openai.chat.completions.stream(**asked) as stream:
            replies = [stream.get_final_completion(), server.openai.chat.completions.create(**asked)]
        for [choice] in (reply.choices for reply in replies):
            weather, clock = choice.message.tool_calls
            assert (weather.id, weather.function.name, weather.function.arguments) == ("x", "weather", '{"days": 1}')
            assert (clock.id[:5], clock.function.arguments, choice.finish_reason) == ("call_", "{}", "tool_calls")


def test_a_reply_that_has_ignored_its_constraint_is_an_error_and_ejects_no_replica(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        upstream.otherwise = lambda _: [chunk("Sure!", "stop"), DONE]
        cases = {"response_format": FORMAT, "tool_choice": FORCED, "structured_outputs.choice": outputs(choice=["a"])}
        for param, fields in [*cases.items()] * 2:
            assert f"does not keep to `{param}`" in ask(server, **fields).json()["error"]["message"]
        assert server.backend()["replicas"][0]["state"] == "up"


def test_logprobs_in_the_older_form_are_cut_to_the_number_asked_for(tmp_path):
    scores = {"tokens": ["a"], "token_logprobs": [-2], "top_logprobs": [{"c": -3, "a": -2, "b": float("-inf")}]}
    with fronting(tmp_path) as (server, upstream):
        upstream.script.append([event({"choices": [{"text": "a", "logprobs": scores, "finish_reason": "stop"}]}), DONE])
        found = ask(server, prompt="Hi", logprobs=2).json()["choices"][0]["logprobs"]
        assert (found["tokens"], found["token_logprobs"], found["top_logprobs"]) == (["a"], [-2], [{"a": -2, "c": -3}])


def test_a_kvgate_upstream_gives_what_it_gives_alone(tmp_path):
    def said(reply):
        [choice] = reply.raise_for_status().json()["choices"]
        for call in choice.get("message", {}).get("tool_calls") or ():
            del call["id"]
        return choice, reply.json()["usage"]["completion_tokens"]

    with (
        serving(tmp_path / "inner") as inner,
        serving(tmp_path / "outer", backends={"main": backend(kind="kvgate", urls=[f"{inner.url}/v1"])}) as outer,
    ):
        for fields in [
            FORMAT | {"max_tokens": 200},
            FORCED | {"max_tokens": 200},
            outputs(regex="[0-9]{3}") | {"logprobs": True, "top_logprobs": 2},
            {"prompt": "Hello", "echo": True, "logprobs": 1, "max_tokens": 1},
            {"prompt": "[[abc]]", "stop_token_ids": [ord("b")], "echo": True},
        ]:
            assert said(ask(outer, temperature=0, **fields)) == said(ask(inner, temperature=0, **fields))


def test_llama_server_keeps_to_schemas_choices_biases_and_forced_calls(tmp_path):
    with (
        llama_server(write_gguf(tmp_path / "gguf", LLAMA_TEMPLATE)) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server,
    ):

        def choice(**fields):
            return ask(server, **{"temperature": 0, "max_tokens": 200} | fields).raise_for_status().json()["choices"][0]

        jsonschema.validate(json.loads(choice(**FORMAT)["message"]["content"]), PLACE)
        jsonschema.validate(json.loads(choice(prompt="Hi", **FORMAT)["text"]), PLACE)
        assert choice(response_format={"type": "json_object"}, max_tokens=1)["message"]["content"] == "{"
        assert choice(**outputs(choice=['"é"\n']))["message"]["content"] == '"é"\n'
        assert choice(prompt="Hi", logit_bias={"65": 100}, max_tokens=3)["text"] == "AAA"
        assert choice(prompt="Hi", repetition_penalty=2, max_tokens=30) != choice(prompt="Hi", max_tokens=30)

        scored = choice(logprobs=True, top_logprobs=2, max_tokens=3)
        assert "".join(entry["token"] for entry in scored["logprobs"]["content"]) == scored["message"]["content"]
        assert [len(entry["top_logprobs"]) for entry in scored["logprobs"]["content"]] == [2] * 3

        # It lets a model talk before a required call, which this one would do for ever.
        [call] = choice(**FORCED, logit_bias={str(ord("{")): 100})["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PLACE)


def test_tools_are_named_as_ignored_where_llama_server_says_that_its_template_drops_them(tmp_path):
    with (
        llama_server(write_gguf(tmp_path / "gguf")) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server,
    ):
        for choice in ("auto", "required"):
            reply = ask(server, tools=[CLOCK], tool_choice=choice)
            assert (reply.status_code, reply.headers["x-kvgate-ignored"]) == (200, "tools")


def test_the_event_loop_has_turns_while_a_long_echo_is_written(tmp_path, monkeypatch):
    count, rows_by_turn = 900, [0]
    scores = {"tokens": ["a"] * count, "token_logprobs": [-1] * count}
    scores["top_logprobs"] = [{str(rank): -rank for rank in range(20)}] * count
    echo = event({"choices": [{"text": "a" * count, "logprobs": scores, "finish_reason": "length"}]})

    def spy(*fields):
        if not rows_by_turn[-1]:
            asyncio.get_running_loop().call_soon(rows_by_turn.append, 0)
        rows_by_turn[-1] += 1
        return LogprobEntry(*fields)

    monkeypatch.setattr(logprobs_module, "LogprobEntry", spy)
    with fronting(tmp_path) as (server, upstream):
        upstream.script.append([echo + DONE])
        [choice] = ask(server, prompt="a" * count, echo=True, logprobs=20).json()["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a" * count, list(range(count)))
        assert max(rows_by_turn) < count / 10

        upstream.script += [[echo.replace(b"-1]", b'"x"]') + DONE]] * 2  # the last score, on both tries
        assert ask(server, prompt="a" * count, echo=True, logprobs=20).status_code == 503
        upstream.script.clear()


def test_token_ids_are_not_routed_to_a_backend_that_reads_them_as_other_tokens(tmp_path):
    other = write_trained_tokenizer(tmp_path / "other", "byte_level", CHATML, ["<|im_start|>", "<|im_end|>"])
    classes = {"chat": CHAT | {"queue_policy": "route", "route_to": ["spare"]}}
    with upstreams(1) as [upstream]:
        backends = {"main": {"engine": {"model": "m"}}, "spare": backend(upstream, tokenizer=str(other))}
        with serving(tmp_path, backends=backends, traffic_classes=classes, sizes={"total_blocks": 4}) as server:
            assert server.complete(max_tokens=100).headers["x-kvgate-backend"] == "spare"
            for fields in ({"logit_bias": {"65": 5}}, {"stop_token_ids": [65]}):
                assert server.complete(max_tokens=100, **fields).status_code == 400
                assert server.complete(model="spare", **fields).status_code == 200
