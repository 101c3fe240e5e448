"""SLO attainment: a request's TTFT and TPOT, whether they were within its class's budgets, and percentiles."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from math import ceil

from kvgate.policies.admission.request import AdmissionRequest


def ttft_s(request: AdmissionRequest) -> float | None:
    """From arrival at the gateway to the first token, queueing included. None until there is one."""
    return None if request.usage.first_token_s is None else request.usage.first_token_s - request.arrived_s


def tpot_s(request: AdmissionRequest) -> float | None:
    """The mean gap between its streamed tokens. None until there are two. Of several sequences, the slowest counts."""
    if request.children:
        return max((gap_s for part in request.children if (gap_s := tpot_s(part)) is not None), default=None)
    usage = request.usage
    gaps = usage.generated_tokens - usage.hidden_tokens - 1
    if usage.first_token_s is None or usage.last_token_s is None or gaps < 1:
        return None
    return (usage.last_token_s - usage.first_token_s) / gaps


def within_budget(request: AdmissionRequest) -> bool:
    """Whether it produced a token and kept each budget that its class has. Says nothing of how it ended."""
    first_s = ttft_s(request)
    return first_s is not None and _keeps(first_s, request.classified.traffic_class.p95_ttft_ms) and keeps_tpot(request)


def keeps_tpot(request: AdmissionRequest) -> bool:
    return _keeps(tpot_s(request), request.classified.traffic_class.p95_tpot_ms)


def missed_budget(request: AdmissionRequest, now_s: float) -> bool:
    """Whether it has already broken a budget, with or without a token."""
    if request.usage.first_token_s is None:
        return not _keeps(now_s - request.arrived_s, request.classified.traffic_class.p95_ttft_ms)
    return not within_budget(request)


def p95_ms(seconds: Iterable[float]) -> float | None:
    """The nearest-rank p95 of some times. None if there are none."""
    ranked = sorted(seconds)
    return round(1000 * ranked[_nearest_rank(95, len(ranked)) - 1], 3) if ranked else None


def percentile(histogram: Counter[int], percent: int) -> int:
    """The nearest-rank percentile of the values that a histogram counts. 0 if it is empty."""
    values, rank = sorted(histogram), _nearest_rank(percent, histogram.total())
    counted = accumulate(histogram[value] for value in values)
    return next((value for value, count in zip(values, counted, strict=True) if count >= rank), 0)


def _nearest_rank(percent: int, count: int) -> int:
    return ceil(count * percent / 100)


def _keeps(seconds: float | None, budget_ms: float | None) -> bool:
    return seconds is None or budget_ms is None or seconds <= budget_ms / 1000
