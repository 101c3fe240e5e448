"""Grammars, compiled by llguidance on other threads. It is imported only when the first is needed."""

import logging
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING, cast

import numpy as np

from kvgate.engine.scheduling.extras import Grammar, Guide, SupplyError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
CACHED_CHARACTERS = 2**20  # of their sources, which is the only measure of their size that there is
_DEAD_END = "it allows no token here, and is not complete"
_THREADS = 2  # so that one slow grammar holds up no other
# Fewer masks are done before other threads would wake, and a small host has no core to spare.
LEAST_SHARED_OUT = 8 if (os.cpu_count() or 1) >= 4 else math.inf

_log = logging.getLogger(__name__)


class Grammars:
    def __init__(self, load_vocabulary: Callable[[], "LLTokenizer"]) -> None:
        self._load_vocabulary = load_vocabulary
        self._vocabulary: LLTokenizer | None = None
        self._loading = Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[str, Future[Grammar]] = OrderedDict()  # least recently used first

    def compile(self, source: str) -> Future[Grammar]:
        known = self._cache
        known[source] = compiled = known.pop(source, None) or self._threads.submit(self._compile, source)
        while len(known) > CACHED_GRAMMARS or sum(map(len, known)) > CACHED_CHARACTERS:
            known.popitem(last=False)
        return compiled

    def _compile(self, source: str) -> Grammar:
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError:
            raise SupplyError("structured output needs the llguidance package, which is not installed") from None
        with self._loading:
            try:
                vocabulary = self._vocabulary = self._vocabulary or self._load_vocabulary()
            except Exception as error:  # it may name the server's paths, and quotes nothing of a caller's
                _log.error("The model's tokenizer cannot be prepared for grammars: %s: %s", type(error).__name__, error)
                raise SupplyError("the model's tokenizer cannot be prepared for grammars") from None
        matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise SupplyError(f"the grammar does not compile: {_cause(matcher)}")
        return _Compiled(matcher)


def next_masks(guides: Sequence[Guide], vocab_size: int) -> list[bytes]:
    """The first of each one's `masks`, from several cores if there are many."""
    if len(guides) < LEAST_SHARED_OUT:
        return [guide.masks(())[0] for guide in guides]
    masks = np.empty((len(guides), -(-vocab_size // 32)), np.int32)
    matchers = [(cast(_Guide, guide).matcher, row) for row, guide in enumerate(guides)]
    _executor().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks[0].nbytes, len(masks))
    return [mask.tobytes() for mask in masks]


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


@dataclass(frozen=True, slots=True)
class _Compiled:
    start: "LLMatcher"

    def guide(self) -> "_Guide":
        return _Guide(self.start)


class _Guide:
    def __init__(self, start: "LLMatcher") -> None:
        self.complete = False
        self._start = start
        self.matcher = start.deep_copy()
        self._tokens: list[int] = []
        self._takes_guesses = True

    @property
    def error(self) -> str | None:
        if not self.matcher.is_error() and (not self.complete or self.accepting):
            return None
        return (
            f"the grammar could not be followed after {len(self._tokens)} tokens: {_cause(self.matcher) or _DEAD_END}"
        )

    @property
    def accepting(self) -> bool:
        return self.matcher.is_accepting()

    def read(self, index: int, token: int) -> None:
        if index == len(self._tokens) and self.matcher.consume_token(token):
            self._tokens.append(token)
            self.complete = self.matcher.is_stopped()

    def count_allowed(self, guesses: Sequence[int]) -> int:
        return self.matcher.validate_tokens(list(guesses)) if self._takes_guesses else 0

    def masks(self, guesses: Sequence[int]) -> list[bytes]:
        matcher = self.matcher
        masks = [matcher.compute_bitmask()]
        if not guesses or matcher.is_error():
            return masks
        for guess in guesses:
            if not masks[-1][guess // 8] >> guess % 8 & 1 or matcher.is_stopped():
                break
            matcher.consume_token(guess)
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1 and not matcher.rollback(len(masks) - 1):
            # Some grammars cannot go back, and a guess can reach a limit that the reply never will.
            self.matcher, self._takes_guesses = self._start.deep_copy(), False
            self.matcher.consume_tokens(self._tokens)
        return masks


def _cause(matcher: "LLMatcher") -> str:
    """Later lines may quote the grammar or the reply, which no log should hold."""
    cause = matcher.get_error().strip().partition("\n")[0]
    return _DEAD_END if cause.startswith("NoExtension") else cause
