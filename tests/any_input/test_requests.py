"""Whatever a request holds, it is served or refused by name, and leaves nothing held."""

import http.client
from urllib.parse import quote

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import lines, upload
from support.damage import NUMBERS, TEXTS, damaged, examples, written
from support.gate import PATIENCE_S
from support.server import user
from support.soundness import assert_answered, no_error_logged, strict_json
from support.tools import CLOCK, WEATHER, closed, named, schema_format

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TERMS = {"model": "chat", "task_type": "chat", "tenant_id": "acme", "priority": "low", "deadline_ms": 600_000}
LABELS = {"request_id": "r", "cache_salt": "s", "prompt_cache_key": "k", "user": "u", "metadata": {"a": "b"}}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2, "logit_bias": {"97": 1}}
ENDS = {"max_tokens": 3, "stop": ["zz"], "stop_token_ids": [7], "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
HISTORY = [
    {"role": "system", "name": "n", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Noon."},
]
SCHEMA = closed(
    a={"$ref": "#/$defs/a"},
    b={"type": "array", "items": {"type": "number", "minimum": 0, "multipleOf": 2}, "minItems": 1, "maxItems": 2},
    c={"anyOf": [{"const": "x"}, {"type": ["string", "null"], "pattern": "^a+$", "maxLength": 3}]},
) | {"$defs": {"a": {"allOf": [{"type": "string", "format": "date"}]}}}
RESPONSES = "/v1/responses"
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "c", "namespace": "n", "name": "clock", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "x"},
    {"type": "function_call_output", "call_id": "c", "output": "Noon."},
]
FLAT_TOOLS = [
    {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", **WEATHER["function"]}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x"}},
    {"type": "web_search"},
]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
FLAT_FORMAT = {"format": {"type": "json_schema", "name": "r", "schema": {"type": "object"}}}
TEMPLATE = {"chat_template_kwargs": {"enable_thinking": False, "a": {"b": [1]}}, "documents": [{"text": "a"}]}
THINKING = {"reasoning_effort": "low", "thinking_token_budget": 2, "include_reasoning": False, "min_tokens": 2}
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
MESSAGES = "/v1/messages"
NOTE = {"type": "document", "title": "t", "source": {"type": "content", "content": [{"type": "text", "text": "Noon."}]}}
WRAPPED_ID = "toolu_kvgate_0123456789ab_eyJpZCI6ImMifQ"
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
BLOCKS = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
    {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": WRAPPED_ID, "name": "clock", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [NOTE], "is_error": True}]},
]
MESSAGE_TOOLS = {
    "tools": [{"name": "clock", "input_schema": closed(), "strict": True}, {"type": "web_search_20250305"}],
    "tool_choice": {"type": "tool", "name": "clock", "disable_parallel_tool_use": True},
}
MESSAGE_OUTPUT = {
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "thread": {"type": "create"},
}
BODIES = {
    "message": (MESSAGES, {"messages": BLOCKS, "max_tokens": 3, "stop_sequences": ["zz"], "stream": True, **TERMS}),
    "message tools": (MESSAGES, {"messages": user("Hi"), "max_tokens": 60, **MESSAGE_TOOLS}),
    "message schema": (MESSAGES, {"messages": user("Hi"), "max_tokens": 3, **MESSAGE_OUTPUT}),
    "message count": (f"{MESSAGES}/count_tokens", {"messages": BLOCKS, "system": "s", **MESSAGE_TOOLS}),
    "template": (CHAT, {"messages": [*user("Hi"), {"role": "assistant", "content": "A"}], **TEMPLATE, **PREFILL}),
    "unknown": (CHAT, {"messages": [{"role": "user", "content": "Hi", "mood": 1}], "mirostat": 2, **THINKING}),
    "native": (TEXT, {"prompt": "Hi", "guided_choice": ["a"], "suffix": "", "best_of": 1, "priority": 0}),
    "response": (RESPONSES, {"input": ITEMS, "instructions": "i", "top_logprobs": 1, "stream": True, **TERMS}),
    "response tools": (RESPONSES, {"input": "Hi", "tools": FLAT_TOOLS, "tool_choice": ALLOWED, "store": False}),
    "response schema": (RESPONSES, {"input": "Hi", "text": FLAT_FORMAT, "reasoning": {"effort": "low"}, **LABELS}),
    "chat": (CHAT, {"messages": HISTORY, "logprobs": True, "top_logprobs": 2, **TERMS, **STREAM}),
    "tools": (CHAT, {"messages": user("Hi"), "tools": [CLOCK, WEATHER], "tool_choice": named("weather")}),
    "schema": (CHAT, {"messages": user("Hi"), "response_format": schema_format(SCHEMA)}),
    "text": (TEXT, {"prompt": ["Hi", "Ho"], **SAMPLING, **ENDS, **LABELS}),
    "ids": (TEXT, {"prompt": [[72, 105]], "echo": True, "logprobs": 1, "max_tokens": 2, **STREAM}),
    "regex": (TEXT, {"prompt": "Hi", "structured_outputs": {"regex": "a{1,2}"}}),
    "decide": ("/kvgate/decide", {"prompt_tokens": 20, "max_tokens": 4, "n": 2, **TERMS, **LABELS}),
    "decide chat": ("/kvgate/decide", {"messages": HISTORY, "structured_outputs": {"choice": ["a", "b"]}}),
    "tokenize": ("/tokenize", {"messages": HISTORY, "tools": [CLOCK], "model": "chat", "add_special_tokens": False}),
    "tokenize ids": ("/tokenize", {"prompt": [72, 105], "tenant_id": "acme"}),
}
WORDS = ["prompt", "messages", "echo", "grammar", "json", "choice", "$ref", "enum", "not", "type", "object", "required"]
WORDS += ["json_schema", "ebnf", "guided_json", "suffix", "chat_template", "chat_template_kwargs", "bad_words"]
WORDS += ["previous_response_id", "item_reference", "id"]
HEADERS = [
    *("X-Api-Key", "Api-Key", "Anthropic-Version", "Anthropic-Beta"),
    *("Authorization", "X-Tenant-Id", "X-Tenant-Plan", "X-Traffic-Class", "X-Priority", "X-Deadline-Ms"),
    *("Session-Id", "X-Claude-Code-Session-Id", "X-Session-Affinity"),
    *("X-Request-Id", "X-Session-Id", "Traceparent", "Tracestate", "Accept", "Content-Type", "Content-Encoding"),
]
ODD = [text.encode(errors="surrogatepass") for text in [*TEXTS, *map(written, NUMBERS)]] + [b"\xff", b"\xa0"]
USUAL = [b"chat", b"high", b"acme", b"Bearer k", b"text/html", b"00-" + b"1" * 32 + b"-" + b"2" * 16 + b"-01", b"asc"]
values = st.lists(st.sampled_from(ODD) | st.sampled_from(USUAL), min_size=1, max_size=2).map(b"".join)
ROUTES = [
    *(("POST", path, written(body).encode()) for path, body in map(BODIES.get, ("message", "message count"))),
    *(("POST", path, written(body).encode()) for path, body in map(BODIES.get, ("chat", "ids", "decide", "tokenize"))),
    ("POST", "/v1/batches", b'{"input_file_id": "f", "endpoint": "/v1/completions", "completion_window": "24h"}'),
    ("POST", "/v1/files", b""),
    *(("GET", path, b"") for path in ("/v1/models", "/v1/files", "/v1/batches", "/ready", "/kvgate/status")),
]
TARGETS = [
    *(("GET", path) for path in ("/v1/files/{}", "/v1/files/{}/content", "/v1/batches/{}", "/{}", "/v1/models?{}={}")),
    *(("GET", f"/v1/files?{name}={{}}") for name in ("after", "limit", "order", "purpose", "{}")),
    *(("GET", f"/v1/batches?{name}={{}}") for name in ("after", "limit", "{}")),
    ("DELETE", "/v1/files/{}"),
    ("GET", "/v1/responses/{}?stream={}"),
    ("DELETE", "/v1/responses/{}"),
    ("POST", "/v1/batches/{}/cancel"),
]


@pytest.fixture(autouse=True)
def left_idle_and_observable(server):
    with no_error_logged():
        yield
        server.check_idle()
        assert server.metrics()
        strict_json(server.http.get("/kvgate/status").content)


def send(server, method, target, headers=(), body=b""):
    """With none of a client's own checks."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S)
    try:
        connection.putrequest(method, target)
        for name, value in [*headers, ("Content-Length", str(len(body)))]:
            connection.putheader(name, value)
        connection.endheaders(body)
        reply = connection.getresponse()
        return httpx2.Response(reply.status, headers=reply.getheaders(), content=reply.read())
    finally:
        connection.close()


@pytest.mark.parametrize("kind", BODIES)
def test_the_bodies_that_get_damaged_are_valid(server, kind):
    path, body = BODIES[kind]
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    assert '"error"' not in reply.text.replace('"error":null', "")
    assert '"refuse"' not in reply.text


@examples(200)
@given(st.one_of(st.tuples(st.just(path), damaged(body, words=WORDS)) for path, body in BODIES.values()))
def test_any_body_is_answered(server, sent):
    path, body = sent
    with no_error_logged():
        assert_answered(server.http.post(path, content=body))


@examples(100)
@given(
    st.sampled_from(ROUTES),
    st.lists(
        st.tuples(st.sampled_from(HEADERS), values.map(lambda value: value.translate(None, b"\0\r\n\x1b"))),
        min_size=1,
        max_size=3,
    ),
)
def test_any_headers_are_answered(server, route, headers):
    method, path, body = route
    with no_error_logged():
        assert_answered(send(server, method, path, headers, body))


@pytest.fixture(scope="module")
def stored(server):
    """Until there is a file, nothing is looked up."""
    return upload(server.openai, lines(1))


@examples(60)
@given(st.sampled_from(TARGETS), values, values)
def test_any_path_or_query_is_answered(server, stored, target, first, second):
    method, form = target
    with no_error_logged():
        assert_answered(send(server, method, form.format(quote(first, safe=""), quote(second, safe=""))))
