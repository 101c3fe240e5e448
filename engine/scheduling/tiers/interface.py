"""The interface between the scheduler and whatever moves KV. A slot is room for one block in host memory."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from kvgate.costs.tiers import FetchCosts
from kvgate.engine.scheduling.report import TierFault


class HostMemory(Protocol):
    """The host tier's memory. Copies run in call order, after earlier plans and before the plan being made."""

    @property
    def slots(self) -> int: ...

    def round_trip_s(self, blocks: int) -> float:
        """The time to save and restore this many blocks."""

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> None: ...

    def restore(self, slots: Sequence[int], blocks: Sequence[int]) -> None: ...

    def beside_plan(self) -> AbstractContextManager[None]:
        """A context whose copies may overlap the plan being made, so they must not touch that plan's blocks."""

    def join(self) -> None:
        """Order all later plans and copies after the overlapping copies. The host does not wait."""


class TransferResult(NamedTuple):
    """The outcome of one call to the shared store."""

    blocks: int  # read, written or renewed, from the first on
    fault: TierFault | None = None
    missing: Sequence[bytes] = ()  # of a renewal's keys


class SharedStore(Protocol):
    """The KV store that engines share. No call blocks, and no future raises.

    A transfer starts after the host copies made so far, and owns its slots until it is done.
    """

    @property
    def takes_blocks(self) -> bool: ...

    @property
    def lifetime_s(self) -> float:
        """How long a block lasts after it was last written, read or renewed."""

    @property
    def fetch_costs(self) -> FetchCosts | None:
        """None while it cannot be read."""

    def may_deliver(self, blocks: int, within_s: float) -> bool: ...

    def fetch(self, keys: Sequence[bytes], slots: Sequence[int]) -> Future[TransferResult]:
        """Read blocks into slots, up to the first that is missing or damaged."""

    def send(self, keys: Sequence[bytes], slots: Sequence[int]) -> Future[TransferResult]: ...

    def renew(self, keys: Sequence[bytes]) -> Future[TransferResult]:
        """Reset the blocks' time to live, after the sends made so far."""

    def delete(self, keys: Sequence[bytes]) -> None:
        """Delete blocks, after the sends made so far."""


@dataclass(frozen=True, slots=True)
class Tiers:
    """The KV tiers that a runner offers the scheduler."""

    memory: HostMemory
    keeps_prefixes: bool = True  # else only swapped sequences leave the device
    store: SharedStore | None = None


@runtime_checkable
class TieredRunner(Protocol):
    @property
    def tiers(self) -> Tiers | None: ...
