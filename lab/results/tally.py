"""Counts and percentiles in memory that does not grow with the number of requests."""

from collections import Counter
from itertools import accumulate
from math import ceil, log

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome
from kvgate.lab.results.summary import Group, Latency, Sample

_LOG_BUCKET_RATIO = log(1.005)
_SHORTEST_S = 1e-6


class _Times:
    """Buckets of equal ratio. Each remembers its largest time, so a percentile is one that really occurred."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._largest_s: dict[int, float] = {}

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = ceil(log(max(seconds, _SHORTEST_S)) / _LOG_BUCKET_RATIO)
        self._counts[bucket] += count
        self._largest_s[bucket] = max(seconds, self._largest_s.get(bucket, 0.0))

    def absorb(self, other: "_Times") -> None:
        for bucket, count in other._counts.items():
            self.add(other._largest_s[bucket], count)

    def latency(self) -> Latency | None:
        if not self._counts:
            return None
        buckets = sorted(self._counts)
        ranks = list(accumulate(self._counts[bucket] for bucket in buckets))

        def percentile_ms(percent: int) -> float:
            bucket = next(b for b, rank in zip(buckets, ranks, strict=True) if 100 * rank >= percent * ranks[-1])
            return round(1000 * self._largest_s[bucket], 3)

        return Latency(percentile_ms(50), percentile_ms(95), percentile_ms(99))


class Tally:
    def __init__(self) -> None:
        self._outcomes: Counter[Outcome] = Counter()
        self._refusals: Counter[str] = Counter()
        self._sums: Counter[str] = Counter()
        self._ttft, self._tpot = _Times(), _Times()

    def add(self, sample: Sample) -> None:
        self._outcomes[sample.outcome] += 1
        self._sums["retries"] += sample.arrival.attempt > 0
        if sample.reason is not None:
            self._refusals[sample.reason] += 1
        if sample.generated_tokens:
            self._sums["prompt"] += sample.arrival.prompts * sample.arrival.prompt_tokens
            self._sums["cached"] += sample.cached_tokens
            self._sums["generated"] += sample.generated_tokens
        if sample.outcome not in (Outcome.BATCH_LANE, Outcome.BATCH_JOB):
            if sample.ttft_s is not None:
                self._ttft.add(sample.ttft_s)
            if sample.tpot_s is not None:
                self._tpot.add(sample.tpot_s)

    def absorb(self, other: "Tally") -> None:
        self._outcomes.update(other._outcomes)
        self._refusals.update(other._refusals)
        self._sums.update(other._sums)
        self._ttft.absorb(other._ttft)
        self._tpot.absorb(other._tpot)

    def group(self) -> Group:
        offered = sum(count for outcome, count in self._outcomes.items() if outcome not in NOT_OFFERED)
        return Group(
            requests=self._outcomes.total(),
            offered=offered,
            attainment=self._outcomes[Outcome.WITHIN_BUDGET] / offered if offered else None,
            outcomes={outcome: self._outcomes[outcome] for outcome in Outcome},
            refusals=dict(self._refusals.most_common()),
            retries=self._sums["retries"],
            prompt_tokens=self._sums["prompt"],
            cached_tokens=self._sums["cached"],
            generated_tokens=self._sums["generated"],
            ttft=self._ttft.latency(),
            tpot=self._tpot.latency(),
        )
