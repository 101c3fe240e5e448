"""Money: what a request costs, and the fitting of a request to what its tenant can still afford.

An amount is a whole number of picos, which are 10^-12 of the contract's one currency. A price is for a million tokens
and has at most six decimals, so every token costs a whole number of picos, and nothing is ever rounded.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import add
from typing import NamedTuple

from kvgate.policies.contract.model import BackendSpec, Price
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling
from kvgate.policies.request import BackendCandidate, ClassifiedRequest
from kvgate.policies.rules.fitting import max_tokens_lowered

PICOS = 10**12  # in one unit of the currency
_EPOCH = date(1970, 1, 1)

Backends = Mapping[str, BackendSpec]


class Charge(DataStruct, frozen=True):
    """What one request used."""

    prompt: int
    cached: int = 0  # a part of `prompt`
    generated: int = 0
    cost: int | None = None  # None if its backend has no price
    day: int = 0  # in which it is counted, from 1970; set as it is settled

    @property
    def tokens(self) -> int:
        return self.prompt + self.generated


class Totals(NamedTuple):
    """A sum of charges."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    cost: int = 0

    @classmethod
    def of(cls, charge: Charge) -> "Totals":
        return cls(1, charge.prompt, charge.cached, charge.generated, charge.cost or 0)

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(map(add, self, other))


class SpendRefusal(Ruling, frozen=True):
    """A refusal by `cost_per_month`, with the amounts that a cheaper form of the request must fit."""

    left: int = 0
    unreserved: int = 0  # the part of that which no running request holds


def picos(amount: Decimal) -> int:
    numerator, denominator = amount.as_integer_ratio()
    return numerator * PICOS // denominator


def money(amount: int) -> str:
    """An exact decimal, with no exponent and no trailing zero."""
    whole, rest = divmod(amount, PICOS)
    return f"{whole}.{rest:012}".rstrip("0") if rest else str(whole)


@lru_cache(maxsize=64)
def date_of(day: int) -> str:
    return (_EPOCH + timedelta(days=day)).isoformat()


@lru_cache(maxsize=64)
def month_of(day: int) -> range:
    """The days of its calendar month."""
    first = (_EPOCH + timedelta(days=day)).replace(day=1)
    return range((first - _EPOCH).days, ((first + timedelta(days=31)).replace(day=1) - _EPOCH).days)


def cost_of(price: Price, prompt: int, cached: int, generated: int) -> int:
    per_input, per_cached, per_output = _per_token(price)
    return (prompt - cached) * per_input + cached * per_cached + generated * per_output


@lru_cache(maxsize=256)
def _per_token(price: Price) -> list[int]:
    per_million = price.input_per_million, price.cached_input_per_million, price.output_per_million
    return [picos(each) // 10**6 for each in per_million]


def cost_to_reserve(classified: ClassifiedRequest, backends: Backends) -> int:
    """Enough for the request wherever it ends up running. Only a tenant with a spend limit reserves any."""
    if classified.caller.terms.quotas.cost_per_month is None:
        return 0
    return max(_most_cost(each, backends) for each in (classified.primary, *classified.routes) if each is not None)


def _most_cost(candidate: BackendCandidate, backends: Backends) -> int:
    """A cache hit is never promised, and never costs more than a miss."""
    price, prompt = backends[candidate.backend].price, candidate.prompt_tokens
    return cost_of(price, prompt, 0, candidate.most_tokens - prompt) if price else 0


def fitted_to_month(classified: ClassifiedRequest, error: RefusedError, backends: Backends) -> ClassifiedRequest:
    """The request in a cheaper form, after a spend limit has refused it. Or raises the error.

    It loses the routes that it cannot afford. If its own backend is too dear as well, a ceiling is lowered, or else it
    takes the first route that is cheap enough.
    """
    refusal, primary = error.ruling, classified.primary
    assert isinstance(refusal, SpendRefusal)
    routes = [each for each in classified.routes if each is None or _most_cost(each, backends) <= refusal.unreserved]
    if (cost := _most_cost(primary, backends)) <= refusal.unreserved:
        return replace(classified, routes=tuple(routes))
    fact = f"The tenant has {money(refusal.unreserved)} left to spend this month ({refusal.rule})"
    if cost > refusal.left and (room := _room(primary, backends, refusal.left)):
        fact = f"The tenant has {money(refusal.left)} left to spend this month ({refusal.rule})"
        ruling = max_tokens_lowered(fact, Reason.QUOTA_EXCEEDED, str(refusal.rule), primary.max_tokens, room)
        primary = replace(primary, max_tokens=room, rulings=(*primary.rulings, ruling))
    elif cheaper := next(filter(None, routes), None):
        routes.remove(cheaper)
        message = f"{fact}, too little for backend {primary.backend}, so the request was routed to {cheaper.backend}."
        ruling = Ruling(Decision.ROUTE, Reason.QUOTA_EXCEEDED, refusal.rule, message)
        primary = replace(cheaper, rulings=(*cheaper.rulings, ruling))
    elif len(routes) == len(classified.routes):
        raise error
    # If only routes were dropped it is refused again, and then for what its own backend would cost.
    return replace(classified, primary=primary, routes=tuple(routes))


def _room(candidate: BackendCandidate, backends: Backends, amount: int) -> int:
    """The longest replies that the amount pays for. It is 0 if they may not be made that short."""
    price = backends[candidate.backend].price
    if price is None or candidate.shortest_reply is None or not price.output_per_million:
        return 0
    room = (amount - cost_of(price, candidate.prompt_tokens, 0, 0)) // cost_of(price, 0, 0, candidate.sequences)
    return room if room >= candidate.shortest_reply else 0
