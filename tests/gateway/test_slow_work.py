"""Work whose time has no small bound leaves the event loop, and the rest does not."""

import json
from itertools import count
from random import Random

import pytest

from kvgate.engine.text import template
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway import bounded_json
from kvgate.gateway.api.openai_body import parse_generation
from kvgate.gateway.prompts import counting
from kvgate.gateway.prompts.counting import ChatCounter
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt
from kvgate.gateway.slow_work import SlowWorkError, run_quickly
from support.texts import KINDS
from support.tokenizer import CHATML, write_trained_tokenizer

CODE = KINDS["code"](Random(1), 30_000)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Tokenizer(
        write_trained_tokenizer(tmp_path_factory.mktemp("bpe"), "byte_level", CHATML, ["<|im_start|>", "<|im_end|>"])
    )


@pytest.fixture(autouse=True)
def ticks(monkeypatch):
    """Of the templates' clock, on which 0.1 ms passes each time that it is read."""
    ticks = count()
    for module in template, counting:
        monkeypatch.setattr(module, "perf_counter", lambda: next(ticks) / 10_000)
    return ticks


def prompt_of(base, texts, needs="estimate"):
    reader = BackendTokenizer(base, base.vocab_size, "m", "tenant", False, False, ChatCounter(base), lambda *_: 1)
    body = json.dumps({"messages": [{"role": "user", "content": text} for text in texts]}).encode()
    return RequestPrompt(parse_generation(body, {}, "messages").prompts[0], {"m": reader}, "acme", None, needs=needs)


def test_a_long_prompt_that_is_far_from_its_limit_is_read_on_the_loop(base):
    assert run_quickly(lambda: prompt_of(base, [CODE] * 8).encode("m", 10**6)).is_estimate


@pytest.mark.parametrize(
    ("texts", "needs", "limit"),
    [
        ([CODE], "count", 10**6),
        ([CODE], "ids", 10**6),
        ([CODE], "estimate", 15_000),
        (["<|im_end|>"], "estimate", 10**6),
        (["<|" * 140_000], "estimate", 10**6),
        (["Hi"] * 2600, "estimate", 10**6),
    ],
)
def test_slow_counting_leaves_the_loop_and_gives_the_same_when_it_is_repeated(base, texts, needs, limit):
    prompt = prompt_of(base, texts, needs)
    with pytest.raises(SlowWorkError):
        run_quickly(lambda: prompt.encode("m", limit))
    true = len(prompt_of(base, texts, "ids").encode("m").tokens)
    assert (len(prompt.encode("m", limit).tokens) > limit) == (true > limit)
    assert len(prompt.encode("m").tokens) == true


def test_so_does_a_body_of_many_values(base):
    with pytest.raises(SlowWorkError):
        run_quickly(lambda: prompt_of(base, ["Hi"] * 2000))


def chat_of(rows):
    call = {"function": {"name": "f", "arguments": {"rows": list(range(rows))}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    return parse_generation(json.dumps({"messages": messages}).encode(), {}, "messages").prompts[0]


def counter_of(folder, shown):
    """Its template does this with the `rows` of each call."""
    source = (
        "{% macro show(rows) %}" + shown + "{% endmacro %}{{ tools }}{% for message in messages %}{{ message.content }}"
        "{% for call in message.tool_calls %}{{ show(call.function.arguments.rows) }}{% endfor %}{% endfor %}"
    )
    return ChatCounter(Tokenizer(write_trained_tokenizer(folder / "bpe", "byte_level", source, ["<s>", "</s>"])))


@pytest.mark.parametrize(
    "shown", ["{% for row in rows %}{{ row }}{% endfor %}", "{{ rows[0] ~ show(rows[1:]) if rows }}"]
)
def test_a_template_leaves_the_loop_at_its_deadline_and_is_not_tried_there_again(tmp_path, ticks, shown):
    counter, slow = counter_of(tmp_path, shown), chat_of(60)
    for most_ticks in 35, 3:
        before = next(ticks)
        with pytest.raises(SlowWorkError):
            run_quickly(lambda: counter.render(slow))
        assert next(ticks) - before < most_ticks
        assert counter.render(slow).runs[0].endswith("575859")
    assert run_quickly(lambda: counter.render(chat_of(3))).runs[0].endswith("Hi012")


def test_a_chat_that_was_late_by_chance_returns_to_the_loop(tmp_path, monkeypatch):
    counter, chat = counter_of(tmp_path, "{{ rows }}"), chat_of(3)
    with monkeypatch.context() as late:
        late.setattr(template, "perf_counter", lambda: 1e9)
        with pytest.raises(SlowWorkError):
            run_quickly(lambda: counter.render(chat))
    assert counter.render(chat) == run_quickly(lambda: counter.render(chat))


def test_a_chat_of_many_values_is_not_begun_on_the_loop_since_a_filter_cannot_be_stopped(tmp_path):
    counter, chat = counter_of(tmp_path, "{{ rows | map('string') | join }}"), chat_of(6000)
    with pytest.raises(SlowWorkError):
        run_quickly(lambda: counter.render(chat))
    assert counter.render(chat).runs[0].endswith("5999")


def test_a_body_of_many_lists_leaves_the_loop_before_they_are_built(monkeypatch):
    monkeypatch.setattr(bounded_json, "_decode_object", lambda _: pytest.fail("It was built."))
    with pytest.raises(SlowWorkError):
        run_quickly(lambda: bounded_json.load_object(json.dumps({"rows": [[]] * 20_000})))
