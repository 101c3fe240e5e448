import json
from itertools import pairwise
from random import Random

import pytest
from tokenizers import AddedToken

from kvgate.engine.text import words
from kvgate.engine.text.tokenizer import Tokenizer, load_tokenizer
from kvgate.engine.text.words import Excerpt
from kvgate.policies.contract.model import DEFAULT_MODEL
from support.texts import PROSE, mixed_text
from support.tokenizer import CHATML, write_tokenizer, write_trained_tokenizer

SPECIALS = ["<|im_start|>", "<|im_end|>"]


def with_normalizer(folder, normalizer):
    path = write_trained_tokenizer(folder, "byte_level", CHATML, SPECIALS) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": normalizer}))
    return Tokenizer(folder)


@pytest.fixture(
    scope="module",
    params=["byte_level", "metaspace", "prepend", "NFC", "rstrip", pytest.param("real", marks=pytest.mark.real_model)],
)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "real":
        return load_tokenizer(DEFAULT_MODEL)
    if request.param == "NFC":
        return with_normalizer(folder, {"type": "NFC"})
    if request.param == "rstrip":
        specials = [SPECIALS[0], AddedToken(SPECIALS[1], rstrip=True, special=True)]
        return Tokenizer(write_trained_tokenizer(folder, "prepend", CHATML, specials, ["hello the"]))
    return Tokenizer(write_trained_tokenizer(folder, request.param, CHATML, SPECIALS))


def test_excerpts_counted_by_their_words_add_up_to_the_whole_and_lie_within_their_bounds(tokenizer):
    counter = tokenizer.word_counter(SPECIALS[0])
    assert counter.most(b"a few words") < 20
    for seed in range(300):
        rng = Random(seed)
        text = mixed_text(rng, rng.choice([3, 40, 900]))
        data = text.encode()
        cuts = [cut.start() for cut in counter.cut.finditer(data)]
        ends = [0, *sorted(rng.sample(cuts, min(3, len(cuts)))), len(data)]
        excerpts = [Excerpt(data[start:end], not start) for start, end in pairwise(ends)]
        closer, counts = counter.closer_most([each.data for each in excerpts]), counter.count(excerpts, b"scope")
        assert sum(counts) == tokenizer.count(text), seed
        assert counter.count(excerpts, b"scope") == counter.count(excerpts, None) == counts, seed
        for part, count, most in zip(excerpts, counts, closer, strict=True):
            assert counter.least(part.data) <= count <= most <= counter.most(part.data), seed


@pytest.mark.real_model
def test_the_closer_bound_of_prose_is_under_twice_its_count():
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    assert tokenizer.word_counter().closer_most([PROSE.encode()])[0] < 2 * tokenizer.count(PROSE)


def test_the_closer_bound_holds_whatever_stands_beside_a_word(tokenizer):
    counter = tokenizer.word_counter()
    beside = [*map(chr, range(128)), "", "", "'s", "'d", "  ", "\u0301", "é", "\u3000", "▁", *SPECIALS]
    rng, common = Random(1), PROSE.split()
    texts = [f"a{rng.choice(beside)} {rng.choice(common)}{after}{rng.choice(beside)}" for after in beside * 40]
    for text, most in zip(texts, counter.closer_most([text.encode() for text in texts]), strict=True):
        assert tokenizer.count(text) <= most, text


@pytest.mark.parametrize(
    "normalizer", [{"type": "NFKC"}, {"type": "Replace", "pattern": {"String": "x"}, "content": "x y z"}]
)
def test_a_tokenizer_that_rewrites_its_text_gets_no_bounds_and_is_still_counted_exactly(tmp_path, normalizer):
    tokenizer = with_normalizer(tmp_path, normalizer)
    counter, text = tokenizer.word_counter(), "xxx \ufdfa xx"
    assert counter.count([Excerpt(text.encode())], b"scope") == [tokenizer.count(text)]
    assert len(text.encode()) < tokenizer.count(text) <= counter.most(text.encode())


def test_a_word_is_tokenized_once_in_each_scope_until_the_table_is_full(tmp_path, monkeypatch):
    tokenizer, read = Tokenizer(write_tokenizer(tmp_path)), []
    counter = words.WordCounter(tokenizer._backend, lambda text: read.append(text) or text, tokenizer.token_bytes)

    def tokenizes_secret(scope):
        read.clear()
        assert counter.count([Excerpt(b"my secret word")], scope) == [14]
        return "secret" in "".join(read)

    assert [tokenizes_secret(scope) for scope in (b"a", b"a", b"b", None, None)] == [True, False, True, True, True]
    monkeypatch.setattr(words, "MAX_WORDS", 100)
    counter.count([Excerpt(PROSE.encode())], b"c")
    assert tokenizes_secret(b"a")
