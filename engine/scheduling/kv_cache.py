"""The KV cache manager, which gives sequences their blocks and LoRA slots, and takes them back by preemption."""

from collections.abc import Callable, Collection, Container, Iterable

from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.scheduling.job import Adapter
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, blocks_for
from kvgate.engine.scheduling.sequence import SequenceState


class AdapterSlotScheduler:
    """The users of each adapter slot. An adapter keeps its slot while any running sequence uses it.

    The first job to find no free slot becomes the claimant of the next. The adapter whose jobs are nearest to done then
    takes no new jobs, unless they outrank the claimant, so steady traffic on the loaded adapters cannot starve it.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._users: dict[Adapter, set[SequenceState]] = {}
        self._claimant: SequenceState | None = None
        self._closing: Adapter | None = None

    @property
    def in_use(self) -> Collection[Adapter]:
        return self._users.keys()

    def admits(self, sequence: SequenceState) -> bool:
        claimant, free = self._claimant, self._slots - len(self._users)
        if claimant and claimant.adapter != sequence.adapter and sequence.priority >= claimant.priority:
            return (free > 0 or sequence.adapter != self._closing) if sequence.adapter in self._users else free > 1
        if free or sequence.adapter in self._users:
            return True
        if claimant is None or sequence.priority < claimant.priority:
            self._claimant = sequence
            self._closing = min(self._users, key=lambda adapter: self._wait_for(adapter, sequence))
        return False

    def outranked_by(self, sequence: SequenceState) -> list[Collection[SequenceState]]:
        """The users of each slot that the claimant could take by preempting them all. Empty for any other sequence."""
        if sequence is not self._claimant:
            return []
        return [users for users in self._users.values() if all(each.priority > sequence.priority for each in users)]

    def join(self, sequence: SequenceState, adapter: Adapter) -> None:
        self._users.setdefault(adapter, set()).add(sequence)
        if self._claimant and self._claimant.adapter == adapter:
            self._claimant = None

    def leave(self, sequence: SequenceState, adapter: Adapter) -> None:
        if sequence is self._claimant:
            self._claimant = None
        if sequence in (users := self._users.get(adapter, set())):
            users.remove(sequence)
            if not users:
                del self._users[adapter]

    def _wait_for(self, adapter: Adapter, claimant: SequenceState) -> tuple[bool, int]:
        users = self._users[adapter]
        stays_open = any(each.priority < claimant.priority for each in users)
        return stays_open, max(each.last_position - each.planned for each in users)


class KVCacheManager:
    """The running sequences and their blocks. `release` is where a sequence's blocks are freed."""

    def __init__(self, pool: BlockPool, capacity: Capacity, on_preempt: Callable[[SequenceState], None]) -> None:
        self._pool = pool
        self.max_running = min(capacity.step_sequences, capacity.step_tokens)  # all must be able to decode in one step
        self._adapters = AdapterSlotScheduler(capacity.adapter_slots)
        self._on_preempt = on_preempt
        self.running: dict[int, SequenceState] = {}
        self.plan: Plan = ()  # the one being made, whose sequences cannot be preempted

    def prefix_is_coming(self, sequence: SequenceState, keys_in_flight: Iterable[Container[bytes]]) -> bool:
        """Whether a plan in flight is computing the first block that this sequence misses in the prefix cache."""
        keys = sequence.reusable_keys()
        hits = len(self._pool.lookup(keys))
        return hits < len(keys) and any(keys[hits] in coming for coming in keys_in_flight)

    def prefix_leader(self, sequence: SequenceState) -> SequenceState | None:
        """A running sequence of the same urgency that will next compute the first block that this one misses."""
        if not (reusable := sequence.reusable_blocks()):
            return None
        keys, urgency = sequence.keys(), sequence.job.urgency
        for other in self.running.values():
            if not other.decoding and other.job.urgency == urgency:
                block, others = other.computed // BLOCK_TOKENS, other.keys()
                if block < min(reusable, len(others)) and others[block] == keys[block]:
                    return other if len(self._pool.lookup(keys[:reusable])) == block else None
        return None

    def find_adapter_slot(self, sequence: SequenceState) -> bool:
        """Whether a sequence's adapter, if any, can have a slot now. Preempts lower priorities if that frees one."""
        if sequence.adapter is None or self._adapters.admits(sequence):
            return True
        outranked = self._adapters.outranked_by(sequence)
        slots = [users for users in outranked if len(self._preemptible(users)) == len(users)]
        if slots:
            cheapest = max(slots, key=lambda users: min(map(SequenceState.preemption_order, users)))
            for user in sorted(cheapest, key=SequenceState.preemption_order):
                self._preempt(user)
        return bool(slots)

    def make_room(self, sequence: SequenceState) -> bool:
        """Whether all of a sequence's tokens fit the pool. Preempts lower priorities if that makes them fit.

        Kept blocks are not spare: background work is preempted to save them, and takes them only when it runs alone.
        """
        running = len(self.running)
        if running < self.max_running and sequence.blocks_to_start() + running <= self._pool.spare:
            return True
        hits = self._pool.lookup(sequence.reusable_keys())
        wanted = sequence.blocks_to_start() - len(hits)
        priority = sequence.priority
        outranked = self._preemptible([each for each in self.running.values() if each.priority > priority])
        # Spare a block for each sequence that stays, or the newcomer would be preempted within a few steps.
        staying = len(self.running) - len(outranked)

        def shortfall() -> int:
            return wanted + self._pool.count_with(0, hits) + staying - self._pool.available

        def takes_kept() -> bool:
            return self._pool.kept > 0 and shortfall() + self._pool.kept - self._pool.count_kept(hits) > 0

        if staying >= self.max_running or (sequence.background and staying and takes_kept()):
            return False
        if shortfall() > 0 and shortfall() > sum(self._pool.count_with(1, other.blocks) for other in outranked):
            return False
        outranked.sort(key=SequenceState.preemption_order)
        while shortfall() > 0 or len(self.running) >= self.max_running:
            if not outranked:
                return False
            self._preempt(outranked.pop())
        while outranked and outranked[-1].background and takes_kept():
            self._preempt(outranked.pop())
        return True

    def start(self, sequence: SequenceState) -> bool:
        """Allocate blocks for all of a sequence's tokens. Returns False, with none allocated, if they do not fit."""
        if fits := self.make_room(sequence):
            self._allocate(sequence)
        return fits

    def awaits_copy(self, sequence: SequenceState) -> bool:
        """Whether a running sequence must skip this step, because its adapter or its KV is not on the device yet."""
        return sequence.adapter_copy is not None and not sequence.adapter_copy.done()

    def grow(self, sequence: SequenceState) -> bool:
        """Allocate one more block, by preemption if need be. Returns False if this sequence has been preempted."""
        while sequence.blocks and not self._pool.spare and (victim := self._victim()):
            self._preempt(victim)
        if sequence.blocks:
            sequence.blocks.append(self._pool.take(sequence.background))
        return bool(sequence.blocks)

    def reserve_lookahead(self, sequence: SequenceState, count: int, may_grow: bool) -> int:
        """How many of `count` draft tokens have KV slots. Takes a new block only if no other sequence needs it."""
        short = blocks_for(sequence.planned + count) > len(sequence.blocks)
        if short and may_grow and self._pool.spare > len(self.running):
            self.grow(sequence)
        return min(count, len(sequence.blocks) * BLOCK_TOKENS - sequence.planned)

    def publish(self, sequence: SequenceState) -> None:
        start, end = sequence.published_blocks, sequence.computed // BLOCK_TOKENS
        if start < end and (keys := sequence.keys()[start:end]):
            self._pool.publish(sequence.blocks[start:end], keys)
            sequence.published_blocks = end

    def release(self, sequence: SequenceState) -> None:
        """Free a sequence's blocks. Its reply enters the prefix cache only now, as no prompt can quote it sooner."""
        self.publish(sequence)
        self._pool.release(sequence.blocks, sequence.background)
        sequence.blocks = []
        self.running.pop(sequence.id, None)
        if sequence.adapter:
            self._adapters.leave(sequence, sequence.adapter)

    def _allocate(self, sequence: SequenceState) -> None:
        hits = self._pool.lookup(sequence.reusable_keys())
        self._pool.share(hits, sequence.background)
        sequence.blocks = hits + self._pool.allocate(sequence.blocks_to_start() - len(hits), sequence.background)
        sequence.planned = sequence.computed = len(hits) * BLOCK_TOKENS
        sequence.published_blocks = len(hits)
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.computed
        self.running[sequence.id] = sequence
        if sequence.adapter:
            self._adapters.join(sequence, sequence.adapter)
            if sequence.resources and (bring_in := sequence.resources.bring_in_adapter):
                sequence.adapter_copy = bring_in(self._adapters.in_use)

    def _victim(self) -> SequenceState | None:
        """The sequence to preempt when no block is spare. None if a kept block should go instead."""
        pool = self._pool
        if pool.kept and (pool.held == pool.foreground or len(self.running) == 1):
            return None
        last = max(self._preemptible(self.running.values()), key=SequenceState.preemption_order)
        return last if last.background or not pool.kept else None

    def _preemptible(self, sequences: Collection[SequenceState]) -> list[SequenceState]:
        planned = {chunk.job_id for chunk in self.plan} if sequences else ()
        return [sequence for sequence in sequences if not (sequence.id in planned or sequence.pinned)]

    def _preempt(self, sequence: SequenceState) -> None:
        self.release(sequence)
        sequence.planned = sequence.computed = 0
        sequence.preemptions += 1
        self._on_preempt(sequence)
