"""KV transfer to and from the shared tier. Every block passes through a slot of the host tier."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.costs.tiers import FetchCosts, fetch_wait_s
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.report import TierEvent, TierFault, TierMove
from kvgate.engine.scheduling.tiers.host import HostTier
from kvgate.engine.scheduling.tiers.interface import SharedStore, TransferResult

ROUND_S = 5.0  # a block is renewed at most once a round; far below the shortest lifetime that a contract can set
BACKLOG_SHARE = 0.5  # of the host tier


class TtlRenewer:
    """A batcher of TTL renewals, which keep reused blocks alive in the shared tier and reveal the lost ones."""

    def __init__(self, store: SharedStore, events: Counter[TierEvent], changes: dict[bytes, bool]) -> None:
        self.future: Future[TransferResult] | None = None  # one at a time, so a slow store gets fewer
        self._store = store
        self._events = events
        self._changes = changes
        self._renewing: list[bytes] = []
        self._due: dict[bytes, None] = {}  # in order, so that a prefix is sent before what needs it
        self._seen: set[bytes] = set()  # in this round
        self._round_ends_s = -inf

    @property
    def busy(self) -> bool:
        return bool(self._due or self.future)

    def note_use(self, keys: Iterable[bytes]) -> None:
        if self._store.takes_blocks:
            due = dict.fromkeys(key for key in keys if key not in self._seen)
            self._due |= due
            self._seen.update(due)

    def flush(self) -> None:
        if self._due and self.future is None:
            self._renewing, self._due = list(self._due), {}
            self.future = self._store.renew(self._renewing)

    def collect(self, now_s: float) -> Sequence[bytes]:
        """The keys that the store turned out to lack."""
        result = TransferResult(0)
        if self.future and self.future.done():
            result, self.future = self.future.result(), None
            self._changes |= dict.fromkeys(self._renewing[: result.blocks], True) | dict.fromkeys(result.missing, False)
        if result.fault:
            self._events[result.fault] += 1
        if now_s >= self._round_ends_s or not self._store.takes_blocks:  # it may come back empty
            self._seen.clear()
            self._round_ends_s = now_s + ROUND_S
        return result.missing


@dataclass(slots=True, eq=False)
class _Transfer:
    keys: Sequence[bytes]
    slots: Sequence[int]
    future: Future[TransferResult]
    is_late: bool = False


@dataclass(slots=True)
class _Wait:
    until_s: float
    fetches: set[_Transfer] | None = None  # None until the host tier has room for its own


class KVTransferManager:
    """The sends and fetches in flight, and the jobs that are waiting for them."""

    def __init__(self, store: SharedStore, host: HostTier, events: Counter[TierEvent]) -> None:
        self._changes: dict[bytes, bool] = {}
        self.renewer = TtlRenewer(store, events, self._changes)
        self.lifetime_s = store.lifetime_s
        self._store = store
        self._host = host
        self._events = events
        self._unsent_keys: list[bytes] = []
        self._unsent_slots: list[int] = []
        self._sends: list[_Transfer] = []
        self._fetches: set[_Transfer] = set()
        self._fetch_by_key: dict[bytes, _Transfer] = {}
        self._waits: dict[int, _Wait | None] = {}  # by job; None once it is over, since a job asks only once

    @property
    def busy(self) -> bool:
        return bool(self._unsent_keys or self._sends or self._fetches or self.renewer.busy)

    @property
    def futures(self) -> list[Future[TransferResult]]:
        futures = [transfer.future for transfer in (*self._sends, *self._fetches)]
        return [*futures, self.renewer.future] if self.renewer.future else futures

    @property
    def fetch_costs(self) -> FetchCosts | None:
        """None while no job would wait for a fetch."""
        return None if self._is_stalled else self._store.fetch_costs

    @property
    def is_down(self) -> bool:
        return self._store.fetch_costs is None

    @property
    def _is_stalled(self) -> bool:
        return any(fetch.is_late for fetch in self._fetches)

    def take_changes(self) -> dict[bytes, bool]:
        """The keys that the store was seen to hold (True) or to lack since the last call."""
        changes = self._changes.copy()
        self._changes.clear()
        return changes

    def held_slots(self) -> Iterator[Sequence[int]]:
        yield self._unsent_slots
        yield from (transfer.slots for transfer in (*self._sends, *self._fetches))

    def offer(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """Send blocks that the store lacks, as far as the backlog has room."""
        count, pool = 0, self._host.pool
        if self._store.takes_blocks:
            backlog = len(self._unsent_slots) + sum(len(send.slots) for send in self._sends)
            count = min(len(blocks), pool.available, max(1, int(pool.total * BACKLOG_SHARE)) - backlog)
        self._unsent_keys += keys[:count]
        self._unsent_slots += self._host.hold(blocks[:count], keys[:count])
        self._events[TierMove.DROPPED] += len(blocks) - count

    def withdraw(self, keys: Sequence[bytes]) -> None:
        self._host.copies.finish(slots=self._unsent_slots)
        self.flush()
        self._store.delete(keys)
        self._changes |= dict.fromkeys(keys, False)

    def flush(self) -> None:
        """Send the offered blocks whose copy to the host is done."""
        if self._unsent_slots and (count := self._host.copies.count_settled(self._unsent_slots)):
            keys, slots = self._unsent_keys[:count], self._unsent_slots[:count]
            del self._unsent_keys[:count], self._unsent_slots[:count]
            self._sends.append(_Transfer(keys, slots, self._store.send(keys, slots)))
        self.renewer.flush()

    def collect(self) -> None:
        """Process the finished transfers. Blocks that came too late for their job stay cached for the next."""
        while self._sends and self._sends[0].future.done():
            send = self._sends.pop(0)
            self._events[TierMove.DROPPED] += len(send.keys) - send.future.result().blocks
            self._close(send, TierMove.SENT)
        for fetch in [each for each in self._fetches if each.future.done()]:
            self._fetches.remove(fetch)
            for key in fetch.keys:
                del self._fetch_by_key[key]
            count, fault, _ = fetch.future.result()
            if count < len(fetch.keys) and fault is None and not self.is_down:  # it answered, and lacks this one
                self._changes[fetch.keys[count]] = False
            self._host.pool.publish(fetch.slots[:count], fetch.keys[:count])
            self._close(fetch, TierMove.FETCHED)

    def has_answered(self, job_id: int) -> bool:
        return job_id in self._waits and self._waits[job_id] is None

    def keeps_waiting(self, job_id: int, keys: Sequence[bytes], first: int, now_s: float, costs: StepCosts) -> bool:
        """Whether a job should wait for a fetch rather than start. Its blocks before `first` are on the device."""
        wait = self._waits.get(job_id)
        if wait is None or wait.fetches is None:
            self._host.release(on_host := self._host.borrow(keys[first:]))  # so that they are evicted last
            wait = self._start_fetch(wait, keys, first + len(on_host), now_s, costs)
        if wait and wait.fetches is not None:
            wait.fetches &= self._fetches
            if wait.fetches and now_s >= wait.until_s:
                self._events[TierFault.SLOW] += 1
                for fetch in wait.fetches:
                    fetch.is_late = True
        goes_on = wait is not None and wait.fetches != set() and now_s < wait.until_s
        self._waits[job_id] = wait if goes_on else None
        return goes_on

    def leave(self, job_id: int) -> None:
        self._waits.pop(job_id, None)

    def _start_fetch(
        self, wait: _Wait | None, keys: Sequence[bytes], first: int, now_s: float, costs: StepCosts
    ) -> _Wait | None:
        host = self._host
        missing = keys[first : host.pool.total + first]
        wait_s = fetch_wait_s(costs, first * BLOCK_TOKENS, len(missing) * BLOCK_TOKENS)
        if not wait_s or self._is_stalled:
            return None
        if wait is None and not self._store.may_deliver(len(missing), wait_s):
            return None
        wait = wait or _Wait(now_s + wait_s)
        wanted = [key for key in missing if key not in self._fetch_by_key and not host.has(key)]
        if len(wanted) > host.pool.available and self._fetches:
            return wait
        if wanted := wanted[: host.pool.available]:
            slots = host.reserve(len(wanted))
            host.copies.finish(slots=slots)
            self._fetches.add(fetch := _Transfer(wanted, slots, self._store.fetch(wanted, slots)))
            self._fetch_by_key.update(dict.fromkeys(wanted, fetch))
        wait.fetches = {self._fetch_by_key[key] for key in missing if key in self._fetch_by_key}
        return wait

    def _close(self, transfer: _Transfer, move: TierMove) -> None:
        self._host.release(transfer.slots)
        blocks, fault, _ = transfer.future.result()
        self._events[move] += blocks
        self._changes |= dict.fromkeys(transfer.keys[:blocks], True)
        if fault:
            self._events[fault] += 1
