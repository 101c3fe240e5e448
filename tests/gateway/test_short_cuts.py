"""The quick ways to read and write JSON give what the thorough ones do."""

import json
from random import Random

import pytest

from kvgate.engine.text.template import ChatError, ChatTemplate, to_json
from kvgate.gateway import bounded_json, fields
from kvgate.gateway.api.messages import parse_message
from kvgate.gateway.api.openai_body import parse_generation
from kvgate.policies.decisions import RefusedError

ATOMS = [0, -7, 2**70, 1.5, 1e16, 1e-5, -2.5e-9, 1e300, True, None, "", 'é"\\\n\x7f\x01/', "1e5", "🙂\u2028"]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "you"}]},
        {"role": "assistant", "content": None, "refusal": None, "reasoning": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": None}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1", "is_error": True}]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
}


def random_value(rng, depth=3):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(ATOMS)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"{rng.choice(ATOMS)}{at}": item for at, item in enumerate(items)}


def changed(rng, value):
    if rng.random() < 0.02:
        return rng.choice(ATOMS)
    if isinstance(value, dict):
        added = {rng.choice(["mood", "cache_control", "audio"]): rng.choice(ATOMS)} if rng.random() < 0.1 else {}
        return {key: changed(rng, item) for key, item in value.items() if rng.random() > 0.02} | added
    return [changed(rng, item) for item in value] if isinstance(value, list) else value


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except RefusedError as error:
        return error.ruling


def test_a_template_writes_json_as_the_standard_library_does():
    for seed in range(1000):
        value, indent = random_value(Random(seed)), (None, None, 0, 2, 4)[seed % 5]
        assert to_json(value, indent=indent) == json.dumps(value, ensure_ascii=False, indent=indent), seed


def test_a_body_is_loaded_or_refused_alike_whatever_its_size(monkeypatch):
    documents = [json.dumps({"a": random_value(Random(seed))}) for seed in range(200)]
    documents += ['{"a":' + "[" * depth + inner + "]" * depth + "}" for depth in range(29, 35) for inner in ("", "1")]
    documents += ['{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a": 1, "a": 2}', "\ufeff{}", "[]", '{"a": "\t"}']
    documents += ['{"a": %s}' % ("9" * 5000), json.dumps({"a": [[]] * 200_001}), json.dumps({"a": [1] * 200_001})]
    quick = [outcome(bounded_json.load_object, document.encode()) for document in documents]
    monkeypatch.setattr(bounded_json, "_QUICK_BYTES", 0)
    assert quick == [outcome(bounded_json.load_object, document.encode()) for document in documents]


@pytest.mark.parametrize(
    ("body", "parse"),
    [(CHAT, lambda body, headers: parse_generation(body, headers, "messages")), (MESSAGE, parse_message)],
)
def test_an_item_that_is_read_in_one_call_comes_out_as_it_does_field_by_field(monkeypatch, body, parse):
    bodies = [json.dumps(changed(Random(seed), body)).encode() for seed in range(500)]

    def outcomes():
        results = [outcome(parse, each, {}) for each in bodies]
        return [(each.prompts, each.ignored) if hasattr(each, "prompts") else each for each in results]

    quick = outcomes()
    monkeypatch.setattr(fields, "read_plain", lambda schema, values: None)
    assert quick == outcomes()
    assert 100 < sum(type(each) is tuple for each in quick) < 400


@pytest.mark.parametrize(
    "reach",
    [
        "m.__class__.__name__",
        "m.pop('role')",
        "messages.append(1)",
        "loop.__class__.mro()",
        "'{0.__class__.x}'.format(m)",
    ],
)
def test_a_template_stays_in_its_sandbox_on_every_render(reach):
    template = ChatTemplate(
        "{% for m in messages %}{{ m.role.upper() }}{{ loop.index }}{{ REACH }}{% endfor %}".replace("REACH", reach), {}
    )
    for _ in range(3):
        with pytest.raises(ChatError, match="SecurityError"):
            template.render([{"role": "user", "content": ""}])
