"""The bound on the memory that requests hold in images and other media, while they wait and run."""

from collections import Counter

from kvgate.gateway.fields import invalid
from kvgate.policies.decisions import Reason, RefusedError

_RETRY_S = 1.0


class HeldMedia:
    """The bytes that each tenant holds. One tenant may have half of what the others leave."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._total = 0
        self._held: Counter[str] = Counter()

    def take(self, tenant: str, size: int) -> None:
        """Raises RefusedError."""
        if size > (most := self._max_bytes // 2):
            raise invalid("n", f"copies of this request's media come to {size} bytes, over {most}. Lower it")
        if self._held[tenant] + size > (self._max_bytes - self._total + self._held[tenant]) // 2:
            message = f"{self._total} bytes of images and other media are already in flight. Retry in {_RETRY_S:g} s."
            raise RefusedError(Reason.QUEUE_FULL, message, retry_after_s=_RETRY_S)
        self._total += size
        self._held[tenant] += size

    def release(self, tenant: str, size: int) -> None:
        self._total -= size
        self._held[tenant] -= size
        if not self._held[tenant]:
            del self._held[tenant]
