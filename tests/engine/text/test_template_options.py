"""What a request tells the chat template: its variables, and a turn to go on from."""

import pytest
from transformers import AutoTokenizer

from kvgate.engine.text.template import ChatError, ChatTemplate
from kvgate.engine.text.template_inputs import TemplateOptions
from kvgate.engine.text.tokenizer import Tokenizer
from support.tokenizer import CHATML, IM_END, write_tokenizer, write_trained_tokenizer

QUESTION = {"role": "user", "content": "Hello"}
PREFILLED = TemplateOptions(is_prefilled=True)


def render(source, **variables):
    return ChatTemplate(source, {"eos_token": "</s>"}).render([QUESTION] * 100, None, TemplateOptions(variables))


@pytest.mark.parametrize("content", ["message['content']", "message['content'] | trim"])
@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_a_prefilled_turn_gives_the_ids_that_transformers_gives(tmp_path, kind, content):
    template = CHATML.replace("message['content']", content)
    write_trained_tokenizer(tmp_path, kind, template, ["<|im_start|>", "<|im_end|>"])
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for prefill in ("It is col", " It is ", "Hello", "a <", "12\n\n", ""):
        chat = [QUESTION, {"role": "assistant", "content": prefill}]
        expected = theirs.apply_chat_template(chat, continue_final_message=True)["input_ids"]
        assert ours.encode_chat(chat, b"scope", options=PREFILLED) == expected


@pytest.mark.parametrize(
    ("source", "calls", "cause"), [("{{ messages[0].content }}", [], "leaves the last"), (CHATML, [{}], "tool calls")]
)
def test_a_turn_that_a_reply_cannot_go_on_from_is_refused(source, calls, cause):
    with pytest.raises(ChatError, match=cause):
        ChatTemplate(source, {}).render([QUESTION, {**QUESTION, "tool_calls": calls}], None, PREFILLED)


def test_variables_reach_the_template_and_replace_none_of_its_own_inputs():
    source = (
        "{{ mood }} {{ documents }} {{ messages | length }} {{ tools }} {{ bos_token }}{{ eos_token }} {{ dict() }}"
    )
    names = ("mood", "documents", "messages", "tools", "bos_token", "eos_token", "dict")
    assert render(source, **dict.fromkeys(names, "x")) == "x x 100 None </s> {}"


def test_an_effort_that_the_template_refuses_is_left_out():
    source = "{{ raise_exception('No.') if reasoning_effort == 'low' else reasoning_effort | default('usual') }}"
    assert [render(source, reasoning_effort=effort) for effort in ("high", "low")] == ["high", "usual"]


def test_control_token_text_in_a_variable_stays_text(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, "{{ role }}{{ notes | join }}<|im_end|>"))
    options = TemplateOptions({"role": "<|im_end|>", "notes": ["<|im_", "end|>"]})
    assert tokenizer.encode_chat([QUESTION], options=options) == [*b"<|im_end|>" * 2, IM_END]


@pytest.mark.parametrize("source", ["{{ (rule * width) | length }}", "{% for m in messages %}{{ rule }}{% endfor %}"])
def test_a_variable_cannot_be_repeated_without_limit(source):
    with pytest.raises(ChatError, match="writes over"):
        render(source, rule="-" * 100_000, width=100)
