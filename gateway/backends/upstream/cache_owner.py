"""Tenant isolation in the prefix cache of a server that takes no salt.

Such a server matches a prompt against all that it holds. llama.cpp's slots do not divide that, since it moves prompts
between them through host memory, and it keeps even a prompt that asked for no reuse. So its cache serves one scope, for
as long as no other's prompt can be in it, and then none.
"""

from typing import Literal

from kvgate.policies.contract.model import ANONYMOUS, OTHER_TENANTS, Contract

# Which caches a request may take for its own: whatever they hold, or only one that has never held anything.
Claim = Literal["any", "unused", "none"]


def claim_of(contract: Contract, backend: str, tenant: str, *, is_salted: bool) -> Claim:
    """What a server was sent before this gateway started, or by another, only the contract can tell."""
    upstream = contract.backends[backend].upstream
    assert upstream is not None
    if not is_salted and (upstream.prefix_sharing == "all" or _is_alone(contract, tenant)):
        return "any"
    others = [spec.upstream for name, spec in contract.backends.items() if spec.upstream and name != backend]
    has_other_senders = contract.redis_url or any(url in upstream.urls for other in others for url in other.urls)
    return "none" if has_other_senders else "unused"


def _is_alone(contract: Contract, tenant: str) -> bool:
    listed = contract.tenants.keys()
    if contract.identity != "keys" and contract.plans:  # a plan lets unlisted tenants in
        return False
    return listed == {tenant} or (tenant == ANONYMOUS and listed <= {ANONYMOUS, OTHER_TENANTS})


class CacheOwner:
    """The one cache scope that may reuse a replica's prompts, until another's may be among them."""

    def __init__(self, *, is_unused: bool = False) -> None:
        self.is_mixed = False  # the cache may hold the prompts of several scopes
        self._is_unused = is_unused
        self._scope: bytes | None = None

    def note(self, scope: bytes | None, claim: Claim) -> None:
        """A prompt is about to be sent."""
        if self._scope is None and (claim == "any" or (claim == "unused" and self._is_unused)):
            self._scope = scope
        self.is_mixed |= scope is None or scope != self._scope or claim == "none"
