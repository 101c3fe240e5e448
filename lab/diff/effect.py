"""The same traffic through two contracts, request by request."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from kvgate.lab.diff.meaning import Change
from kvgate.lab.results import RequestResult, Summary
from kvgate.lab.simulator import Hardware, Replay
from kvgate.policies.contract.model import ANONYMOUS, Contract

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Shift:
    """A group of one tenant's requests whose class or decision changed alike. Only first tries and turns count."""

    tenant: str
    old_class: str | None
    new_class: str | None
    old_decision: str  # as in X-Kvgate-Decision, then a refusal's reason in brackets
    new_decision: str
    requests: int


@dataclass(frozen=True, slots=True)
class Effect:
    """The summaries of the same traffic under two contracts, and the requests whose decision changed."""

    old: Summary
    new: Summary
    requests: int
    shifts: Sequence[Shift]  # the largest first

    @property
    def shifted(self) -> int:
        return sum(shift.requests for shift in self.shifts)

    @property
    def has_sessions(self) -> bool:
        return self.new.sessions.offered > 0

    @property
    def compared(self) -> str:
        """What `requests` counts, in words."""
        return f"{self.requests:,} {'first turns and one-shot requests' if self.has_sessions else 'requests'}"

    def session_rows(self) -> list[list[str]]:
        """A table of how sessions ended under each contract, with its heading first."""
        sides = {"Old": self.old.sessions, "New": self.new.sessions}
        rows = ([side, *(f"{n:,}" for n in (s.offered, s.finished, s.refused, s.broken))] for side, s in sides.items())
        return [["Sessions", "Offered", "Finished", "Refused at the first turn", "Broken at a later one"], *rows]


@dataclass(frozen=True, slots=True)
class Diff:
    """The changes between two contracts, and their effect on traffic."""

    changes: Sequence[Change]
    effect: Effect | None = None  # None without traffic

    def as_json(self) -> dict[str, Any]:
        effect = self.effect and {
            "simulated": True,
            "requests": self.effect.requests,
            "shifted": self.effect.shifted,
            "shifts": [asdict(shift) for shift in self.effect.shifts],
            "old": self.effect.old.as_json(),
            "new": self.effect.new.as_json(),
        }
        return {"version": FORMAT_VERSION, "changes": [asdict(change) for change in self.changes], "effect": effect}


class _Treatment(NamedTuple):
    traffic_class: str | None
    decision: str


def effect_of(
    replay: Replay, old: tuple[Contract, Mapping[str, Hardware]], new: tuple[Contract, Mapping[str, Hardware]]
) -> Effect:
    before: list[_Treatment | None] = []  # by request; equal ones are one object
    known: dict[_Treatment, _Treatment] = {}
    shifts: Counter[tuple[str, _Treatment, _Treatment]] = Counter()

    def remember(place: int, result: RequestResult) -> None:
        if _is_first(result):
            before.extend([None] * (place + 1 - len(before)))
            before[place] = known.setdefault(treatment := _treatment(result), treatment)

    def compare(place: int, result: RequestResult) -> None:
        if _is_first(result) and (was := before[place]) and was != (now := _treatment(result)):
            shifts[result.arrival.tenant or ANONYMOUS, was, now] += 1

    first = replace(replay, progress=lambda share, _: replay.progress(share, "of the old")).run(*old, remember)
    second = replace(replay, progress=lambda share, _: replay.progress(share, "of the new")).run(*new, compare)
    listed = [
        Shift(tenant, was.traffic_class, now.traffic_class, was.decision, now.decision, requests)
        for (tenant, was, now), requests in shifts.most_common()
    ]
    return Effect(first.summary, second.summary, len(before), listed)


def _is_first(result: RequestResult) -> bool:
    """Whether it is sent under any contract. A retry or a later turn depends on what came before."""
    return not (result.arrival.attempt or result.arrival.turn)


def _treatment(result: RequestResult) -> _Treatment:
    decision = ",".join(result.decisions)
    return _Treatment(result.traffic_class, f"{decision} ({result.reason})" if result.reason else decision)
