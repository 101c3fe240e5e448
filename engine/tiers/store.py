"""The shared KV tier's client for Redis or Valkey, and the format of the blocks stored there."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from hashlib import sha256
from math import inf

from redis import Redis
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError, ResponseError
from redis.retry import Retry

from kvgate.costs.tiers import FetchCosts
from kvgate.engine.checkpoint import ModelError
from kvgate.engine.scheduling.report import TierFault
from kvgate.engine.scheduling.tiers.interface import TransferResult
from kvgate.engine.tiers.memory import HostBlocks

FORMAT_VERSION = 1
SEAL_BYTES = 32
TIMEOUT_S = 2.0  # of silence on a connection
RETRY_S = 1.0
_READERS = 4  # so that a miss does not wait behind a long hit
_BATCH_BYTES = 2**20  # the client copies a reply several times, which is quick while it fits the cache
_READ_BYTES = 2**18
_RENEWAL_KEYS = 256  # in one round trip
_QUIET_S = 60.0  # between two log lines about the same trouble
_RECENT_WEIGHT = 0.25
_SLOWNESS_DECAY = 0.9  # a store that is passed over as too slow is not measured, so its record has to fade

_log = logging.getLogger(__name__)

_Views = Callable[[], list[memoryview]]


class BlockFormat:
    """The stored name and HMAC of a block.

    Both derive from the block's prefix-cache key, which is never stored. So someone who can write to the store, but
    does not know a prompt and its scope, cannot forge that prompt's KV.
    """

    def __init__(self, identity: str) -> None:
        """`identity` differs whenever the bytes of the same tokens' KV would."""
        self._identity = sha256(f"{FORMAT_VERSION}:{identity}".encode()).digest()

    def name(self, key: bytes) -> str:
        return f"kvgate:kv:v{FORMAT_VERSION}:{sha256(b'name:' + self._identity + key).hexdigest()}"

    def seal(self, key: bytes, block: memoryview) -> bytes:
        return self._checksum(key, block) + block

    def unseal(self, key: bytes, value: bytes, into: memoryview) -> bool:
        """Verify a stored value and copy its block out. Returns False, with nothing written, if it is damaged."""
        block = memoryview(value)[SEAL_BYTES:]
        is_whole = len(block) == len(into) and hmac.compare_digest(value[:SEAL_BYTES], self._checksum(key, block))
        if is_whole:
            into[:] = block
        return is_whole

    def _checksum(self, key: bytes, block: memoryview) -> bytes:
        return hmac.digest(self._identity + key, block, "sha256")


class RedisStore:
    """A `SharedStore` whose I/O runs on its own threads. A failure opens a circuit breaker, and a probe closes it."""

    def __init__(self, url: str, lifetime_s: int, identity: str, memory: HostBlocks) -> None:
        try:
            self._redis = Redis.from_url(
                url,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                socket_read_size=_READ_BYTES,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # its message may quote the password
            raise ModelError("The shared KV tier's URL is not a redis://, rediss:// or unix:// URL.") from None
        self.lifetime_s = lifetime_s
        self._format = BlockFormat(identity)
        self._memory = memory
        self._batch = max(1, _BATCH_BYTES // memory.block_bytes)
        self._readers = ThreadPoolExecutor(_READERS, "kvgate-tier-read")
        self._batch_readers = ThreadPoolExecutor(_READERS, "kvgate-tier-batch")
        self._writer = ThreadPoolExecutor(1, "kvgate-tier-write")
        self._breaker = threading.Lock()  # held while the store is down
        self._closed = threading.Event()
        self._refused_until_s = -inf
        self._logged_s: dict[TierFault, float] = {}
        self._first_s = self._block_s = 0.0  # what recent fetches took for their first block, and for each other
        self._written_block_s = 0.0
        self._writer.submit(self._attempt, self._probe)  # so that a wrong URL is logged at once

    @property
    def takes_blocks(self) -> bool:
        return not self._breaker.locked() and time.monotonic() >= self._refused_until_s

    @property
    def fetch_costs(self) -> FetchCosts | None:
        """Until a long read has been timed, writes stand in for it: they move and hash the same bytes."""
        return None if self._breaker.locked() else FetchCosts(self._first_s, self._block_s or self._written_block_s)

    def may_deliver(self, blocks: int, within_s: float) -> bool:
        if FetchCosts(self._first_s, self._block_s).of(blocks) > within_s:
            self._first_s *= _SLOWNESS_DECAY
            self._block_s *= _SLOWNESS_DECAY
            return False
        return not self._breaker.locked()

    def fetch(self, keys: Sequence[bytes], slots: Sequence[int]) -> Future[TransferResult]:
        return self._readers.submit(self._attempt, partial(self._read, keys, self._memory.lend(slots)))

    def send(self, keys: Sequence[bytes], slots: Sequence[int]) -> Future[TransferResult]:
        return self._writer.submit(self._attempt, partial(self._write, keys, self._memory.lend(slots)))

    def renew(self, keys: Sequence[bytes]) -> Future[TransferResult]:
        return self._writer.submit(self._attempt, partial(self._extend, keys))

    def delete(self, keys: Sequence[bytes]) -> None:
        self._writer.submit(self._attempt, partial(self._unlink, keys))

    def close(self) -> None:
        self._closed.set()
        for threads in (self._readers, self._batch_readers, self._writer):
            threads.shutdown()
        self._redis.close()

    def _attempt(self, transfer: Callable[[], TransferResult]) -> TransferResult:
        if self._breaker.locked():
            return TransferResult(0)
        try:
            return transfer()
        except Exception as error:  # an option in the URL can make the client raise anything
            if self._breaker.acquire(blocking=False):
                # Only the kind: the client's messages quote the URL's host, user or path.
                _log.warning("The shared KV tier cannot be used, so prompts are computed: %s", type(error).__name__)
                threading.Thread(target=self._recover, name="kvgate-tier-probe", daemon=True).start()
            return TransferResult(0, TierFault.UNREACHABLE)

    def _recover(self) -> None:
        while not self._closed.wait(RETRY_S):
            try:
                self._redis.connection_pool.disconnect(inuse_connections=False)  # they may lead to a former primary
                self._probe()
            except Exception:
                continue
            _log.warning("The shared KV tier is back.")
            self._breaker.release()
            return

    def _probe(self) -> TransferResult:
        self._redis.getrange(self._format.name(b""), 0, 0)  # not PING, which a user who may not read could pass
        return TransferResult(0)

    def _read(self, keys: Sequence[bytes], views: _Views) -> TransferResult:
        blocks = views()
        started_s = time.monotonic()
        result = self._read_batch(keys[:1], blocks[:1])  # alone, since most prompts are new
        first_s = time.monotonic()
        self._first_s += _RECENT_WEIGHT * (first_s - started_s - self._first_s)
        if not result.blocks:
            return result
        rest = self._read_batches(keys[1:], blocks[1:])
        if rest.blocks >= self._batch:
            self._block_s = _recent(self._block_s, (time.monotonic() - first_s) / rest.blocks)
        return TransferResult(1 + rest.blocks, rest.fault)

    def _read_batches(self, keys: Sequence[bytes], blocks: Sequence[memoryview]) -> TransferResult:
        """Read in parallel: checksums take longer than a fast network does, and hashing releases the GIL."""
        size, count = self._batch, 0
        batches = [
            self._batch_readers.submit(self._read_batch, keys[first : first + size], blocks[first : first + size])
            for first in range(0, len(keys), size)
        ]
        try:
            for batch in batches:
                result = batch.result()
                count += result.blocks
                if result.blocks < size:
                    return TransferResult(count, result.fault)
            return TransferResult(count)
        finally:  # the slots are about to be given back
            wait([batch for batch in reversed(batches) if not batch.cancel()])

    def _read_batch(self, keys: Sequence[bytes], blocks: Sequence[memoryview]) -> TransferResult:
        pipeline = self._redis.pipeline(transaction=False)
        for name in map(self._format.name, keys):
            pipeline.getrange(name, 0, SEAL_BYTES + self._memory.block_bytes)  # at most a byte too many
            pipeline.expire(name, self.lifetime_s)
        values = pipeline.execute(raise_on_error=False)[::2]
        for count, (key, block, value) in enumerate(zip(keys, blocks, values, strict=True)):
            if isinstance(value, Exception) and "WRONGTYPE" not in str(value):
                raise value
            if value == b"":
                return TransferResult(count)
            if not (isinstance(value, bytes) and self._format.unseal(key, value, block)):
                self._log_seldom(TierFault.CORRUPT, "The shared KV tier holds a damaged block, so it is computed.")
                return TransferResult(count, TierFault.CORRUPT)
        return TransferResult(len(keys))

    def _write(self, keys: Sequence[bytes], views: _Views) -> TransferResult:
        blocks = views()
        started_s = time.monotonic()
        for first in range(0, len(keys), self._batch):
            pipeline, batch = self._redis.pipeline(transaction=False), slice(first, first + self._batch)
            for key, block in zip(keys[batch], blocks[batch], strict=True):
                pipeline.set(self._format.name(key), self._format.seal(key, block), ex=self.lifetime_s)
            try:
                pipeline.execute()
            except ResponseError as error:
                return TransferResult(first, self._pause_writes(error))
        if len(keys) >= self._batch:
            self._written_block_s = _recent(self._written_block_s, (time.monotonic() - started_s) / len(keys))
        return TransferResult(len(keys))

    def _extend(self, keys: Sequence[bytes]) -> TransferResult:
        missing: list[bytes] = []
        for first in range(0, len(keys), _RENEWAL_KEYS):
            pipeline, batch = self._redis.pipeline(transaction=False), keys[first : first + _RENEWAL_KEYS]
            for key in batch:
                pipeline.expire(self._format.name(key), self.lifetime_s)
            try:
                missing += [key for key, is_there in zip(batch, pipeline.execute(), strict=True) if not is_there]
            except ResponseError as error:
                return TransferResult(0, self._pause_writes(error))
        return TransferResult(len(keys), missing=missing)

    def _pause_writes(self, error: ResponseError) -> TierFault:
        """Stop writing for a while to a store that is full or read-only. Reads go on."""
        if isinstance(error, ReadOnlyError):  # after a failover, only a new connection reaches the new primary
            self._redis.connection_pool.disconnect(inuse_connections=False)
        self._refused_until_s = time.monotonic() + RETRY_S
        self._log_seldom(TierFault.REFUSED, f"The shared KV tier refuses new blocks: {type(error).__name__}")
        return TierFault.REFUSED

    def _unlink(self, keys: Sequence[bytes]) -> TransferResult:
        self._redis.unlink(*map(self._format.name, keys))
        return TransferResult(len(keys))

    def _log_seldom(self, fault: TierFault, message: str) -> None:
        if (now_s := time.monotonic()) >= self._logged_s.get(fault, -inf) + _QUIET_S:
            self._logged_s[fault] = now_s
            _log.warning(message)


def _recent(mean_s: float, latest_s: float) -> float:
    """A moving mean that starts at its first sample."""
    return mean_s + _RECENT_WEIGHT * (latest_s - mean_s) if mean_s else latest_s
