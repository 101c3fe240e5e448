"""The gateway's mirrors of the KV tiers, from which admission forecasts a prompt that would be restored.

The host tier belongs to one replica, which reports every change, so its mirror is exact. The shared tier is filled by
others too, and drops blocks without telling anyone. Asking it before each decision would put a round trip, and every
stall of Redis, in the way of all requests, most of which are new. So its mirror holds only what this backend's replicas
have written, read or renewed, until the lifetime of that runs out. A prompt that only other gateways have seen is
forecast as cold, which is the safe error.

The other error is a block that Redis has lost. Redis evicts what was used least recently, and a restart loses all that
came before it. Either way, one miss shows that everything older is suspect, so the mirror forgets all of that at once.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.costs.tiers import TierCosts, fetch_wait_s

MAX_SHARED_KEYS = 100_000  # for each backend, at about 200 bytes each
_PROBES = 32  # of a prompt's keys, so that a long prompt takes no longer to look up
_SETTLED_S = 2.0  # a miss of a younger block may be a read that crossed another replica's write


class SharedTierMirror:
    """The blocks that a backend's shared tier is believed to hold."""

    def __init__(self, lifetime_s: float) -> None:
        self._lifetime_s = lifetime_s
        self._seen_s: OrderedDict[bytes, float] = OrderedDict()  # oldest first
        self._lost_until_s = -inf  # whatever was last seen by then is taken to be gone

    def __contains__(self, key: bytes) -> bool:
        return self._seen_s.get(key, -inf) > self._lost_until_s

    def expire(self, now_s: float) -> None:
        self.forget_until(now_s - self._lifetime_s)

    def forget_until(self, seen_s: float) -> None:
        self._lost_until_s = max(self._lost_until_s, seen_s)

    def apply(self, changes: Mapping[bytes, bool], now_s: float) -> None:
        seen = self._seen_s
        for key, is_there in changes.items():
            seen_s = seen.pop(key, -inf)
            if is_there:
                seen[key] = now_s
            elif seen_s < now_s - _SETTLED_S:
                self.forget_until(seen_s)
        while len(seen) > MAX_SHARED_KEYS:
            seen.popitem(last=False)


class TierMirror:
    """The tiers as one replica sees them."""

    def __init__(self, host_blocks: int, block_tokens: int, costs: TierCosts, shared: SharedTierMirror | None) -> None:
        self.costs = costs
        self.host_keys: set[bytes] = set()
        self._host_blocks = host_blocks
        self._block_tokens = block_tokens
        self._shared = shared

    def restore(
        self, keys: Sequence[bytes], first: int, stop: int, costs: StepCosts, *, beside_steps: bool
    ) -> tuple[int, float]:
        """How many of the blocks from `first` to `stop` the engine would take from its tiers, and in what time."""
        stop = min(stop, first + self._host_blocks)  # they all pass through the host tier
        end, fetch_s = _end_of_run(keys, first, stop, self.host_keys.__contains__), 0.0
        shared, fetch = self._shared, self.costs.fetch
        if shared and fetch and (found := _end_of_run(keys, end, stop, shared.__contains__) - end):
            # The engine does not know how many of the blocks are there, so it weighs them all.
            wait_s = fetch_wait_s(costs, end * self._block_tokens, (stop - end) * self._block_tokens)
            if wait_s and fetch.of(stop - end) <= wait_s:
                end, fetch_s = end + found, fetch.of(found)
        return end - first, fetch_s + self.costs.of_restore(end - first, beside_steps=beside_steps)


def _end_of_run(keys: Sequence[bytes], start: int, stop: int, is_held: Callable[[bytes], bool]) -> int:
    """The place of the first key that is not held. A tier can have holes, so a bisection alone would not find it."""
    held = start
    for probe in range(start, stop, 1 + max(0, stop - start) // _PROBES):
        if not is_held(keys[probe]):
            stop = probe
            break
        held = probe + 1
    return bisect_left(keys, True, held, stop, key=lambda key: not is_held(key))
