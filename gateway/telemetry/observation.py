"""What `mode: observe` reports: the decisions that enforcing would have made, and how good the forecasts were."""

from collections import Counter, defaultdict, deque
from statistics import median
from typing import Any

from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.slo import MAX_SAMPLES, WINDOW_S
from kvgate.gateway.telemetry.summary import RequestSummary
from kvgate.policies.contract.model import TrafficClass
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, most_notable


class _Observation(DataStruct, frozen=True):
    """One ended request."""

    at_s: float
    would: Decision | None  # None if it was not observed
    ratio: float | None  # of its TTFT to the forecast


class ObservationTracker:
    """The newest requests of each class's window, for /kvgate/status and its gauges."""

    def __init__(self) -> None:
        self._recent = defaultdict[str, deque[_Observation]](lambda: deque(maxlen=MAX_SAMPLES))

    def add(self, record: RequestRecord, summary: RequestSummary, now_s: float) -> None:
        if record.traffic_class is None or summary.in_batch_lane:
            return
        would = most_notable(rulings) if (rulings := record.would) else None
        ratio = summary.ttft_s / summary.forecast_ttft_s if summary.forecast_ttft_s and summary.ttft_s else None
        if would or ratio:
            self._recent[record.traffic_class].append(_Observation(now_s, would.decision if would else None, ratio))

    def report(self, traffic_class: TrafficClass, now_s: float) -> dict[str, Any]:
        recent = [each for each in self._recent.get(traffic_class.name, ()) if each.at_s > now_s - WINDOW_S]
        would = Counter(each.would for each in recent if each.would)
        ratios = [each.ratio for each in recent if each.ratio]
        return {
            "mode": traffic_class.mode,
            "would": {"observed": would.total(), **{decision.value: would[decision] for decision in Decision}},
            "forecast": {
                "requests": len(ratios),
                "median_ratio": round(median(ratios), 3) if ratios else None,
                "within_2x": sum(0.5 <= ratio <= 2 for ratio in ratios) / len(ratios) if ratios else None,
            },
        }
