"""The device's pool where there are tiers for prefixes: what it computes is shared, and what it evicts is kept."""

from collections.abc import Iterable, Sequence

from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.tiers.exchange import Exchange
from kvgate.engine.scheduling.tiers.host import HostTier


class SpillingPool(BlockPool):
    def __init__(self, total: int, host: HostTier, exchange: Exchange | None) -> None:
        super().__init__(total)
        self._host = host
        self._exchange = exchange

    def take(self, background: bool) -> int:
        if not self._free and self._host.pool.available:
            block, key = next(iter(self._cached.items()))
            self._host.release(self._host.hold((block,), (key,)))
        return super().take(background)

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        if self._exchange:
            new = [index for index, key in enumerate(keys) if key not in self._block_by_key]
            self._exchange.offer([blocks[index] for index in new], [keys[index] for index in new])
            self._exchange.renewals.note_use(key for key in keys if key in self._block_by_key)
        super().publish(blocks, keys)

    def unpublish(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        if keys := [key for block in blocks if (key := self._key_by_block[block])]:
            self._host.forget(keys)
            if self._exchange:
                self._exchange.withdraw(keys)
        super().unpublish(blocks)
