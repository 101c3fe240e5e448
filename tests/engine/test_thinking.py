"""The split of thinking from the answer, and the masks that follow it."""

import random
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgate.engine.arguments import grammar_of
from kvgate.engine.sampling.grammars import GrammarCompiler
from kvgate.engine.scheduling.job import Job
from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.grammar import llguidance_tokenizer
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.thinking import Part, ThinkingSplitter, ThinkingState, ThinkingTags
from support.tokenizer import write_trained_tokenizer

TAGS = ThinkingTags("<think>", "</think>")
PIECES = ["<think>", "</think>", "<", "</", "think", ">", "\n", "\n\n", "a", " ", ">\n\n", ".</", ">a", "\na", "k>"]


def split(pieces, part=Part.START):
    splitter, thinking, answer, skipped = ThinkingSplitter(ThinkingState(TAGS, part)), "", "", 0
    for count, piece in enumerate([*pieces, None], 1):
        answer += splitter.flush() if piece is None else splitter.push(piece, count)
        thought, chars = splitter.take()
        thinking, skipped = thinking + thought, skipped + chars
    assert "".join(pieces)[skipped:] == answer
    return thinking, answer


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sets(st.integers(0, 40)), st.booleans())
def test_the_two_parts_are_the_same_however_the_text_is_cut(text, cuts, is_opened):
    block = re.fullmatch(r"\n{0,2}<think>(.*?)(?:</think>\n{0,2}(.*))?", "<think>" * is_opened + text, re.DOTALL)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    expected = (block[1].strip("\n"), block[2] or "") if block else ("", text)
    assert split(pieces, Part.THINKING if is_opened else Part.START) == expected


@pytest.mark.parametrize("part", [Part.START, Part.THINKING, Part.GAP])
@pytest.mark.parametrize("pattern", ["a{3}", "<", "<think", "\n\na", "\n?<a>|a</think>"])
def test_whatever_the_masks_allow_has_an_answer_that_fits_the_grammar(pattern, part):
    texts = ["", *PIECES, *"/think"]  # the first is the end token, and several hold part of a tag beside other text
    grammars = GrammarCompiler(lambda: llguidance_tokenizer([text.encode() for text in texts], [0]))
    new_matcher = grammars.compile(grammar_of({"regex": pattern})).result()
    rng, thoughts = random.Random(0), set()
    for _ in range(100):
        matcher, reply = new_matcher(Job(0, [1], 99, thinking=ThinkingState(TAGS, part), thinking_budget=9)), []
        while not matcher.complete and reply[-1:] != [""]:
            mask = int.from_bytes(matcher.masks(())[0], "little")
            token = rng.choice([token for token in range(len(texts)) if mask >> token & 1])
            matcher.accept_token(len(reply), token)
            reply.append(texts[token])
        thinking, answer = split(reply, part)
        assert matcher.accepting, reply
        assert re.fullmatch(pattern, answer), reply
        thoughts.add(thinking)
    assert len(thoughts) > 5 or part is Part.GAP


@pytest.mark.parametrize("tags", [TAGS, ThinkingTags("[THINK]", "[/THINK]")])
@pytest.mark.parametrize("kind", ["special", "unflagged", "text"])
def test_the_tags_may_be_tokens_of_any_kind(tmp_path, tags, kind):
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{# thinks in " + "".join(tags) + " #}<s>"
    specials, unflagged = ["<s>", "</s>", *tags * (kind == "special")], tags * (kind == "unflagged")
    tokenizer = Tokenizer(write_trained_tokenizer(tmp_path, "byte_level", template, specials, unflagged))
    prompt = tokenizer.encode_chat([{"role": "user", "content": f"Say {tags.opening}"}])
    block = f"{tags.opening}the weather{tags.closing}"
    splitter = ThinkingSplitter(tokenizer.thinking_after(prompt))
    assert Detokenizer(tokenizer, prompt, [], splitter=splitter).update(tokenizer.encode(f"{block}cold")[1:]) == "cold"
    assert (splitter.take()[0], splitter.tokens) == ("the weather", tokenizer.count(block))
    # The assistant's own tags stay tokens in its history.
    assert tokenizer.encode_chat([{"role": "assistant", "content": block}])[1:-2] == tokenizer.encode(block)[1:]
