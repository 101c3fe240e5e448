"""How many lines each job may have in flight: enough in all to fill the backends, and some for every tenant."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_MAX_APPROACHING = 16  # for each job
_STALLED_AFTER_S = 1.0
_TENANT_BYTES = 32 << 20
_ALL_BYTES = 256 << 20


@dataclass(eq=False, slots=True)
class Seat:
    """One running job's lines in flight."""

    tenant: str
    weight: float = 1.0
    wants_more: bool = True
    lines: int = 0
    bytes: int = 0
    # By line number, oldest first: since when it is being tokenized, or waits on a quota or for another try.
    approaching: dict[int, float] = field(default_factory=dict)

    def competes(self, now_s: float) -> bool:
        return self.wants_more and now_s - next(iter(self.approaching.values()), now_s) < _STALLED_AFTER_S


class Window:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.width = 1
        self._clock = clock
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
        """The width is split by weight between tenants, then evenly between their jobs. A stalled one takes none."""
        if len(seat.approaching) >= _MAX_APPROACHING or sum(other.bytes for other in self._seats) >= _ALL_BYTES:
            return False
        if seat.bytes and sum(other.bytes for other in self._seats if other.tenant == seat.tenant) >= _TENANT_BYTES:
            return False
        now_s = self._clock()
        rivals = [other for other in self._seats if other is seat or other.competes(now_s)]
        all_weight = sum({other.tenant: other.weight for other in rivals}.values())
        own_jobs = sum(other.tenant == seat.tenant for other in rivals)
        return seat.lines * all_weight * own_jobs < self.width * seat.weight
