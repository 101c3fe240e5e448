"""The same traffic through two contracts, request by request."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvgate.lab.diff.comparison import compare, depends_on_load, unkept_budgets
from kvgate.lab.diff.experience import Playback, play
from kvgate.lab.diff.regression import Harm, Regression
from kvgate.lab.results import Agreement, Summary
from kvgate.lab.simulator import Hardware, Replay
from kvgate.lab.traffic.arrival import DEFAULT_TENANT
from kvgate.policies.contract.model import ANONYMOUS, Contract

RERUNS = 2  # with other noise in step times, each of which must show a regression that load can cause
_SLOWDOWNS = (Harm.SLOWER_TTFT, Harm.SLOWER_TPOT)

Deployment = tuple[Contract, Mapping[str, Hardware]]


@dataclass(frozen=True, slots=True)
class Shift:
    """A group of one tenant's requests whose class or decision changed alike. A retry does not count again."""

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
    requests: int  # that were sent under both, later turns included
    shifts: Sequence[Shift]  # the largest first
    regressions: Sequence[Regression]
    minor: Sequence[Regression]
    improved: int  # requests served whole and within the old budgets: the new count less the old
    unkept_budgets: Sequence[str]  # classes
    tenants: frozenset[str]  # all that the traffic has
    agreement: Agreement | None  # of the old contract's replay, if the traffic is a request log

    @property
    def is_in_doubt(self) -> bool:
        return self.agreement is not None and self.agreement.agrees is False

    @property
    def shifted(self) -> int:
        return sum(shift.requests for shift in self.shifts)

    @property
    def has_sessions(self) -> bool:
        return self.new.sessions.offered > 0

    def session_rows(self) -> list[list[str]]:
        """A table of how sessions ended under each contract, with its heading first."""
        sides = {"Old": self.old.sessions, "New": self.new.sessions}
        rows = ([side, *(f"{n:,}" for n in (s.offered, s.finished, s.refused, s.broken))] for side, s in sides.items())
        return [["Sessions", "Offered", "Finished", "Refused at the first turn", "Broken at a later one"], *rows]


def effect_of(replay: Replay, old: Deployment, new: Deployment) -> Effect:
    before, after = _play_both(replay, old, new, 0)
    comparison = compare(before, after)
    regressions = comparison.material
    for rerun in range(1, RERUNS + 1):
        if any(map(depends_on_load, regressions)):
            again = set(map(_subject, compare(*_play_both(replay, old, new, rerun)).material))
            regressions = [each for each in regressions if not depends_on_load(each) or _subject(each) in again]
    unconfirmed = [each for each in comparison.material if each not in regressions]
    shifts = Counter(
        (was.tenant, was.traffic_class, now.traffic_class, was.decision, now.decision)
        for key, was in before.experiences.items()
        if (now := after.experiences.get(key))
    )
    tenants = frozenset(tenant for tenant, *_ in shifts)
    return Effect(
        before.summary,
        after.summary,
        shifts.total(),
        [Shift(*key, count) for key, count in shifts.most_common() if key[1] != key[2] or key[3] != key[4]],
        _without_repeats(regressions, tenants),
        _without_repeats([*unconfirmed, *comparison.minor], tenants, regressions),
        comparison.improved,
        unkept_budgets(before, after),
        tenants,
        before.agreement,
    )


def _play_both(replay: Replay, old: Deployment, new: Deployment, rerun: int) -> tuple[Playback, Playback]:
    def playback(side: str, deployment: Deployment) -> Playback:
        label = f"of the {side}{', again' * (rerun > 0)}"
        labelled = replace(replay, progress=lambda share, _: replay.progress(share, label))
        return play(labelled, *deployment, replay.seed + rerun)

    return playback("old", old), playback("new", new)


def _subject(regression: Regression) -> tuple[str | None, str | None, Harm]:
    return regression.tenant, regression.traffic_class, regression.harm


def _without_repeats(
    regressions: Sequence[Regression], tenants: frozenset[str], reported: Sequence[Regression] = ()
) -> list[Regression]:
    """Leaves out what another row says too. The gravest harm comes first, and then the most requests."""
    said = {_subject(each) for each in (*regressions, *reported)}

    of_classes = {harm for tenant, _, harm in said if tenant is None}
    of_tenants = {harm for _, name, harm in said if name is None}
    is_unnamed = tenants in ({DEFAULT_TENANT}, {ANONYMOUS})

    def is_repeat(each: Regression) -> bool:
        tenant, name, harm = _subject(each)
        if harm in _SLOWDOWNS and {(tenant, name, Harm.LATE), (None, name, Harm.LATE)} & said:
            return True
        if tenant and name:
            return bool({(tenant, None, harm), (None, name, harm)} & said)
        if tenant:
            return is_unnamed and harm in of_classes
        return harm in of_tenants and not is_unnamed and (each.rule or "").startswith(("tenants.", "plans."))

    def rank(each: Regression) -> tuple[int, int, int, str]:
        return list(Harm).index(each.harm), -(each.worse or 0), each.out_of or 0, each.who()

    return sorted((each for each in regressions if not is_repeat(each)), key=rank)
