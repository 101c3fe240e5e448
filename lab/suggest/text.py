"""A suggestion as text for a terminal, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from math import floor, log10
from typing import Any

from kvgate.lab.results import Outcome
from kvgate.lab.results.text import attainment_line, counted, milliseconds, percent, table, too_few_began
from kvgate.lab.suggest.quotas import HEADROOM
from kvgate.lab.suggest.suggestion import Suggestion
from kvgate.lab.suggest.trials import StretchResult
from kvgate.policies.contract.diagnostics import printable


def suggestion_lines(suggestion: Suggestion) -> list[str]:
    summary, busiest = suggestion.trial.summary, suggestion.busiest
    rows = [["class", "prompt", "output", "priority", "TTFT ms", "TPOT ms", "requests", "p95 TTFT", "p95 TPOT", "kept"]]
    for name, each in suggestion.contract.traffic_classes.items():
        limits = [f"{each.max_prompt_tokens:,}", f"{each.max_output_tokens:,}", each.priority.name.lower()]
        rows.append([name, *limits, milliseconds(each.p95_ttft_ms), milliseconds(each.p95_tpot_ms), "0", "-", "-", "-"])
        if group := summary.classes.get(name):
            p95s = [milliseconds(latency.p95_ms if latency else None) for latency in (group.ttft, group.tpot)]
            rows[-1][6:] = [f"{group.requests:,}", *p95s, percent(group.attainment)]
    played = "all of it" if busiest.is_whole else f"its busiest {busiest.seconds():,.0f} s"
    lines = [
        f"The traffic has {suggestion.requests:,} requests in {suggestion.seconds:,.0f} s. The last four columns and "
        f"all below are simulated, on {played}.",
        "",
        *table(rows),
        "",
    ]
    return [*lines, *map(printable, _verdict(suggestion))]


def _verdict(suggestion: Suggestion) -> Iterator[str]:
    summary, kept_rate, missed = suggestion.trial.summary, suggestion.headroom.kept_rate, suggestion.headroom.missed
    if suggestion.is_overloaded:
        yield "The hardware cannot keep up with this traffic. The contract refuses some, to serve the rest in time."
    if suggestion.covers_the_log and not summary.kept:
        yield "Kept by the log's own times, which are within these budgets. But the server had little time to spare."
        yield "Its clients may have waited for each reply. Simulated ones do not wait, and they overload it:"
    yield attainment_line(summary)
    if summary.total.outcomes[Outcome.REJECTED]:
        yield f"Refusals: {counted(summary.total.refusals)}."
    if kept_rate is None:
        yield "Less traffic would not keep it either."
    elif kept_rate == 1:
        yield "It has no room for more traffic."
    else:
        bound = "up to" if missed else "at least"
        yield f"It can take {bound} {_rounded_down(kept_rate):g} times this traffic."
    if missed and missed is not suggestion.trial:
        kept_up = "and kept up for longer, " * (missed.summary.total.requests > summary.total.requests)
        yield f"At {missed.rate:.3g} times, {kept_up}{_what_breaks(missed)}."
    if kept_rate and kept_rate > HEADROOM:
        yield f"That is without quotas, which may stop a tenant at {HEADROOM} times its own busiest minute."


def _what_breaks(trial: StretchResult) -> str:
    summary, backend = trial.summary, _busiest_backend(trial)
    load = f"backend {backend} is busy {trial.busy_percent[backend]:.0f}% of the time"
    load += f", with a KV peak of {trial.peak_kv_percent[backend]:.0f}%"
    if not summary.missed:
        return f"{'sessions break' if summary.sessions.enough_began else too_few_began(summary.sessions)}, and {load}"
    group = summary.classes[name := summary.missed[0]]
    causes = {
        cause: count for cause, count in {**group.refusals, "late": group.outcomes[Outcome.LATE]}.items() if count
    }
    return f"class {name} breaks first, with {percent(group.attainment)} within budget ({counted(causes)}), and {load}"


def _busiest_backend(trial: StretchResult) -> str:
    return max(trial.busy_percent, key=trial.busy_percent.__getitem__)


def _rounded_down(rate: float) -> float:
    """To two digits, so that no rate is promised that was not tried."""
    unit = 10.0 ** (floor(log10(rate)) - 1)
    return round(floor(rate / unit + 1e-9) * unit, 6)


def suggestion_json(suggestion: Suggestion) -> dict[str, Any]:
    contract, trial, headroom = suggestion.contract, suggestion.trial, suggestion.headroom
    keys = ("max_prompt_tokens", "max_output_tokens", "p95_ttft_ms", "p95_tpot_ms")
    classes = {
        name: {key: getattr(each, key) for key in keys}
        | {"priority": each.priority.name.lower()}
        | {"simulated": asdict(group) if (group := trial.summary.classes.get(name)) else None}
        for name, each in contract.traffic_classes.items()
    }
    missed = headroom.missed and {
        "rate": round(headroom.missed.rate, 4),
        "classes": headroom.missed.summary.missed,
        "refusals": headroom.missed.summary.total.refusals,
        "backend": _busiest_backend(headroom.missed),
    }
    return {
        "passed": suggestion.passed,
        "kept": trial.summary.kept,
        "overloaded": suggestion.is_overloaded,
        "requests": suggestion.requests,
        "seconds": suggestion.seconds,
        "simulated_seconds": suggestion.busiest.seconds(),
        "classes": classes,
        "headroom": {"rate": headroom.kept_rate and _rounded_down(headroom.kept_rate), "missed": missed},
    }
