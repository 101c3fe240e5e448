"""The PromQL that the dashboard and the alerts share. Each sums over all of a job's gateways."""

import json
from dataclasses import dataclass

MISSES = "late|reduced|batch_lane|refused|failed"


@dataclass(frozen=True, slots=True)
class Queries:
    """A builder of PromQL queries for one Prometheus job."""

    job: str

    def series(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{', '.join([f'job={json.dumps(self.job)}', *matchers])}}}"

    def rate(self, metric: str, window: str, *matchers: str, by: str = "") -> str:
        return f"sum{f' by ({by}) ' if by else ''}(rate({self.series(metric, *matchers)}[{window}]))"

    def missed_share(self, window: str, *matchers: str, by: str = "") -> str:
        """A share of the requests offered, which is absent while none is offered."""
        missed, offered = (
            self.rate("kvgate_requests_total", window, *matchers, f'kvgate_outcome=~"{outcomes}"', by=by)
            for outcomes in (MISSES, f"within_budget|{MISSES}")
        )
        return f"({missed} or 0 * {offered}) / ({offered} > 0)"

    def sessions(self, window: str, *matchers: str) -> tuple[str, str]:
        """The rates at which sessions break and begin."""
        interrupted, resumed, begun = (
            self.rate("kvgate_session_events_total", window, *matchers, f'kvgate_event="{event}"')
            for event in ("interrupted", "resumed", "begun")
        )
        return f"({interrupted} - {resumed})", begun

    def p95(self, histogram: str, window: str, *matchers: str) -> str:
        buckets = self.rate(f"{histogram}_bucket", window, *matchers, 'kvgate_lane=""', by="le")
        return f"histogram_quantile(0.95, {buckets})"


def of_class(name: str) -> str:
    return f"kvgate_class={json.dumps(name)}"
