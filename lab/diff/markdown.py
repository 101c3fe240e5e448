"""A diff as Markdown, short enough for a pull request comment and aligned enough for a terminal."""

import re
from collections.abc import Mapping, Sequence

from kvgate.lab.diff.effect import Effect, Shift
from kvgate.lab.diff.meaning import Change, listed
from kvgate.lab.diff.regression import Regression
from kvgate.lab.diff.verdict import Diff
from kvgate.lab.results import Group
from kvgate.lab.results.text import FIGURES, compared, old_to_new
from kvgate.policies.contract.diagnostics import printable

_COLUMNS = [figure for figure in FIGURES if figure != "Late"]

# GitHub takes 65,536 characters in a comment.
_MAX_ROWS = 40
_MAX_TABLE_CHARS = 8_000
_MAX_VALUE_CHARS = 400
_MAX_PADDED_CHARS = 48


def diff_markdown(diff: Diff, facts: Mapping[str, str], notes: Sequence[str]) -> str:
    lines = [f"**{diff.headline(_code)}**", ""]
    if diff.regressions:
        lines += _table(["Worse off", "How", "Rule"], list(map(_regression_row, diff.regressions)))
    lines += [line for remark in diff.remarks(_code) for line in (remark, "")]
    if diff.minor:
        lines += _table(["Not counted", "How", "Rule"], list(map(_regression_row, diff.minor)))
    lines += ["### Contract changes", ""]
    if diff.changes:
        lines += _table(["Key", "Old", "New", "Remark"], list(map(_change_row, diff.changes)))
    else:
        lines += ["Nothing changes in meaning.", ""]
    if diff.effect:
        lines += ["### Simulated effect", "", *_effect(diff.effect)]
    lines += [f"- {name}: {_code(fact)}" for name, fact in facts.items()]
    return "\n".join([*lines, *(f"- Note: {_code(note)}" for note in notes)])


def _regression_row(regression: Regression) -> list[str]:
    return [regression.who(_cell), regression.how(_cell), _cell(regression.rule) if regression.rule else "-"]


def _change_row(change: Change) -> list[str]:
    absent = "not set" if change.kind == "changed" else "-"
    values = [absent if value is None else _cell(value) for value in (change.old, change.new)]
    remarks = [] if change.kind == "changed" else [change.kind]
    tenants = [f"applies to {_cell(listed(change.tenants))}"] if change.tenants else []
    return [_cell(change.path), *values, "; ".join([*remarks, *change.remarks, *tenants])]


def _effect(effect: Effect) -> list[str]:
    old, new = effect.old, effect.new
    broken = [f"{each.broken:,} broken sessions in {_code(name)}" for name, each in new.breaking.items()]
    if not (broken or new.sessions.kept):
        broken = [f"{new.sessions.broken:,} broken sessions"]
    causes = [*map(_code, new.missed), *broken]
    missed = f" by {', '.join(causes)}" if causes else ""
    verdict = "kept" if new.kept else f"missed{missed}"
    lines = [f"By its own budgets, the new contract is {verdict}. The old is {'kept' if old.kept else 'missed'}.", ""]
    classes = [_group_row(_cell(n), old.classes.get(n), new.classes.get(n)) for n in {**new.classes, **old.classes}]
    lines += _table(["Class", *_COLUMNS], [_group_row("all", old.total, new.total), *classes])
    if effect.has_sessions:
        heading, *rows = effect.session_rows()
        lines += _table(heading, rows)
    moved = [n for n in new.tenants if n in old.tenants and old.tenants[n].outcomes != new.tenants[n].outcomes]
    if moved and len(new.tenants) > 1 and (effect.shifts or effect.has_sessions):
        lines += _table(["Tenant", *_COLUMNS], [_group_row(_cell(n), old.tenants[n], new.tenants[n]) for n in moved])
    if not effect.shifts:
        return [*lines, f"None of the {effect.requests:,} requests changes its decision.", ""]
    lines += [f"{effect.shifted:,} of {effect.requests:,} requests change their decision or class:", ""]
    return lines + _table(["Tenant", "Class", "Old", "New", "Requests"], list(map(_shift_row, effect.shifts)))


def _group_row(name: str, old: Group | None, new: Group | None) -> list[str]:
    return [name, *(compared(figure, old, new) for figure in _COLUMNS)]


def _shift_row(shift: Shift) -> list[str]:
    classes = old_to_new(*(_cell(name) if name else "none" for name in (shift.old_class, shift.new_class)))
    return [_cell(shift.tenant), classes, shift.old_decision, shift.new_decision, f"{shift.requests:,}"]


def _table(heading: list[str], rows: list[list[str]]) -> list[str]:
    shown = rows[:_MAX_ROWS]
    while sum(len(cell) + _MAX_PADDED_CHARS for row in shown for cell in row) > _MAX_TABLE_CHARS:
        shown.pop()
    widths = [min(max(map(len, column)), _MAX_PADDED_CHARS) for column in zip(heading, *shown, strict=True)]
    ruled = [heading, ["-" * width for width in widths], *shown]
    lines = [f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |" for row in ruled]
    rest = [f"And {len(rows) - len(shown):,} more rows, which `--json` lists.", ""] if len(shown) < len(rows) else []
    return [*lines, "", *rest]


def _cell(text: str) -> str:
    """In a table a bar ends the cell even inside code, and a backslash before it could undo its escape."""
    return re.sub(r"(\\*)\|", lambda found: f"{found[1] * 2}\\|", _code(text))


def _code(text: str) -> str:
    """Inside code, no link, mention or HTML takes effect."""
    text = printable(text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}...")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
