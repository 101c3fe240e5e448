"""Work whose time has no small bound leaves the event loop, and the rest does not."""

import json
from random import Random

import pytest

from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.api.openai_body import parse_generation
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


def prompt_of(base, texts, needs="estimate"):
    reader = BackendTokenizer(base, base.vocab_size, "m", "tenant", False, False, ChatCounter(base), lambda *_: 1)
    body = json.dumps({"messages": [{"role": "user", "content": text} for text in texts]}).encode()
    return RequestPrompt(parse_generation(body, {}, "messages").prompts[0], {"m": reader}, "acme", None, needs=needs)


def test_a_long_prompt_that_is_far_from_its_limit_is_read_on_the_loop(base):
    assert run_quickly(lambda: prompt_of(base, [CODE] * 10).encode("m", 10**6)).is_estimate


@pytest.mark.parametrize(
    ("texts", "needs", "limit"),
    [
        ([CODE], "count", 10**6),
        ([CODE], "ids", 10**6),
        ([CODE], "estimate", 15_000),
        (["<|im_end|>"], "estimate", 10**6),
        (["Hi"] * 600, "estimate", 10**6),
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
