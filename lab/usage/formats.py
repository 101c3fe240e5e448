"""A tally as text, JSON and CSV. Each is made a row at a time, since there may be as many rows as requests."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice

from kvgate.lab.usage.tally import UsageSums, UsageTally
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.spend import PICOS, money

JSON_VERSION = 1
_FIGURES = ("requests", "prompt", "cached", "generated", "total")
_MEASURED_ROWS = 10_000  # a longer name after them is whole, and pushes its own row to the right
_REMEMBERED = 1 << 15
# Spreadsheets run a cell that starts with one of the first eight. An apostrophe marks a cell as text.
_MARKED_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20'")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # in some countries a spreadsheet splits at semicolons


def figures(sums: UsageSums) -> tuple[int, ...]:
    return sums.requests, sums.prompt, sums.cached, sums.generated, sums.prompt + sums.generated


def cost_format(tally: UsageTally) -> Callable[[UsageSums], str]:
    """With the decimals of the most exact, so that a column lines up and nothing is rounded."""
    end = 1 + max(2, tally.decimals)

    def shown(sums: UsageSums) -> str:
        whole, rest = divmod(sums.picos, PICOS)
        return f"{whole:,}.{str(PICOS + rest)[1:end]}" if sums.has_cost else "-"

    return shown


def span(tally: UsageTally) -> str:
    return " to ".join(dict.fromkeys(day.group for day in tally.days[:1] + tally.days[-1:]))


def as_text(tally: UsageTally) -> Iterator[str]:
    total, cost, rows = tally.total, cost_format(tally), tally.rows()
    if not (first := list(islice(rows, _MEASURED_ROWS))):
        yield "No request was charged.\n"
        return
    count, name = lru_cache(_REMEMBERED)("{:,}".format), lru_cache(_REMEMBERED)(lambda text: printable(text) or "-")
    head = (*tally.by, *_FIGURES, "cost")
    foot = ("all", *[""] * (len(tally.by) - 1), *map(count, figures(total)), cost(total))
    widths = [max(map(len, cells)) for cells in zip(head, foot, strict=True)]
    for at, names in enumerate(zip(*(sums.names for sums in first), strict=True)):
        widths[at] = -max(widths[at], *map(len, names))
    line = "  ".join(f"%{width}s" for width in widths) + "\n"
    yield f"Usage for {span(tally)}, in UTC. Tokens are prompt and generated; cached is a part of prompt.\n\n"
    yield line % head
    for sums in chain(first, rows):
        yield line % (*map(name, sums.names), *map(count, figures(sums)), cost(sums))
    yield "\n" + line % foot


def as_json(tally: UsageTally, left_out: Mapping[str, int], notes: Sequence[str]) -> Iterator[str]:
    days, text = [day.group for day in tally.days], lru_cache(_REMEMBERED)(lambda name: json.dumps(name or None))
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
    for sums in tally.rows():
        yield f"{comma}\n    {{{names % tuple(map(text, sums.names))}{_json_sums(sums)}}}"
        comma = ","
    yield "\n  ]\n}\n"


def _json_sums(sums: UsageSums) -> str:
    """A cost is a string, which no reader takes for a float."""
    cost = f'"{money(sums.picos)}"' if sums.has_cost else "null"
    return (
        f'"requests": {sums.requests}, "tokens": {{"prompt": {sums.prompt}, "cached": {sums.cached}, '
        f'"generated": {sums.generated}, "total": {sums.tokens}}}, "cost": {cost}, "unpriced_requests": {sums.unpriced}'
    )


def as_csv(tally: UsageTally, *, is_for_a_terminal: bool) -> Iterator[str]:
    """With no row of totals, which a sum over a column would count again."""
    cell = lru_cache(_REMEMBERED)(lambda name: _as_cell(printable(name) if is_for_a_terminal else name))
    titles = [*tally.by, _FIGURES[0], *(f"{name}_tokens" for name in _FIGURES[1:]), "cost", "unpriced_requests"]
    yield ",".join(titles) + "\r\n"
    line = ",".join(["%s"] * len(titles)) + "\r\n"
    for sums in tally.rows():
        yield line % (*map(cell, sums.names), *figures(sums), money(sums.picos) if sums.has_cost else "", sums.unpriced)


def _as_cell(name: str) -> str:
    if name.startswith(_MARKED_STARTS) or name[:1].isspace() or not name[:1].isprintable():
        name = f"'{name}"
    return '"{}"'.format(name.replace('"', '""')) if _NEEDS_QUOTES.search(name) else name
