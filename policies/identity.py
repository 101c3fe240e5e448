"""Authentication: which tenant is calling, and on which terms."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from math import inf

from kvgate.policies.contract.model import ANONYMOUS, OTHER_TENANTS, Contract, KeySource, Terms
from kvgate.policies.decisions import Reason, RefusedError, quoted
from kvgate.policies.request import Caller

MAX_TENANT_ID_CHARS = 128
_NO_TERMS = Terms()


class Identity:
    """A lookup from an API key or a tenant id to the caller."""

    def __init__(
        self, contract: Contract, key_owners: Mapping[str, str], sources: Mapping[str, KeySource] | None = None
    ) -> None:
        """Both are by an API key's SHA-256 digest, in lower-case hex. `key_owners` gives its tenant's name."""
        self._contract = contract
        self._listed = {
            name: Caller(name, tenant.terms) for name, tenant in contract.tenants.items() if name != OTHER_TENANTS
        }
        self._key_owners = {digest: self._listed[name] for digest, name in key_owners.items()}
        self._expiries = {digest: key.expires for digest, key in (sources or {}).items() if key.expires}
        for digest, key in (sources or {}).items():
            self._key_owners[digest] = replace(self._key_owners[digest], key=key.name)

    def identify(self, *, api_key: str | None, tenant_id: str | None, plan: str | None, now_s: float = inf) -> Caller:
        """Raises RefusedError. Each kind of identity ignores the other kinds' arguments.

        Under `identity: jwt`, `tenant_id` and `plan` must be the claims of a token that has been verified.
        """
        if self._contract.identity == "keys":
            return self._by_key(api_key, now_s)
        if self._contract.jwt:
            return self._by_claims(tenant_id or ANONYMOUS, plan, self._contract.jwt.plan_claim)
        return self._by_header((tenant_id or "").strip(" \t"), plan)

    def _by_key(self, api_key: str | None, now_s: float) -> Caller:
        if not api_key:
            fact = "This service identifies tenants by API key, and the request has none"
            raise RefusedError(Reason.INVALID_API_KEY, f"{fact}. Send `Authorization: Bearer <key>`.", rule="identity")
        # Only digests are compared, so the time that the lookup takes tells nothing about a key.
        digest = sha256(api_key.encode(errors="surrogatepass")).hexdigest()
        if (caller := self._key_owners.get(digest)) is None:
            message = "The API key belongs to no tenant. Check the key, or ask the operator for one."
            raise RefusedError(Reason.INVALID_API_KEY, message, rule="tenants")
        if (expires := self._expiries.get(digest)) and now_s >= expires.timestamp():
            message = f"The API key expired at {expires:%Y-%m-%d %H:%M} UTC. Ask the operator for a new one."
            raise RefusedError(Reason.INVALID_API_KEY, message, rule=f"tenants.{caller.tenant}.api_keys")
        return caller

    def _by_claims(self, name: str, plan: str | None, plan_claim: str | None) -> Caller:
        contract = self._contract
        if name in self._listed:
            return self._listed[name]
        if problem := _misspelling(name):
            message = f"The token's tenant id {problem}. Ask the operator."
            raise RefusedError(Reason.INVALID_API_KEY, message, rule="jwt.tenant_claim")
        if plan and plan_claim:
            if plan in contract.plans:
                return Caller(name, contract.plans[plan], plan=plan)
            message = f"The token names the plan {quoted(plan)}, which is not listed under `plans`. Ask the operator."
            raise RefusedError(Reason.UNKNOWN_TENANT, message, rule="plans")
        if OTHER_TENANTS in contract.tenants:
            return Caller(name, contract.tenants[OTHER_TENANTS].terms)
        if not (contract.tenants or plan_claim):  # where plans set the quotas, having none must not lift them
            return Caller(name, _NO_TERMS)
        and_no_plan = f", and its token has no claim `{plan_claim}`" if plan_claim else ""
        message = f"Tenant {quoted(name)} is not listed under `tenants`{and_no_plan}. Ask the operator for access."
        raise RefusedError(Reason.UNKNOWN_TENANT, message, rule="tenants")

    def _by_header(self, tenant_id: str, plan: str | None) -> Caller:
        if not tenant_id and self._contract.guards.reject_without_tenant_id:
            rule, advice = "guards.reject_without_tenant_id", "Send the `X-Tenant-Id` header or the `tenant_id` field"
            message = f"The request names no tenant, and {rule} is set. {advice}."
            raise RefusedError(Reason.MISSING_TENANT, message, rule=rule, param="tenant_id")
        name = tenant_id or ANONYMOUS
        if name in self._listed:
            return self._listed[name]
        if problem := _misspelling(name):
            message = f"The tenant id {problem}. Send another id."
            raise RefusedError(Reason.INVALID_REQUEST, message, rule="identity", param="tenant_id")
        if plan:
            return Caller(name, self._plan(plan), plan=plan)
        if OTHER_TENANTS in self._contract.tenants:
            return Caller(name, self._contract.tenants[OTHER_TENANTS].terms)
        if not self._contract.tenants:
            return Caller(name, _NO_TERMS)
        who = f"Tenant {quoted(name)}" if tenant_id else f"A request with no tenant id belongs to {ANONYMOUS!r}, which"
        advice = "Send a listed id as `X-Tenant-Id`, or ask the operator to add one"
        message = f"{who} is not listed under `tenants`. {advice}."
        raise RefusedError(Reason.UNKNOWN_TENANT, message, rule="tenants", param="tenant_id")

    def _plan(self, plan: str) -> Terms:
        if plan not in self._contract.plans:
            fact = f"`X-Tenant-Plan` names {quoted(plan)}, which is not listed under `plans`"
            message = f"{fact}. Send a listed plan, or leave the header out."
            raise RefusedError(Reason.INVALID_REQUEST, message, rule="plans")
        return self._contract.plans[plan]


def _misspelling(tenant_id: str) -> str | None:
    if len(tenant_id) > MAX_TENANT_ID_CHARS:
        return f"has {len(tenant_id)} characters, and the limit is {MAX_TENANT_ID_CHARS}"
    if not tenant_id.isprintable():
        return f"{quoted(tenant_id)} holds a control or invisible character"
    if tenant_id == OTHER_TENANTS:
        return f"{OTHER_TENANTS!r} stands for every unlisted tenant and cannot name one"
    return None
