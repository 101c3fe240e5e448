"""The gateway's picture of the inside of a replica: its requests in flight, their KV blocks, and its prefix cache.

kvgate's own engine reports all this after each step. Another server does not, so it is inferred from what was sent,
from the tokens that have come back, and from the few gauges that the server publishes.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence

from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for
from kvgate.engine.scheduling.report import Load
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.server_info import ServerLoad
from kvgate.gateway.text_keys import TextKeys
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.data_struct import DataStruct

_USUAL_PROMPT_TOKENS = 512  # of others' requests, until ours say better
_PROMPT_WEIGHT = 0.05
MAX_KEYS = 100_000  # for each replica, at about 250 bytes each


class InFlightRequest(DataStruct, eq=False):
    """One request while a replica has it."""

    request: UpstreamRequest
    prompt_tokens: int
    cached_tokens: int  # a guess
    computed_tokens: float  # of the prompt; a guess until the first token
    last_token_s: float  # when it was sent, and then when its last token came
    task: asyncio.Task[None] | None = None
    tokens: int = 0
    reported_tokens: int = 0
    first_token_s: float = 0.0

    @property
    def context_tokens(self) -> int:
        return self.prompt_tokens + self.tokens

    @property
    def sequences(self) -> int:
        """The most that the server's gauges can count it as."""
        return len(self.request.lengths) if isinstance(self.request, PoolingRequest) else 1


class InFlightLoad:
    """The requests that one replica has from this gateway, and their sums."""

    def __init__(self) -> None:
        self.requests: dict[int, InFlightRequest] = {}
        self.prefilling: dict[int, InFlightRequest] = {}  # in the order sent
        self.decoding_context = 0
        self.tokens = 0
        self._sequences = self._blocks = self._lane_blocks = 0
        self._last_job_id = -1
        self._usual_prompt_tokens: float = _USUAL_PROMPT_TOKENS
        self._really_held = 1.0  # of the blocks counted here; less where requests share a prefix
        self._peak_requests = self._peak_blocks = 0  # since the server's gauges were last read

    @property
    def decoding(self) -> int:
        return len(self.requests) - len(self.prefilling)

    def add(self, active: InFlightRequest) -> None:
        self._last_job_id = active.request.id
        self.requests[active.request.id] = self.prefilling[active.request.id] = active
        self._usual_prompt_tokens += _PROMPT_WEIGHT * (
            active.prompt_tokens / active.sequences - self._usual_prompt_tokens
        )
        self._count(active, 1)

    def grow(self, active: InFlightRequest, new_tokens: int) -> None:
        """This runs for every token."""
        before = active.prompt_tokens + active.tokens
        if not active.tokens:
            del self.prefilling[active.request.id]
            self.decoding_context += before
        active.tokens += new_tokens
        self.tokens += new_tokens
        self.decoding_context += new_tokens
        if new_tokens > -before % BLOCK_TOKENS:  # the room in its last block
            self._count_blocks(active, blocks_for(before + new_tokens) - blocks_for(before))

    def remove(self, active: InFlightRequest) -> None:
        self._count(active, -1)
        del self.requests[active.request.id]
        self.prefilling.pop(active.request.id, None)
        if not self.requests:
            self._really_held = 1.0

    def load(self, total_blocks: int, cached_blocks: int) -> Load:
        held = min(round(self._blocks * self._really_held), total_blocks)
        cached = min(cached_blocks, total_blocks - held)
        empty_slots = self._blocks * BLOCK_TOKENS - self.tokens
        queues = len(self.prefilling), self.decoding
        free = total_blocks - held - cached
        claimed = min(round((self._blocks - self._lane_blocks) * self._really_held), held)
        return Load(total_blocks, held, cached, free, claimed, self.tokens, empty_slots, *queues, self._last_job_id)

    def compare(self, reported: ServerLoad, total_blocks: int | None) -> ExternalLoad:
        """What the server has beyond ours. Gauges lag, so ours is the most that we have had since the last."""
        others = max(0, reported.running + reported.waiting - self._peak_requests)
        waiting = min(others, reported.waiting)
        prompt_tokens = round(self._usual_prompt_tokens)
        blocks = (others - waiting) * blocks_for(prompt_tokens)
        self._really_held = 1.0
        if reported.kv_share is not None and total_blocks is not None:
            used = round(reported.kv_share * total_blocks)
            blocks = max(0, used - self._peak_blocks) if others else 0
            if self.decoding and reported.running >= self._peak_requests:  # so the reading has all of ours in it
                unwritten = sum(blocks_for(f.prompt_tokens - f.cached_tokens) for f in self.prefilling.values())
                self._really_held = min(1.0, (used + unwritten) / self._blocks)
        self._peak_requests, self._peak_blocks = self._sequences, self._blocks
        return ExternalLoad(waiting * prompt_tokens, others, blocks * BLOCK_TOKENS, blocks)

    def forget_gauges(self) -> None:
        self._really_held = 1.0

    def _count(self, active: InFlightRequest, sign: int) -> None:
        context = active.context_tokens
        self.tokens += sign * context
        self._sequences += sign * active.sequences
        if self._sequences > self._peak_requests:
            self._peak_requests = self._sequences
        if active.tokens:
            self.decoding_context += sign * context
        self._count_blocks(active, sign * blocks_for(context))

    def _count_blocks(self, active: InFlightRequest, blocks: int) -> None:
        self._blocks += blocks
        if self._blocks > self._peak_blocks:
            self._peak_blocks = self._blocks
        if active.request.urgency.background:
            self._lane_blocks += blocks


class PrefixIndex:
    """The blocks that a replica probably has cached: those sent to it last, as many as fit in its pool."""

    def __init__(self, blocks: int) -> None:
        self._room_tokens = blocks * BLOCK_TOKENS
        self._keys: OrderedDict[bytes, int] = OrderedDict()  # with the tokens that each stands for
        self._tokens = 0
        self._changes: dict[bytes, bool] = {}

    def __len__(self) -> int:
        return self._tokens // BLOCK_TOKENS

    def held_blocks(self, keys: Sequence[bytes]) -> int:
        """Tails are evicted first, so what is held of a prompt is a prefix of it."""
        if not keys or keys[0] not in self._keys:
            return 0
        return bisect_left(keys, True, key=lambda key: key not in self._keys)

    def add(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        distinct, held = keys.distinct if isinstance(keys, TextKeys) else keys, self._keys
        each = max(1, len(keys) * BLOCK_TOKENS // len(distinct))
        distinct = distinct[: min(self._room_tokens // each, MAX_KEYS)]
        new = distinct[self.held_blocks(distinct) :]
        held.update(dict.fromkeys(new, each))
        self._changes |= dict.fromkeys(new, True)
        self._tokens += each * len(new)
        deque(map(held.move_to_end, reversed(distinct)), 0)
        while self._tokens > self._room_tokens or len(held) > MAX_KEYS:
            key, tokens = held.popitem(last=False)
            self._changes[key] = False
            self._tokens -= tokens

    def reset(self, blocks: int) -> None:
        self._room_tokens, self._tokens = blocks * BLOCK_TOKENS, 0
        self._changes |= dict.fromkeys(self._keys, False)
        self._keys.clear()

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes
