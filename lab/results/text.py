"""A summary as text for a terminal."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab.results.summary import TARGET_ATTAINMENT, Group, Latency, SessionOutcomes, Summary
from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival
from kvgate.policies.contract.diagnostics import printable, quote
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Reason

_MAX_TENANT_ROWS = 12
_ALWAYS_SHOWN = (Outcome.WITHIN_BUDGET, Outcome.LATE, Outcome.REFUSED)

_TENANT_REASONS = (
    Reason.INVALID_API_KEY,
    Reason.UNKNOWN_TENANT,
    Reason.CLASS_NOT_ALLOWED,
    Reason.EXCEEDS_TENANT_LIMIT,
    Reason.QUOTA_EXCEEDED,
)

# The columns in which two runs are compared.
FIGURES: Mapping[str, Callable[[Group], str]] = {
    "Attainment": lambda group: percent(group.attainment),
    "Requests": lambda group: f"{group.requests:,}",
    "Late": lambda group: f"{group.outcomes[Outcome.LATE]:,}",
    "Refused": lambda group: f"{group.outcomes[Outcome.REFUSED]:,}",
    "Rejected": lambda group: f"{group.outcomes[Outcome.REJECTED]:,}",
    "p95 TTFT ms": lambda group: milliseconds(group.ttft.p95_ms if group.ttft else None),
    "p95 TPOT ms": lambda group: milliseconds(group.tpot.p95_ms if group.tpot else None),
}


def summary_text(summary: Summary) -> str:
    total = summary.total
    shown = shown_outcomes(total)
    tenants = dict(list(summary.tenants.items())[:_MAX_TENANT_ROWS]) if len(summary.tenants) > 1 else {}
    heading = ["requests", *(outcome.replace("_", " ") for outcome in shown), "attainment"]
    heading += ["TTFT ms p50/p95/p99", "TPOT ms p50/p95/p99"]
    rows: list[Sequence[str]] = []
    for title, groups in (("class", summary.classes), ("tenant", tenants), ("prompt tokens", summary.prompt_sizes)):
        if groups:
            rows += [[title, *heading], *(_row(name, group, shown) for name, group in groups.items()), []]
    lines = table([*rows, _row("all", total, shown), []])
    if len(summary.tenants) > _MAX_TENANT_ROWS:
        lines.append(f"These are the {_MAX_TENANT_ROWS} busiest tenants. --json has the others.")
    if summary.sessions.offered:
        lines.append(f"Sessions: {session_counts(summary.sessions)}.")
    if total.refusals:
        lines.append(f"Refusals: {counted(total.refusals)}.")
    if total.retries:
        lines.append(f"Retries: {total.retries:,} of the requests.")
    if total.cached_tokens:
        lines.append(f"Prefix cache: {percent(total.cached_tokens / total.prompt_tokens)} of prompt tokens.")
    return "\n".join([*lines, printable(attainment_line(summary))])


def attainment_line(summary: Summary) -> str:
    """Whether the contract was kept, and if not, by whom and how it was missed."""
    if summary.kept:
        rejected = summary.total.outcomes[Outcome.REJECTED]
        aside = f" That leaves out {rejected:,} rejected by a rule or a quota." if rejected else ""
        if (sessions := summary.sessions).refused:
            aside += f" But {sessions.refused:,} of {sessions.offered:,} sessions were turned away at their first turn."
        return f"Kept: every class had at least {TARGET_ATTAINMENT:.0%} of its requests served within budget.{aside}"
    misses = [_miss(name, summary.classes[name]) for name in summary.missed]
    return f"Missed: {'; '.join([*misses, *session_misses(summary)]) or 'no request was served within budget'}."


def session_misses(summary: Summary) -> Iterator[str]:
    for name, each in summary.breaking.items():
        yield f"{name} had {percent(each.finished_share)} of begun sessions finish ({each.broken:,} broken)"
    if not (summary.breaking or (sessions := summary.sessions).kept):
        yield f"{percent(sessions.finished_share)} of begun sessions finished ({sessions.broken:,} broken)"


def too_few_began(sessions: SessionOutcomes) -> str:
    return f"only {percent(sessions.begun_share)} of sessions begin, and {TARGET_ATTAINMENT:.0%} must"


def search_verdict(summary: Summary) -> str:
    """What a search makes of one fleet or rate."""
    return "kept" if summary.has_capacity else "sessions refused" if summary.kept else "missed"


def session_counts(sessions: SessionOutcomes) -> str:
    return (
        f"{sessions.offered:,} offered, {sessions.finished:,} finished, {sessions.refused:,} refused at the first "
        f"turn, {sessions.broken:,} broken at a later one"
    )


def shown_outcomes(total: Group) -> list[Outcome]:
    return [outcome for outcome in Outcome if outcome in _ALWAYS_SHOWN or total.outcomes[outcome]]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set left and the others right. An empty row is an empty line."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    return [
        "  ".join(cell.rjust(widths[at]) if at else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    ]


def percent(share: float | None) -> str:
    """Rounded down, so that a miss never reads as 95.0% and a refusal never hides in 100.0%."""
    return "-" if share is None else f"{int(round(share * 1000, 6)) / 10:.1f}%"


def milliseconds(value_ms: float | None) -> str:
    return "-" if value_ms is None else f"{value_ms:,.{1 if value_ms < 10 else 0}f}"


def old_to_new(old: str, new: str) -> str:
    return old if old == new else f"{old} → {new}"


def compared(figure: str, old: Group | None, new: Group | None) -> str:
    return old_to_new(*(FIGURES[figure](group) if group else "-" for group in (old, new)))


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {printable(name)}" for name, count in counts.items())


def _row(name: str, group: Group, shown: Sequence[Outcome]) -> list[str]:
    counts = [f"{count:,}" for count in (group.requests, *(group.outcomes[outcome] for outcome in shown))]
    return [name, *counts, percent(group.attainment), percentiles(group.ttft), percentiles(group.tpot)]


def percentiles(latency: Latency | None, between: str = "/") -> str:
    return between.join(map(milliseconds, (latency.p50_ms, latency.p95_ms, latency.p99_ms))) if latency else "-"


def _miss(name: str, group: Group) -> str:
    if not group.offered:
        return f"{name} served nobody ({counted(group.refusals)})"
    misses = (Outcome.LATE, Outcome.REDUCED, Outcome.BATCH_LANE, Outcome.REFUSED, Outcome.FAILED)
    how = {outcome.replace("batch_lane", "in the batch lane"): group.outcomes[outcome] for outcome in misses}
    return f"{name} had {percent(group.attainment)} within budget ({counted({k: n for k, n in how.items() if n})})"


def mismatch_notes(contract: Contract, arrivals: Iterable[Arrival], summary: Summary) -> Iterator[str]:
    """Notes on why a contract rejects traffic that was not made for it. Attainment leaves those requests out."""
    classes = contract.traffic_classes
    if count := summary.total.refusals.get(Reason.UNKNOWN_CLASS):
        named = (arrival.traffic_class for arrival in arrivals)
        if first := next((name for name in named if name and name not in classes), None):
            yield f"{count:,} requests name a class such as {quote(first)}, and the contract has {', '.join(classes)}"
    unnamed = None if DEFAULT_TENANT in contract.tenants else summary.tenants.get(DEFAULT_TENANT)
    if unnamed and any(reason in unnamed.refusals for reason in _TENANT_REASONS):
        yield (
            f"traffic that names no tenant is all from one, `{DEFAULT_TENANT}`, which had "
            f"{unnamed.outcomes[Outcome.REJECTED]:,} of {unnamed.requests:,} requests rejected; name tenants in the "
            f"traffic, or list `{DEFAULT_TENANT}` in the contract"
        )
