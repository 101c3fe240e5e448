"""The formats of Qwen3-Coder, Mistral and SmolLM2: each is detected, and a history is written back in it."""

import json
import re

import pytest
import tokenizers

from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tool_parser import ToolParser
from kvgate.engine.text.tools import MISTRAL, MISTRAL_LIST, PROMPTED, QWEN3_CODER, SMOLLM2, Tools, whole_calls
from support.tokenizer import CHATML, write_trained_tokenizer
from support.tools import CLOCK, WEATHER, tool

SPECIALS = ["<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
TOOLS = Tools((WEATHER, CLOCK))
ASKED = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
IDS = ["call_0123456789_1", "toolu_0123456789_1"]
QUESTION = {"role": "user", "content": "Hello"}
SMOL = "<|im_start|>system\nAn assistant named SmolLM<|im_end|>\n" + CHATML


def template(calls, result="{{ id(m.tool_call_id) }}"):
    """`calls` writes those of the message `m`, as the real template does in more words."""
    return (
        "{% macro id(text) %}{{ text if text | length == 9 else raise_exception('Nine characters.') }}{% endmacro %}"
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}"
        "{% if m.role == 'tool' %} for "
        + result
        + "{% elif m.tool_calls %}"
        + calls
        + "{% endif %}<|im_end|>{% endfor %}"
    )


XML = template(
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}",
    result="",
)
LISTED = template(
    "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=id(c.id)) | tojson }}"
    "{{ ']' if loop.last else ', ' }}{% endfor %}"
)
WITH_IDS = template(
    "[TOOL_CALLS]{% for c in m.tool_calls %}{{ c.function.name }}[CALL_ID]{{ id(c.id) }}"
    "[ARGS]{{ c.function.arguments | tojson }}{{ '' if loop.last else '[TOOL_CALLS]' }}{% endfor %}"
)
NAMED = WITH_IDS.replace("[CALL_ID]{{ id(c.id) }}", "")


def model(folder, source, **config):
    write_trained_tokenizer(folder, "byte_level", source, SPECIALS)
    (folder / "config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def text_of(folder, tokens):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens, skip_special_tokens=False)


def round_of(asked, ids=IDS):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, asked, strict=False)
    ]
    results = [{"role": "tool", "content": f"{c['function']['name']}!", "tool_call_id": c["id"]} for c in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("source", "style"),
    [(XML, QWEN3_CODER), (LISTED, MISTRAL_LIST), (WITH_IDS, MISTRAL), (NAMED, MISTRAL)],
    ids=["xml", "listed", "with_ids", "named"],
)
def test_calls_as_a_template_writes_them_are_read_back_from_its_tokens(tmp_path, source, style):
    ours = model(tmp_path, source)
    spoken = b"".join(map(ours.token_bytes, ours.encode_chat([QUESTION, *round_of(ASKED)], tools=TOOLS))).decode()
    _, deltas = ToolParser(ours.call_format, TOOLS).push(spoken)
    functions = [call["function"] for call in whole_calls(deltas)]
    assert (ours.call_format, [(f["name"], json.loads(f["arguments"])) for f in functions]) == (style, ASKED)


def test_mistral_is_given_nine_character_ids_that_still_pair_calls_with_results(tmp_path):
    chat = [QUESTION, *round_of(ASKED), *round_of(ASKED[:1], ["a1B2c3D4e"])]
    text = text_of(tmp_path, model(tmp_path, WITH_IDS).encode_chat(chat, tools=TOOLS))
    ids = re.findall(r"\[CALL_ID\]([A-Za-z0-9]{9})\[", text)
    assert ids == re.findall(r"! for (\w+)", text)
    assert (len(set(ids)), ids[2]) == (3, "a1B2c3D4e")


@pytest.mark.parametrize(
    ("source", "width", "style"), [(SMOL, 2048, SMOLLM2), (SMOL, 576, PROMPTED), (CHATML, 2048, PROMPTED)]
)
def test_smollm2_is_known_by_its_template_and_its_size(tmp_path, source, width, style):
    assert model(tmp_path, source, hidden_size=width).call_format is style


def test_smollm2_reads_results_after_its_question_and_is_offered_only_the_tools_that_it_has_yet_to_use(tmp_path):
    ours, offer = model(tmp_path, SMOL, hidden_size=2048), (WEATHER, CLOCK, tool("map"))

    def read(chat, choice="auto"):
        text = text_of(tmp_path, ours.encode_chat(chat, tools=Tools(offer, choice)))
        return text, re.findall(r'"function": {"name": "(\w+)"', text)

    once = [QUESTION, *round_of(ASKED[:1])]
    twice = [*once, *round_of(ASKED[1:])]
    text, offered = read(once)
    assert 'user\nHello\n\nweather(city="Oslo", days=2) returned: weather!\n' in text
    assert (offered, text.count("<|im_start|>assistant")) == (["clock", "map"], 1)
    assert (read(twice)[1], read(twice, "required")[1]) == ([], ["map"])
    assert "system\nYou are a helpful assistant. Answer from the results" in read(twice)[0]
    assert read([*twice, {"role": "assistant", "content": "Cold."}, QUESTION])[1] == ["weather", "clock", "map"]
