"""Exact token counts that tokenize only the words that have not been seen before, and bounds that tokenize nothing.

BPE never joins two bytes that are neighbours in none of its tokens. So a text can be cut before a space, unless some
token has a space after the byte that comes before it, and the parts have the same tokens apart as together. A "word"
here is what lies between two such cuts. A text's count is the sum of the counts of its known words, plus the count of
the text that is left when those are taken out.

A tokenizer may treat the start of a text in a way of its own. So an excerpt that continues a text is counted behind a
letter, whose tokens are then taken off.

Each token stands for at least one byte, and each word has at least one token. Those are the bounds. The upper one is
far closer if the known words are taken out first, which is often all that is needed.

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
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import compress, filterfalse
from operator import sub
from typing import Any, NamedTuple

import tokenizers

MAX_WORDS = 200_000  # of all scopes, at about 100 bytes each
_SCOPE_WORDS = 8  # what a scope itself takes up
_LEAD = b"a"
_SHORT_BYTES = 2 << 10  # tokenized with the GIL held, since the batch call wakes threads of its own
_SPACE_SPELLINGS = re.compile("[ Ġ▁]")  # in a vocabulary
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000▁" + "".join(map(chr, range(0x2000, 0x200B)))
_INNER_SPACE = b"\xff"  # in no UTF-8; it stands for a space that is no cut, while a text is split at the others
_INDENT = re.compile(b"\n ")
_LEARNABLE = re.compile(rb"[^\xff<\[]{1,40}")  # so that it has one token that begins with a space, and no control token
_NFC_GROWTH = 3  # the most, by Unicode's own statement
_TRIAL = (
    "It's 2027: we'll pay $1234567.89 for 100 GPUs (I'M told), won't we?\n\n  def f(x_1):\r\n\t\treturn [0, 42] \n"
    " Größe, café, привет мир, 你好 世界\u3000 👍  a1.b2,c3;d4 end"
)


class Excerpt(NamedTuple):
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
    ) -> None:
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
        joiners = set(string.whitespace.encode() + b"\x1c\x1d\x1e\x1f" + _INNER_SPACE)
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
        plain = re.escape(bytes(sorted(set(range(0x80)) - joiners)))
        self.cut = re.compile(b" " + after_cut)
        self._inner_space = re.compile(b" (?<![%b] )(?!%b)" % (plain, after_cut))

        self._composes = any(step["type"] == "NFC" for step in steps)
        self._has_bounds = isinstance(backend.model, tokenizers.models.BPE) and all(map(_keeps_words, steps))
        if not (self._has_bounds and self._passes_trial()):
            self._has_bounds, self.cut = False, re.compile(b"(?!)")

    def most(self, data: bytes) -> int:
        """No part has more tokens than this."""
        if not self._has_bounds:
            return sys.maxsize
        may_grow = self._composes and not (data.isascii() or unicodedata.is_normalized("NFC", data.decode()))
        return len(data) * (_NFC_GROWTH if may_grow else 1) + 1  # a space may be put before it

    def least(self, data: bytes) -> int:
        """Nor fewer than this."""
        return data.translate(self._letters).count(b"a ") if self._has_bounds else 0

    def count(self, excerpts: Sequence[Excerpt], scope: bytes | None) -> list[int]:
        return self.bound(excerpts, scope, lambda at, known, rest: False) or []

    def bound(
        self, excerpts: Sequence[Excerpt], scope: bytes | None, is_enough: Callable[[int, int, int], bool]
    ) -> list[int] | None:
        """Counts them, unless `is_enough` stops it first.

        That is told each one's index, the tokens of its known words, and the most that the rest of it can have.
        """
        texts = [data if is_first else _LEAD + data for data, is_first in excerpts]
        counts = None
        if scope is not None and self._has_bounds:
            known, splits = self._remember(scope, {}), []
            for at, text in enumerate(texts):
                splits.append(split := self._split(text, known))
                if is_enough(at, split.known_tokens, self.most(split.rest())):
                    return None
            counts = self._count_unknown(splits, scope)
        counts = counts or list(map(len, self._encode(texts)))
        return list(map(sub, counts, [0 if is_first else self._lead_tokens for _, is_first in excerpts]))

    def _split(self, text: bytes, known: Mapping[bytes, int]) -> "_SplitText":
        """In prose the only inner spaces open lines, and those are quick to find. Others show in unknown words."""
        if b"  " not in text:
            split = _SplitText.of(_INDENT.sub(b"\n" + _INNER_SPACE, text), known)
            if not self._inner_space.search(b" ".join([split.first, *split.unknown, *split.last])):
                return split
        return _SplitText.of(self._inner_space.sub(_INNER_SPACE, text), known)

    def _count_unknown(self, splits: Sequence["_SplitText"], scope: bytes) -> list[int] | None:
        """None if the new words' tokens cannot be told apart.

        The tokenizer is called once, since a thread must wait for the GIL again after each call.
        """
        new = list(filter(_LEARNABLE.fullmatch, {word for split in splits for word in split.unknown}))
        learned = dict.fromkeys(new, 0)
        rests = [split.rest(learned) for split in splits]
        encodings = self._encode([*rests, b" ".join([_LEAD, *new])] if new else rests)
        if new:
            tokens = encodings.pop().ids[self._lead_tokens :]
            starts = list(compress(range(len(tokens)), map(self._opens_word.__getitem__, tokens)))
            if len(starts) != len(new):
                return None
            learned = dict(zip(new, map(sub, [*starts[1:], len(tokens)], starts), strict=True))
        self._remember(scope, {word: tokens - 1 for word, tokens in learned.items()})
        return [
            split.known_tokens + sum(filter(None, map(learned.get, split.unknown))) + len(rest)
            for split, rest in zip(splits, encodings, strict=True)
        ]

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


class _SplitText(NamedTuple):
    """A text less its known words. The first has no space before it and the last no cut after it, so both stay."""

    first: bytes
    unknown: Sequence[bytes]
    last: Sequence[bytes]  # empty if the first is the only one
    known_tokens: int

    @classmethod
    def of(cls, text: bytes, known: Mapping[bytes, int]) -> "_SplitText":
        words = text.split(b" ")
        first, last = words.pop(0), [words.pop()] if words else []
        # Most words are one token, and drop out in this pass. It leaves the others' further tokens, and unknown words.
        left: list[Any] = list(filter(None, map(known.get, words, words)))
        unknown = [each for each in left if type(each) is bytes]
        return cls(first, unknown, last, len(words) - len(unknown) + sum([each for each in left if type(each) is int]))

    def rest(self, without: Container[bytes] = ()) -> bytes:
        unknown = filterfalse(without.__contains__, self.unknown) if without else self.unknown
        return b" ".join([self.first, *unknown, *self.last]).replace(_INNER_SPACE, b" ")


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
