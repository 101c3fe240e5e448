"""Whether an edit passes, and the sentences that say why."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvgate.lab.diff.effect import Effect
from kvgate.lab.diff.lockouts import is_shown_by_traffic, lockouts_between
from kvgate.lab.diff.meaning import Change, changes_between, listed
from kvgate.lab.diff.regression import Harm, Regression
from kvgate.lab.results.text import percent
from kvgate.policies.contract.model import OTHER_TENANTS, Contract, Task

FORMAT_VERSION = 1
_NAMED = 3  # in one sentence
_LONG_QUOTAS = ("_per_day", "_per_month")


@dataclass(frozen=True, slots=True)
class Diff:
    """The changes between two contracts, who they make worse off, and their effect on traffic."""

    changes: Sequence[Change]
    regressions: Sequence[Regression]
    minor: Sequence[Regression]  # shown, but no cause to fail
    effect: Effect | None  # None without traffic

    @property
    def unkept_budgets(self) -> Sequence[str]:
        return self.effect.unkept_budgets if self.effect else ()

    @property
    def passed(self) -> bool:
        return not (self.regressions or self.unkept_budgets)

    def headline(self, named: Callable[[str], str] = str) -> str:
        """`named` marks up text that came from a user."""
        doubt = " But the replay disagrees with its log." if self.effect and self.effect.is_in_doubt else ""
        return self._finding(named) + doubt

    def _finding(self, named: Callable[[str], str]) -> str:
        if self.regressions:
            who = listed(dict.fromkeys(each.who(named) for each in self.regressions), _NAMED)
            rules = dict.fromkeys(named(each.rule) for each in self.regressions if each.rule)
            return f"Failed: the edit is worse for {who}{f', by {listed(rules, _NAMED)}' if rules else ''}."
        if self.unkept_budgets:
            classes = listed(list(map(named, self.unkept_budgets)), _NAMED)
            return f"Failed: no caller is worse off, but the tighter budget of class {classes} is not kept."
        if not self.changes:
            return "Passed: nothing changes in meaning."
        if self.effect:
            return "Passed: no tenant or class is materially worse off on this traffic."
        return "Passed: the edit locks nobody out."

    def remarks(self, named: Callable[[str], str] = str) -> Iterator[str]:
        effect = self.effect
        tighter = [each.path for each in self.changes if "tighter" in each.remarks]
        if effect is None:
            if self.changes:
                limits = f", or what tightening {listed(list(map(named, tighter)), _NAMED)} does" if tighter else ""
                yield f"Without --trace, it is not known who would be refused, cut or late{limits}."
            return
        if effect.agreement:
            sentences = map(named if effect.is_in_doubt else str, effect.agreement.sentences())  # they name classes
            yield " ".join(["The old contract was replayed against the log.", *sentences])
        for name in self.unkept_budgets[:_NAMED]:
            yield (
                f"Class {named(name)} has {percent(effect.new.classes[name].attainment)} within its new budget. "
                "Requests that would have met the old one now count as late."
            )
        if self.regressions and (enforced := [named(path) for path in tighter if path.split(".")[-1] == "mode"]):
            yield f"The edit starts to enforce terms that were only observed ({listed(enforced, _NAMED)})."
        if effect.improved > 0 and self.regressions:
            yield f"In return, {effect.improved:,} more requests are served whole and within the old budgets."
        if any(each.harm is Harm.LOCKED_OUT for each in self.minor):
            yield "A name that no longer works is not counted if the traffic shows that no caller sends it."
        if untried := [named(each.path) for each in self.changes if _is_untried(each, effect)]:
            yield f"The traffic has no request for {listed(untried, _NAMED)}, so the effect of that is not known."
        if self.passed and not effect.new.kept:
            yield "The new contract is missed on this traffic, " + (
                "but the difference is within the thresholds." if effect.old.kept else "and so was the old one."
            )
        if long := [named(path) for path in tighter if path.endswith(_LONG_QUOTAS)]:
            yield (
                f"Quotas start full and the traffic lasts {effect.new.seconds / 60:,.0f} minutes, so "
                f"{listed(long, _NAMED)} may reject more than is shown here."
            )

    def as_json(self) -> dict[str, Any]:
        effect = self.effect and {
            "simulated": True,
            "requests": self.effect.requests,
            "shifted": self.effect.shifted,
            "shifts": [asdict(shift) for shift in self.effect.shifts],
            "agreement": self.effect.agreement and self.effect.agreement.as_json(),
            "old": self.effect.old.as_json(),
            "new": self.effect.new.as_json(),
        }
        return {
            "passed": self.passed,
            "verdict": self.headline(),
            "worse_off": list(map(asdict, self.regressions)),
            "unkept_budgets": self.unkept_budgets,
            "not_counted": list(map(asdict, self.minor)),
            "remarks": list(self.remarks()),
            "version": FORMAT_VERSION,
            "changes": list(map(asdict, self.changes)),
            "effect": effect,
        }


def _is_untried(change: Change, effect: Effect) -> bool:
    """Whether it tightens the terms of a class or of named tenants that the traffic leaves out."""
    section, _, key = change.path.partition(".")
    if "tighter" not in change.remarks or OTHER_TENANTS in (key.partition(".")[0], *change.tenants):
        return False
    if section == "plans":
        return bool(change.tenants) and effect.tenants.isdisjoint(change.tenants)
    classes = [name for summary in (effect.old, effect.new) for name, each in summary.classes.items() if each.offered]
    present = {"tenants": effect.tenants, "traffic_classes": classes}.get(section)
    return present is not None and not any(key.startswith(f"{name}.") for name in present)


def diff_of(old: Contract, new: Contract, effect: Effect | None) -> Diff:
    changes, lockouts = changes_between(old, new), lockouts_between(old, new)
    if effect is None:
        return Diff(changes, lockouts, [], None)
    regressions, certain, unused = list(effect.regressions), list[Regression](), list[Regression]()
    met = {(each.rule, each.reason) for each in regressions}
    has_pooling = any(spec.task is not Task.GENERATE for spec in old.backends.values())  # which is not simulated
    for lockout in lockouts:
        if not is_shown_by_traffic(lockout, effect.tenants):
            certain.append(lockout)
        elif (lockout.rule, lockout.reason) not in met:
            (certain if has_pooling else unused).append(lockout)
    # A tenant that is locked out gets one row, and its classes none.
    whole = {(each.tenant, each.reason) for each in certain if not each.lost}
    reasons = {reason for _, reason in whole}
    counts = {each.tenant: each.worse for each in regressions if (each.tenant, each.reason) in whole}
    certain = [each if each.lost else replace(each, worse=counts.get(each.tenant)) for each in certain]
    regressions = [
        each
        for each in regressions
        if (each.tenant, each.reason) not in whole and (each.tenant or each.reason not in reasons)
    ]
    return Diff(changes, [*certain, *regressions], [*unused, *effect.minor], effect)
