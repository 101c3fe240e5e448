from dataclasses import replace

import pytest

from kvgate.engine.scheduling.prefix import block_keys
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.api.conversation import Image, turn
from kvgate.gateway.generation import Chat
from kvgate.gateway.prompts.counting import ChatCounter
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt
from kvgate.policies.contract.model import PromptStrategy
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import StatedPrompt
from support.tokenizer import CHATML, VOCAB_SIZE, write_tokenizer, write_trained_tokenizer

HELLO = Chat(({"role": "user", "content": "hello"},))


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    def reader(template):
        return BackendTokenizer(
            Tokenizer(write_tokenizer(tmp_path_factory.mktemp("t"), template)), VOCAB_SIZE, "w", "tenant"
        )

    main = reader(CHATML)
    other = write_trained_tokenizer(tmp_path_factory.mktemp("t"), "metaspace", CHATML, ["<s>", "</s>"])
    return {
        "main": main,
        "base": reader(None),
        "fussy": reader("{{ raise_exception('Roles must alternate') }}"),
        "other": BackendTokenizer(Tokenizer(other), 512, "other", "tenant"),
        "narrow": replace(main, vocab_size=256),
        "retrained": replace(main, weights_id="w2"),
        "shared": replace(main, prefix_sharing="all"),
        "uncached": replace(main, prefix_sharing="none"),
    }


def test_a_prompt_is_tokenized_once_for_each_backend_with_its_block_keys(readers):
    prompt = RequestPrompt("x" * 40, readers, "acme", None)
    encoded = prompt.encode("main")
    assert encoded.tokens == list(b"x" * 40)
    assert len(encoded.block_keys) == 2
    assert encoded.block_keys == block_keys(prompt.cache_scope("main"), encoded.tokens)
    assert prompt.encode("main") is encoded
    assert prompt.encode("other").tokens == readers["other"].base.encode("x" * 40)


@pytest.mark.parametrize(
    ("source", "backend", "param", "complaint"),
    [
        ("", "main", "prompt", "no tokens"),
        ((1, VOCAB_SIZE), "main", "prompt", "0 to 257"),
        (HELLO, "narrow", "messages", "outside the model's vocabulary"),
        (HELLO, "base", "messages", "no chat template"),
        (HELLO, "fussy", "messages", "Roles must alternate"),
    ],
)
def test_a_prompt_that_a_backend_cannot_read_is_refused_by_its_field(readers, source, backend, param, complaint):
    with pytest.raises(RefusedError, match=complaint) as raised:
        RequestPrompt(source, readers, "acme", None).encode(backend)
    assert (raised.value.ruling.reason, raised.value.ruling.param) == (Reason.INVALID_REQUEST, param)


def test_token_ids_go_only_to_backends_that_read_them_as_the_first_does(readers):
    prompt = RequestPrompt((1, 2), readers, "acme", None)
    assert prompt.encode("main").tokens == prompt.encode("base").tokens == (1, 2)
    with pytest.raises(RefusedError, match="backend `other`"):
        prompt.encode("other")


def test_a_cache_scope_parts_tenants_salts_and_weights(readers):
    def scope(backend, tenant, salt=None):
        return RequestPrompt("x", readers, tenant, salt).cache_scope(backend)

    apart = [
        *(scope("main", *who) for who in [("ab",), ("a",), ("a", "b"), ("aSb",), ("ab", "c"), ("a", "bc"), ("",)]),
        scope("main", "another with the same salt", "b"),
        scope("retrained", "ab"),
        scope("shared", "ab"),
        scope("shared", "other", "ab"),
    ]
    assert len(set(apart)) == len(apart)
    assert scope("main", "ab") == apart[0]
    assert scope("shared", "a") == scope("shared", "b")


def test_without_sharing_there_is_no_scope_and_no_key(readers):
    prompt = RequestPrompt("x" * 40, readers, "acme", "salt")
    assert (prompt.cache_scope("uncached"), prompt.encode("uncached").block_keys) == (None, ())


def test_a_shortened_prompt_has_keys_of_its_own(readers):
    prompt = RequestPrompt("a" * 40 + "b" * 20, readers, "acme", None)
    short = prompt.shorten("main", PromptStrategy.KEEP_TAIL, 20)
    alike = RequestPrompt("b" * 20, readers, "acme", None).encode("main")
    assert (short.tokens, short.block_keys) == (alike.tokens, alike.block_keys)


def test_block_keys_part_at_a_different_image_and_outlast_a_change_of_forecast(readers):
    def keys(url, forecast):
        base = readers["main"].base
        reader = replace(readers["main"], counter=ChatCounter(base), media_tokens=lambda tenant, media: forecast)
        chat = Chat((turn("user", ["x" * 64, Image(url), "y" * 300]),))
        encoded = RequestPrompt(chat, {"main": reader}, "acme", None).encode("main")
        assert 0 <= len(encoded.tokens) // 16 - len(encoded.block_keys) <= 5  # the end of the text has no key
        return encoded.block_keys

    cat, dog = keys("data:,cat", 160), keys("data:,dog", 160)
    assert cat[:3] == dog[:3]
    assert set(cat[5:]).isdisjoint(dog)
    assert set(keys("data:,cat", 1600)) == set(cat)


def test_a_stated_count_stands_for_a_prompt():
    prompt = StatedPrompt(18_400)
    assert len(prompt.encode("main").tokens) == 18_400
    assert [len(prompt.shorten("main", PromptStrategy.KEEP_TAIL, n).tokens) for n in (0, 9, 10**6)] == [1, 9, 18_400]
