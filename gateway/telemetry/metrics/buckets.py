"""A histogram that is counted here and read by a scrape, since each call into the SDK costs tens of microseconds."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

_Series = tuple[tuple[str, str], ...]
_OVERFLOW: _Series = (("otel.metric.overflow", "true"),)


class Buckets(Collector):
    """Of seconds, written as the SDK's Prometheus exporter would. Record from one thread; any other may collect."""

    def __init__(self, name: str, description: str, bounds_s: Sequence[float], max_series: int) -> None:
        self._name = f"{name.replace('.', '_')}_seconds"
        self._description = description
        self._bounds_s = tuple(bounds_s)
        self._max_series = max_series
        self._rows: dict[_Series, list[float]] = {}  # a count for each bucket, and then the sum

    def record(self, seconds: float, attributes: Mapping[str, str]) -> None:
        series = tuple(attributes.items())
        if (row := self._rows.get(series)) is None:
            series = series if len(self._rows) < self._max_series else _OVERFLOW
            row = self._rows.setdefault(series, [0] * (len(self._bounds_s) + 2))
        row[bisect_left(self._bounds_s, seconds)] += 1
        row[-1] += seconds

    def collect(self) -> Iterable[HistogramMetricFamily]:
        rows = [(dict(series), row.copy()) for series, row in self._rows.copy().items()]
        keys = sorted({key for attributes, _ in rows for key in attributes})
        family = HistogramMetricFamily(self._name, self._description, labels=[key.replace(".", "_") for key in keys])
        bounds = [*map(str, self._bounds_s), "+Inf"]
        for attributes, (*counts, total_s) in rows:
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([attributes.get(key, "") for key in keys], buckets, total_s)
        return [family] if rows else []
