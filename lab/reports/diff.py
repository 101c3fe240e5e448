"""The report of `diff`."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from kvgate.lab.diff import Change, Diff, Effect, Regression, Shift
from kvgate.lab.diff.meaning import listed
from kvgate.lab.reports.charts import (
    kept_pill,
    label_of,
    latency_charts,
    legend,
    outcome_bar,
    series_over_time,
    share_chart,
    time_axis,
    tone_of,
)
from kvgate.lab.reports.markup import Content, heading, notes, page, pill, quiet, table, tag
from kvgate.lab.results import Outcome
from kvgate.lab.results.text import FIGURES, attainment_line, compared, old_to_new

_MAX_ROWS = 500
_OLD, _NEW = "cached", "info"  # tones


def diff_html(service: str, facts: Mapping[str, object], diff: Diff, remarks: Sequence[str]) -> str:
    effect, lines = diff.effect, [diff.headline(), *diff.remarks()]
    found = [*_regressions("Worse off", diff.regressions), *_regressions("Not counted", diff.minor), notes(remarks)]
    if diff.changes:
        columns = [("Key", "name"), ("Old", "name"), ("New", "name"), ("Remark", "")]
        found += [heading("Changes"), table(columns, map(_change_row, diff.changes))]
    if effect:
        lines += [
            f"{effect.shifted:,} of {effect.requests:,} requests change their decision or class.",
            f"Old, by its own budgets. {attainment_line(effect.old)}",
            f"New, by its own budgets. {attainment_line(effect.new)}",
        ]
        found += _effect(effect)
    tone = "bad" if not diff.passed else "info" if effect is None else "warn" if effect.is_in_doubt else "good"
    return page("diff", service, facts, tone, lines, *found)


def _regressions(title: str, regressions: Sequence[Regression]) -> list[Content]:
    if not regressions:
        return []
    rows = ([each.who(), each.how(), each.rule or "-"] for each in regressions[:_MAX_ROWS])
    aside = f"--json has {left_out:,} more rows" if (left_out := len(regressions) - _MAX_ROWS) > 0 else ""
    return [heading(title, aside), table([("Who", "name"), ("How", ""), ("Rule", "name")], rows)]


def _change_row(change: Change) -> list[Content]:
    absent = "not set" if change.kind == "changed" else "-"
    values = [quiet(absent) if value is None else tag("code", "", value) for value in (change.old, change.new)]
    remarks = [*([] if change.kind == "changed" else [change.kind]), *change.remarks]
    remarks += [f"applies to {listed(change.tenants)}"] if change.tenants else []
    return [tag("code", "", change.path), *values, "; ".join(remarks)]


def _effect(effect: Effect) -> list[Content]:
    old, new = effect.old, effect.new
    cards = (_class_card(effect, name) for name in {**new.classes, **old.classes})
    found: list[Content] = [heading("Classes", "charts are by time of arrival"), tag("div", "cards", *cards)]
    if effect.has_sessions:
        (side, *ends), *counts = effect.session_rows()
        found += [heading("Sessions"), table([(side, "name"), *((end, "number") for end in ends)], counts)]
    if effect.shifts:
        left_out = len(effect.shifts) - _MAX_ROWS
        aside = f"--json has {left_out:,} more rows" if left_out > 0 else "the largest groups first"
        columns = [("Tenant", "name"), ("Class", "name"), ("Old", ""), ("New", ""), ("Requests", "number")]
        found += [heading("Whose requests change", aside), table(columns, map(_shift_row, effect.shifts[:_MAX_ROWS]))]
    for title, before, after in (
        ("Class", old.classes, new.classes),
        ("Tenant", old.tenants, new.tenants),
        ("Prompt tokens", old.prompt_sizes, new.prompt_sizes),
    ):
        rows = ([n, *(compared(each, before.get(n), after.get(n)) for each in FIGURES)] for n in {**after, **before})
        columns = [(title, "name"), *((figure, "number") for figure in FIGURES)]
        found += [heading(f"By {title.lower()}", "old → new"), table(columns, rows)]
    return found


def _class_card(effect: Effect, name: str) -> Element:
    sides = {_OLD: effect.old, _NEW: effect.new}
    old, new = (summary.classes.get(name) for summary in sides.values())
    x = time_axis(max(sides.values(), key=lambda summary: summary.seconds))
    by_tone = {tone: series_over_time(summary, name) for tone, summary in sides.items()}
    share = tag("span", "figure", compared("Attainment", old, new))
    counts = {each: old_to_new(*(f"{g.outcomes[each] if g else 0:,}" for g in (old, new))) for each in Outcome}
    budget = (effect.new if new else effect.old).budgets[name]
    return tag(
        "article",
        "card",
        tag("div", "spread", tag("h3", "", name), kept_pill(new) if new else pill("idle", "no requests now")),
        tag("div", tone_of(new) if new else "idle", share, " ", quiet("within budget")),
        *(tag("div", "side", quiet(side), outcome_bar(g)) for side, g in (("old", old), ("new", new)) if g),
        legend((each, f"{count} {label_of(each)}") for each, count in counts.items() if count != "0"),
        share_chart(x, by_tone),
        *latency_charts(x, by_tone, budget),
        legend([(_OLD, "old"), (_NEW, "new")]),
    )


def _shift_row(shift: Shift) -> list[Content]:
    classes = old_to_new(shift.old_class or "none", shift.new_class or "none")
    return [shift.tenant, classes, _decision(shift.old_decision), _decision(shift.new_decision), f"{shift.requests:,}"]


def _decision(text: str) -> Element:
    decisions, _, reason = text.partition(" ")
    return tag("span", "", *(pill(each, each) for each in decisions.split(",") if each), " ", quiet(reason))
