"""Short ways to write quotas and to spend them."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvgate.gateway.cluster.client import RedisClient
from kvgate.gateway.cluster.quotas import SharedQuotaStore
from kvgate.gateway.limits import Limits
from kvgate.gateway.quotas.local import LocalQuotaStore
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.request import Caller
from kvgate.policies.spend import Charge
from support.gate import PATIENCE_S

NOON = 1_728_043_200.0  # 2024-10-04
MIDNIGHT = NOON + 43_200
TEXT = """
service: api
traffic_classes: {chat: {max_prompt_tokens: 50, max_output_tokens: 50}}
tenants: {acme: {quotas: {QUOTAS}}, "*": {quotas: {QUOTAS}}}
"""


def contract(quotas):
    prices = "backends: {main: {price: {input_per_million: 1, output_per_million: 1}}}" * ("cost_" in quotas)
    return parse_contract(TEXT.replace("QUOTAS", quotas) + prices)


def caller(of, name="acme"):
    return Caller(name, of.tenants.get(name, of.tenants["*"]).terms)


DAILY = contract("tokens_per_day: 1000")


@dataclass
class Clock:
    now_s: float = NOON

    def __call__(self):
        return self.now_s


def charge(store, tokens, cost=None):
    return None if tokens is None else Charge(tokens, cost=cost, day=store.today())


async def spend(store, tokens, name="acme"):
    await store.settle(await store.reserve(caller(DAILY, name), tokens), charge(store, tokens))


async def pay(store, of, cost, name="acme"):
    await store.settle(await store.reserve(caller(of, name), 1, cost=cost), charge(store, 1, cost))


async def left_today(store):
    return (await store.usage())["acme"]["tokens_per_day"]["remaining"]


async def left_for(store, name):
    """By the headers of a request that is then refused."""
    reservation = await store.reserve(caller(DAILY, name), 1)
    await store.settle(reservation, None)
    return int(reservation.headers["x-ratelimit-remaining-tokens"]) + 1


@asynccontextmanager
async def embedded_store(folder, of, clock, **limits):
    store = LocalQuotaStore(folder, "api", clock, *[Limits(**limits)] if limits else [])
    await store.open(of)
    yield store
    await store.close()


@asynccontextmanager
async def shared_store(url, of=DAILY, clock=None, service="api", **limits):
    """One gateway's store, with its `redis` client and the `task` that runs it."""
    clock = clock or Clock()
    redis = RedisClient(url, service, Limits(**{"store_timeout_s": PATIENCE_S, "lease_s": 0.5, **limits}), clock)
    store = SharedQuotaStore(redis, clock)
    await redis.open()
    await store.open(of)
    store.redis, store.task = redis, asyncio.create_task(redis.run())
    try:
        yield store
    finally:
        store.task.cancel()
        await asyncio.wait([store.task])
        await redis.close()
