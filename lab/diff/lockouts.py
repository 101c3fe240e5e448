"""The callers that an edit shuts out by its text alone, found by putting each name that worked to the new rules."""

from collections.abc import Container, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from kvgate.lab.diff.meaning import shown
from kvgate.lab.diff.regression import Harm, Regression
from kvgate.policies.contract.model import ANONYMOUS, OTHER_TENANTS, Contract, KeySource, Terms
from kvgate.policies.decisions import Reason, RefusedError, Ruling
from kvgate.policies.identity import Identity
from kvgate.policies.request import AdmissionParams, Caller
from kvgate.policies.rules.catalog import Catalog

# Traffic names its classes, models and plans, so it can show that nobody uses one. It holds no keys, hosts or origins.
_SHOWN_BY_TRAFFIC = (
    Reason.UNKNOWN_CLASS,
    Reason.UNKNOWN_MODEL,
    Reason.CLASS_NOT_ALLOWED,
    Reason.MODEL_NOT_ALLOWED,
    Reason.MISSING_TENANT,
    Reason.INVALID_REQUEST,
)
_UNLISTED = "a tenant that no contract lists"
_ANY_MODEL = "any unlisted model name"  # which no traffic can show, since a log keeps only the contract's own names


def lockouts_between(old: Contract, new: Contract) -> list[Regression]:
    return [*_lost_credentials(old, new), *_lost_access(old, new)]


def is_shown_by_traffic(lockout: Regression, tenants: Container[str]) -> bool:
    """Whether traffic from these tenants would run into it, if any caller does."""
    has_traffic = lockout.tenant in (None, ANONYMOUS, OTHER_TENANTS) or lockout.tenant in tenants
    return has_traffic and lockout.reason in _SHOWN_BY_TRAFFIC and lockout.lost != _ANY_MODEL


def _lockout(tenant: str | None, rule: str | None, reason: Reason | None, lost: str | None = None) -> Regression:
    return Regression(Harm.LOCKED_OUT, tenant, rule=rule, reason=reason, lost=lost)


def _lost_credentials(old: Contract, new: Contract) -> Iterator[Regression]:
    if old.identity != new.identity:
        yield _lockout(None, "identity", None, f"identity: {old.identity}")
    elif old.identity == "keys":
        yield from _lost_keys(old, new)
    elif old.jwt and new.jwt:
        for key in ("issuer", "audience", "tenant_claim"):
            if (was := getattr(old.jwt, key)) != getattr(new.jwt, key):
                yield _lockout(None, f"jwt.{key}", Reason.INVALID_API_KEY, f"{key} {was}")
    if new.identity == "header" and (hosts := [each for each in old.allowed_hosts if each not in new.allowed_hosts]):
        yield _lockout(None, "allowed_hosts", Reason.HOST_NOT_ALLOWED, f"host {', '.join(hosts)}")
    if origins := [each for each in old.cors_origins if not {each, "*"} & set(new.cors_origins)]:
        yield _lockout(None, "cors.origins", Reason.ORIGIN_NOT_ALLOWED, f"origin {', '.join(origins)}")


def _working_keys(contract: Contract, tenant: str) -> dict[str | None, str | None]:
    """The name of each key that has not expired, by where the key is kept."""
    now, keys = datetime.now(UTC), contract.tenants[tenant].api_keys if tenant in contract.tenants else ()
    working = (key for key in keys if key.expires is None or key.expires > now)
    return {shown(KeySource(key.kind, key.value), contract): key.name for key in working}


def _lost_keys(old: Contract, new: Contract) -> Iterator[Regression]:
    for tenant in filter(new.tenants.__contains__, old.tenants):
        kept = _working_keys(new, tenant)
        if lost := [str(name or source) for source, name in _working_keys(old, tenant).items() if source not in kept]:
            keys = f"key {', '.join(lost)}" if kept else None
            yield _lockout(tenant, f"tenants.{tenant}.api_keys", Reason.INVALID_API_KEY, keys)


def _lost_access(old: Contract, new: Contract) -> Iterator[Regression]:
    before, after = _Access(old), _Access(new)
    anyone = Caller(ANONYMOUS, Terms())
    names = before.usable_names(anyone)
    removed = after.refusals(anyone, names)
    yield from _by_rule(None, removed)
    if not before.refusals(anyone, any_model := {_ANY_MODEL: AdmissionParams(_ANY_MODEL)}):
        yield from _by_rule(None, after.refusals(anyone, any_model))

    def lost(was: Caller, now: Caller) -> dict[str, Ruling]:
        barred = before.refusals(was, names).keys() | removed
        return after.refusals(now, {name: params for name, params in names.items() if name not in barred})

    for tenant in dict.fromkeys([*old.tenants, *new.tenants, OTHER_TENANTS, ANONYMOUS]):
        was, now = before.caller(tenant), after.caller(tenant)
        if isinstance(was, Ruling) or (old.identity == "keys" and not _working_keys(old, tenant)):
            continue
        if tenant == ANONYMOUS and tenant not in old.tenants and _is_alike(now, after.caller(OTHER_TENANTS)):
            continue
        if old.identity == new.identity == "keys" and tenant not in new.tenants:
            yield _lockout(tenant, f"tenants.{tenant}", Reason.INVALID_API_KEY)
        elif isinstance(now, Ruling):
            yield _lockout(tenant, f"tenants.{tenant}" if tenant in old.tenants else now.rule, now.reason)
        else:
            yield from _by_rule(tenant, lost(was, now))
    if old.identity == new.identity == "header" or (old.jwt and old.jwt.plan_claim):
        followed = {tenant.terms.plan for tenant in old.tenants.values()}
        for plan in [name for name in old.plans if name not in followed]:  # so it is there for callers to name
            if plan not in new.plans:
                reason = Reason.UNKNOWN_TENANT if old.jwt else Reason.INVALID_REQUEST
                yield _lockout(None, "plans", reason, f"plan {plan}")
            else:
                yield from _by_rule(None, lost(*(Caller(_UNLISTED, each.plans[plan]) for each in (old, new))))


def _is_alike(one: Caller | Ruling, other: Caller | Ruling) -> bool:
    if isinstance(one, Ruling):
        return isinstance(other, Ruling) and one.reason is other.reason
    return isinstance(other, Caller) and one.terms == other.terms


def _by_rule(tenant: str | None, refusals: dict[str, Ruling]) -> Iterator[Regression]:
    lost: dict[tuple[str | None, Reason | None], list[str]] = {}
    for name, ruling in refusals.items():
        lost.setdefault((ruling.rule, ruling.reason), []).append(name)
    return (_lockout(tenant, rule, reason, ", ".join(names)) for (rule, reason), names in lost.items())


class _Access:
    """One contract's answers to who may call, and with which names."""

    def __init__(self, contract: Contract) -> None:
        self._contract, self._catalog = contract, Catalog(contract)
        self._identity = Identity(replace(contract, identity="header"), {})  # a tenant's name stands for its key

    def caller(self, tenant: str) -> Caller | Ruling:
        stated = {OTHER_TENANTS: _UNLISTED, ANONYMOUS: None}.get(tenant, tenant)
        try:
            return self._identity.identify(api_key=None, tenant_id=stated, plan=None)
        except RefusedError as error:
            return error.ruling

    def usable_names(self, caller: Caller) -> dict[str, AdmissionParams]:
        classes = self._contract.traffic_classes
        names = {f"class {name}": AdmissionParams(traffic_class=name) for name in classes}
        return names | {f"model {n}": AdmissionParams(n) for n in self._catalog.models(caller) if n not in classes}

    def refusals(self, caller: Caller, names: dict[str, AdmissionParams]) -> dict[str, Ruling]:
        found = {}
        for name, params in names.items():
            try:
                self._catalog.named_backend(caller, params)
            except RefusedError as error:
                found[name] = error.ruling
        return found
