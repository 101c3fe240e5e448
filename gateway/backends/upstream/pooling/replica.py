"""One server that embeds or ranks: its calls, and the estimate of what they cost.

A server takes its inputs in the order of their arrival, and one call may hold a minute's work. So a request that others
must be able to pass is sent in slices, one after another, each as long as a step of the embedded engine would be. To
admission the server is then like that engine, and the same forecast holds.
"""

from bisect import bisect
from collections.abc import Collection
from itertools import accumulate

from kvgate.gateway.backends.upstream.cost_estimator import StepCostEstimator
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest, pool
from kvgate.gateway.backends.upstream.replica import UpstreamReplica
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.tracking import InFlightRequest
from kvgate.policies.admission.replica_load import ExternalLoad


class PoolingReplica(UpstreamReplica):
    """A replica whose jobs are each a `PoolingRequest`."""

    def _kept_apart(self, request: UpstreamRequest) -> UpstreamRequest:
        """These routes have no field that turns a cache off."""
        return request

    async def _call(self, active: InFlightRequest) -> None:
        request = active.request
        assert isinstance(request, PoolingRequest)
        ends, start = list(accumulate(request.lengths, initial=0)), 0
        while True:
            room = request.slice_s / self.estimator.costs.prefill_token_s
            stop = max(start + 1, bisect(ends, ends[start] + room) - 1)
            request.replies.append(await pool(self.client, request, slice(start, stop)))
            if (start := stop) == len(request.lengths):
                break
            active.last_token_s = self.last_token_s = self._advance()
            if isinstance(self.estimator, PoolingCostEstimator):
                self.estimator.on_slice(active, min(ends[stop], active.prompt_tokens - 1))
        request.parser.finish_reason, request.parser.is_over = "stop", True
        self._on_data(active)


class PoolingCostEstimator(StepCostEstimator):
    """The estimate for a server whose prompts are many short inputs, of which the most urgent are served first."""

    def advance(
        self, prefilling: Collection[InFlightRequest], decoding: int, context: int, outside: ExternalLoad, now_s: float
    ) -> None:
        super().advance(sorted(prefilling, key=_urgency_of), decoding, context, outside, now_s)

    def on_slice(self, active: InFlightRequest, done_tokens: int) -> None:
        """Its progress is known up to here, as a cached prefix's would be."""
        self._steps += max(1.0, self._compute(active, done_tokens))
        active.cached_tokens, self._is_settled = done_tokens, True

    def _compute(self, active: InFlightRequest, up_to: float) -> float:
        steps = super()._compute(active, up_to)
        self._prefill_pairs = 0.0  # no input attends to another
        return steps


def _urgency_of(active: InFlightRequest) -> tuple[bool, int, float]:
    urgency = active.request.urgency
    return urgency.background, urgency.rank, urgency.due_s
