"""The prompt cache of llama-server, which keeps whole prompts where other servers share blocks.

Each running request has a slot, and leaves its prompt and reply there. A new request takes the idle slot that has the
most in common with it, and reuses only that part. So one prefix is computed again for each slot, and a session loses
its history when another takes its slot. A prompt that would be mostly overwritten is first moved to host memory, from
where one that fits a request better than its slot does is moved back.

The thresholds are the server's defaults.
"""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

_LEAST_SIMILARITY = 0.1  # of the new prompt, or else the least recently used slot is taken
_SAVED_BELOW = 0.5  # of the old prompt that is kept
_RESTORED_FROM = 0.25
_HOST_TOKENS = 65_536  # its 8 GiB, at the 128 KiB a token of a mid-sized model
_HOST_PROMPTS = 256


class SlotCache:
    """What the idle slots and the host's memory hold."""

    def __init__(self, slots: int, *, is_unified: bool) -> None:
        """Slots that share one pool of KV are emptied into host memory whenever a request starts."""
        self._idle = [array("q") for _ in range(slots)]  # the least recently used first
        self._host: deque[array[int]] = deque(maxlen=_HOST_PROMPTS)
        self._is_unified = is_unified
        self._unused = slots

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def take(self, tokens: Sequence[int], logged_tokens: int = 0) -> int:
        """Takes a slot for a prompt, and returns how much of it the slot then holds.

        A log may begin when the slots are warm, so one that has not been used yet holds what the log says was cached.
        """
        prompt = array("q", tokens)
        common = [_common_tokens(held, prompt) for held in self._idle]
        is_similar = max(common) > _LEAST_SIMILARITY * len(prompt)
        index = common.index(max(common)) if is_similar else 0
        held, cached = self._idle.pop(index), common[index]
        if not is_similar or cached < _SAVED_BELOW * len(held):
            self._save(held)
            cached = self._restore(prompt, cached, cached / len(held) if held else -1.0)
        if self._unused and not held:
            self._unused, cached = self._unused - 1, max(cached, logged_tokens)
        if self._is_unified:
            for each in self._idle:
                self._save(each)
            self._idle = [array("q") for _ in self._idle]
        return cached

    def leave(self, tokens: Sequence[int]) -> None:
        """Gives a slot back, with the tokens whose KV it has."""
        self._idle.append(array("q", tokens))

    def _save(self, held: "array[int]") -> None:
        if not held or any(saved[: len(held)] == held for saved in self._host if saved[0] == held[0]):
            return
        self._host = deque([*(saved for saved in self._host if held[: len(saved)] != saved), held], _HOST_PROMPTS)
        while len(self._host) > 1 and sum(map(len, self._host)) > _HOST_TOKENS:
            self._host.popleft()

    def _restore(self, prompt: "array[int]", cached: int, kept_share: float) -> int:
        best = None
        for saved in self._host:
            common = _common_tokens(saved, prompt)
            if common > cached and (share := common / len(saved)) > kept_share and share >= _RESTORED_FROM:
                best, cached, kept_share = saved, common, share
        if best is not None:
            self._host.remove(best)
        return cached


def _common_tokens(one: "array[int]", other: "array[int]") -> int:
    if not one or one[0] != other[0]:
        return 0
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda count: one[:count] != other[:count])
