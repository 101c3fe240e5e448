"""The real dispatcher and engine core on a virtual clock, with a host tier and a real Redis."""

from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from kvgate.costs.tiers import FetchCosts, TierCosts
from kvgate.engine.scheduling.tiers.interface import Tiers
from kvgate.engine.tiers import store
from kvgate.gateway.charge import charge
from kvgate.lab.simulator import Hardware, Simulation
from kvgate.lab.simulator.backend import VirtualBackend
from kvgate.lab.traffic.arrival import Prefix
from kvgate.policies.admission import tier_mirror
from kvgate.policies.admission.tier_mirror import SharedTierMirror, TierMirror
from kvgate.policies.attainment import ttft_s
from kvgate.policies.decisions import Reason
from support.gate import PATIENCE_S, until
from support.programs import redis_server
from support.virtual import COSTS, contract_of, hardware, request, traffic_class

TOKENS, CACHED = 2001, 2000  # which take over 4 s to compute
LIFETIME_S = 600
CLASSES = {"tight": traffic_class(p95_ttft_ms=2000), "any": traffic_class()}


@dataclass
class TimedMemory:
    """Copies take virtual time, as they do on a CPU, and move nothing."""

    backend: VirtualBackend
    slots: int
    block_s: float
    block_bytes = 8

    def round_trip_s(self, blocks):
        return blocks * self.block_s

    def save(self, sources, targets):
        self.backend._engine_now_s += self.round_trip_s(len(sources)) / 2

    restore = save

    def beside_plan(self):
        return nullcontext()

    def join(self):
        pass

    def lend(self, slots):
        return lambda: [memoryview(bytearray(self.block_bytes)) for _ in slots]


class PromptStore(store.RedisStore):
    """Each transfer ends before virtual time moves on."""

    def fetch(self, keys, slots):
        return wait([super().fetch(keys, slots)]).done.pop()

    def send(self, keys, slots):
        return wait([super().send(keys, slots)]).done.pop()

    def renew(self, keys):
        return wait([super().renew(keys)]).done.pop()


class Gateway:
    def __init__(self, replicas):
        machine = hardware(blocks=200)
        self.simulation = Simulation(contract_of(CLASSES), {"default": Hardware(COSTS, machine.capacity, replicas)})

    def long(self, document, name, after_s=0.0):
        return request(self.simulation.clock() + after_s, name, TOKENS, 2, prefix=Prefix((document,), TOKENS))

    def read(self, *documents):
        """Each evicts most of the one before from the pool."""
        return [self.simulation.run([self.long(document, "any")])[0] for document in documents]

    def ask_while_busy(self, document, replies=1):
        others = [request(self.simulation.clock(), "any", 10, 300)] * replies
        return self.simulation.run([*others, self.long(document, "tight", after_s=0.5)])[-1]

    def restart(self):
        """Only the shared tier keeps anything."""
        self.simulation.backends["default"].crash()
        self.simulation.backends["default"].start()


@pytest.fixture
def start(monkeypatch):
    stores = []

    def start(slots=1000, block_s=0.001, url=None, replicas=1):
        def tiers(backend):
            memory = TimedMemory(backend, slots, block_s)
            if url:
                stores.append(PromptStore(url, LIFETIME_S, "virtual", memory))
            return Tiers(memory, store=stores[-1] if url else None)

        monkeypatch.setattr(VirtualBackend, "tiers", property(tiers), raising=False)
        return Gateway(replicas)

    start.stores = stores
    yield start
    for each in stores:
        each.close()


@pytest.fixture
def redis(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RETRY_S", 0.02)
    monkeypatch.setattr(store, "TIMEOUT_S", PATIENCE_S)
    with redis_server(tmp_path) as server:
        yield server


def is_forecast_cold(outcome):
    return outcome.admission.started_s is None and outcome.refusal.reason is Reason.BUDGET_UNREACHABLE


def test_a_prompt_in_the_host_tier_is_admitted_on_a_busy_engine_and_forecast_near_its_ttft(start):
    gateway = start()
    gateway.read(1, 2, 3)
    outcome = gateway.ask_while_busy(1)
    assert outcome.kept_promise
    assert outcome.admission.usage.cached_tokens == outcome.admission.estimate.cached_tokens == CACHED
    assert outcome.admission.rulings[0].forecast.ttft_ms == pytest.approx(1000 * ttft_s(outcome.admission), rel=0.35)
    assert is_forecast_cold(gateway.ask_while_busy(4))


@pytest.mark.parametrize("settings", [{"slots": 130}, {"block_s": 0.02}], ids=["dropped", "too slow"])
def test_a_host_tier_that_cannot_bring_it_back_in_time_does_not_get_it_admitted(start, settings):
    gateway = start(**settings)
    gateway.read(1, 2, 3, 4)
    assert is_forecast_cold(gateway.ask_while_busy(1))


def test_the_balancer_finds_the_replica_whose_host_tier_has_the_prompt(start):
    gateway = start(replicas=2)
    homes = {}
    for pair in (1, 2), (3, 4), (5, 6):
        outcomes = gateway.simulation.run([gateway.long(document, "any") for document in pair])
        homes |= {document: outcome.admission.replica for document, outcome in zip(pair, outcomes, strict=True)}
    assert homes[1] != homes[2]
    for document in (2, 1):
        [outcome] = gateway.read(document)
        assert (outcome.admission.replica, outcome.admission.usage.cached_tokens) == (homes[document], CACHED)


def test_a_batch_request_that_will_be_restored_is_counted_for_all_the_blocks_that_it_takes(start):
    gateway = start()
    gateway.read(1, 2, 3)
    simulation = gateway.simulation
    line = simulation.add(request(simulation.clock(), "any", TOKENS, 2, prefix=Prefix((1,), TOKENS), batch=True))
    simulation.clock.run(simulation.clock())
    [replica] = simulation.dispatcher._controller.queues["default"].pool.members
    assert (line.admission.estimate.cached_tokens, replica.load.lane_blocks) == (CACHED, 126)


def test_what_a_replica_wrote_to_redis_is_forecast_warm_until_its_lifetime_ends(start, redis):
    gateway = start(url=redis.url)
    gateway.read(1, 2)
    gateway.restart()
    outcome = gateway.ask_while_busy(1)
    assert (outcome.kept_promise, outcome.admission.usage.cached_tokens) == (True, CACHED)
    gateway.simulation.clock.run(gateway.simulation.clock() + LIFETIME_S)
    assert is_forecast_cold(gateway.ask_while_busy(2))


def test_another_gateways_prompt_is_forecast_cold_until_it_has_been_read_once(start, redis):
    start(url=redis.url).read(1)
    gateway = start(url=redis.url)
    assert is_forecast_cold(gateway.ask_while_busy(1))
    assert gateway.read(1)[0].admission.usage.cached_tokens == CACHED
    gateway.restart()
    assert gateway.ask_while_busy(1).kept_promise


def test_one_miss_is_charged_as_computed_and_corrects_the_belief_in_all_older_blocks(start, redis):
    gateway = start(url=redis.url)
    gateway.read(1, 2)
    redis.client.flushall()
    gateway.read(3)
    gateway.restart()
    wrong = gateway.ask_while_busy(2)
    assert (wrong.admission.estimate.cached_tokens, wrong.admission.usage.cached_tokens) == (CACHED, 0)
    assert charge(wrong.admission, wrong.refusal) == TOKENS + 2
    assert is_forecast_cold(gateway.ask_while_busy(1))
    assert gateway.ask_while_busy(3).kept_promise


@pytest.mark.parametrize("is_down_at_start", [False, True])
def test_nothing_is_expected_of_a_redis_that_is_down_or_has_come_back(start, redis, is_down_at_start):
    gateway = start(url=redis.url)
    gateway.read(1, 2)
    if is_down_at_start:
        redis.kill()
        gateway.restart()
        until(lambda: start.stores[-1].fetch_costs is None)
    else:
        gateway.restart()
        redis.kill()
    gateway.read(3)
    assert is_forecast_cold(gateway.ask_while_busy(1))
    redis.start()
    until(lambda: start.stores[-1].fetch_costs)
    assert is_forecast_cold(gateway.ask_while_busy(2))


def keys_of(count):
    return [b"%d" % index for index in range(count)]


@pytest.mark.parametrize(("fetch", "restored"), [(FetchCosts(0.01, 0.001), 100), (FetchCosts(0.01, 0.1), 0), (None, 0)])
def test_the_shared_tier_counts_only_if_the_engine_would_wait_for_it(fetch, restored):
    shared = SharedTierMirror(LIFETIME_S)
    shared.apply(dict.fromkeys(keys_of(100), True), 0.0)
    mirror = TierMirror(1000, 16, TierCosts(0.0, fetch), shared)
    expected_s = fetch.of(100) if restored else 0.0
    assert mirror.restore(keys_of(120), 0, 120, COSTS, beside_steps=False) == (restored, expected_s)


@pytest.mark.parametrize("hole", [0, 1, 333, 960])
def test_a_hole_in_the_host_tier_ends_the_hit(hole):
    mirror, keys = TierMirror(1000, 16, TierCosts(0.0), None), keys_of(1000)
    mirror.host_keys.update(keys[:hole], keys[hole + 32 :])
    assert mirror.restore(keys, 0, 1000, COSTS, beside_steps=False)[0] == hole


def test_a_miss_that_may_have_crossed_a_write_casts_no_doubt_on_other_blocks():
    shared = SharedTierMirror(LIFETIME_S)
    shared.apply({b"old": True}, 0.0)
    shared.apply({b"new": True}, 50.0)
    shared.apply({b"new": False}, 50.1)
    assert (b"old" in shared, b"new" in shared) == (True, False)


def test_the_mirror_of_the_shared_tier_drops_its_oldest_blocks(monkeypatch):
    monkeypatch.setattr(tier_mirror, "MAX_SHARED_KEYS", 2)
    shared = SharedTierMirror(LIFETIME_S)
    for now_s, key in enumerate((b"a", b"b", b"a", b"c")):
        shared.apply({key: True}, now_s)
    assert [key in shared for key in (b"a", b"b", b"c")] == [True, False, True]
