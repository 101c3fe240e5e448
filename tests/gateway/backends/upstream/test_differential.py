"""Varied requests get the same replies from a real llama-server through the gateway as they do directly.

To run them on a trained model, set KVGATE_TEST_GGUF to its file and KVGATE_TEST_TOKENIZER to its name on the hub.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from support.gate import PATIENCE_S
from support.llama import WINDOW_TOKENS, llama_server, write_gguf
from support.server import CHAT, serving, user
from support.tokenizer import write_tokenizer
from support.tools import CLOCK, PLACE, WEATHER, closed, named, schema_format, tool
from support.upstream import backend

COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
TRAINED = os.environ.get("KVGATE_TEST_GGUF")
# Written after the template of Qwen 3, with a variable and a rule of its own. One token starts a call, so a bias can.
TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '\n</tools>\nPut each call between @ and ;.<|im_end|>\n' }}
{%- endif %}
{%- if persona is defined %}{{ '<|im_start|>system\nYou are ' + persona + '.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- if m.content == 'forbidden' %}{{ raise_exception('Not that word.') }}{% endif %}
    {%- if m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' }}
        {%- if m.name %}{{ m.name + ': ' }}{% endif %}
        {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
        {{- m.content or '' }}
        {%- for call in m.tool_calls or [] %}
            {{- '@{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson + '};' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {{- '<think>\n\n</think>\n\n' if enable_thinking is defined and not enable_thinking else '<think>\n' }}
{%- endif %}"""


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(call_id, name="weather", arguments='{"city": "Oslo", "days": 1}', **fields):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def history(*messages):
    return {"messages": list(messages)}


ASKS, HELLO = said("user", "What is the weather in Oslo?"), said("assistant", "Hello.")
CALLS = said("assistant", None, tool_calls=[called("a"), called("b", "clock", "{}")])
RESULTS = [said("tool", "Cold.", tool_call_id="a"), said("tool", "Noon.", tool_call_id="b")]
PARTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
TOOLS = {"tools": [WEATHER, CLOCK]}
ANSWERS = {"chat_template_kwargs": {"enable_thinking": False}}
# A bias here is on the token of a character. This one keeps the tiny model from bytes that are not UTF-8.
SAMPLED = {"temperature": 1.5, "seed": 7, "logit_bias": dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 8)}
# llama-server lets a model talk before a required call, which the tiny one would do for ever.
EAGER = {"@": 30, '"': 20, "}": 25}
MUST_CALL = ANSWERS | {"tool_choice": "required", "logit_bias": EAGER | {"<|im_end|>": 50}, "max_tokens": 120}
IN_JSON = ANSWERS | {"logit_bias": {'"': 20, "}": 25}, "max_tokens": 80}
PROMPT = {"prompt": "Once upon a time"}

SERVED = {
    "thinking": {},
    "the newer limit field": {"max_tokens": None, "max_completion_tokens": 5},
    "max_tokens beyond the window": {"max_tokens": 8 * WINDOW_TOKENS, "logit_bias": {"<|im_end|>": 100}},
    "max_tokens that the window cuts": history(said("user", "1" * (WINDOW_TOKENS - 60))) | {"max_tokens": 200},
    "no limit": ANSWERS | {"max_tokens": None, "grammar": 'root ::= "yes" | "no"'},
    "no limit, in llama.cpp's words": ANSWERS | {"max_tokens": -1, "grammar": 'root ::= "yes" | "no"'},
    "an empty reply": ANSWERS | {"logit_bias": {"<|im_end|>": 100}},
    "ignore_eos": ANSWERS | {"logit_bias": {"<|im_end|>": 100}, "ignore_eos": True},
    "a stop string": ANSWERS | {"stop": ["z", "b"], "grammar": 'root ::= "aaab" [a-z]+'},
    "two choices": ANSWERS | {"n": 2, "grammar": 'root ::= "yes" | "no"'},
    "a seed": SAMPLED,
    "top_k and top_p": SAMPLED | {"top_k": 5, "top_p": 0.8, "min_p": 0.01},
    "top_k of 1": SAMPLED | {"top_k": 1},
    "a temperature above 2": SAMPLED | {"temperature": 3},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.5} | SAMPLED,
    "repeat_penalty": SAMPLED | {"repeat_penalty": 1.5, "repeat_last_n": 8},
    "typical_p": SAMPLED | {"typical_p": 0.3},
    "mirostat": SAMPLED | {"mirostat": 2, "mirostat_tau": 1.0, "mirostat_eta": 0.5},
    "DRY": {"dry_multiplier": 2.0, "dry_base": 2.0, "dry_allowed_length": 1, "dry_sequence_breakers": ["\n"]} | SAMPLED,
    "XTC": SAMPLED | {"xtc_probability": 1.0, "xtc_threshold": 0.02},
    "a dynamic temperature": SAMPLED | {"dynatemp_range": 1.0, "dynatemp_exponent": 2.0, "top_n_sigma": 1.0},
    "the order of samplers": SAMPLED | {"samplers": ["temperature", "min_p"], "min_p": 0.5, "min_keep": 2},
    "thinking off": ANSWERS,
    "high effort": {"reasoning_effort": "high"},
    "a thinking budget": {"thinking_budget_tokens": 3, "max_tokens": 24},
    "thinking left in the text": {"reasoning_format": "none"},
    "a template's own variable": {"chat_template_kwargs": {"persona": "a pirate"}},
    "a prefilled turn": ANSWERS | history(ASKS, said("assistant", "It is")),
    "a prefilled turn, said so": ANSWERS
    | history(ASKS, said("assistant", "It is"))
    | {"continue_final_message": True, "add_generation_prompt": False},
    "tools that go unused": ANSWERS | TOOLS,
    "two tools of one name": ANSWERS | {"tools": [CLOCK, tool("clock", description="Another server's.")]},
    "tools that are forbidden": ANSWERS | TOOLS | {"tool_choice": "none"},
    "a required call": TOOLS | MUST_CALL | {"parallel_tool_calls": False},
    "several calls": TOOLS | MUST_CALL | {"parallel_tool_calls": True, "logit_bias": EAGER},
    "a call that is cut off": {"tools": [WEATHER]} | MUST_CALL | {"max_tokens": 50},
    "a tool with a loose schema": MUST_CALL
    | {"tools": [tool("f", closed(a={"type": "number", "maximum": 9}))], "parallel_tool_calls": False},
    "tool results": TOOLS | history(ASKS, CALLS, *RESULTS),
    "tool results and no tools": history(ASKS, CALLS, *RESULTS),
    "a result of no call": history(ASKS, RESULTS[0]),
    "a call with no result": TOOLS | history(ASKS, CALLS, ASKS),
    "a schema": IN_JSON | {"response_format": schema_format(PLACE)},
    "a schema, in llama.cpp's words": IN_JSON | {"json_schema": PLACE},
    "a schema beside json_object": IN_JSON | {"response_format": {"type": "json_object", "schema": PLACE}},
    "a schema after thinking": {"response_format": schema_format(PLACE)},
    "a schema beside tools": IN_JSON | TOOLS | {"response_format": schema_format(PLACE)},
    "a schema and a stop string": IN_JSON | {"response_format": schema_format(PLACE), "stop": ":"},
    "a prefilled schema": IN_JSON | history(ASKS, said("assistant", '{"city": ')) | {"json_schema": PLACE},
    "plain text as the format": {"response_format": {"type": "text"}},
    "logprobs": ANSWERS | {"logprobs": True, "top_logprobs": 3},
    "logprobs of thinking": {"logprobs": True, "top_logprobs": 1},
    "logprobs beside tools": ANSWERS | TOOLS | {"logprobs": True, "top_logprobs": 1},
    "n_probs": ANSWERS | {"n_probs": 2},
    "probabilities after sampling": ANSWERS | SAMPLED | {"n_probs": 2, "post_sampling_probs": True},
    "timings for each token": {"timings_per_token": True},
    "system and developer turns": history(said("system", "Be brief."), said("developer", "Be kind."), ASKS),
    "a late system turn": history(ASKS, HELLO, said("system", "Be brief."), ASKS),
    "two user turns, one empty": history(said("user", ""), ASKS),
    "an assistant's turn first": history(HELLO, ASKS),
    "only a system turn": history(said("system", "Greet me.")),
    "content in parts": history(said("system", PARTS), said("user", PARTS)),
    "names": history(said("user", "Hi", name="ada")),
    "past reasoning": history(ASKS, HELLO | {"reasoning_content": "A greeting."}, ASKS),
    "text beyond ASCII": ANSWERS | history(said("user", "日本 🙂\u2028")) | {"grammar": 'root ::= "é🙂" [a-z]'},
    "unknown fields": history(ASKS | {"mood": "calm"}) | {"frobnicate": {"level": [1]}, "user": "u", "store": False},
    "nulls": dict.fromkeys(["stop", "tools", "tool_choice", "seed", "top_p", "response_format", "logit_bias"]),
    "a completion": PROMPT,
    "a completion of token ids": {"prompt": [72, 105]},
    "a completion of two prompts": {"prompt": ["Once", "Twice"]},
    "a sampled completion": PROMPT | SAMPLED | {"typical_p": 0.5, "stop": "q"},
    "a completion with logprobs": PROMPT | {"logprobs": 2},
    "a completion in a grammar": PROMPT | {"grammar": "root ::= [0-9]{3}"},
}
# llama-server reads the first of each pair otherwise than OpenAI does, so the gateway asks it for the second.
TRANSLATED = {
    "no effort": ({"reasoning_effort": "none"}, ANSWERS),
    "an empty stop string": ({"stop": ""}, {}),
    "an empty stop string among others": ({"stop": ["", "z"]}, {"stop": ["z"]}),
    "calls in parallel by default": (TOOLS | MUST_CALL, TOOLS | MUST_CALL | {"parallel_tool_calls": True}),
    "a named tool": (
        TOOLS | MUST_CALL | {"tool_choice": named("weather")},
        {"tools": [WEATHER], "parallel_tool_calls": False} | MUST_CALL,
    ),
}
REFUSED = {
    "a prompt beyond the window": history(said("user", "1" * (WINDOW_TOKENS + 1))),
    "a history that the template rejects": history(said("user", "forbidden")),
    "top_logprobs alone": {"top_logprobs": 2},
}
# What the tiny model's replies must hold, or else these requests would compare nothing of interest.
SHOWN = {
    "thinking": ("reasoning_content", "system_fingerprint", "predicted_n", "cached_tokens"),
    "a thinking budget": ("reasoning_content", "content"),
    "a required call": ("arguments",),
    "several calls": ("arguments",),
    "logprobs": ("top_logprobs", "id"),
    "probabilities after sampling": ("top_probs",),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("differential"), {"kind": "llama.cpp"}
    with pytest.MonkeyPatch.context() as patch:
        if TRAINED:
            (model := folder / "trained.gguf").symlink_to(Path(TRAINED).absolute())
            keys["tokenizer"] = os.environ["KVGATE_TEST_TOKENIZER"]
            patch.setenv("LLAMA_ARG_CHAT_TEMPLATE", TEMPLATE)
        else:
            model = write_gguf(folder / "gguf", TEMPLATE)
            keys["tokenizer"] = str(write_tokenizer(folder / "tokenizer", TEMPLATE))
        classes = {"chat": CHAT | dict.fromkeys(["max_prompt_tokens", "max_output_tokens"], 10 * WINDOW_TOKENS)}
        with (
            llama_server(model) as llama,
            serving(folder, backends={"main": backend(llama, **keys)}, traffic_classes=classes) as gateway,
        ):
            yield llama, gateway


@cache
def token_of(llama, text):
    [token] = llama.http.post("/tokenize", json={"content": text}).json()["tokens"]
    return str(token)


def body_of(llama, fields):
    body = ({} if "prompt" in fields else {"messages": user("Hello")}) | {"max_tokens": 12, "temperature": 0} | fields
    if biases := body.get("logit_bias"):
        body["logit_bias"] = {token_of(llama, text): bias for text, bias in biases.items()}
    return {name: value for name, value in body.items() if value is not None or name != "max_tokens"}


def ask(server, body, *, stream=False):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    return server.http.post(path, json=body | streaming, headers={"connection": "close"}, timeout=PATIENCE_S)


def reply_of(server, body, *, stream):
    response = ask(server, body, stream=stream)
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data:"))
    assert done == "[DONE]"
    reply, choices = {}, []
    for chunk in map(json.loads, events):
        join(choices, chunk.pop("choices", []))
        reply |= chunk
    for choice in choices:
        choice.get("delta", {}).setdefault("role", "assistant")  # llama-server may leave it out
    return reply | {"choices": sorted(choices, key=lambda choice: choice["index"])}


def join(whole, piece):
    """As a client adds up the pieces of a stream."""
    if isinstance(piece, list):
        for item in piece:
            same = [each for each in whole if isinstance(item, dict) and each.get("index", ...) == item.get("index")]
            join(same[0], item) if same else whole.append(item)
        return
    for name, value in piece.items():
        if whole.get(name) is None or name in ("index", "role"):
            whole[name] = value
        elif isinstance(value, str):
            whole[name] += value
        elif value is not None:
            join(whole[name], value)


def comparable(value):
    """Without ids, times, empty fields, and what the docs say that the gateway adds."""
    if isinstance(value, list):
        # A stream has no log-probability for the token that ends it, and the gateway always reads a stream.
        return [comparable(each) for each in value if not (isinstance(each, dict) and each.get("token") == "")]
    if not isinstance(value, dict):
        return round(value, 3) if isinstance(value, float) else value
    assert value.get("reasoning", value.get("reasoning_content")) == value.get("reasoning_content")
    added = ("created", "model", "reasoning", *(COLUMNS if "tokens" in value else ()))
    return {
        name: comparable(each)
        for name, each in value.items()
        if each not in (None, "", [])
        and not (name in added or name.endswith(("_ms", "_per_second")) or (name == "id" and isinstance(each, str)))
    }


@pytest.mark.parametrize("name", SERVED | TRANSLATED)
def test_a_request_gets_the_reply_that_llama_server_alone_gives(servers, name):
    llama, gateway = servers
    asked, meant = (body_of(llama, fields) for fields in TRANSLATED.get(name) or [SERVED[name]] * 2)
    ask(llama, meant)  # so that each of the others finds the same in the cache
    is_refused_in_a_stream = "tools" in meant and "logprobs" in meant
    for stream in (False,) if is_refused_in_a_stream else (False, True):
        alone, through = reply_of(llama, meant, stream=stream), reply_of(gateway, asked, stream=stream)
        if len(alone["choices"]) > 1:  # the gateway sends each as a request, to whichever slot is free
            alone, through = ({"choices": reply["choices"]} for reply in (alone, through))
        assert comparable(through) == comparable(alone)
        assert TRAINED or all(f"'{key}':" in str(comparable(alone)) for key in SHOWN.get(name, ()))


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_that_llama_server_refuses_is_refused(servers, name):
    alone, through = (ask(each, body_of(servers[0], REFUSED[name])) for each in servers)
    assert alone.is_error, alone.text
    assert through.status_code == (400 if alone.is_client_error else 503), through.text
