"""The engine's structured-output backend, on llguidance, which is imported only when the first grammar comes."""

import logging
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from kvgate.engine.sampling.thinking_matcher import ThinkingMasks, ThinkingMatcher
from kvgate.engine.scheduling.job import FREE_TEXT, Grammar, GrammarMatcher, Job, ResourceError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
CACHED_CHARACTERS = 2**20  # of their sources, which is the only measure of their size that there is
_DEAD_END = "it allows no token here, and is not complete"
_THREADS = 2  # so that one slow grammar holds up no other
# Fewer masks are done before other threads would wake, and a small host has no core to spare.
LEAST_SHARED_OUT = 8 if (os.cpu_count() or 1) >= 4 else math.inf

_log = logging.getLogger(__name__)


class GrammarCompiler:
    """A thread pool that compiles grammars for the model's vocabulary, with an LRU cache."""

    def __init__(self, load_vocabulary: Callable[[], "LLTokenizer"]) -> None:
        self._load_vocabulary = load_vocabulary
        self._vocabulary: tuple[LLTokenizer, ThinkingMasks] | None = None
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
            raise ResourceError("structured output needs the llguidance package, which is not installed") from None
        with self._loading:
            try:
                vocabulary, masks = self._vocabulary = self._vocabulary or _with_masks(self._load_vocabulary())
            except Exception as error:  # it may name the server's paths, and quotes nothing of a caller's
                _log.error("The model's tokenizer cannot be prepared for grammars: %s: %s", type(error).__name__, error)
                raise ResourceError("the model's tokenizer cannot be prepared for grammars") from None
        if source == FREE_TEXT:
            return partial(_new_matcher, None, masks)
        parser = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if parser.is_error():
            raise ResourceError(f"the grammar does not compile: {_cause(parser)}")
        return partial(_new_matcher, parser, masks)


def _with_masks(vocabulary: "LLTokenizer") -> tuple["LLTokenizer", ThinkingMasks]:
    tokens = range(vocabulary.vocab_size)
    spellings = (b"" if vocabulary.is_special_token(token) else vocabulary.decode_bytes([token]) for token in tokens)
    return vocabulary, ThinkingMasks([spelling.decode(errors="replace") for spelling in spellings])


def _new_matcher(parser: "LLMatcher | None", masks: ThinkingMasks, job: Job) -> GrammarMatcher:
    grammar = None if parser is None else partial(_Matcher, parser)
    if job.thinking is not None:
        return ThinkingMatcher(masks, job.thinking, job.thinking_budget, grammar)
    assert grammar is not None
    return grammar()


def next_masks(matchers: Sequence[GrammarMatcher], vocab_size: int) -> list[bytes]:
    """Each matcher's mask for its next token, computed on several cores if there are many."""
    answers = [matcher.answer if isinstance(matcher, ThinkingMatcher) else matcher for matcher in matchers]
    parsers = [(answer.parser, row) for row, answer in enumerate(answers) if isinstance(answer, _Matcher)]
    if len(parsers) < LEAST_SHARED_OUT:
        return [matcher.masks(())[0] for matcher in matchers]
    masks = np.empty((len(matchers), -(-vocab_size // 32)), np.int32)
    _executor().unsafe_compute_mask_ptr(parsers, masks.ctypes.data, masks[0].nbytes, len(masks))
    return [
        mask.tobytes() if isinstance(answer, _Matcher) else matcher.masks(())[0]
        for matcher, answer, mask in zip(matchers, answers, masks, strict=True)
    ]


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


class _Matcher:
    def __init__(self, start: "LLMatcher") -> None:
        self.complete = False
        self._start = start
        self.parser = start.deep_copy()
        self._tokens: list[int] = []
        self._can_roll_back = True

    @property
    def error(self) -> str | None:
        if not self.parser.is_error() and (not self.complete or self.accepting):
            return None
        return f"the grammar could not be followed after {len(self._tokens)} tokens: {_cause(self.parser) or _DEAD_END}"

    @property
    def accepting(self) -> bool:
        return self.parser.is_accepting()

    def accept_token(self, index: int, token: int) -> None:
        if index == len(self._tokens) and self.parser.consume_token(token):
            self._tokens.append(token)
            self.complete = self.parser.is_stopped()

    def count_allowed(self, draft_tokens: Sequence[int]) -> int:
        return self.parser.validate_tokens(list(draft_tokens)) if self._can_roll_back else 0

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        parser = self.parser
        masks = [parser.compute_bitmask()]
        if not draft_tokens or parser.is_error():
            return masks
        for draft in draft_tokens:
            if not masks[-1][draft // 8] >> draft % 8 & 1 or parser.is_stopped():
                break
            parser.consume_token(draft)
            masks.append(parser.compute_bitmask())
        if len(masks) > 1 and not parser.rollback(len(masks) - 1):
            # Some grammars cannot go back, and a draft token can reach a limit that the reply never will.
            self.parser, self._can_roll_back = self._start.deep_copy(), False
            self.parser.consume_tokens(self._tokens)
        return masks


def _cause(parser: "LLMatcher") -> str:
    """The first line of the parser's error. Later ones may quote the grammar or the reply, which no log may hold."""
    cause = parser.get_error().strip().partition("\n")[0]
    return _DEAD_END if cause.startswith("NoExtension") else cause
