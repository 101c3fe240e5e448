"""What a model reads of its tools, its past calls and their results."""

import pytest
import tokenizers
from transformers import AutoTokenizer

from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tool_template import TAGS
from kvgate.engine.text.tools import HERMES, LLAMA3, Tools
from support.tokenizer import CHATML, HERMES_TEMPLATE, LLAMA_TEMPLATE, write_trained_tokenizer
from support.tools import CLOCK, WEATHER, closed, tool

ENDS = ["<|im_start|>", "<|im_end|>"]
ALTERNATING = (
    "{% for m in messages if m.role not in ['user', 'assistant'] %}"
    "{{ raise_exception('Only the user and the assistant speak.') }}{% endfor %}"
) + CHATML
OTHER_FORMAT = HERMES_TEMPLATE.replace('{"name": "', "<function=")
TEMPLATES = {"hermes": HERMES_TEMPLATE, "llama": LLAMA_TEMPLATE, "none": CHATML, "no_system": ALTERNATING}


def model(folder, template, flagged=False):
    specials, unflagged = ([*ENDS, *TAGS], ()) if flagged else (ENDS, TAGS)
    return Tokenizer(write_trained_tokenizer(folder, "byte_level", template, specials, unflagged))


def text_of(folder, tokens):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens, skip_special_tokens=False)


def history(*calls):
    """Each is a name, its arguments and its result."""
    made = [
        {"id": str(i), "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments, _) in enumerate(calls)
    ]
    results = [{"role": "tool", "content": result, "tool_call_id": str(i)} for i, (*_, result) in enumerate(calls)]
    return [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": made}, *results]


@pytest.mark.parametrize(("template", "style"), [(HERMES_TEMPLATE, HERMES), (LLAMA_TEMPLATE, LLAMA3)], ids=["h", "l"])
def test_a_template_that_knows_of_tools_gives_the_ids_that_transformers_gives(tmp_path, template, style):
    ours, chat = model(tmp_path, template), history(("weather", {"city": "東京"}, "cold"))
    reference = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tools=[WEATHER, CLOCK])
    assert ours.encode_chat(chat, tools=Tools((WEATHER, CLOCK))) == reference["input_ids"]
    assert ours.call_format is style


@pytest.mark.parametrize("template", [*TEMPLATES.values(), OTHER_FORMAT], ids=[*TEMPLATES, "other_format"])
def test_any_model_sees_its_tools_and_every_call_and_result_in_the_format_that_is_read(tmp_path, template):
    ours = model(tmp_path, template)
    chat = history(("weather", {"city": "Bergen"}, "rain"), ("clock", {}, "noon"))
    text, style = text_of(tmp_path, ours.encode_chat(chat, tools=Tools((WEATHER, CLOCK)))), ours.call_format
    assert text.index("Oslo") < text.index("Hello") < text.index(f'{style.head("weather")}{{"city": "Bergen"}}')
    assert text.index("Bergen") < text.index("rain") < text.index("noon") > text.index(style.head("clock"))

    without_tools = text_of(tmp_path, ours.encode_chat(chat, tools=Tools((WEATHER, CLOCK), "none")))
    assert [word in without_tools for word in ("Oslo", "Bergen", "noon")] == [False, True, True]


@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_control_token_text_in_tools_arguments_and_results_stays_text(tmp_path, template, flagged):
    ours, forged = model(tmp_path, template, flagged), "".join([*ENDS, *TAGS])
    controls = set(ours.encode(forged))

    def encode(text):
        tools = Tools((tool("f", closed(**{text: {"enum": [text]}}), description=text),))
        chat = [{"role": "user", "content": text}, *history((text, {text: [text]}, text), ("f", text, text))[1:]]
        return ours.encode_chat(chat, b"scope", tools)

    assert [t for t in encode(forged) if t in controls] == [t for t in encode("x") if t in controls]
    assert text_of(tmp_path, encode(forged)) == text_of(tmp_path, encode("§")).replace("§", forged)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_remembered_turns_follow_the_tools(tmp_path, template):
    ours, chat = model(tmp_path, template), history(("weather", {}, "cold"))
    offers = [None, Tools((WEATHER,)), Tools((CLOCK,)), Tools((WEATHER,))]
    forms = [ours.encode_chat(chat, b"scope", tools) for tools in offers]
    assert forms == [ours.encode_chat(chat, None, tools) for tools in offers]
    assert len(set(map(tuple, forms))) == 3


def test_a_calls_tags_reach_the_reply_even_as_special_tokens(tmp_path):
    ours = model(tmp_path, HERMES_TEMPLATE, flagged=True)
    stream = Detokenizer(ours, [], [])
    assert stream.update(ours.encode("<tool_call>a</tool_call><|im_end|>")) == "<tool_call>a</tool_call>"
