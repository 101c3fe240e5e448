"""The retries that one class has invited, so that they come back at a pace that the backend can take."""

from math import inf

MAX_RETRY_AFTER_S = 60.0  # OpenAI's clients ignore a longer one and come back sooner


class RetryBook:
    def __init__(self) -> None:
        self._booked_until_s = -inf
        self._by_tenant: dict[str, float] = {}  # the same, had each the backend to itself; least recent first

    def wait_s(self, tenant: str, clear_in_s: float, turn_s: float, now_s: float) -> float:
        """Once the backend is clear, behind all the others, or behind a fair share of them if that is sooner."""
        own_s = max(0.0, self._by_tenant.get(tenant, now_s) - now_s)
        fair_s = clear_in_s + (own_s + turn_s) * len(self._by_tenant)
        return min(max(clear_in_s, min(self._booked_until_s - now_s, fair_s)), MAX_RETRY_AFTER_S)

    def book(self, tenant: str, retry_in_s: float, turn_s: float, now_s: float) -> None:
        latest_s = now_s + MAX_RETRY_AFTER_S
        self._booked_until_s = min(max(self._booked_until_s, now_s + retry_in_s) + turn_s, latest_s)
        self._by_tenant[tenant] = min(max(self._by_tenant.pop(tenant, now_s), now_s) + turn_s, latest_s)
        while (oldest := next(iter(self._by_tenant))) != tenant and self._by_tenant[oldest] < now_s:
            del self._by_tenant[oldest]
