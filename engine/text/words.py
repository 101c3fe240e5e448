"""Exact token counts that tokenize only the words that have not been seen before, and bounds that tokenize nothing.

BPE never joins two bytes that are neighbours in none of its tokens. So a text can be cut before a space, unless some
token has a space after the byte that comes before it, and the parts have the same tokens apart as together. A "word"
here is what lies between two such cuts. A text's count is the sum of the counts of its words.

A tokenizer may treat the start of a text in a way of its own. So a word or an excerpt that continues a text is counted
behind a letter, whose tokens are then taken off.

Each token stands for at least one byte, and each word has at least one token. Those are the bounds. The upper one is
far closer once the words that are in the vocabulary are taken as one token each, which is often all that is needed.
Such a word may also end at a mark of punctuation that follows a letter in no token.

None of this holds for a tokenizer that is not BPE, that rewrites its text, or that fails a trial. It gets no cuts and
no bounds, and all of its texts are tokenized whole.
"""

import json
import re
import string
import sys
import threading
import unicodedata
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress
from operator import sub
from typing import Any

import tokenizers
from msgspec import Struct

from kvgate.engine.text.token_words import LONGEST_WORD_BYTES, TokenWords

MAX_WORDS = 200_000  # of all scopes, at about 100 bytes each
_MAX_KEPT_BYTES = 64  # of a word; one at an end of a chat's turn has control tokens in it
_SCOPE_WORDS = 8  # what a scope itself takes up
_LEAD = b"a"
_SHORT_BYTES = 2 << 10  # tokenized with the GIL held, since the batch call wakes threads of its own
_SPACE_SPELLINGS = re.compile("[ Ġ▁]")  # in a vocabulary
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000▁" + "".join(map(chr, range(0x2000, 0x200B)))
# These are in no UTF-8. They stand for a space that is no cut, and for a text's two ends, while it is split into words.
_INNER_SPACE, _START, _END = b"\xff", b"\xfe", b"\xfd"
_AS_SPACE = bytes.maketrans(_INNER_SPACE, b" ")
_INDENT = re.compile(b"\n ")
_SIMPLE = re.compile(rb"[^\xfd-\xff<\[]+")  # a word with one token that begins with a space, and no control token
_PLAIN_WORD = re.compile(f"[ Ġ▁][A-Za-z]{{1,{LONGEST_WORD_BYTES - 1}}}")  # in a vocabulary
_MARKS = b' \n!"(),.:;?[]'  # no tokenizer's pattern takes them for part of a word, as some do an apostrophe
_NFC_GROWTH = 3  # the most, by Unicode's own statement
_TRIAL = (
    "It's 2027: we'll pay $1234567.89 for 100 GPUs (I'M told), won't we?\n\n  def f(x_1):\r\n\t\treturn [0, 42] \n"
    " Größe, café, привет мир, 你好 世界\u3000 👍  a1.b2,c3;d4 end"
)


class Excerpt(Struct, frozen=True, gc=False):
    """Text in UTF-8, which ends at a cut, before a control token or at the end of the whole."""

    data: bytes
    is_first: bool = True


class WordCounter:
    """It is thread-safe. Known words are private to a cache scope, so timing reveals nothing of another's text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        arm: Callable[[str], str],
        token_bytes: Callable[[int], bytes],
        turn_opener: str = "",
    ) -> None:
        """`turn_opener` is a control token that a chat has in each turn, and before which a text can be cut."""
        self.turn_opener = turn_opener.encode()
        self._backend = backend
        self._arm = arm
        # Each word's tokens after its first. The scope that was used longest ago comes first.
        self._scopes: OrderedDict[bytes, dict[bytes, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()
        self._lead_tokens = len(self._encode([_LEAD])[0])

        steps = list(_steps(json.loads(backend.normalizer.__getstate__()))) if backend.normalizer else []
        vocabulary = backend.get_vocab()
        self._opens_word = bytearray(max(vocabulary.values()) + 1)
        joiners = set(string.whitespace.encode() + b"\x1c\x1d\x1e\x1f" + _INNER_SPACE + _START)
        for spelling, token in vocabulary.items():
            self._opens_word[token] = bool(_SPACE_SPELLINGS.match(spelling))
            if _SPACE_SPELLINGS.search(spelling, 1):
                joiners.update(b"".join(re.findall(rb"(?s).(?= )", token_bytes(token) or spelling.encode())))
        prepends = any(step["type"] == "Prepend" for step in steps)  # after each added token too
        added = backend.get_added_tokens_decoder().values()
        joiners.update(each.content.encode()[-1] for each in added if each.rstrip or prepends)
        letters = set(string.ascii_letters.encode()) - joiners
        self._letters = bytes(byte if byte == 0x20 else 0x61 if byte in letters else 0 for byte in range(256))
        # The space comes first, since `re` is quick to find a literal.
        after_cut = b"(?<=[^%b] )" % re.escape(bytes(sorted(joiners)))
        after_cut += b"".join(b"(?<!%b )" % space.encode() for space in _WIDE_SPACES)
        plain = bytes(sorted(set(range(0x80)) - joiners))
        self.cut = re.compile(b" " + after_cut)
        self._inner_space = re.compile(b" (?<![%b] )(?!%b)" % (re.escape(plain), after_cut))

        self._composes = any(step["type"] == "NFC" for step in steps)
        self._has_bounds = isinstance(backend.model, tokenizers.models.BPE) and all(map(_keeps_words, steps))
        if not (self._has_bounds and self._passes_trial()):
            self._has_bounds, self.cut = False, re.compile(b"(?!)")
        self._token_words = self._find_token_words(vocabulary if self._has_bounds else {}, plain)

    def most(self, data: bytes) -> int:
        """No part has more tokens than this."""
        if not self._has_bounds:
            return sys.maxsize
        may_grow = self._composes and not (data.isascii() or unicodedata.is_normalized("NFC", data.decode()))
        return len(data) * (_NFC_GROWTH if may_grow else 1) + 1  # a space may be put before it

    def closer_most(self, parts: Sequence[bytes]) -> list[int]:
        """The same for each of these, and about a third of it for prose."""
        return [self.most(data) - saved for data, saved in zip(parts, self._token_words.saved(parts), strict=True)]

    def least(self, data: bytes) -> int:
        """No part has fewer tokens than this."""
        return data.translate(self._letters).count(b"a ") if self._has_bounds else 0

    def count(self, excerpts: Sequence[Excerpt], scope: bytes | None) -> list[int]:
        texts = [each.data if each.is_first else _LEAD + each.data for each in excerpts]
        counts = self._count_words(texts, scope) if scope and self._has_bounds else map(len, self._encode(texts))
        return [n if each.is_first else n - self._lead_tokens for n, each in zip(counts, excerpts, strict=True)]

    def _count_words(self, texts: Sequence[bytes], scope: bytes) -> list[int]:
        known = self._remember(scope, {})
        if opener := self.turn_opener:  # or one word would hold the end of a turn and the start of the next
            texts = [text.replace(opener, b"%b %b%b" % (_END, _START, opener)) for text in texts]
        splits = [self._split(_START + text + _END, known) for text in texts]
        new = {word for _, unknown in splits for word in unknown}
        further = self._further_tokens(list(filter(_SIMPLE.fullmatch, new)), new) if new else {}
        if kept := {word: tokens for word, tokens in further.items() if len(word) <= _MAX_KEPT_BYTES}:
            self._remember(scope, kept)
        return [tokens + sum(map(further.__getitem__, unknown)) for tokens, unknown in splits]

    def _further_tokens(self, simple: Sequence[bytes], words: set[bytes]) -> dict[bytes, int]:
        """Each word's tokens after its first. The `simple` ones are tokenized as one text, which is twice as fast.

        The tokenizer is called once, since a thread must wait for the GIL again after each call.
        """
        others = words.difference(simple)
        texts = [word if word.startswith(_START) else b"%b %b" % (_LEAD, word) for word in others]
        texts += [b" ".join([_LEAD, *simple])] if simple else []
        encodings = self._encode([text.translate(_AS_SPACE, _START + _END) for text in texts])
        further: dict[bytes, int] = {}
        if simple:
            tokens = encodings.pop().ids[self._lead_tokens :]
            starts = list(compress(range(len(tokens)), map(self._opens_word.__getitem__, tokens)))
            if len(starts) != len(simple):
                return self._further_tokens((), words)
            further.update(zip(simple, map(sub, [*starts[1:], len(tokens)], [at + 1 for at in starts]), strict=True))
        for word, encoding in zip(others, encodings, strict=True):
            further[word] = len(encoding) - 1 - (0 if word.startswith(_START) else self._lead_tokens)
        return further

    def _split(self, text: bytes, known: Mapping[bytes, int]) -> tuple[int, list[bytes]]:
        """In prose the only inner spaces open lines, and those are quick to find. Others show in unknown words."""
        if b"  " not in text:
            tokens, unknown = _look_up(_INDENT.sub(b"\n" + _INNER_SPACE, text), known)
            if not self._inner_space.search(b" ".join([*unknown, b""])):
                return tokens, unknown
        return _look_up(self._inner_space.sub(_INNER_SPACE, text), known)

    def _find_token_words(self, vocabulary: Mapping[str, int], before_cut: Collection[int]) -> TokenWords:
        """The commonest come first. Merges may fail to reach a token, so each is tried."""
        spellings = sorted(filter(_PLAIN_WORD.fullmatch, vocabulary), key=vocabulary.__getitem__)
        words = [spelling[1:].encode() for spelling in spellings]
        joined = "\0".join(vocabulary).replace("Ċ", "\n").replace("Ġ", " ").replace("▁", " ").encode()
        marks = set(_MARKS) - set(b"".join(re.findall(b"[A-Za-z]([%b])" % re.escape(_MARKS), joined)))
        further = self._further_tokens(words, set(words))
        return TokenWords([b" " + word for word in words if not further[word]], before_cut, marks)

    def _remember(self, scope: bytes, learned: Mapping[bytes, int]) -> Mapping[bytes, int]:
        """Returns all the scope's words."""
        with self._lock:
            if (known := self._scopes.get(scope)) is None:
                known = self._scopes[scope] = {}
                self._size += _SCOPE_WORDS
            self._scopes.move_to_end(scope)
            self._size -= len(known)
            known.update(learned)
            self._size += len(known)
            while self._size > MAX_WORDS:
                self._size -= _SCOPE_WORDS + len(self._scopes.popitem(last=False)[1])
        return known

    def _encode(self, texts: Sequence[bytes]) -> list[tokenizers.Encoding]:
        armed = [self._arm(text.decode()) for text in texts]
        if sum(map(len, texts)) <= _SHORT_BYTES:
            return [self._backend.encode(text, add_special_tokens=False) for text in armed]
        return list(self._backend.encode_batch_fast(armed, add_special_tokens=False))

    def _passes_trial(self) -> bool:
        text = _TRIAL.encode()
        first, *others = self.cut.split(text)
        parts = [Excerpt(first), *[Excerpt(b" " + word, is_first=False) for word in others]]
        *counts, whole = self.count([*parts, Excerpt(text)], None)
        return sum(counts) == whole and all(n <= len(part.data) for n, part in zip(counts, parts, strict=True))


def _look_up(text: bytes, known: Mapping[bytes, int]) -> tuple[int, list[bytes]]:
    """Its tokens if each unknown word were one, and those words."""
    words = text.split(b" ")
    # Most words are one token, and drop out in this pass. It leaves the others' further tokens, and unknown words.
    left: list[Any] = list(filter(None, map(known.get, words, words)))
    unknown = [each for each in left if type(each) is bytes]
    return len(words) + sum([each for each in left if type(each) is int]), unknown


def _steps(normalizer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if normalizer["type"] == "Sequence":
        for each in normalizer["normalizers"]:
            yield from _steps(each)
    else:
        yield normalizer


def _keeps_words(step: Mapping[str, Any]) -> bool:
    if step["type"] == "Replace":
        return bool(step["pattern"] == {"String": " "} and step["content"] == "▁")
    return step["type"] == "NFC" or (step["type"] == "Prepend" and step["prepend"] in (" ", "▁"))
