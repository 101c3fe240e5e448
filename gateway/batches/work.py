"""One unfinished job on this gateway: what it runs with, and what holds it up."""

import asyncio
from dataclasses import dataclass, field

from kvgate.gateway.batches.errors import BatchError
from kvgate.gateway.batches.lane import Lane
from kvgate.gateway.batches.objects import Batch
from kvgate.gateway.batches.storage.folder import Folder
from kvgate.gateway.batches.storage.room import Holder
from kvgate.gateway.batches.window import Window
from kvgate.gateway.config.policy import Policy
from kvgate.gateway.service import Gateway
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import Caller


@dataclass(slots=True)
class Work:
    gateway: Gateway
    folder: Folder
    lane: Lane
    window: Window
    batch: Batch  # as the last tick found it
    is_over: bool = False  # cancelled or expired
    has_turn: bool = False  # among its tenant's jobs
    no_room: str | None = None  # the limit that its results have reached
    fault: str | None = None  # of the disk
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # set on every tick too

    @property
    def tick_s(self) -> float:
        return self.gateway.limits.batch_tick_s

    @property
    def held_by(self) -> str | None:
        if self.caller is None:
            return Reason.UNKNOWN_TENANT
        return self.fault or self.no_room or (None if self.has_turn else "earlier_jobs")

    @property
    def caller(self) -> Caller | None:
        """The tenant on today's terms, or None if the contract no longer knows it."""
        policy, tenant = self.gateway.policy, self.batch.tenant
        if listed := policy.contract.tenants.get(tenant):
            return Caller(tenant, listed.terms)
        try:
            return policy.identity.identify(api_key=None, tenant_id=tenant, plan=self.batch.plan)
        except RefusedError:
            return None

    @property
    def may_start_lines(self) -> bool:
        return self.gateway.loading_over.is_set() and not self.gateway.draining and self.caller is not None

    def require_caller(self) -> Caller:
        if (caller := self.caller) is None:
            raise RefusedError(Reason.UNKNOWN_TENANT, "The batch's tenant has left the contract.", rule="tenants")
        return caller

    async def pause(self, error: BatchError) -> None:
        self.fault = error.code
        await asyncio.sleep(self.tick_s)
        self.fault = None


def holder_of(policy: Policy, tenant: str) -> Holder:
    return Holder(tenant, tenant in policy.contract.tenants)
