"""A regression: who an edit makes worse off, how, and by what rule."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from kvgate.policies.contract.model import OTHER_TENANTS


class Harm(StrEnum):
    """The ways in which callers can be worse off, the gravest first."""

    LOCKED_OUT = "locked_out"
    REJECTED = "rejected"
    REFUSED = "refused"
    BROKEN_SESSIONS = "broken_sessions"
    REFUSED_SESSIONS = "refused_sessions"
    CUT = "cut"
    LATE = "late"
    SLOWER_TTFT = "slower_ttft"
    SLOWER_TPOT = "slower_tpot"


_COUNTED = {
    Harm.REJECTED: "requests are now rejected",
    Harm.REFUSED: "requests are now refused",
    Harm.BROKEN_SESSIONS: "sessions now break midway",
    Harm.REFUSED_SESSIONS: "sessions now end at their first turn",
    Harm.CUT: "requests now lose more of their prompt or reply",
    Harm.LATE: "requests now miss the old budget",
}
_LATENCIES = {Harm.SLOWER_TTFT: "TTFT", Harm.SLOWER_TPOT: "TPOT"}


@dataclass(frozen=True, slots=True)
class Regression:
    """One harm to a tenant, a class, a tenant within a class, or any caller."""

    harm: Harm
    tenant: str | None = None
    traffic_class: str | None = None  # under the old contract
    rule: str | None = None  # the commonest; None for a limit of kvgate or of the model
    reason: str | None = None
    lost: str | None = None  # of a lockout: what can no longer be used, such as `class bulk`; None for everything
    worse: int | None = None  # requests or sessions
    better: int | None = None  # those that went the other way
    out_of: int | None = None
    old_p95_ms: float | None = None
    new_p95_ms: float | None = None

    def who(self, named: Callable[[str], str] = str) -> str:
        """`named` marks up text that came from a user."""
        in_class = self.traffic_class and f"class {named(self.traffic_class)}"
        if self.tenant is None:
            return in_class or "callers"
        tenant = "unlisted tenants" if self.tenant == OTHER_TENANTS else f"tenant {named(self.tenant)}"
        return f"{tenant} in {in_class}" if in_class else tenant

    def how(self, named: Callable[[str], str] = str) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        if self.harm is Harm.LOCKED_OUT:
            count = f", with {self.worse:,} requests in this traffic" if self.worse else ""
            return f"can no longer use {named(self.lost)}{reason}" if self.lost else f"locked out{reason}{count}"
        if self.harm in _LATENCIES:
            return f"p95 {_LATENCIES[self.harm]} rises from {self.old_p95_ms:,.0f} to {self.new_p95_ms:,.0f} ms"
        offset = f", and {self.better:,} no longer do" if self.better else ""
        if self.harm in (Harm.REJECTED, Harm.REFUSED):
            offset = offset.replace(" do", " are")
        return f"{self.worse:,} of {self.out_of:,} {_COUNTED[self.harm]}{reason}{offset}"
