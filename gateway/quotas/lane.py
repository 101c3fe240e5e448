"""Reserves for a batch job's lines, which wait for their quotas where other requests get a 429."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from kvgate.gateway.quotas.store import QuotaStore, Reservation
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import Caller

_LEAST_SLEEP_S = 0.02
_MOST_SLEEP_S = 1.0  # a refund at any gateway, or a reload, can make room sooner than the store foresaw


class LaneQuotas:
    """A tenant's lines take turns, so only the first asks the store, and small ones cannot starve a large one."""

    def __init__(self, store: QuotaStore, sleep: Callable[[float], Awaitable[None]] = asyncio.sleep) -> None:
        self._store = store
        self._sleep = sleep
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def reserve(self, current_caller: Callable[[], Caller], tokens: int) -> Reservation:
        """`current_caller` gives the terms now in force. Raises RefusedError only if waiting cannot help."""
        async with self._turns.setdefault(current_caller().tenant, asyncio.Lock()):
            while True:
                try:
                    return await self._store.reserve(current_caller(), tokens, in_lane=True)
                except RefusedError as error:
                    if (wait_s := error.ruling.retry_after_s) is None:
                        raise
                await self._sleep(min(max(wait_s, _LEAST_SLEEP_S), _MOST_SLEEP_S))
