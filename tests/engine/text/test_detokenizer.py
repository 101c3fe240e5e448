from itertools import pairwise, product
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.tokenizer import Tokenizer
from support.tokenizer import CHATML, IM_END, IM_START, VOCAB_SIZE, write_tokenizer, write_trained_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module", params=["byte_level", "metaspace", "prepend"])
def trained(request, tmp_path_factory):
    return Tokenizer(write_trained_tokenizer(tmp_path_factory.mktemp("bpe"), request.param, CHATML, ["<s>", "</s>"]))


def pieces(detokenizer, tokens):
    return [*(detokenizer.update([token]) for token in tokens), detokenizer.flush()]


def every_split(data):
    for cuts in product((False, True), repeat=len(data) - 1):
        edges = [0, *(i + 1 for i, cut in enumerate(cuts) if cut), len(data)]
        yield [data[start:end] for start, end in pairwise(edges)]


def until_first_stop(text, stop):
    for end in range(len(text) + 1):
        if lengths := [len(s) for s in stop if text[:end].endswith(s)]:
            return text[: end - max(lengths)], True
    return text, False


@seeded
@given(st.text("abé", min_size=1, max_size=5), st.lists(st.text("abé", min_size=1, max_size=3), max_size=3))
def test_every_split_into_tokens_gives_the_text_before_the_first_stop(text, stop):
    for vocabulary in every_split(text.encode()):
        detokenizer = Detokenizer(SimpleNamespace(token_bytes=vocabulary.__getitem__), [], stop)
        assert ("".join(pieces(detokenizer, range(len(vocabulary)))), detokenizer.stopped) == until_first_stop(
            text, stop
        )


def test_only_what_could_begin_a_stop_string_is_held_back(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], ["END"])
    assert pieces(detokenizer, b"aENENxEN") == ["a", "", "", "EN", "", "ENx", "", "", "EN"]
    assert not detokenizer.stopped


def test_a_stop_string_within_a_step_ends_the_count_and_overrides_the_engine_s_finish(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], ["END"])
    assert (detokenizer.update(b"aENDbc", Finish.LENGTH), detokenizer.tokens, detokenizer.finish) == (
        "a",
        4,
        Finish.STOP,
    )


def test_the_stop_string_that_ends_first_is_the_one_named(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], ["abcd", "bc"])
    assert (detokenizer.update(b"xabcd"), detokenizer.stop_string) == ("xa", "bc")


def test_an_omitted_token_is_counted_and_adds_no_text(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], [], omitted={ord("!")})
    assert (detokenizer.update(b"ab!", Finish.STOP), detokenizer.tokens, detokenizer.finish) == ("ab", 3, Finish.STOP)


def test_a_stop_string_does_not_begin_in_the_prompt(tokenizer):
    assert "".join(pieces(Detokenizer(tokenizer, list(b"EN"), ["END"]), b"D")) == "D"


def test_a_character_comes_out_with_its_last_byte(tokenizer):
    assert pieces(Detokenizer(tokenizer, [], []), "🙂".encode()) == ["", "", "", "🙂", ""]


def test_a_reply_finishes_a_character_that_the_prompt_began(tokenizer):
    data = "a🙂".encode()
    assert "".join(pieces(Detokenizer(tokenizer, list(data[:4]), []), data[4:])) == "🙂"


@seeded
@given(st.binary(max_size=20))
def test_invalid_bytes_become_replacement_characters(tokenizer, data):
    assert "".join(pieces(Detokenizer(tokenizer, [], []), data)) == data.decode(errors="replace")


def test_special_tokens_and_unknown_ids_add_nothing(tokenizer):
    silent = [IM_START, IM_END, *range(VOCAB_SIZE, VOCAB_SIZE + 8), 2**40, -1]
    assert "".join(pieces(Detokenizer(tokenizer, silent, []), [*b"a\xc3", *silent, *b"\xa9"])) == "aé"


@seeded
@given(st.lists(st.sampled_from([" the", " ", "weather", "\n", "日本", "語", "🙂", "🜁", "\ufffd", " ."])).map("".join))
def test_a_reply_reads_as_it_was_written_with_its_leading_space(trained, text):
    prompt, whole = trained.encode("Z"), trained.encode("Z" + text)
    assert whole[: len(prompt)] == prompt
    assert "".join(pieces(Detokenizer(trained, prompt, []), whole[len(prompt) :])) == text
