"""Sums of charges, in all, by day and by group. Groups that memory should not hold are sorted in a temporary file."""

import heapq
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Context, Decimal, localcontext
from itertools import chain
from operator import itemgetter, sub
from tempfile import TemporaryFile
from typing import IO

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import astuple

from kvgate.lab import LabError
from kvgate.lab.usage.log import LoggedCharge, Omission, UsageLog, UsageRecord, earlier_charge, utc_day
from kvgate.lab.usage.period import Period

DIMENSIONS = ("tenant", "class", "model", "key", "day")
GROUPS_IN_MEMORY = 100_000
_GROUPS_IN_A_READ = 256
_EXACT = Context(prec=100)  # a logged cost has at most 60 digits


class UsageSums(Struct, array_like=True, gc=False):
    """The charges of some requests."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0  # a part of `prompt`
    generated: int = 0
    priced_cost: Decimal = Decimal(0)
    unpriced: int = 0  # requests

    @property
    def tokens(self) -> int:
        return self.prompt + self.generated

    @property
    def cost(self) -> Decimal | None:
        return self.priced_cost if self.unpriced < self.requests else None

    def add(self, other: "UsageSums") -> None:
        self.requests += other.requests
        self.prompt += other.prompt
        self.cached += other.cached
        self.generated += other.generated
        self.priced_cost = _EXACT.add(self.priced_cost, other.priced_cost)
        self.unpriced += other.unpriced

    def less(self, part: "UsageSums") -> "UsageSums":
        with localcontext(_EXACT):
            return UsageSums(*map(sub, astuple(self), astuple(part)))


UsageRow = tuple[tuple[str, ...], UsageSums]  # a name for each dimension, empty for none
_decode_rows = msgspec.json.Decoder(list[UsageRow]).decode
_NAMES = itemgetter(0)


class UsageTally:
    """The usage in a period, grouped by some of DIMENSIONS."""

    def __init__(self, by: Sequence[str], period: Period) -> None:
        self.by = by
        self.total = UsageSums()
        self.days: dict[str, UsageSums] = {}  # in order
        self.longest_names = [0] * len(by)
        self.uncharged = 0  # requests
        self.estimated = 0  # requests whose lines have no charge
        self._uncounted = 0  # those of them whose lines lack a count of tokens too
        self._period = period
        self._groups: dict[tuple[str, ...], UsageSums] = {}
        self._file: IO[bytes] | None = None
        self._runs: list[list[tuple[int, int]]] = []  # each sorted, as the size and offset of its parts

    def rows(self) -> Iterator[UsageRow]:
        """In the order of their names. It can be called once."""
        held = sorted(self._groups.items(), key=_NAMES)
        rows = heapq.merge(held, *map(self._read_run, self._runs), key=_NAMES)
        if (last := next(rows, None)) is None:
            return
        for row in rows:
            if row[0] == last[0]:
                last[1].add(row[1])
            else:
                yield last
                last = row
        yield last

    def notes(self) -> list[str]:
        total = self.total
        notes = {
            "Not counted, as nothing was charged: {} refused or never admitted.": self.uncharged,
            "Estimated, with no cost and no cached count: {} whose lines an earlier release wrote.": self.estimated,
            "Tokens are missing for {} of those, since `emit_per_request` left their counts out.": self._uncounted,
            "The cost leaves out {} with no price.": 0 if total.cost is None else total.unpriced,
        }
        lines = [note.format(f"{count:,} request{'s' * (count > 1)}") for note, count in notes.items() if count]
        if total.cost is None and total.requests > self.estimated:
            lines.append("There is no cost, since no backend that served these requests had a `price`.")
        return lines

    def read(self, log: UsageLog) -> None:
        """Call it once. Raises LabError."""
        period, days, groups = self._period, self.days, self._groups
        places = [DIMENSIONS.index(name) for name in self.by]
        pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
        for record in log.records():
            if not period.from_s <= record.arrived_at < period.to_s:
                continue
            charge = earlier_charge(record) if record.charge is UNSET else record.charge
            if charge is None:
                self.uncharged += period.first_day <= utc_day(record.arrived_at) <= period.last_day
                continue
            if (of_day := days.get(day := charge.day)) is None:
                if not _is_a_day(day):
                    log.leave_out(Omission.MALFORMED, "charge.day")
                    continue
                if not period.first_day <= day <= period.last_day:
                    continue
                of_day = days[day] = UsageSums()
            sums = self._sums_of(record, charge)
            of_day.add(sums)
            names = pick((record.tenant or "", record.traffic_class or "", record.model or "", record.key or "", day))
            if (of_group := groups.setdefault(names, sums)) is not sums:
                of_group.add(sums)
            elif len(groups) >= GROUPS_IN_MEMORY:
                self._spill()
        self._measure_names()
        self.days = dict(sorted(days.items(), key=_NAMES))
        for sums in days.values():
            self.total.add(sums)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _sums_of(self, record: UsageRecord, charge: LoggedCharge) -> UsageSums:
        if charge.cost is not None:
            return UsageSums(1, charge.prompt, charge.cached, charge.generated, Decimal(charge.cost))
        if record.charge is UNSET:
            self.estimated += 1
            self._uncounted += record.prompt_tokens is None or record.generated_tokens is None
        return UsageSums(1, charge.prompt, charge.cached, charge.generated, unpriced=1)

    def _measure_names(self) -> None:
        for at, longest in enumerate(self.longest_names):
            self.longest_names[at] = max(chain([longest], map(len, map(itemgetter(at), self._groups))))

    def _spill(self) -> None:
        self._measure_names()
        rows, parts = sorted(self._groups.items(), key=_NAMES), []
        try:
            file = self._file = self._file or TemporaryFile()  # noqa: SIM115 (`close` closes it)
            for start in range(0, len(rows), _GROUPS_IN_A_READ):
                offset = file.tell()
                parts.append((file.write(msgspec.json.encode(rows[start : start + _GROUPS_IN_A_READ])), offset))
            file.flush()
        except OSError as error:
            raise LabError(f"cannot sort so many groups in the temporary folder: {error.strerror}") from None
        self._runs.append(parts)
        self._groups.clear()

    def _read_run(self, parts: list[tuple[int, int]]) -> Iterator[UsageRow]:
        assert self._file is not None
        for size, offset in parts:
            self._file.seek(offset)
            yield from _decode_rows(self._file.read(size))


def _is_a_day(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
