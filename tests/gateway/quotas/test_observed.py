"""Quotas under `mode: observe`, in both stores and in the bare rate limiter that the simulator uses."""

from dataclasses import replace

import pytest

from kvgate.gateway.quotas.store import ask_quotas
from kvgate.policies.contract.model import Mode
from kvgate.policies.decisions import Decision, Reason
from kvgate.policies.quotas import RateLimiter
from kvgate.policies.request import BackendCandidate, ClassifiedRequest, TokenizedPrompt
from support.quotas import DAILY, NOON, Clock, caller, charge, contract, left_today, shared_store, spend

pytestmark = pytest.mark.anyio


def observed(of, max_tokens=50, **candidate):
    chat = replace(of.traffic_classes["chat"], mode=Mode.OBSERVE)
    primary = BackendCandidate("main", TokenizedPrompt(range(50)), max_tokens, **candidate)
    return ClassifiedRequest(caller(of), chat, chat.priority, None, primary)


async def serve(store, request):
    """Returns what enforcing would have ruled."""
    granted, after = await ask_quotas(store.reserve, request, {})
    assert after.primary == request.primary
    await store.settle(granted or store.waive(request.caller), charge(store, request.primary.most_tokens))
    return after.would


async def test_at_twice_its_rate_half_would_be_refused_all_are_charged_and_no_debt_is_left(opened):
    limited, clock, limiter = contract("tokens_per_minute: 600, tokens_per_day: 100000"), Clock(), RateLimiter()
    refused = []
    async with opened(limited, clock) as store:
        for _ in range(100):
            clock.now_s += 5
            would = await serve(store, observed(limited))
            lease, simulated = limiter.admit(observed(limited), {}, clock.now_s)
            limiter.settle(lease, 100, clock.now_s)
            assert simulated.would == would
            refused.append([ruling.reason for ruling in would] == [Reason.QUOTA_EXCEEDED])
        assert sum(refused[20:]) == 40
        assert await left_today(store) == 90_000
        clock.now_s += 60
        await store.reserve(caller(limited), 600)


async def test_a_ceiling_that_the_day_would_lower_is_kept_and_the_cut_is_noted(opened):
    async with opened() as store:
        await spend(store, 900)
        (ruling,) = await serve(store, observed(DAILY, 500, shortest_reply=1))
        assert (ruling.decision, str(ruling.reduction)) == (Decision.REDUCE, "max_tokens=500->50")
        (ruling,) = await serve(store, observed(DAILY, 500, shortest_reply=1))
        assert (ruling.decision, ruling.rule) == (Decision.REFUSE, "tenants.acme.quotas.tokens_per_day")


async def test_an_outage_that_would_refuse_is_only_noted():
    strict = replace(DAILY, on_outage="refuse")
    async with shared_store("unix:///nonexistent/redis.sock", strict, Clock(NOON)) as store:
        (ruling,) = await serve(store, observed(strict))
    assert (ruling.decision, ruling.rule) == (Decision.REFUSE, "state.on_outage")
