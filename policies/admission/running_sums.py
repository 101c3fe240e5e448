"""What every forecast needs of one replica's running sequences. A start adds to it, so a burst goes over them once."""

from bisect import bisect
from math import inf

from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import Priority

RANKS = len(Priority)


class RunningSums:
    """Sums over some running sequences, and those among them that are in prefill."""

    def __init__(self) -> None:
        self.context_tokens = 0
        self.most_tokens = 0  # were each to run to its max_tokens
        self.tpot_targets_s = [inf] * RANKS  # the tightest of each rank
        self.prefilling: list[AdmissionRequest] = []  # in `engine_order`
        self.prefill_left_s: list[float] = []  # of each of those
        self._orders: list[tuple[Priority, float]] = []

    def add(self, request: AdmissionRequest, prefill_left_s: float | None) -> None:
        """`prefill_left_s` is None if it is decoding."""
        tokens, to_come = request.context_tokens, request.candidate.max_tokens - request.usage.generated_tokens
        self.context_tokens += tokens
        self.most_tokens += tokens + to_come if to_come > 0 else tokens
        if (target_s := request.estimate.tpot_target_s) < self.tpot_targets_s[rank := request.rank]:
            self.tpot_targets_s[rank] = target_s
        if prefill_left_s is not None:
            place = bisect(self._orders, order := engine_order(request))
            self._orders.insert(place, order)
            self.prefilling.insert(place, request)
            self.prefill_left_s.insert(place, prefill_left_s)


def engine_order(request: AdmissionRequest) -> tuple[Priority, float]:
    return request.rank, request.estimate.due_s
