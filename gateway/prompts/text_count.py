"""The length of a prompt for an upstream, which is counted only as far as a decision needs.

The text is cut into segments of a few kilobytes, whose counts add up to that of the whole. A segment that has not been
counted has sound bounds, and an estimate from a sample. To compare the prompt with a limit, segments get closer upper
bounds, and then are counted, until the limit is no longer between the bounds. What is known of a segment is cached, so
a conversation's history is not counted twice. Segments end where turns do if they can, so they are found again when
older turns have been dropped.
"""

import asyncio
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from msgspec import Struct

from kvgate.engine.text.words import Excerpt, WordCounter
from kvgate.gateway.slow_work import leave_loop
from kvgate.gateway.text_keys import BLOCK_BYTES, TextKeys

MAX_CACHE_BYTES = 16 << 20
MAX_EXACT_BYTES = 2 << 10  # of new text; a sample would take as long to count
MAX_LATE_BYTES = 8 << 20  # that wait to be counted for a charge; beyond them, prompts are counted as they arrive

_LEAST_SEGMENT_BYTES, _SEGMENT_BYTES = 2 << 10, 8 << 10
_ENTRY_BYTES, _KEY_BYTES = 500, 90
_WINDOWS, _WINDOW_BYTES, _WORD_BYTES = 16, 96, 24  # of a sample
_LEAST_SEARCHED_BYTES = 16 << 10  # for a closer bound; less would take nearly as long
_USUAL_TOKEN_BYTES = 4  # it only steers how much is counted at once
# Blocks grow along a prompt, since an index spends time on each key. They stay small beside the text before them.
_MIDDLE_BLOCK_BYTES, _WIDE_BLOCK_BYTES, _WIDE_FROM_BYTES = 256, 1024, 16 << 10
_MEDIA_BYTES = 4 << 10  # the text that weighs about as much as an image
_UNKEYED_BYTES = 32  # a template may write the very end of a prompt otherwise once the reply follows it


class _SegmentKeys(Struct, gc=False):
    """The prefix-cache keys of a segment that follows some text."""

    before: int  # the hash of that text
    keys: Sequence[bytes]
    ends: Sequence[int]  # offsets in the prompt
    after: int


class _Segment(Struct, gc=False):
    """What is known of some text, without the text. Threads share it, and any value that one writes is right."""

    size: int
    most: int
    has_closer_most: bool = False
    least: int | None = None
    exact: int | None = None
    estimate: int | None = None
    keys: _SegmentKeys | None = None


_Segments = Sequence[tuple[Excerpt, _Segment]]


class TextCounter:
    """Counts texts for one upstream. It is thread-safe. What it remembers is private to a cache scope."""

    def __init__(self, words: WordCounter) -> None:
        self.words = words
        self._known: OrderedDict[int, _Segment] = OrderedDict()  # the least recently used first
        self._cache_bytes = self._late_bytes = 0
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "kvgate-count")

    @property
    def is_behind(self) -> bool:
        return self._late_bytes > MAX_LATE_BYTES

    def read(self, runs: Sequence[str], scope: bytes | None, added_tokens: int = 0) -> "TextCount":
        """Media parts come between the runs. `added_tokens` are those that the server puts around the text."""
        excerpts: list[Excerpt] = []
        for run in runs:
            excerpts += self._split(run.encode())
        if scope is None:
            segments = [_Segment(len(each.data), self.words.most(each.data)) for each in excerpts]
        else:
            names = [hash((scope, each.data, each.is_first)) for each in excerpts]  # keyed anew in each process
            with self._lock:
                segments = list(map(self._recall, names, excerpts))
                while self._cache_bytes > MAX_CACHE_BYTES:
                    self._cache_bytes -= _weight(self._known.popitem(last=False)[1])
        return TextCount(self.words, scope, list(zip(excerpts, segments, strict=True)), added_tokens)

    async def count_late(self, text: "TextCount") -> None:
        """Counts it all, away from the event loop."""
        self._late_bytes += (size := text.size)
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, text.count)
        finally:
            self._late_bytes -= size

    def _split(self, data: bytes) -> Iterator[Excerpt]:
        """Where a segment ends depends on nothing after it, so prompts that begin alike have the same segments."""
        opener = self.words.turn_opener
        start, turn = 0, 0 if opener else sys.maxsize
        while True:
            if turn < (least := start + _LEAST_SEGMENT_BYTES):
                turn = data.find(opener, data.find(opener[0], least))  # one byte is far quicker to find
                turn = sys.maxsize if turn < least else turn
            cut = self.words.cut.search(data, start + _SEGMENT_BYTES, turn) if turn > start + _SEGMENT_BYTES else None
            end = cut.start() if cut else turn
            yield Excerpt(data[start:end], not start)
            if (start := end) >= len(data):
                return

    def _recall(self, name: int, excerpt: Excerpt) -> _Segment:
        if (segment := self._known.get(name)) is None:
            segment = self._known[name] = _Segment(len(excerpt.data), self.words.most(excerpt.data))
            self._cache_bytes += _weight(segment)
        else:
            self._known.move_to_end(name)
        return segment


class TextCount:
    """One prompt's text, and as much of its length in tokens as has been asked for."""

    def __init__(self, words: WordCounter, scope: bytes | None, segments: _Segments, added_tokens: int) -> None:
        self.tokens = 0  # as of the last call of `count` or `compare`
        self._words = words
        self._scope = scope
        self._all = self._uncounted = segments
        self._added_tokens = self._counted_tokens = added_tokens
        self._most = sys.maxsize  # as of that call too

    @property
    def size(self) -> int:
        return _size(self._all)

    @property
    def is_exact(self) -> bool:
        return not self._uncounted

    def count(self) -> int:
        """Any thread may call it."""
        self._count([each for each in self._all if each[1].exact is None])
        self._uncounted = []
        self.tokens = self._counted_tokens = self._added_tokens + sum([each.exact or 0 for _, each in self._all])
        self._most = self.tokens
        return self.tokens

    def compare(self, limit: int) -> int:
        """Its tokens, or an estimate that is over the limit if and only if they are."""
        limit = min(limit, sys.maxsize - 1)  # text with no upper bound may be over any limit, and so is counted
        if self._most <= limit:
            return self.tokens
        new = [each for each in self._uncounted if each[1].estimate is None and each[1].exact is None]
        if (new_bytes := _size(new)) <= MAX_EXACT_BYTES:
            self._count(new)
        self._take_counted()
        if not self._uncounted:
            self.tokens = self._most = self._counted_tokens
            return self.tokens
        least, most, is_stale = self._bound_beside(limit)
        new = [each for each in self._uncounted if is_stale or each[1].estimate is None]
        if (size := _size(new)) > MAX_EXACT_BYTES:
            self._estimate(new, 1 + (_WINDOWS - 1) * size // max(size, new_bytes))
        elif new:
            self._count(new)
            self._take_counted()
        estimate = self._counted_tokens + sum([segment.estimate or 0 for _, segment in self._uncounted])
        self.tokens, self._most = max(estimate, least) if least > limit else min(estimate, most), most
        return self.tokens

    def keys(self, scope: bytes, media: Sequence[tuple[int, int]] = ()) -> TextKeys:
        """`media` has each part's hash and its forecast. No key depends on a forecast, since those are learned."""
        keys: list[bytes] = []
        ends: list[int] = []
        sizes, tokens, parent, parts = [0], [0], hash(scope), iter(media)
        offset = 0
        for at, (excerpt, segment) in enumerate(self._all):
            if at and excerpt.is_first:
                name, forecast = next(parts)
                parent, offset = hash((parent, name)), offset + _MEDIA_BYTES
                sizes.append(offset)
                tokens.append(forecast)
            if (known := segment.keys) is None or known.before != parent:
                known = segment.keys = _keys_of(excerpt, parent, offset)
            keys += known.keys
            ends += known.ends
            parent, offset = known.after, offset + segment.size
            sizes.append(offset)
            tokens.append(segment.exact or segment.estimate or 0)
        if ends and ends[-1] > max(offset - _UNKEYED_BYTES, sizes[-2]):
            del keys[-1], ends[-1]
        return TextKeys(keys, ends, sizes, list(accumulate(tokens)))

    def _bound_beside(self, limit: int) -> tuple[int, int, bool]:
        """Brings both bounds to one side of the limit. Returns them, and whether the estimates no longer hold.

        One sample speaks for several segments together, so it does not hold once some of them are counted.
        """
        rounds, is_stale = 0, False
        while True:
            most = self._counted_tokens + sum([segment.most for _, segment in self._uncounted])
            if most <= limit or not self._uncounted:
                return self._counted_tokens, most, is_stale
            may_be_over = self._counted_tokens + _size(self._uncounted) // _USUAL_TOKEN_BYTES > limit
            if may_be_over and (least := self._least(limit)) > limit:
                return least, most, is_stale
            to_be_under = (most - limit) * 3 // 2  # what is left of a bound is usually under a third of its bytes
            if loose := [each for each in self._uncounted if not each[1].has_closer_most]:
                self._bound_closer(_last(loose, max(to_be_under, _LEAST_SEARCHED_BYTES)))
                continue
            to_be_over = (limit + 1 - self._counted_tokens) * _USUAL_TOKEN_BYTES
            rounds += 1  # unusual text makes both too small, so the least that a round takes doubles
            some = _last(self._uncounted, max(min(to_be_under, to_be_over), 1024 << rounds))
            is_stale |= any(segment.estimate is not None for _, segment in some)
            self._count(some)
            self._take_counted()

    def _least(self, limit: int) -> int:
        """A lower bound, which is raised only until it passes the limit."""
        tokens = self._counted_tokens
        for excerpt, segment in self._uncounted:
            if tokens > limit:
                break
            if segment.least is None:
                segment.least = self._words.least(excerpt.data)
            tokens += segment.least
        return tokens

    def _bound_closer(self, some: _Segments) -> None:
        for (_, segment), most in zip(some, self._words.closer_most([each.data for each, _ in some]), strict=True):
            segment.most, segment.has_closer_most = most, True

    def _count(self, some: _Segments) -> None:
        if some:
            if _size(some) > MAX_EXACT_BYTES:
                leave_loop()
            counts = self._words.count([excerpt for excerpt, _ in some], self._scope)
            for (_, segment), tokens in zip(some, counts, strict=True):
                segment.exact = tokens

    def _take_counted(self) -> None:
        uncounted, tokens = [], self._counted_tokens
        for each in self._uncounted:
            if (exact := each[1].exact) is None:
                uncounted.append(each)
            else:
                tokens += exact
        self._uncounted, self._counted_tokens = uncounted, tokens

    def _estimate(self, some: _Segments, count: int) -> None:
        """From one window in each of `count` equal parts of the text, at places that a caller cannot foresee."""
        data = b"".join([excerpt.data for excerpt, _ in some])
        stride, seed, windows = len(data) // count, hash(some[0][0].data), []
        for at in range(count):
            start = at * stride + hash((seed, at)) % (stride - _WINDOW_BYTES)
            windows.append(data[_next_word(data, start) : _next_word(data, start + _WINDOW_BYTES)])
        sample = b"".join([window.decode(errors="ignore").encode() for window in windows])
        # A text's last word is remembered apart from the others, so the sample ends in one that is always the same.
        tokens = self._words.count([Excerpt(sample + b" a", is_first=False)], self._scope)[0] - 1
        for _, segment in some:
            segment.estimate = max(1, round(segment.size * tokens / len(sample)))


def _size(some: _Segments) -> int:
    return sum([segment.size for _, segment in some])


def _last(some: _Segments, size: int) -> _Segments:
    """The end of a prompt is the newest part, so it has the loosest bound and matters most to a forecast."""
    sizes = accumulate(segment.size for _, segment in reversed(some))
    return some[-next((at for at, reached in enumerate(sizes, 1) if reached >= size), 0) :]


def _next_word(data: bytes, at: int) -> int:
    return max(at, data.find(b" ", at, at + _WORD_BYTES))


def _block_ends(offset: int, size: int) -> Sequence[int]:
    if offset:
        step = _MIDDLE_BLOCK_BYTES if offset < _WIDE_FROM_BYTES else _WIDE_BLOCK_BYTES
        return range(offset + step, offset + size + 1, step)
    narrow = range(BLOCK_BYTES, min(size + 1, _LEAST_SEGMENT_BYTES), BLOCK_BYTES)
    return [*narrow, *range(_LEAST_SEGMENT_BYTES, size + 1, _MIDDLE_BLOCK_BYTES)]


def _keys_of(excerpt: Excerpt, before: int, offset: int) -> _SegmentKeys:
    data, start, parent, keys = excerpt.data, 0, before, []
    ends = list(_block_ends(offset, len(data)))
    for end in ends:
        parent = hash((parent, data[start : (start := end - offset)]))
        keys.append(parent.to_bytes(8, signed=True))
    # Prompts often part after a media part, or where a turn begins.
    if offset > (0 if excerpt.is_first else _WIDE_FROM_BYTES):
        keys, ends = [before.to_bytes(8, signed=True), *keys], [offset, *ends]
    return _SegmentKeys(before, keys, ends, hash((before, data)))


def _weight(segment: _Segment) -> int:
    return _ENTRY_BYTES + _KEY_BYTES * min(segment.size // BLOCK_BYTES, 32 + segment.size // _MIDDLE_BLOCK_BYTES)
