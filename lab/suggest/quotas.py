"""The suggested quotas: each tenant's peaks, and limits with headroom over them.

A request reserves its max_tokens, or its class's limit, until it ends. So a tenant's busiest minute counts what it used
in that minute, and what its requests would still have held if each had taken as long as its budgets allow.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, NamedTuple

from kvgate.gateway.telemetry.labels import OTHER
from kvgate.lab.suggest.rewrite import Commented, plain
from kvgate.lab.suggest.rounding import round_number
from kvgate.lab.suggest.survey import caller_finder, class_chooser, reply_tokens
from kvgate.lab.traffic import Arrival
from kvgate.lab.traffic.arrival import DEFAULT_TENANT
from kvgate.policies.contract.build import terms_of
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import ANONYMOUS, OTHER_TENANTS, Contract, Terms
from kvgate.policies.contract.schema import contract_schema
from kvgate.policies.quotas import DAY_S, MINUTE_S

HEADROOM = 3
MAX_NEW_TENANTS = 50  # the busiest get entries of their own
MAX_TRACKED_TENANTS = 10_000  # any more are counted as one, which can only overstate each

_HOUR_S = 3600
_WEEK_S = 7 * DAY_S
_SHORTEST_SPAN_S = 1.0
_LEAST_REQUESTS_A_MINUTE = 60
_TOKEN_QUOTAS = ("tokens_per_minute", "tokens_per_day")


class Use(NamedTuple):
    """What one request takes of its tenant's quotas."""

    at_s: float
    tenant: str
    tokens: int
    plan: str | None = None
    held_tokens: int = 0  # beyond those that it uses
    held_s: float = 0.0
    is_live: bool = True  # a batch job's line waits for the minute's quota


class _Window:
    """The peak of a sliding sum. Amounts are kept by the sixtieth of its length, so it may count that much longer."""

    def __init__(self, seconds: float) -> None:
        self.total = self.peak = 0
        self._slot_s = seconds / 60
        self._slots: deque[list[int]] = deque()

    def add(self, at_s: float, amount: int) -> None:
        slot, slots = int(at_s / self._slot_s), self._slots
        while slots and slots[0][0] < slot - 60:
            self.total -= slots.popleft()[1]
        if not slots or slots[-1][0] < slot:
            slots.append([slot, 0])
        slots[-1][1] += amount
        self.total += amount
        self.peak = max(self.peak, self.total)


@dataclass(slots=True)
class _Peaks:
    requests: _Window = field(default_factory=lambda: _Window(MINUTE_S))
    minute: _Window = field(default_factory=lambda: _Window(MINUTE_S))
    hour: _Window = field(default_factory=lambda: _Window(_HOUR_S))
    day: _Window = field(default_factory=lambda: _Window(DAY_S))
    holds: list[tuple[float, int]] = field(default_factory=list)
    held_tokens: int = 0
    with_held: int = 0  # the peak of a minute's tokens and those still reserved
    plan: str | None = None

    def add(self, use: Use) -> None:
        self.plan = use.plan or self.plan
        self.hour.add(use.at_s, use.tokens)
        self.day.add(use.at_s, use.tokens)
        if not use.is_live:
            return
        self.requests.add(use.at_s, 1)
        self.minute.add(use.at_s, use.tokens)
        while self.holds and self.holds[0][0] < use.at_s:
            self.held_tokens -= heappop(self.holds)[1]
        heappush(self.holds, (use.at_s + min(use.held_s, MINUTE_S), use.held_tokens))
        self.held_tokens += use.held_tokens
        self.with_held = max(self.with_held, self.minute.total + self.held_tokens)


class TenantPeaks:
    """The busiest minute, hour and day of each tenant."""

    def __init__(self) -> None:
        self.tenants: dict[str, _Peaks] = {}
        self._first_s, self._last_s = float("inf"), -float("inf")

    @property
    def seconds(self) -> float:
        return max(self._last_s - self._first_s, _SHORTEST_SPAN_S)

    def add(self, use: Use, listed: Mapping[str, object]) -> None:
        """Uses must be in about the order of time."""
        self._first_s, self._last_s = min(self._first_s, use.at_s), max(self._last_s, use.at_s)
        has_own = use.tenant in self.tenants or use.tenant in listed or len(self.tenants) < MAX_TRACKED_TENANTS
        if (name := use.tenant if has_own else OTHER_TENANTS) not in self.tenants:
            self.tenants[name] = _Peaks()
        self.tenants[name].add(use if has_own else use._replace(plan=None))


def generation_peaks(arrivals: Iterable[Arrival], contract: Contract) -> TenantPeaks:
    """`contract` has the new classes and budgets."""
    choose, peaks = class_chooser(contract), TenantPeaks()
    for arrival in arrivals:
        if (choice := choose(arrival)) and (traffic_class := contract.traffic_classes.get(choice.name)):
            most = traffic_class.max_output_tokens
            reply, reserved = min(reply_tokens(arrival), most), min(arrival.max_tokens or most, most)
            ttft_ms, tpot_ms = traffic_class.p95_ttft_ms, traffic_class.p95_tpot_ms
            held_s = (ttft_ms + reply * tpot_ms) / 1000 if ttft_ms and tpot_ms else MINUTE_S
            tokens = arrival.prompts * arrival.prompt_tokens + arrival.sequences * reply
            held = arrival.sequences * (reserved - reply)
            use = Use(arrival.at_s, arrival.tenant or ANONYMOUS, tokens, arrival.plan, held, held_s, not arrival.batch)
            peaks.add(use, contract.tenants)
    return peaks


class _PeakUse(NamedTuple):
    """A tenant's peaks. Those of a period that is longer than the traffic are at the pace that it did show."""

    requests_a_minute: float
    tokens_a_minute: float
    tokens_a_day: float
    plan: str | None = None


def _demands(parts: Iterable[TenantPeaks], seconds: float) -> dict[str, _PeakUse]:
    """Peaks of different kinds of request are added, as if they had come together."""
    demands: dict[str, _PeakUse] = {}
    to_minute, to_hour = (max(period_s / seconds, 1.0) for period_s in (MINUTE_S, _HOUR_S))
    for name, peaks in (entry for part in parts for entry in part.tenants.items()):
        old = demands.get(name, _PeakUse(0, 0, 0))
        demands[name] = _PeakUse(
            old.requests_a_minute + to_minute * peaks.requests.peak,
            old.tokens_a_minute + (to_minute - 1) * peaks.minute.peak + peaks.with_held,
            old.tokens_a_day + (peaks.day.peak if seconds >= DAY_S else 24 * to_hour * peaks.hour.peak),
            old.plan or peaks.plan,
        )
    return demands


def with_quotas(
    data: Mapping[str, Any], contract: Contract, parts: list[TenantPeaks]
) -> tuple[dict[str, Any], list[str]]:
    """The data with quotas for its tenants, and notes. `contract` is that data, built."""
    seconds, find = max(part.seconds for part in parts), caller_finder(contract)
    tenants, unlisted, outgrown = dict(data.get("tenants", {})), {}, []

    def entry(name: str, demand: _PeakUse, whose: str = "its") -> dict[str, Any]:
        """What is written for that name, with new quotas. Those of a plan are what was sold, and stay in force."""
        written = data.get("tenants", {}).get(name, {})
        terms, own = contract.tenants[name].terms if name in contract.tenants else Terms(), written.get("quotas", {})
        quotas = _quotas(demand, _widest_request(contract, terms), seconds, whose)
        quotas = {key: each for key, each in quotas.items() if key in own or getattr(terms.quotas, key) is None}
        for key in quotas.keys() & own.keys():
            quotas[key] = Commented(quotas[key].value, f"{quotas[key].comment}; it was {own[key]:,}")
        return {**written, "quotas": {**own, **quotas}} if quotas else written

    for name, demand in sorted(_demands(parts, seconds).items(), key=lambda item: -item[1].tokens_a_day):
        if name == OTHER_TENANTS:
            unlisted[name] = demand
        elif caller := find(name, demand.plan):
            outgrown += [name] * _outgrows_its_plan(caller.terms, demand)
            if name in tenants:
                tenants[name] = entry(name, demand)
            elif not caller.plan:
                unlisted[name] = demand

    if _admits_strangers(contract):
        others = tenants.pop(OTHER_TENANTS, {})
        # To list a tenant would take it off any plan that it comes with later.
        own = [] if contract.plans else list(filter(_can_be_listed, unlisted))[:MAX_NEW_TENANTS]
        tenants |= {name: entry(OTHER_TENANTS, unlisted[name]) for name in own}
        # Quotas that the operator set for strangers stay, unless some of the traffic will still run on them.
        if basis := [demand for name, demand in unlisted.items() if name not in own or "quotas" not in others]:
            most = _PeakUse(*(max(getattr(each, key) for each in basis) for key in _PeakUse._fields[:3]))
            others = entry(OTHER_TENANTS, most, "an unlisted tenant's")
        if OTHER_TENANTS in contract.tenants:
            tenants[OTHER_TENANTS] = others
        elif others:
            tenants[OTHER_TENANTS] = Commented(others, "each tenant that is not listed, with a balance of its own")
    notes = [
        f"the quotas of a plan are kept, and {len(outgrown):,} of the tenants, such as {quote(name)}, sent more than "
        "theirs allows"
        for name in outgrown[:1]
    ]
    return _with_room_for_the_widest({**data, "tenants": tenants} if tenants else dict(data), contract), notes


def _admits_strangers(contract: Contract) -> bool:
    """Whether a tenant that is not listed, and has no plan, is served."""
    if contract.identity == "keys":
        return False
    return OTHER_TENANTS in contract.tenants or not (contract.tenants or (contract.jwt and contract.jwt.plan_claim))


def _can_be_listed(name: str) -> bool:
    pattern = contract_schema()["properties"]["tenants"]["propertyNames"]["pattern"]
    return name not in (ANONYMOUS, DEFAULT_TENANT, OTHER, OTHER_TENANTS) and bool(re.fullmatch(pattern, name))


def _quotas(demand: _PeakUse, widest_tokens: int, seconds: float, whose: str) -> dict[str, Commented]:
    requests, minute, day, _ = demand
    over = f"at least {HEADROOM} times {whose}"
    busiest = "busiest minute" if seconds >= MINUTE_S else "pace for a minute"
    per_minute = Commented(round_number(HEADROOM * requests), f"{over} {busiest}, of {requests:,.0f}")
    if per_minute.value < _LEAST_REQUESTS_A_MINUTE:
        comment = f"a floor, for safety; {whose} {busiest} had {requests:,.0f}"
        per_minute = Commented(_LEAST_REQUESTS_A_MINUTE, comment)
    tokens = Commented(round_number(HEADROOM * minute), f"{over} {busiest}, of {minute:,.0f} used or reserved")
    if tokens.value < 2 * widest_tokens:
        tokens = Commented(round_number(2 * widest_tokens), "room for two of the largest request that it may send")
    period = "busiest day" if seconds >= DAY_S else "busiest pace, kept up all day"
    daily = Commented(round_number(HEADROOM * day), f"{over} {period}, of {day:,.0f}")
    if seconds < _WEEK_S and daily.value < 60 * tokens.value:
        daily = Commented(round_number(60 * tokens.value), "an hour of its minute's quota, since under a week was seen")
    elif daily.value < tokens.value:
        daily = Commented(tokens.value, "no less than its minute's quota")
    return {"requests_per_minute": per_minute, "tokens_per_minute": tokens, "tokens_per_day": daily}


def _outgrows_its_plan(terms: Terms, demand: _PeakUse) -> bool:
    return any(
        terms.rules.get(f"quotas.{key}", "").startswith("plans.") and peak > getattr(terms.quotas, key)
        for key, peak in zip(("requests_per_minute", "tokens_per_minute"), demand[:2], strict=True)
    )


def _widest_request(contract: Contract, terms: Terms) -> int:
    classes = [contract.traffic_classes[name] for name in terms.classes or contract.traffic_classes]
    most = terms.quotas.max_prompt_tokens
    return max(min(each.max_prompt_tokens, most or each.max_prompt_tokens) + each.max_output_tokens for each in classes)


def _with_room_for_the_widest(data: dict[str, Any], contract: Contract) -> dict[str, Any]:
    """A token quota that was kept may be too small for the new classes. Prompts are then held to what it can pass."""
    for section in ("plans", "tenants"):
        entries, written = dict(data.get(section, {})), plain(data)
        for name, entry in entries.items():
            terms, own = terms_of(written, section, name), written[section][name].get("quotas", {})
            widest = _widest_request(contract, terms)
            if not (small := {key: own[key] for key in _TOKEN_QUOTAS if own.get(key, widest) < widest}):
                continue
            reply = max(
                contract.traffic_classes[each].max_output_tokens for each in terms.classes or contract.traffic_classes
            )
            if (prompt := min(small.values()) - reply) >= reply:
                changes = {
                    "max_prompt_tokens": Commented(prompt, "with the longest reply, all that its quota can pass")
                }
            else:
                changes = {key: Commented(widest, f"was {old:,}; the largest request") for key, old in small.items()}
            entries[name] = {**entry, "quotas": {**entry["quotas"], **changes}}
        data = {**data, section: entries} if entries else data
    return data
