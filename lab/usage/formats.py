"""A tally as text, JSON and CSV. Each is made a row at a time, since there may be as many rows as requests."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import islice

from kvgate.lab.usage.tally import UsageSums, UsageTally
from kvgate.policies.contract.diagnostics import printable

JSON_VERSION = 1
FIGURES = ("requests", "prompt", "cached", "generated", "total")
_WIDEST_NAME = 48  # a longer one is whole, and pushes its own row to the right
_ROWS_IN_A_PIECE = 1000
_REMEMBERED_NAMES = 1 << 15
# Spreadsheets run a cell that starts with one of the first eight. An apostrophe marks a cell as text.
_MARKED_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20'")


def figures(sums: UsageSums) -> tuple[int, ...]:
    return sums.requests, sums.prompt, sums.cached, sums.generated, sums.tokens


def cost_format(tally: UsageTally) -> Callable[[Decimal | None], str]:
    """With the decimals of the most exact, so that a column lines up and nothing is rounded."""
    spec = f",.{max(2, -int(tally.total.priced_cost.as_tuple().exponent))}f"
    return lambda cost: "-" if cost is None else format(cost, spec)


def span(tally: UsageTally) -> str:
    days = list(tally.days)
    return " to ".join(dict.fromkeys(days[:1] + days[-1:]))


def as_text(tally: UsageTally) -> Iterator[str]:
    total, money = tally.total, cost_format(tally)
    if not total.requests:
        yield "No request was charged.\n"
        return
    names = [
        max(len(title), min(longest, _WIDEST_NAME))
        for title, longest in zip(tally.by, tally.longest_names, strict=True)
    ]
    counts = [max(len(title), len(f"{most:,}")) for title, most in zip(FIGURES, figures(total), strict=True)]
    left, right = "".join(f"%-{width}s  " for width in names), f"{{:>{max(4, len(money(total.cost)))}}}\n"
    titles, numbers = ("".join(f"{{:>{width}{comma}}}  " for width in counts) + right for comma in ("", ","))
    yield f"Usage for {span(tally)}, in UTC. Tokens are prompt and generated; cached is a part of prompt.\n\n"
    yield left % tuple(tally.by) + titles.format(*FIGURES, "cost")
    for row, sums in tally.rows():
        yield printable(left % tuple([name or "-" for name in row])) + numbers.format(*figures(sums), money(sums.cost))
    yield "\n" + left % ("all", *[""] * (len(names) - 1)) + numbers.format(*figures(total), money(total.cost))


def as_json(tally: UsageTally, left_out: Mapping[str, int], notes: Sequence[str]) -> Iterator[str]:
    days, text = list(tally.days), lru_cache(_REMEMBERED_NAMES)(lambda name: json.dumps(name or None))
    head = {
        "version": JSON_VERSION,
        "by": tally.by,
        "first_day": min(days, default=None),
        "last_day": max(days, default=None),
        "total": json.loads(f"{{{_json_sums(tally.total)}}}"),
        "uncharged_requests": tally.uncharged,
        "estimated_requests": tally.estimated,
        "left_out": left_out,
        "notes": notes,
    }
    yield json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "groups": ['
    names, comma = "".join(f'"{title}": %s, ' for title in tally.by), ""
    for row, sums in tally.rows():
        yield f"{comma}\n    {{{names % tuple(map(text, row))}{_json_sums(sums)}}}"
        comma = ","
    yield "\n  ]\n}\n"


def _json_sums(sums: UsageSums) -> str:
    """A cost is a string, which no reader takes for a float."""
    cost = "null" if sums.cost is None else f'"{_plain(sums.priced_cost)}"'
    return (
        f'"requests": {sums.requests}, "tokens": {{"prompt": {sums.prompt}, "cached": {sums.cached}, '
        f'"generated": {sums.generated}, "total": {sums.tokens}}}, "cost": {cost}, "unpriced_requests": {sums.unpriced}'
    )


def as_csv(tally: UsageTally, *, is_for_a_terminal: bool) -> Iterator[str]:
    """With no row of totals, which a sum over a column would count again."""
    cell = lru_cache(_REMEMBERED_NAMES)(lambda name: _as_cell(printable(name) if is_for_a_terminal else name))
    titles = [*tally.by, FIGURES[0], *(f"{name}_tokens" for name in FIGURES[1:]), "cost", "unpriced_requests"]
    yield ",".join(titles) + "\r\n"
    rows = (
        (*map(cell, row), *figures(sums), "" if sums.cost is None else _plain(sums.priced_cost), sums.unpriced)
        for row, sums in tally.rows()
    )
    while some := list(islice(rows, _ROWS_IN_A_PIECE)):
        csv.writer(piece := io.StringIO()).writerows(some)
        yield piece.getvalue()


def _as_cell(name: str) -> str:
    return f"'{name}" if name.startswith(_MARKED_STARTS) or name[:1].isspace() or not name[:1].isprintable() else name


def _plain(cost: Decimal) -> str:
    text = format(cost, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
