"""Sums of charges, in all, by day and by group. Groups that memory should not hold are sorted in a temporary file."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import chain
from operator import attrgetter, itemgetter, sub
from tempfile import TemporaryFile
from typing import IO

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import astuple

from kvgate.lab import LabError
from kvgate.lab.usage.log import Omission, UsageLog, earlier_charge, utc_day
from kvgate.lab.usage.period import Period
from kvgate.policies.spend import PICOS

DIMENSIONS = ("tenant", "class", "model", "key", "day")
GROUPS_IN_MEMORY = 200_000
_DECIMALS = len(str(PICOS)) - 1
_GROUPS_IN_A_READ = 256
_LONGEST_COST = 40
_BETWEEN = "\0"  # a group's names are joined, since one string sorts faster than five and is a third of their size


class UsageSums(Struct, array_like=True, gc=False):
    """The charges of some requests."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0  # a part of `prompt`
    generated: int = 0
    picos: int = 0  # the cost of those that had a price
    unpriced: int = 0  # requests
    group: str = ""

    @classmethod
    def of(cls, parts: Iterable["UsageSums"], group: str = "") -> "UsageSums":
        whole = cls(group=group)
        for part in parts:
            whole.add(part)
        return whole

    @property
    def names(self) -> list[str]:
        """One for each dimension, empty for none."""
        return self.group.split(_BETWEEN)

    @property
    def tokens(self) -> int:
        return self.prompt + self.generated

    @property
    def has_cost(self) -> bool:
        return self.unpriced < self.requests

    def add(self, other: "UsageSums") -> None:
        self.requests += other.requests
        self.prompt += other.prompt
        self.cached += other.cached
        self.generated += other.generated
        self.picos += other.picos
        self.unpriced += other.unpriced

    def less(self, part: "UsageSums") -> "UsageSums":
        return UsageSums(*map(sub, astuple(self)[:-1], astuple(part)))


_decode_rows = msgspec.json.Decoder(list[UsageSums]).decode
_GROUP = attrgetter("group")


class UsageTally:
    """The usage in a period, grouped by some of DIMENSIONS."""

    def __init__(self, by: Sequence[str], period: Period) -> None:
        self.by = by
        self.total = UsageSums()
        self.days: list[UsageSums] = []  # in order
        self.decimals = 0  # enough for every cost
        self.uncharged = 0  # requests
        self.estimated = 0  # requests whose lines have no charge
        self._uncounted = 0  # those of them whose lines lack a count of tokens too
        self._period = period
        self._groups: dict[str, UsageSums] = {}
        self._file: IO[bytes] | None = None
        self._runs: list[list[tuple[int, int]]] = []  # each sorted, as the size and offset of its parts

    def read(self, log: UsageLog) -> None:
        """Call it once. Raises LabError."""
        period, groups, days = self._period, self._groups, dict[str, UsageSums]()
        places = [DIMENSIONS.index(name) for name in self.by]
        pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
        for record in log.records():
            if not period.from_s <= record.arrived_at < period.to_s:
                continue
            if (charge := earlier_charge(record) if record.charge is UNSET else record.charge) is None:
                self.uncharged += period.first_day <= utc_day(record.arrived_at) <= period.last_day
                continue
            if (of_day := days.get(day := charge.day)) is None:
                if not _is_a_day(day):
                    log.leave_out(Omission.MALFORMED, "charge.day")
                    continue
                if not period.first_day <= day <= period.last_day:
                    continue
                of_day = days[day] = UsageSums(group=day)
            names = record.tenant or "", record.traffic_class or "", record.model or "", record.key or "", day
            group = _BETWEEN.join(pick(names))
            if group.count(_BETWEEN) >= len(places):
                log.leave_out(Omission.MALFORMED, "a name")
                continue
            if (picos := 0 if charge.cost is None else self._picos(charge.cost)) is None:
                log.leave_out(Omission.MALFORMED, "charge.cost")
                continue
            if record.charge is UNSET:
                self.estimated += 1
                self._uncounted += record.prompt_tokens is None or record.generated_tokens is None
            unpriced = 1 if charge.cost is None else 0
            sums = UsageSums(1, charge.prompt, charge.cached, charge.generated, picos, unpriced, group)
            of_day.add(sums)
            if (of_group := groups.setdefault(group, sums)) is not sums:
                of_group.add(sums)
            elif len(groups) >= GROUPS_IN_MEMORY:
                self._spill()
        self.days = sorted((sums for sums in days.values() if sums.requests), key=_GROUP)
        self.total = UsageSums.of(self.days)

    def rows(self) -> Iterator[UsageSums]:
        """The groups, in the order of their names. Call it once."""
        runs = [chain.from_iterable(map(self._read_part, run)) for run in self._runs]
        rows = heapq.merge(sorted(self._groups.values(), key=_GROUP), *runs, key=_GROUP)
        if (last := next(rows, None)) is None:
            return
        for row in rows:
            if row.group == last.group:
                last.add(row)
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
            "The cost leaves out {} with no price.": total.unpriced * total.has_cost,
        }
        lines = [note.format(f"{count:,} request{'s' * (count > 1)}") for note, count in notes.items() if count]
        if not total.has_cost and total.requests > self.estimated:
            lines.append("There is no cost, since no backend that served these requests had a `price`.")
        return lines

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _picos(self, cost: str) -> int | None:
        whole, _, fraction = cost.partition(".")
        if len(fraction) > self.decimals:
            if len(fraction := fraction.rstrip("0")) > _DECIMALS:
                return None
            self.decimals = max(self.decimals, len(fraction))
        digits = whole + fraction.ljust(_DECIMALS, "0")
        return int(digits) if whole and digits.isdecimal() and len(digits) <= _LONGEST_COST else None

    def _spill(self) -> None:
        rows, parts = sorted(self._groups.values(), key=_GROUP), []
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

    def _read_part(self, part: tuple[int, int]) -> list[UsageSums]:
        assert self._file is not None
        size, offset = part
        self._file.seek(offset)
        return _decode_rows(self._file.read(size))


def _is_a_day(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
