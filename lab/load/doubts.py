"""Every reason not to take a run's figures at face value."""

from collections import Counter
from itertools import accumulate
from statistics import median

from kvgate.lab.load.client.reply import Reply
from kvgate.lab.load.client.target import Target
from kvgate.lab.load.judge import class_of, max_tokens_of
from kvgate.lab.results import Outcome, Sample, Summary

ENOUGH_REQUESTS = 59  # 0.95 ** 59 < 0.05: the fewest with which a server at 95% would likely have shown a miss
LAG_SHARE = 0.1  # of the tightest TTFT budget
LEAST_LAG_MS = 50.0
_LAG_WITHOUT_BUDGET_MS = 1000.0
_SIZE_TOLERANCE = 0.05
_MAX_ERRORS_QUOTED = 5


class Doubts:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._send_lags_ms: Counter[int] = Counter()
        self._tick_lags_ms: Counter[int] = Counter()
        self._errors: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add_send(self, lag_s: float) -> None:
        self._send_lags_ms[max(0, round(1000 * lag_s))] += 1

    def add_tick(self, lag_s: float) -> None:
        self._tick_lags_ms[max(0, round(1000 * lag_s))] += 1

    def add_reply(self, sample: Sample, reply: Reply) -> None:
        arrival, contract, counts = sample.arrival, self._target.contract, self._counts
        is_explained = sample.outcome not in (Outcome.FAILED, Outcome.REJECTED) or reply.error in self._errors
        if reply.error and not is_explained and len(self._errors) < _MAX_ERRORS_QUOTED:
            self._errors[reply.error] = f"A request ended with {self._target.quote(reply)}"
        if arrival.traffic_class and arrival.traffic_class not in contract.traffic_classes and not reply.decisions:
            counts["unknown class"] += 1
        if sample.outcome in (Outcome.WITHIN_BUDGET, Outcome.LATE) and reply.finish_reason:
            counts["without usage"] += reply.completion_tokens is None
            counts["prompt meant"] += arrival.prompts * arrival.prompt_tokens
            counts["prompt got"] += reply.prompt_tokens or arrival.prompts * arrival.prompt_tokens
            counts["output meant"] += arrival.sequences * max_tokens_of(arrival, class_of(contract, arrival))
            counts["output got"] += reply.tokens

    @property
    def lag_p99_ms(self) -> float:
        return max(_p99(self._send_lags_ms), _p99(self._tick_lags_ms))

    def fell_behind(self, summary: Summary) -> bool:
        budgets_ms = [ms for name in summary.classes if (ms := summary.budgets[name].p95_ttft_ms)]
        allowed_ms = max(LEAST_LAG_MS, LAG_SHARE * min(budgets_ms)) if budgets_ms else _LAG_WITHOUT_BUDGET_MS
        return self.lag_p99_ms > allowed_ms

    def warnings(self, summary: Summary) -> list[str]:
        counts, found = self._counts, []
        if self.fell_behind(summary):
            found.append(
                f"The generator fell behind, by {self.lag_p99_ms:,.0f} ms at p99, so this run did not play the traffic "
                "as planned. Give it a core of its own, or another machine."
            )
        if few := [f"{name} had {g.offered}" for name, g in summary.classes.items() if g.offered < ENOUGH_REQUESTS]:
            found.append(
                f"Too few requests to trust a p95: {', '.join(few)}. A class needs at least {ENOUGH_REQUESTS}, and "
                "several hundred for a p99. Play longer traffic."
            )
        if rising := [name for name in summary.classes if _was_rising(summary, name)]:
            found.append(f"TTFT was still rising at the end for {', '.join(rising)}. A longer run may well miss.")
        if self._target.dialect.chat:
            found.append("The server refused token ids at /completions, so the prompts were words in a chat.")
        for what, key in (("Prompts", "prompt"), ("Replies", "output")):
            got, meant = counts[f"{key} got"], counts[f"{key} meant"]
            if abs(got - meant) > _SIZE_TOLERANCE * meant:
                found.append(
                    f"{what} had {got / meant:.0%} of the tokens that the traffic asks for, so the load differs."
                )
        if count := counts["without usage"]:
            found.append(f"{count:,} replies came without usage, so each chunk was taken for one token.")
        if count := counts["unknown class"]:
            found.append(f"{count:,} requests name a class that the contract lacks, and were judged by their size.")
        return [*found, *self._errors.values()]


def _was_rising(summary: Summary, name: str) -> bool:
    """It kept its promise, but from the run's first third to its last, its usual TTFT doubled to half the budget."""
    groups = (slot.classes.get(name) for slot in summary.timeline)
    times_ms = [group.ttft.p50_ms for group in groups if group and group.ttft]
    third, budget_ms = len(times_ms) // 3, summary.budgets[name].p95_ttft_ms
    if third < 2 or budget_ms is None or not summary.classes[name].kept:
        return False
    return median(times_ms[-third:]) > max(2 * median(times_ms[:third]), budget_ms / 2)


def _p99(counts: Counter[int]) -> float:
    values, total = sorted(counts), counts.total()
    ranks = accumulate(counts[value] for value in values)
    return next((value for value, rank in zip(values, ranks, strict=True) if 100 * rank >= 99 * total), 0)
