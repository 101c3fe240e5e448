"""How a group of requests is drawn, in every report."""

from collections.abc import Callable, Mapping, Sequence
from xml.etree.ElementTree import Element

from kvgate.gateway.telemetry.outcome import NOT_OFFERED
from kvgate.lab.reports.charts import Axis, Line, bar, line_chart
from kvgate.lab.reports.markup import pill, tag
from kvgate.lab.results import Group, Latency, Outcome, Summary
from kvgate.lab.results.summary import Budget
from kvgate.lab.results.text import percent

OFFERED = [outcome for outcome in Outcome if outcome not in NOT_OFFERED]
SHARE_AXIS = Axis(1, 0.5, lambda share: f"{share:.0%}")

Course = Sequence[tuple[float, Group | None]]  # one class, over time or over rates


def words(name: str) -> str:
    return name.replace("_", " ")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(ms: float | None) -> str:
    return "-" if ms is None else f"{number(ms)} ms" if ms < 1000 else f"{number(ms / 1000)} s"


def tone_of(group: Group) -> str:
    return "bad" if not group.kept else "good" if group.offered else "idle"


def kept_pill(group: Group) -> Element:
    return pill(tone_of(group), {"good": "kept", "bad": "missed", "idle": "all cancelled"}[tone_of(group)])


def attainment(group: Group) -> Element:
    return tag("span", tone_of(group), percent(group.attainment))


def outcome_bar(group: Group) -> Element:
    return bar([(outcome, group.outcomes[outcome]) for outcome in OFFERED], group.offered)


def time_axis(summary: Summary) -> Axis:
    last = summary.timeline[-1]
    span_s = last.start_s + last.seconds
    unit, unit_s = next(
        (unit, each) for unit, each in (("h", 3600), ("min", 60), ("s", 1)) if span_s >= 4 * each or each == 1
    )
    step_s = unit_s * Axis.reaching(span_s / unit_s, number, 5).step
    return Axis(span_s, step_s, lambda at_s: f"{number(at_s / unit_s)} {unit}")


def course_over_time(summary: Summary, name: str) -> Course:
    return [(slot.start_s + slot.seconds / 2, slot.classes.get(name)) for slot in summary.timeline]


def share_chart(x: Axis, courses: Mapping[str, Course], promised: float) -> Element:
    """`courses` are by tone."""
    lines = [Line(tone, [(at, g.attainment if g else None) for at, g in course]) for tone, course in courses.items()]
    return line_chart(f"Within budget; {promised:.0%} is dashed", x, SHARE_AXIS, lines, promised)


def latency_charts(x: Axis, courses: Mapping[str, Course], budget: Budget) -> list[Element]:
    """TTFT and TPOT, each with a scale of its own."""
    kinds: list[tuple[str, float | None, Callable[[Group], Latency | None]]] = [
        ("p95 time to first token", budget.p95_ttft_ms, lambda group: group.ttft),
        ("p95 time per token", budget.p95_tpot_ms, lambda group: group.tpot),
    ]
    charts = []
    for title, budget_ms, latency_of in kinds:
        lines = [
            Line(tone, [(at, each.p95_ms if group and (each := latency_of(group)) else None) for at, group in course])
            for tone, course in courses.items()
        ]
        if values := [value for line in lines for _, value in line.points if value is not None]:
            y = Axis.reaching(max(*values, budget_ms or 0), lambda ms: duration(ms) if ms else "0", 3)
            charts.append(line_chart(title + "; the budget is dashed" * bool(budget_ms), x, y, lines, budget_ms))
    return charts
