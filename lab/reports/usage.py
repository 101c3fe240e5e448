"""The report of `usage`."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import groupby
from math import ceil
from xml.etree.ElementTree import Element

from kvgate.lab.reports.charts import Axis, Parts, bar, column_chart, legend
from kvgate.lab.reports.markup import Content, heading, notes, page, quiet, table, tag
from kvgate.lab.usage.formats import cost_format, figures, span
from kvgate.lab.usage.tally import UsageSums, UsageTally
from kvgate.policies.spend import PICOS, money

MAX_TABLE_ROWS = 1000
_MOST_COLUMNS = 124  # of a chart; a longer period has several days in each
_TOKEN_PARTS = (("info", "prompt, computed"), ("cached", "prompt, cached"), ("good", "generated"))
_COUNTS = ("Requests", "Prompt tokens", "Of which cached", "Generated tokens", "Total tokens")


def usage_html(tally: UsageTally, facts: Mapping[str, object], remarks: Sequence[str], *, is_whole: bool) -> str:
    """It `is_whole` if no request's line was left out."""
    total, cost = tally.total, cost_format(tally)
    if not total.requests:
        return page("usage", "", facts, "idle", ["No request was charged"], notes(remarks))
    volume = f"{total.requests:,} request{'s' * (total.requests > 1)} and {total.tokens:,} tokens"
    lines = [volume]
    if total.has_cost:
        with localcontext(rounding=ROUND_HALF_UP):
            headline = f"{Decimal(money(total.picos)):,.2f}" if total.picos >= PICOS else cost(total)
        lines = [
            f"Cost: {headline}",
            f"For {volume}, in the currency of the contract's prices. The tables give it exactly.",
        ]
    facts = {"Days": f"{span(tally)}, in UTC", **facts}
    is_partial = not is_whole or (total.has_cost and total.unpriced > 0)
    lines += ["Some requests are missing from it, as the notes say."] * is_partial

    sections: list[Content] = [heading("Over time"), _charts(tally)] if len(tally.days) > 1 else []
    for by, largest in _rankings(tally):
        rows, order = largest.rows(), f"largest {'cost' if total.has_cost else 'use'} first"
        if by[0] == "day":
            rows, order = sorted(rows, key=lambda row: row.names[0]), ""
        sections += [heading(f"By {_listed(by)}", order), _table(by, rows, largest.count, total, cost)]
    months = [UsageSums.of(days, month) for month, days in groupby(tally.days, lambda day: day.group[:-3])]
    if len(months) > 1:
        sections += [heading("By month"), _table(["month"], months[:MAX_TABLE_ROWS], len(months), total, cost)]
    return page("usage", "", facts, "warn" if is_partial else "info", lines, notes(remarks), *sections)


class _Largest:
    """The rows with the most cost, and then the most tokens."""

    def __init__(self) -> None:
        self.count = 0
        self._heap: list[tuple[int, int, int, UsageSums]] = []

    def add(self, row: UsageSums) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < MAX_TABLE_ROWS else heapq.heappushpop
        push(self._heap, (row.picos, row.tokens, -self.count, row))

    def rows(self) -> list[UsageSums]:
        return [entry[-1] for entry in sorted(self._heap, reverse=True)]


def _rankings(tally: UsageTally) -> list[tuple[Sequence[str], _Largest]]:
    """The subtotals of the first dimension, and then the groups themselves."""
    subtotals, groups = _Largest(), _Largest()
    for name, rows in groupby(tally.rows(), lambda row: row.names[0]):
        subtotal = UsageSums(group=name)
        for row in rows:
            subtotal.add(row)
            groups.add(row)
        subtotals.add(subtotal)
    return [(tally.by[:1], subtotals), (tally.by, groups)][: len(tally.by)]


def _table(
    by: Sequence[str], rows: Sequence[UsageSums], count: int, total: UsageSums, cost: Callable[[UsageSums], str]
) -> Element:
    """`rows` are the largest of `count`. The cost comes first, so that a phone shows it beside the name."""
    is_mixed = total.has_cost and total.unpriced > 0

    def cells(names: Sequence[Content], sums: UsageSums) -> list[Content]:
        share = sums.picos / (total.picos or 1) if total.has_cost else sums.tokens / (total.tokens or 1)
        counts = [f"{figure:,}" for figure in (*figures(sums), *[sums.unpriced] * is_mixed)]
        costs = [cost(sums)] * total.has_cost
        drawn = None if sums is total else bar([("info", share)], 1)
        return [*names, *[None] * (len(by) - len(names)), *costs, *counts, f"{share:.1%}", drawn]

    body = [cells([name or quiet("none") for name in sums.names], sums) for sums in rows]
    if count > len(rows):
        body.append(cells([quiet(f"{count - len(rows):,} more, which --csv lists")], total.less(UsageSums.of(rows))))
    body.append([tag("strong", "", cell) for cell in cells(["All"], total)])
    titles = [*["Cost"] * total.has_cost, *_COUNTS, *["Requests with no price"] * is_mixed]
    titles.append(f"Share of {'cost' if total.has_cost else 'tokens'}")
    names = [(title.capitalize(), "name") for title in by]
    return table([*names, *((title, "number") for title in titles), ("", "shares")], body)


def _charts(tally: UsageTally) -> Element:
    days = {date.fromisoformat(sums.group): sums for sums in tally.days}
    first = min(days)
    length = (max(days) - first).days + 1
    width = ceil(length / _MOST_COLUMNS)
    columns = [UsageSums() for _ in range(ceil(length / width))]
    for day, sums in days.items():
        columns[(day - first).days // width].add(sums)

    def label(at: float) -> str:
        return f"{first + timedelta(at):%b %-d}" if at < length else ""

    x = Axis(width * len(columns), ceil(length / 4), label)
    each = "each day" if width == 1 else f"every {width} days"

    def chart(title: str, parts: Sequence[Parts]) -> Element:
        y = Axis.reaching(max(sum(amount for _, amount in column) for column in parts), _brief)
        return column_chart(f"{title} {each}", x, y, width, parts)

    tones = [tone for tone, _ in _TOKEN_PARTS]
    tokens = [list(zip(tones, (max(0, c.prompt - c.cached), c.cached, c.generated), strict=True)) for c in columns]
    cards = [tag("div", "card", chart("Tokens", tokens), legend(_TOKEN_PARTS))]
    if tally.total.has_cost:
        cards.insert(0, tag("div", "card", chart("Cost", [[("info", c.picos / PICOS)] for c in columns])))
    return tag("div", "cards", *cards)


def _brief(amount: float) -> str:
    unit, suffix = next((each for each in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if amount >= each[0]), (1, ""))
    return f"{amount / unit:.3g}{suffix}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
