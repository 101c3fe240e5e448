"""A gateway still reads each request field and header that the HTTP reference shows."""

import re

import pytest
from stable.surface import REFERENCE

from support.server import serving, user

TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
# Valid bodies, which between them use every field.
CHATS = [
    {"model": "chat", "task_type": "chat", "tenant_id": "acme", "priority": "low", "deadline_ms": 3_600_000},
    {"request_id": "one", "prompt_cache_key": "session", "cache_salt": "salt", "n": 2, "max_completion_tokens": 4},
    {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 7, "logit_bias": {"65": 1}},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1, "logprobs": True, "top_logprobs": 2},
    {"stop": ["."], "stop_token_ids": [65], "ignore_eos": True, "max_tokens": 4, "reasoning_effort": "none"},
    {"min_tokens": 2, "thinking_token_budget": 4, "include_reasoning": False, "chat_template_kwargs": {"a": 1}},
    {"continue_final_message": True, "messages": [*user("Hi"), {"role": "assistant", "content": "Well"}]},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": True},
    {"user": "ada", "safety_identifier": "ada", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
    {"prompt_cache_options": {}, "prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "Hi"}},
]
BODIES = [*({"messages": user("Hi"), **fields} for fields in CHATS), {"prompt": "Hi", "echo": True}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("requests")) as server:
        yield server


def test_the_bodies_use_every_documented_parameter():
    section = (REFERENCE / "http.md").read_text().partition("\n## Parameters\n")[2].partition("\n#")[0]
    names = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|([^|]+)", section, re.MULTILINE)))
    assert names
    assert set(names) - {name for body in BODIES for name in body} == set()


@pytest.mark.parametrize("body", BODIES, ids=lambda body: list(body)[1])
def test_each_field_is_accepted(server, body):
    reply = server.http.post("/kvgate/decide", json=body)
    assert (reply.status_code, reply.json().get("decision")) == (200, "accept"), reply.text


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("X-Tenant-Id", "*"),
        ("X-Tenant-Plan", "unknown"),
        ("X-Traffic-Class", "unknown"),
        ("X-Priority", "unknown"),
        ("X-Deadline-Ms", "soon"),
        ("X-Request-Id", "x" * 200),
        ("X-Session-Id", "x" * 2000),
    ],
    ids=lambda text: text[:20],
)
def test_each_header_is_read(server, header, value):
    assert server.complete(headers={header: value}).status_code == 400
