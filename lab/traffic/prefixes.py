"""Which prompts of a request log began alike, worked out from its prefix hashes, cached tokens and sessions.

The hashes name the earlier prompt that a request had most in common with, and place the end of the common part between
two rungs of their ladder. The cached tokens usually give the exact place. Where the cache had lost the prefix, a turn
is taken to extend the turn before it, and any other prompt to part where others did.

Hashes do not carry over a restart or from one gateway to another, and a hosted API's lines have none. There a session
still links its turns. Cached tokens that no earlier line accounts for, as when a log begins with a warm cache, become
the request's `warm_tokens`.
"""

from collections import OrderedDict
from dataclasses import replace
from itertools import count
from math import inf
from typing import NamedTuple, TypeVar

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.gateway.telemetry.replay import HASH_CHARS, RUNGS
from kvgate.lab.traffic.arrival import Arrival, Branch

_MAX_PREFIXES, _MAX_SESSIONS = 200_000, 50_000  # that are remembered; the least recent is forgotten
_TEXT_RUNG_ERROR = 1.5  # a factor; blocks of text differ in their tokens, and a line gives only the mean

_K = TypeVar("_K")


class _EarlierPrompt(NamedTuple):
    hashes: str
    branches: tuple[Branch, ...]
    tokens: int  # with its reply
    ended_s: float


class PrefixLinker:
    """A memory of a log's recent prompts. Give it the arrivals in order of time."""

    def __init__(self) -> None:
        self._by_hashes: OrderedDict[str, _EarlierPrompt] = OrderedDict()
        self._by_session: OrderedDict[bytes, _EarlierPrompt] = OrderedDict()
        self._ids = count()

    def link(self, arrival: Arrival) -> Arrival:
        if (logged := arrival.logged) is None or logged.cached_tokens is None:
            return arrival
        hashes, cached = logged.prefix_hashes, min(logged.cached_tokens, arrival.prompt_tokens - 1)
        if arrival.prompts > 1 or not (hashes or arrival.unnamed_session):  # nothing can be linked to it
            return replace(arrival, warm_tokens=cached)
        prefixes = [hashes[:end] for end in range(len(hashes), HASH_CHARS, -HASH_CHARS)]  # the longest first
        last_turn = self._by_session.get(arrival.unnamed_session)
        earlier = next(filter(None, map(self._by_hashes.get, prefixes)), None)
        if last_turn and _goes_on_from(last_turn, hashes, earlier):
            earlier = last_turn

        shared = most = 0
        if earlier:
            block_tokens = logged.prefix_block_tokens or BLOCK_TOKENS
            least, most = _bounds(earlier, hashes, arrival.prompt_tokens, block_tokens)
            error = _TEXT_RUNG_ERROR if logged.prefix_block_tokens else 1
            if least / error <= cached <= min(most * error, earlier.tokens):
                shared, most = cached, max(most, cached)
            elif earlier is last_turn:
                shared = most
            else:
                shared = max([least, *(start for start, _ in earlier.branches if start <= most)])
        inherited = [branch for branch in earlier.branches if branch.start < shared] if earlier else []
        branches = (*inherited, Branch(shared, next(self._ids)))

        reply_tokens = logged.generated_tokens // arrival.n
        prompt = _EarlierPrompt(hashes, branches, arrival.prompt_tokens + reply_tokens, arrival.at_s + logged.seconds)
        for prefix in prefixes:
            _remember(self._by_hashes, prefix, prompt, _MAX_PREFIXES)
        if arrival.unnamed_session:
            _remember(self._by_session, arrival.unnamed_session, prompt, _MAX_SESSIONS)
        follows = last_turn is not None and last_turn.ended_s <= arrival.at_s
        return replace(arrival, branches=branches, warm_tokens=cached if cached > most else 0, follows_reply=follows)


def _goes_on_from(last_turn: _EarlierPrompt, hashes: str, other: _EarlierPrompt | None) -> bool:
    """Whether no other prompt is known to have more in common with it."""
    alike = _rungs_alike(last_turn.hashes, hashes)
    return other is None or not alike or alike >= _rungs_alike(other.hashes, hashes)


def _rungs_alike(one: str, other: str) -> int:
    """0 if their secrets differ, or if either has no hashes."""
    ends = range(min(len(one), len(other)), 0, -HASH_CHARS)
    return next((end // HASH_CHARS for end in ends if one[:end] == other[:end]), 0)


def _bounds(earlier: _EarlierPrompt, hashes: str, prompt_tokens: int, block_tokens: float) -> tuple[int, int]:
    """The fewest and the most tokens that the two can have in common."""
    alike = _rungs_alike(earlier.hashes, hashes)
    are_seen_to_part = 0 < alike < min(len(earlier.hashes), len(hashes)) // HASH_CHARS
    most = int(min(earlier.tokens, prompt_tokens - 1, RUNGS[alike] * block_tokens - 1 if are_seen_to_part else inf))
    return int(min(RUNGS[alike - 1] * block_tokens, most)) if alike else 0, most


def _remember(recent: OrderedDict[_K, _EarlierPrompt], key: _K, prompt: _EarlierPrompt, room: int) -> None:
    recent[key] = prompt
    recent.move_to_end(key)
    if len(recent) > room:
        recent.popitem(last=False)
