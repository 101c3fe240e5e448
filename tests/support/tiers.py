"""Tiers for the fake runner, which notices any block that comes back wrong."""

from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from kvgate.costs.tiers import FetchCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk
from kvgate.engine.scheduling.prefix import block_keys
from kvgate.engine.scheduling.report import TierFault
from kvgate.engine.scheduling.tiers.interface import TransferResult
from support.runner import FakeRunner


def blocks_of(scope, tokens):
    """What a shared tier holds, by key, once some instance has seen this prompt."""
    runner, keys = FakeRunner(step_tokens=len(tokens)), block_keys(scope, tokens)
    runner.run([Chunk(0, tokens, 0, range(runner.total_blocks), None)])
    return {key: [runner.kv[block, offset] for offset in range(BLOCK_TOKENS)] for block, key in enumerate(keys)}


@dataclass
class FakeMemory:
    """Copies beside a plan are made only when something must follow them, which is as late as a GPU may make them."""

    runner: object
    slots: int
    block_s: float = 0.0
    contents: dict = field(default_factory=dict)
    beside: list = field(default_factory=list)
    is_beside: bool = False

    def round_trip_s(self, blocks):
        return blocks * self.block_s

    def save(self, blocks, slots):
        self._copy(self._save, blocks, slots)

    def restore(self, slots, blocks):
        assert len(set(blocks)) == len(blocks)
        self._copy(self._restore, blocks, slots)

    @contextmanager
    def beside_plan(self):
        self.is_beside = True
        yield
        self.is_beside = False

    def join(self):
        while self.beside:
            self.beside.pop(0)()

    def _copy(self, copy, blocks, slots):
        for block, slot in zip(blocks, slots, strict=True):
            if self.is_beside:
                self.beside.append(partial(copy, block, slot))
            else:
                copy(block, slot)

    def _save(self, block, slot):
        self.contents[slot] = [self.runner.kv.get((block, offset)) for offset in range(BLOCK_TOKENS)]

    def _restore(self, block, slot):
        self.runner.kv.update({(block, offset): kv for offset, kv in enumerate(self.contents[slot])})


@dataclass
class FakeStore:
    """A transfer touches its slots, and ends, only when the test says so."""

    memory: FakeMemory
    values: dict = field(default_factory=dict)
    pending: list = field(default_factory=list)
    takes_blocks: bool = True
    lifetime_s = 600.0
    fetch_costs = FetchCosts()

    def may_deliver(self, blocks, within_s):
        return True

    def fetch(self, keys, slots):
        def read():
            count = next((index for index, key in enumerate(keys) if key not in self.values), len(keys))
            self.memory.contents.update(zip(slots, [self.values[key] for key in keys[:count]], strict=False))
            return TransferResult(count)

        return self._later(read)

    def send(self, keys, slots):
        def write():
            self.values.update(zip(keys, [self.memory.contents[slot] for slot in slots], strict=True))
            return TransferResult(len(keys))

        return self._later(write)

    def renew(self, keys):
        return self._later(lambda: TransferResult(len(keys), missing=[key for key in keys if key not in self.values]))

    def delete(self, keys):
        self._later(lambda: [self.values.pop(key, None) for key in keys])

    def finish(self, index=0, fails=False):
        future, transfer = self.pending.pop(index)
        self.memory.join()  # a transfer follows the copies made so far
        future.set_result(TransferResult(0, TierFault.UNREACHABLE) if fails else transfer())

    def finish_all(self):
        while self.pending:
            self.finish()

    def _later(self, transfer):
        self.pending.append((future := Future(), transfer))
        return future
