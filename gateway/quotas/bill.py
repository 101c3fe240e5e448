"""Puts off the charge for a batch line until it is known whether that try is the one that counts."""

from contextvars import ContextVar
from typing import Self

from kvgate.gateway.quotas.store import QuotaStore, Reservation


class Bill:
    """For the line that the current task runs. What a try has reserved stays reserved until `charge` or `waive`."""

    def __init__(self, store: QuotaStore) -> None:
        self._store = store
        self._reservation: Reservation | None = None
        self._used_tokens: int | None = None

    @classmethod
    def open(cls, store: QuotaStore) -> Self:
        """Call it in the line's own task."""
        _current.set(bill := cls(store))
        return bill

    @staticmethod
    def defers(reservation: Reservation, used_tokens: int | None) -> bool:
        """True if a line's bill has taken over the settlement."""
        if reservation.lease.in_lane and (bill := _current.get()):
            bill._reservation, bill._used_tokens = reservation, used_tokens
            return True
        return False

    async def charge(self) -> None:
        await self._settle(self._used_tokens)

    async def waive(self) -> None:
        await self._settle(None)

    async def _settle(self, used_tokens: int | None) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            await self._store.settle(reservation, used_tokens)


_current: ContextVar[Bill | None] = ContextVar("bill", default=None)
