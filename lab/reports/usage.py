"""The report of `usage`."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from decimal import Decimal
from itertools import groupby
from math import ceil
from xml.etree.ElementTree import Element

from kvgate.lab.reports.charts import Axis, Parts, bar, column_chart, legend
from kvgate.lab.reports.markup import Content, heading, notes, page, quiet, table, tag
from kvgate.lab.usage.formats import cost_format, figures, span
from kvgate.lab.usage.tally import UsageRow, UsageSums, UsageTally

MAX_TABLE_ROWS = 1000
_MOST_COLUMNS = 124  # of a chart; a longer period has several days in each
_TOKEN_PARTS = (("info", "prompt, computed"), ("cached", "prompt, cached"), ("good", "generated"))


def usage_html(tally: UsageTally, facts: Mapping[str, object], remarks: Sequence[str], *, is_whole: bool) -> str:
    """It `is_whole` if no request's line was left out."""
    total, money = tally.total, cost_format(tally)
    if not total.requests:
        return page("usage", "", facts, "idle", ["No request was charged"], notes(remarks))
    volume = f"{total.requests:,} request{'s' * (total.requests > 1)} and {total.tokens:,} tokens"
    lines = [volume]
    if total.cost is not None:
        headline = f"{total.cost:,.2f}" if total.cost >= 1 else money(total.cost)
        lines = [f"Cost: {headline}", f"For {volume}, in the currency of the contract's prices."]
    is_partial = not is_whole or (total.cost is not None and total.unpriced)
    lines += ["It leaves something out. See the notes."] * bool(is_partial)

    months = [((month,), _sum(sums for _, sums in days)) for month, days in groupby(tally.days.items(), _month)]
    sections: list[Content] = []
    for by, ranked in _rankings(tally):
        order = "in order" if by == ["day"] else f"by {'tokens' if total.cost is None else 'cost'}, largest first"
        rows = sorted(ranked.rows(), key=lambda row: row[0]) if by == ["day"] else ranked.rows()
        sections += [heading(f"By {_listed(by)}", order), _table(by, rows, total, money, ranked.count)]
    if len(months) > 1:
        sections += [heading("By month"), _table(["month"], months[:MAX_TABLE_ROWS], total, money, len(months))]
    charts = [heading("Over time"), _charts(tally)] if len(tally.days) > 1 else []
    tone = "warn" if is_partial else "info"
    return page("usage", span(tally), facts, tone, lines, notes(remarks), *charts, *sections)


class _Largest:
    """The rows with the most cost, and then the most tokens."""

    def __init__(self) -> None:
        self.count = 0
        self._heap: list[tuple[Decimal, int, int, UsageRow]] = []

    def add(self, row: UsageRow) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < MAX_TABLE_ROWS else heapq.heappushpop
        push(self._heap, (row[1].priced_cost, row[1].tokens, -self.count, row))

    def rows(self) -> list[UsageRow]:
        return [entry[-1] for entry in sorted(self._heap, reverse=True)]


def _rankings(tally: UsageTally) -> list[tuple[list[str], _Largest]]:
    """The subtotals of the first dimension, and then the groups themselves."""
    subtotals, groups = _Largest(), _Largest()
    for name, rows in groupby(tally.rows(), lambda row: row[0][0]):
        subtotal = UsageSums()
        for row in rows:
            subtotal.add(row[1])
            groups.add(row)
        subtotals.add(((name,), subtotal))
    return [([tally.by[0]], subtotals), (list(tally.by), groups)][: len(tally.by)]


def _table(
    by: Sequence[str], rows: Sequence[UsageRow], total: UsageSums, money: Callable[[Decimal | None], str], count: int
) -> Element:
    """The cost comes first, so that a phone shows it beside the name."""
    is_priced = total.cost is not None

    def weight(sums: UsageSums) -> float:
        return float(sums.priced_cost) if is_priced else sums.tokens

    def cells(names: Sequence[Content], sums: UsageSums) -> list[Content]:
        share = weight(sums) / (weight(total) or 1)
        costs: list[Content] = [_exact(money(sums.cost))] * is_priced
        unpriced = [f"{sums.unpriced:,}"] * bool(is_priced and total.unpriced)
        counts = [f"{figure:,}" for figure in figures(sums)]
        return [
            *names,
            *[None] * (len(by) - len(names)),
            *costs,
            f"{share:.1%}",
            bar([("info", share)], 1),
            *counts,
            *unpriced,
        ]

    body = [cells([name or quiet("none") for name in names], sums) for names, sums in rows]
    if count > len(rows):
        rest = quiet(f"{count - len(rows):,} more, which --csv lists")
        body.append(cells([rest], total.less(_sum(sums for _, sums in rows))))
    body.append(
        [cell if cell is None or _is_a_bar(cell) else tag("strong", "", cell) for cell in cells(["All"], total)]
    )
    columns = [(title.capitalize(), "name") for title in by] + [("Cost", "number")] * is_priced
    columns += [("Share", "number"), ("", "shares"), ("Requests", "number")]
    columns += [(title, "number") for title in ("Prompt tokens", "Of which cached", "Generated tokens", "Total tokens")]
    return table(columns + [("Requests with no price", "number")] * bool(is_priced and total.unpriced), body)


def _is_a_bar(cell: Content) -> bool:
    return isinstance(cell, Element) and cell.tag == "svg"


def _exact(cost: str) -> Element:
    """Whatever follows the hundredths is set back."""
    end = cost.find(".") + 3
    return tag("span", "", cost[:end], quiet(cost[end:]))


def _charts(tally: UsageTally) -> Element:
    days = {date.fromisoformat(day): sums for day, sums in tally.days.items()}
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
    if tally.total.cost is not None:
        cards.insert(0, tag("div", "card", chart("Cost", [[("info", float(c.priced_cost))] for c in columns])))
    return tag("div", "cards", *cards)


def _brief(amount: float) -> str:
    unit, suffix = next((each for each in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if amount >= each[0]), (1, ""))
    return f"{amount / unit:.3g}{suffix}"


def _sum(parts: Iterator[UsageSums]) -> UsageSums:
    whole = UsageSums()
    for part in parts:
        whole.add(part)
    return whole


def _month(day: tuple[str, UsageSums]) -> str:
    return day[0][: len("2027-01")]


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
