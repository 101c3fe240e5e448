"""The result of a run as text."""

from kvgate.lab.load.checks import ENOUGH_REQUESTS
from kvgate.lab.load.result import BenchResult, LeakResult, Trial
from kvgate.lab.results import Outcome
from kvgate.lab.results.text import (
    attainment_line,
    milliseconds,
    percent,
    search_verdict,
    summary_text,
    table,
    too_few_began,
)
from kvgate.policies.contract.diagnostics import printable

_GONE = "The server stopped answering"
_CAUSES = {
    "ttft": "first tokens come late",
    "tpot": "replies come too slowly",
    "deadline": "replies end after their deadlines",
    "reduced": "prompts or replies are cut",
    "batch_lane": "requests go to the batch lane",
    "broken_sessions": "sessions break midway",
    "nothing_served": "no request is served",
}


def bench_text(bench: BenchResult) -> str:
    lines = []
    for title, trial in notable_trials(bench):
        lines += [
            f"{title}: {rate_text(trial)}",
            "",
            summary_text(trial.summary),
            *refusal_lines(trial),
            leak_text(trial.blocks),
        ]
        lines += [*(f"warning: {printable(warning)}" for warning in trial.warnings), ""]
    if bench.searched:
        lines += [*table(trial_rows(bench)), "", *map(printable, conclusion(bench))]
    else:
        lines.append(f"{_headline(bench, bench.trials[0])}.")
    return "\n".join(lines).rstrip()


def notable_trials(bench: BenchResult) -> list[tuple[str, Trial]]:
    named = (("At the frontier", bench.frontier), ("At the first miss", bench.first_miss)) if bench.searched else ()
    return [(title, trial) for title, trial in named if trial] or [("Measured", bench.trials[-1])]


def trial_rows(bench: BenchResult) -> list[list[str]]:
    trials = sorted(bench.trials, key=lambda trial: trial.rate)
    names = [name for name in trials[0].summary.budgets if any(name in trial.summary.classes for trial in trials)]
    rows = [["rate", "requests/s", "served in budget/s", *names, "result"]]
    for trial in trials:
        groups = (trial.summary.classes.get(name) for name in names)
        shares = [percent(group.attainment if group else None) for group in groups]
        rows.append(
            [f"{trial.rate:g}", _pace(trial.requests_per_second), _pace(goodput(trial)), *shares, result_text(trial)]
        )
    return rows


def goodput(trial: Trial) -> float:
    total = trial.summary.total
    first_tries = total.requests - total.retries
    return trial.requests_per_second * total.outcomes[Outcome.WITHIN_BUDGET] / first_tries if first_tries else 0.0


def result_text(trial: Trial) -> str:
    if trial.server_gone:
        return "server gone"
    if trial.fell_behind:
        return "generator behind"
    if trial.blocks.came_back is False:
        return "blocks leaked"
    if trial.sent_nothing:
        return "nothing sent"
    return "mostly rejected" if trial.mostly_rejected else search_verdict(trial.summary)


def rate_text(trial: Trial) -> str:
    return f"rate {trial.rate:g}, {_pace(trial.requests_per_second)} requests a second"


def refusal_lines(trial: Trial) -> list[str]:
    """Empty if nothing was refused."""
    times = ", ".join(f"{name} {ms:,.0f} ms" for name, ms in trial.refusal_p95_ms.items())
    return [printable(f"Time to refuse, at p95: {times}.")] if times else []


def leak_text(blocks: LeakResult) -> str:
    opening = {True: "The KV blocks came back", False: "The KV blocks did not come back"}
    said = "Could not check that the KV blocks came back" if blocks.came_back is None else opening[blocks.came_back]
    return printable(f"{said}: {blocks.detail}.")


def conclusion(bench: BenchResult) -> list[str]:
    """The headline first."""
    last = bench.trials[-1]
    if not bench.searched:
        return [_headline(bench, last), attainment_line(last.summary), leak_text(last.blocks)]
    frontier, first_miss = bench.frontier, bench.first_miss
    if frontier is None:
        lowest = min(trial.rate for trial in bench.trials)
        lines = [f"No stability frontier: no rate down to {lowest:g} showed every class keeping its promise"]
    else:
        lines = [f"Stability frontier: {'' if first_miss else 'at least '}{rate_text(frontier)}"]
    if first_miss:
        lines.append(_first_failure(bench, first_miss))
    if frontier and (thin := _thin_classes(bench, frontier)):
        lines.append(f"It is rough: a class needs {ENOUGH_REQUESTS} requests, and at the frontier {thin}.")
    if behind := [trial.rate for trial in bench.trials if trial.fell_behind]:
        lines.append(f"The generator fell behind at rate {min(behind):g}, so that rate says nothing of the server.")
    if last.sent_nothing:
        lines.append(f"Rate {last.rate:g} sent no request, so it says nothing of the server. Play longer traffic.")
    if bench.server_degraded:
        cause = f"{_GONE}." if last.server_gone else leak_text(last.blocks)
        lines.append(f"The search stopped at rate {last.rate:g}. {cause}")
    return lines


def _thin_classes(bench: BenchResult, frontier: Trial) -> str:
    """The classes with too few requests at the frontier, including those that only other rates sent."""
    offered = {name: 0 for trial in bench.trials for name in trial.summary.classes}
    offered |= {name: group.offered for name, group in frontier.summary.classes.items()}
    return ", ".join(f"{name} had {count}" for name, count in offered.items() if count < ENOUGH_REQUESTS)


def _headline(bench: BenchResult, trial: Trial) -> str:
    if bench.server_degraded:
        return _GONE if trial.server_gone else "The KV blocks leak"
    if trial.fell_behind:
        return "No verdict: the generator fell behind"
    return f"{'Kept' if bench.passed else 'Missed'} at {rate_text(trial)}"


def _first_failure(bench: BenchResult, trial: Trial) -> str:
    broken = bench.first_failure
    assert broken is not None
    opening, cause = f"What breaks first, at rate {trial.rate:g}:", broken.cause
    if cause == "refused_sessions":
        return f"{opening} {too_few_began(trial.summary.sessions)}."
    what = _CAUSES.get(cause, f"requests end in {cause}")
    if broken.traffic_class is None:
        return f"{opening} {f'most requests are rejected, mainly with {cause}' if trial.mostly_rejected else what}."
    if cause == "broken_sessions":
        return f"{opening} in {broken.traffic_class}, {what}."
    group, budget = trial.summary.classes[broken.traffic_class], trial.summary.budgets[broken.traffic_class]
    latencies = {"ttft": (group.ttft, budget.p95_ttft_ms), "tpot": (group.tpot, budget.p95_tpot_ms)}
    latency, budget_ms = latencies.get(cause, (None, None))
    if latency and budget_ms and latency.p95_ms > budget_ms:
        what += f" (p95 {cause.upper()} {milliseconds(latency.p95_ms)} ms, budget {milliseconds(budget_ms)} ms)"
    return f"{opening} in {broken.traffic_class}, {what}, and {percent(group.attainment or 0)} are within budget."


def _pace(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:#.3g}"
