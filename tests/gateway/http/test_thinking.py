"""Thinking, template variables, a prefilled turn and `min_tokens`, as a caller of the engine sees them."""

import json

import pytest

from support.server import serving, user
from support.tokenizer import CHATML

# The model opens the block itself, as Qwen 3 does, unless `opens` has the template do it, as DeepSeek-R1's does.
TEMPLATE = r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% elif opens %}{{ '<think>\n' }}{% endif %}
{%- endif %}"""
OPENS = {"chat_template_kwargs": {"opens": True}}
BLOCK = "<think>\nHm. END\n</think>"
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


def served(folder, template):
    (folder / "model").mkdir()
    (folder / "model" / "chat_template.jinja").write_text(template)
    return serving(folder)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with served(tmp_path_factory.mktemp("thinker"), TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with served(tmp_path_factory.mktemp("plain"), CHATML) as server:
        yield server


def post(server, script, prefill=None, **fields):
    messages = user(f"[[{script}]]")
    if prefill is not None:
        messages, fields = (
            [*messages, {"role": "assistant", "content": prefill}],
            fields | {"continue_final_message": True},
        )
    body = {"messages": messages, "max_tokens": 200, "temperature": 0, **fields}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status()


def parts(server, script, **fields):
    message = post(server, script, **fields).json()["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"]


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (f"{BLOCK}\n\nYes", {}, ("Hm. END", "Yes")),
        ("Hm.\n</think>\n\nYes </think>", OPENS, ("Hm.", "Yes </think>")),
        ("Use <think>", {}, (None, "Use <think>")),
        ("<thi", {}, (None, "<thi")),
        (f"{BLOCK}Yes", {"max_tokens": 11}, ("Hm.", "")),
        (f"{BLOCK}Yes END no", {"stop": "END"}, ("Hm. END", "Yes ")),
        ("Yes </think>", OPENS | {"reasoning_effort": "none"}, (None, "Yes </think>")),
        ("m.</think>Yes", {"prefill": "<think>H"}, ("m.", "Yes")),
        ("<think>es", {"prefill": "Y"}, (None, "<think>es")),
    ],
)
def test_thinking_is_split_from_the_answer(thinker, script, fields, expected):
    assert parts(thinker, script, **fields) == expected


def test_a_stream_has_the_thinking_under_both_names_and_counts_its_tokens(thinker):
    options = {"max_tokens": 99, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = thinker.openai.chat.completions.create(model="", messages=user(f"[[{BLOCK}\n\nYes]]"), **options)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    texts = ["".join(each.get(name) or "" for each in deltas) for name in ("reasoning", "reasoning_content", "content")]
    assert texts == ["Hm. END", "Hm. END", "Yes"]
    assert last.usage.completion_tokens_details.reasoning_tokens == len(BLOCK)


def test_a_model_that_does_not_think_keeps_its_tags(plain):
    assert parts(plain, f"{BLOCK}Yes", thinking_token_budget=1) == (None, f"{BLOCK}Yes")


@pytest.mark.parametrize(("script", "answer"), [(f"{BLOCK}\n\nYes", "Yes"), ("<this", "<this")])
def test_logprobs_are_those_of_the_content(thinker, script, answer):
    entries = post(thinker, script, logprobs=True).json()["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == list(answer)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_a_call_after_the_thinking_is_made(thinker, choice):
    reply = post(thinker, f"<think>Or {CALL}?</think>\n\n{CALL}", tools=[TOOL], tool_choice=choice).json()["choices"][0]
    assert (reply["finish_reason"], reply["message"]["reasoning_content"]) == ("tool_calls", f"Or {CALL}?")
    assert [call["function"]["name"] for call in reply["message"]["tool_calls"]] == ["look"]


@pytest.mark.parametrize(
    ("script", "fields", "thinking"),
    [(f"{BLOCK}\n\n{{}} no", {}, "Hm. END"), ("Hm.</think>{} no", OPENS, "Hm."), ("{} no", {}, None)],
)
def test_a_format_binds_the_answer_and_not_the_thinking(thinker, script, fields, thinking):
    thought, answer = parts(thinker, script, response_format={"type": "json_object"}, **fields)
    assert (thought, type(json.loads(answer))) == (thinking, dict)


def test_thinking_is_closed_at_its_budget(thinker):
    assert parts(thinker, "Let me think", thinking_token_budget=6, **OPENS) == ("Let me", "Let me think")


def test_what_the_template_has_no_use_for_is_named_and_not_refused(thinker, plain):
    def ignored(server, **fields):
        return post(server, "Yes", **fields).headers.get("x-kvgate-ignored")

    assert ignored(thinker, reasoning_effort="none", **OPENS) is None
    assert ignored(thinker, reasoning_effort="high") == ignored(plain, reasoning_effort="none") == "reasoning_effort"
    assert ignored(plain, **OPENS) == "chat_template_kwargs.opens"
    assert [ignored(each, thinking_token_budget=9) for each in (thinker, plain)] == [None, "thinking_token_budget"]


def test_an_effort_is_named_as_its_own_api_spells_it(plain):
    body = {"model": "chat", "input": "[[Yes]]", "reasoning": {"effort": "none"}}
    assert plain.http.post("/v1/responses", json=body).headers["x-kvgate-ignored"] == "reasoning.effort"


def test_an_effort_switches_thinking_on_unless_the_callers_variables_say_otherwise(tmp_path):
    with served(tmp_path, CHATML + "{{ '<think>' if thinking else '</think>' }}") as server:
        asked = [
            {},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False}},
        ]
        assert [parts(server, "Hm", **fields) for fields in asked] == [(None, "Hm"), ("Hm", ""), (None, "Hm")]


def test_a_stop_string_counts_only_after_min_tokens(plain):
    answers = [parts(plain, "ab.cd.ef", stop=".", min_tokens=least)[1] for least in (2, 3)]
    assert answers == ["ab", "ab.cd"]
