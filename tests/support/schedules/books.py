"""What must hold between any two turns of the loop, and of every request once it has ended."""

from collections import Counter
from contextvars import ContextVar

from kvgate.gateway.dispatcher import TICK_S
from kvgate.policies.admission.constraints import owners_of
from kvgate.policies.admission.request import RequestState
from kvgate.policies.quotas import utc_day
from support.schedules.callers import LONGEST_SEND_S, Line
from support.schedules.contracts import TENANTS

_GRAIN_S = 1e-6
_ENGINE_SIZES = ("exceeds_model_context", "exceeds_kv_capacity")
_NOT_FOR_LOAD = (
    *("missing_tenant", "invalid_api_key", "unknown_tenant", "unknown_class", "class_not_allowed"),
    *("invalid_request", "backend_unavailable", "shutting_down"),
)

current_caller = ContextVar("current_caller")


class QuotaBook:
    """A second account of quotas, kept from the calls that requests make to the store."""

    def __init__(self, world):
        self.held = {}  # leases, and their callers
        self.charged = Counter()  # by tenant and day
        self._world, self._store = world, world.gateway.quotas
        self._reserving = 0
        self._reserve, self._waive, self._settle = self._store.reserve, self._store.waive, self._store.settle
        self._store.reserve, self._store.waive, self._store.settle = self.reserve, self.waive, self.settle

    async def reserve(self, caller, tokens, in_lane=False, cost=0):
        self._reserving += 1
        try:
            reservation = await self._reserve(caller, tokens, in_lane, cost)
        finally:
            self._reserving -= 1
        self.held[reservation.lease] = current_caller.get()
        if not (self._world.wire or in_lane) and (limit := caller.terms.quotas.max_concurrent_requests):
            assert self._totals(caller.tenant)[0] <= limit, f"{caller.tenant} runs more requests than it may"
        return reservation

    def waive(self, caller):
        reservation = self._waive(caller)
        self.held[reservation.lease] = current_caller.get()
        return reservation

    async def settle(self, reservation, charge):
        lease, used_tokens = reservation.lease, charge.tokens if charge else None
        assert lease in self.held, "a lease was settled twice"
        caller = self.held.pop(lease)
        caller.charges.append((used_tokens, lease.tokens))
        if charge and lease.cost and not caller.records[0].would:
            assert (charge.cost or 0) <= lease.cost, "it cost more than it reserved"
        if lease.caller.terms.quotas.need_storage:
            self.charged[lease.caller.tenant, utc_day(self._world.unix_s())] += used_tokens or 0
        await self._settle(reservation, charge)

    def check(self, at_rest):
        wire = self._world.wire
        if wire is None:
            for tenant, account in self._store._limiter._accounts.items():
                assert (account.running, account.reserved_tokens) == self._totals(tenant), f"{tenant}'s leases are off"
                held = sum(lease.cost for lease in self.held if lease.caller.tenant == tenant)
                assert account.reserved_cost == held, f"{tenant}'s reserved money is off"
                today = self.charged[tenant, utc_day(account.seen_s)]
                assert account.tokens_today == today or not account.restored, f"{tenant}'s day is off"
        elif at_rest and wire.has_news and self.is_in_step:
            wire.has_news = False
            self._check_redis(wire)

    @property
    def is_in_step(self):
        """Redis has heard all that the gateway has to tell it."""
        wire, redis = self._world.wire, self._world.gateway.cluster.redis
        return redis.up and not (
            self._reserving or wire.trips or wire.has_forgotten_us or redis._calls or redis._in_doubt
        )

    def _check_redis(self, wire):
        if wire.fault:
            return
        self._world.seen["Redis audits"] += 1
        for tenant, (running, reserved, today, seen_s) in wire.accounts(TENANTS).items():
            assert (running, reserved) == self._totals(tenant, only_limited=True), f"{tenant}'s leases in Redis are off"
            # What ends just before midnight may reach Redis just after it.
            most = sum(tokens for (name, _), tokens in self.charged.items() if name == tenant)
            least = self.charged[tenant, utc_day(seen_s or self._world.unix_s())]
            least *= not self._world.has_seen_midnight or utc_day(seen_s) == utc_day(self._world.unix_s())
            assert least <= today <= most, f"{tenant}'s day in Redis is off: {today:g}, and it used {least} to {most}"

    def _totals(self, tenant, only_limited=False):
        running = reserved = 0
        for lease in self.held:
            if lease.is_waived:
                continue
            if lease.caller.tenant == tenant and (not only_limited or _is_limited(lease.caller.terms.quotas)):
                running, reserved = running + (not lease.in_lane), reserved + lease.tokens
        return running, reserved


def _is_limited(quotas):
    rates = quotas.requests_per_minute, quotas.tokens_per_minute, quotas.tokens_per_day, quotas.cost_per_month
    return any(rates) or quotas.max_concurrent_requests


def check_admission(dispatcher):
    """Each live request is in one place, the tallies are their sums, and an engine has the jobs counted for it."""
    controller, placed = dispatcher._controller, []
    for name, queue in controller.queues.items():
        waiting, pool = queue.waiting, queue.pool
        if len(waiting):
            contenders = [*waiting.ready, *filter(None, [waiting.promoted])]
            waiters = [
                *contenders,
                *waiting.batch_lane,
                *waiting.paused,
                *(admission for line in waiting.parked.values() for admission in line),
            ]
            assert (len(waiting), waiting.contenders) == (len(waiters), len(contenders)), (
                f"{name}'s queue is miscounted"
            )
            assert all(each.state is RequestState.WAITING for each in waiters), "a waiter is in another state"
            assert not any(each.classified.is_observed for each in waiters), "an observed request waits"
            assert waiting.review_at_s.keys() <= {*waiters}, "a request that has left is due for review"
            placed += waiters
        blocks, running = {}, 0
        for replica in pool.replicas.values():
            load, backend = replica.load, dispatcher._attached[name][replica.name].backend
            if hasattr(backend, "jobs"):
                expected = backend.jobs if replica.up else set()
                assert {*load.running, *load.in_lane} == expected, f"{name}'s load and its engine disagree"
            if load.running or load.in_lane:
                for admission in load.requests():
                    assert admission.state is RequestState.RUNNING, "a running request is in another state"
                    placed.append(admission)
                    if not admission.in_batch_lane:
                        running, worst = running + 1, pool.worst_blocks(admission)
                        for owner in owners_of(admission.classified):
                            blocks[owner] = blocks.get(owner, 0) + worst
        assert (pool.running, dict(pool.blocks_by_owner)) == (running, blocks), f"{name}'s blocks are miscounted"
    live = sorted(controller._live)
    assert sorted([admission.id for admission in placed]) == live, "a request is lost, or is in two places"
    owned = [key for key, (admission, _) in dispatcher._open.items() if admission.parent is None]
    assert sorted(owned) == live, "admission and the dispatcher disagree on who is here"


def check_sessions(dispatcher):
    """Only a live request is a session's turn, and room is held only for a session that is in one or remembered."""
    controller = dispatcher._controller
    table = controller._sessions
    assert all(turn.id in controller._live for _, turn in table._in_turn.values()), "a turn outlived its request"
    known = [*(session for session, _ in table._in_turn.values()), *table._opened.values(), *table._continued.values()]
    held = Counter(session.of_class for session in known if session.chance)
    for queue in controller.queues.values():
        for of_class in queue.sessions.by_class.values():
            by_tenant = sum(tally.members for tally in of_class.by_tenant.values())
            assert of_class.live.members == by_tenant == held[of_class], "sessions are miscounted"


def check_ending(caller):
    """Its reply, its one record and its charge tell the same story."""
    label = caller.label
    assert len(caller.records) == 1, f"{label} has {len(caller.records)} records"
    [record], [(used, reserved)] = caller.records, caller.charges or [(None, 0)]
    admission = record.admission
    assert caller.status != 500, f"{label} got a 500: {caller.content}"
    has_left = caller.gone.is_set() or record.finish_reason == "cancelled"
    assert caller.is_answered or has_left, f"{label} was dropped without a word"
    assert bool(caller.charges) or admission is None, f"{label} ran and was never settled"
    assert record.would or (used or 0) <= reserved, f"{label} was charged {used} tokens, and reserved {reserved}"
    if record.finish_reason is None:
        assert used is None, f"{label} was refused, and charged"
    was_withdrawn = record.finish_reason is None and record.params.batch
    if admission and admission.usage.generated_tokens and not was_withdrawn:
        assert used > admission.usage.generated_tokens, f"{label} was not charged for its prompt and its reply"
    if not caller.is_answered:
        return
    assert record.status == caller.status, f"{label} got {caller.status}, and its record says {record.status}"
    last = caller.events()[-1]
    caller.check_choices(is_whole="error" not in last)
    if "error" in last:
        assert record.finish_reason not in ("stop", "length"), f"{label} failed, and its record says that it did not"
        assert last["error"]["reason"] == record.rulings[-1].reason, f"{label}'s record has another reason"
        assert caller.status not in (429, 503) or "retry-after" in caller.headers, f"{label} has no Retry-After"
    else:
        assert record.finish_reason in ("stop", "length"), f"{label} was served, and is {record.finish_reason}"
        assert used == last["usage"]["total_tokens"], f"{label} was charged {used} for {last['usage']}"
        assert admission.usage.generated_tokens == last["usage"]["completion_tokens"], (
            f"{label}'s record has other tokens"
        )


def check_observed(caller, contract):
    """Only an outage or an engine's own size may change an observed request. `contract` is None if it was reloaded."""
    [record], label, body = caller.records, caller.label, caller.body
    if record.classified:
        is_observed = record.classified.traffic_class.mode == "observe"
    elif is_observed := contract is not None:
        classes = contract.traffic_classes
        is_observed = all(
            each.mode == "observe" for name, each in classes.items() if body.get("task_type", name) == name
        )
    if not is_observed or isinstance(caller, Line):
        assert not record.would, f"{label} was observed, and should have been enforced"
        return
    for ruling in record.rulings:
        is_by_engine = ruling.reason in _ENGINE_SIZES and "backends." in ruling.rule
        allowed = {
            "accept": True,
            "reduce": is_by_engine,
            "route": ruling.reason == "backend_unavailable",
            "refuse": ruling.reason in _NOT_FOR_LOAD or (is_by_engine and "lower max_tokens" not in ruling.message),
        }
        assert allowed.get(ruling.decision), f"{label} is observed, and got: {ruling.message}"
    if not (admission := record.admission):
        return
    assert record.would, f"{label} is observed, and has no `would`"
    assert record.finish_reason != "deadline", f"{label} is observed, and was cut at its deadline"
    assert admission.candidate.prompt_tokens == record.prompt_tokens, f"{label} is observed, and its prompt was cut"
    assert not [name for name in caller.headers if name.startswith("x-ratelimit")], f"{label} was told to slow down"
    if record.finish_reason == "length" and "reduce" not in caller.headers.get("x-kvgate-decision", "reduce"):
        longest = max(each.usage.generated_tokens for each in admission.sequences)
        assert longest == body.get("max_tokens", longest), f"{label} is observed, and its reply was cut"


def check_timing(caller):
    """It ends when its caller leaves, and gets no token more than a tick past its deadline."""
    [record] = caller.records
    assert record.ended_s <= caller.left_s + LONGEST_SEND_S + _GRAIN_S, f"{caller.label} outlived its caller"
    if (admission := record.admission) and admission.usage.last_token_s:
        assert admission.usage.last_token_s <= admission.deadline_s + TICK_S + _GRAIN_S, (
            f"{caller.label} ran past its deadline"
        )
