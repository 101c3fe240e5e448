"""Puts off the charge for a line until it is known whether that try is the one that counts."""

from kvgate.gateway.quotas import QuotaStore, Reservation


class Bill:
    """What a try has reserved stays reserved until `charge` or `waive`."""

    def __init__(self, store: QuotaStore) -> None:
        self._store = store
        self._reservation: Reservation | None = None
        self._used_tokens: int | None = None

    async def defer(self, reservation: Reservation, used_tokens: int | None) -> None:
        """Takes the place of the store's `settle`."""
        self._reservation, self._used_tokens = reservation, used_tokens

    async def charge(self) -> None:
        await self._settle(self._used_tokens)

    async def waive(self) -> None:
        await self._settle(None)

    async def _settle(self, used_tokens: int | None) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            await self._store.settle(reservation, used_tokens)
