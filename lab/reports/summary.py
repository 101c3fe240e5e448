"""The report of `simulate`, whose sections the other reports reuse."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from kvgate.lab.reports.charts import (
    Axis,
    attainment_cell,
    bar,
    column_chart,
    format_duration,
    format_number,
    kept_pill,
    label_of,
    latency_charts,
    legend,
    outcome_bar,
    series_over_time,
    time_axis,
    tone_of,
)
from kvgate.lab.reports.markup import Content, heading, notes, page, pill, quiet, table, tag
from kvgate.lab.results import Agreement, Group, Latency, Outcome, Summary
from kvgate.lab.results.summary import TARGET_ATTAINMENT
from kvgate.lab.results.text import (
    attainment_line,
    milliseconds,
    old_to_new,
    percent,
    percentiles,
    search_verdict,
    session_misses,
    shown_outcomes,
    too_few_began,
)

_FEW = 1 - TARGET_ATTAINMENT


def simulate_html(
    service: str,
    facts: Mapping[str, object],
    summary: Summary,
    remarks: Sequence[str],
    fleets: Mapping[int, Summary],
    agreement: Agreement | None = None,
) -> str:
    """`fleets` has each number of replicas that was tried, if the fleet was sized."""
    lines = [f"Simulated: the promise {'holds' if summary.kept else 'is missed'}", attainment_line(summary)]
    sizing = [heading("Fleets tried"), _fleets(fleets, list(summary.classes))] if fleets else []
    tone = "good" if summary.kept else "bad"
    if fleets and summary.kept and not summary.has_capacity:
        tone, lines[0] = "bad", f"Simulated: with the most replicas tried, {too_few_began(summary.sessions)}"
    against_log: list[Content] = []
    if agreement:
        lines += agreement.sentences()
        against_log = [heading("Beside the log", "log → replay"), _beside_log(agreement)]
        if agreement.agrees is False:
            tone, lines[0] = "warn", f"{lines[0]}, but the replay disagrees with its log"
    return page("simulate", service, facts, tone, lines, notes(remarks), *against_log, *sizing, *sections(summary))


def sections(summary: Summary) -> list[Content]:
    total = summary.total
    if not total.requests:
        return []
    shown = shown_outcomes(total)
    found: list[Content] = [
        heading("Classes", "charts are by time of arrival"),
        tag("div", "cards", *(_class_card(summary, name) for name in summary.classes)),
        *([heading("Sessions"), _sessions_card(summary)] if summary.sessions.offered else []),
        heading("Outcomes"),
        _timeline(summary),
    ]
    for title, groups in (
        ("Class", summary.classes),
        ("Tenant", summary.tenants),
        ("Prompt tokens", summary.prompt_sizes),
    ):
        found += [heading(f"By {title.lower()}", "times in ms: p50 / p95 / p99"), _breakdown(title, groups, shown)]
    if total.refusals:
        found += [heading("Refusals and failures", "by reason"), _refusals(summary)]
    return found


def _class_card(summary: Summary, name: str) -> Element:
    group, budget = summary.classes[name], summary.budgets[name]
    share = tag("span", "figure", percent(group.attainment))
    return tag(
        "article",
        "card",
        tag("div", "spread", tag("h3", "", name), kept_pill(group)),
        tag("div", tone_of(group), share, " ", quiet(f"within budget; {TARGET_ATTAINMENT:.0%} is promised")),
        outcome_bar(group),
        _outcome_legend(group),
        _gauge("p95 first token", group.ttft, budget.p95_ttft_ms),
        _gauge("p95 per token", group.tpot, budget.p95_tpot_ms),
        *latency_charts(time_axis(summary), {"info": series_over_time(summary, name)}, budget),
    )


def _sessions_card(summary: Summary) -> Element:
    sessions = summary.sessions
    tone = "bad" if not summary.sessions_kept else "warn" if sessions.refused > _FEW * sessions.offered else "good"
    share = tag("span", "figure", percent(sessions.finished / sessions.offered))
    promise = f"Of those that began, {percent(sessions.finished_share)} finished; each class is promised"
    ends = [
        (Outcome.WITHIN_BUDGET, sessions.finished, "finished"),
        (Outcome.REFUSED, sessions.refused, "refused at the first turn"),
        (Outcome.FAILED, sessions.broken, "broken at a later one"),
    ]
    return tag(
        "div",
        "card",
        tag("div", tone, share, " ", quiet(f"of the {sessions.offered:,} sessions offered finished")),
        *(tag("div", "bad", miss) for miss in session_misses(summary) if summary.breaking),
        bar([(outcome.value, count) for outcome, count, _ in ends], sessions.offered),
        legend((outcome, f"{count:,} {how}") for outcome, count, how in ends),
        tag("p", "quiet", f"{promise} {TARGET_ATTAINMENT:.0%}.") if sessions.finished_share is not None else None,
    )


def _outcome_legend(group: Group) -> Element:
    return legend((outcome, f"{count:,} {label_of(outcome)}") for outcome, count in group.outcomes.items() if count)


def _gauge(label: str, latency: Latency | None, budget_ms: float | None) -> Element:
    ms = latency.p95_ms if latency else None
    tone = "idle" if ms is None or budget_ms is None else "bad" if ms > budget_ms else "good"
    limit = quiet(", no budget" if budget_ms is None else f" of {format_duration(budget_ms)}")
    title = tag("div", "spread", label, tag("span", "", tag("b", "", format_duration(ms)), limit))
    drawn = tag("div", "bar")  # so that the cards stay level
    if budget_ms is not None:
        drawn = bar([(tone, ms or 0)], max(1.25 * budget_ms, ms or 0), budget_ms)
    return tag("div", f"gauge {tone}", title, drawn)


def _timeline(summary: Summary) -> Element:
    slots, total = summary.timeline, summary.total
    columns = [
        [(outcome.value, count / slot.seconds) for outcome, count in slot.total.outcomes.items()] for slot in slots
    ]
    y = Axis.reaching(max(slot.total.requests / slot.seconds for slot in slots), format_number)
    chart = column_chart("Requests a second", time_axis(summary), y, slots[0].seconds, columns)
    asides = [f"{total.retries:,} of the {total.requests:,} requests were retries."] if total.retries else []
    if total.cached_tokens:
        asides.append(f"The prefix cache gave {percent(total.cached_tokens / total.prompt_tokens)} of prompt tokens.")
    return tag("div", "card", chart, _outcome_legend(total), tag("p", "quiet", " ".join(asides)) if asides else None)


def _breakdown(title: str, groups: Mapping[str, Group], shown: Sequence[Outcome]) -> Element:
    columns = [(title, "name"), ("Attainment", "number"), ("Outcomes", "shares")]
    columns += [(name, "number") for name in ("Requests", *(label_of(o).capitalize() for o in shown), "TTFT", "TPOT")]
    rows: Iterator[list[Content]] = (
        [
            name,
            attainment_cell(group),
            outcome_bar(group),
            *(f"{count:,}" for count in (group.requests, *(group.outcomes[outcome] for outcome in shown))),
            *(percentiles(latency, " / ") for latency in (group.ttft, group.tpot)),
        ]
        for name, group in groups.items()
    )
    return table(columns, rows)


def _refusals(summary: Summary) -> Element:
    groups = [summary.total, *summary.classes.values()]
    rows: Iterator[list[Content]] = (
        [tag("code", "", reason), *(f"{group.refusals.get(reason, 0):,}" for group in groups)]
        for reason in summary.total.refusals
    )
    return table([("Reason", "name"), *((name, "number") for name in ("All", *summary.classes))], rows)


def _beside_log(agreement: Agreement) -> Element:
    rows: list[list[Content]] = []
    for name, each in agreement.classes.items():
        sides = [
            [milliseconds(side.p95_ttft_ms), *map(percent, (side.attainment, side.served, side.cached))]
            for side in (each.logged, each.replayed)
        ]
        verdict = pill("warn", "disagrees") if any(each.gaps()) else pill("good", "agrees")
        rows.append([name, quiet("not compared") if agreement.differs_by else verdict, *map(old_to_new, *sides)])
    figures = ("p95 TTFT ms", "Attainment", "Served", "Cached")
    return table([("Class", "name"), ("Replay", ""), *((figure, "number") for figure in figures)], rows)


def _fleets(fleets: Mapping[int, Summary], classes: Sequence[str]) -> Element:
    rows: Iterator[list[Content]] = (
        [
            str(replicas),
            pill("good" if each.has_capacity else "bad", search_verdict(each)),
            *(attainment_cell(each.classes[name]) if name in each.classes else "-" for name in classes),
        ]
        for replicas, each in fleets.items()
    )
    return table([("Replicas", ""), ("Contract", ""), *((name, "number") for name in classes)], rows)
