"""How many lines each job may have in the batch lane. The lane serves them in order, so this is what shares it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

MAX_APPROACHING = 4  # for each job
_TENANT_BYTES = 32 << 20
_ALL_BYTES = 256 << 20


@dataclass(eq=False, slots=True)
class Seat:
    """One running job's lines in flight."""

    tenant: str
    weight: float = 1.0
    approaching: int = 0  # being tokenized, or waiting on a quota or for another try: they hold up no other job
    admitted: int = 0
    bytes: int = 0


class Window:
    def __init__(self, width: Callable[[], int]) -> None:
        self._width = width
        self._seats: list[Seat] = []

    @contextmanager
    def seat(self, tenant: str) -> Iterator[Seat]:
        seat = Seat(tenant)
        self._seats.append(seat)
        try:
            yield seat
        finally:
            self._seats.remove(seat)

    def has_room(self, seat: Seat) -> bool:
        """A job may always fill its share, and may use more while the others leave the window unfilled."""
        if seat.approaching >= MAX_APPROACHING:
            return False
        own = [other for other in self._seats if other.tenant == seat.tenant]
        if seat.bytes and sum(other.bytes for other in own) >= _TENANT_BYTES:
            return False
        if sum(other.bytes for other in self._seats) >= _ALL_BYTES:
            return False
        width, weights = self._width(), {other.tenant: other.weight for other in self._seats}
        share = width * seat.weight / sum(weights.values()) / len(own)
        in_lane = sum(other.admitted for other in self._seats)
        return seat.admitted + seat.approaching < share or in_lane + seat.approaching < width
