"""Seeded schedules through the whole gateway. `--seeds 0-9999` runs more, and `--seeds 17` replays one."""

from collections import Counter
from functools import partial

import pytest

from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.cluster.quotas import SharedQuotaStore
from kvgate.gateway.dispatcher import Dispatcher
from kvgate.gateway.requests.lifecycle import RequestLifecycle
from kvgate.policies.admission import observing, placement
from kvgate.policies.admission.controller import AdmissionController
from kvgate.policies.admission.pool import ReplicaPool
from kvgate.policies.admission.sessions import SessionTable
from kvgate.policies.quotas import RateLimiter
from support.programs import redis_server
from support.schedules.store import FAULTS
from support.schedules.world import run_schedule
from support.tokenizer import write_tokenizer

QUICK_SEEDS = range(150)
EVENTS = [
    *("preemptions", "prefix hits", "several choices", "batch lines", "sent to the lane", "tried again"),
    "later turns",
    *(f"cancelled while {stage}" for stage in ("waiting", "prefilling", "decoding")),
    *(f"ended: {how}" for how in ("length", "stop", "deadline", "error")),
    *("delay: kv_pressure", "reduce: exceeds_kv_capacity", "route: kv_pressure"),
    *(f"refuse: {why}" for why in ("quota_exceeded", "budget_unreachable", "queue_timeout", "shutting_down")),
    *(f"reloads: {kind}" for kind in ("valid", "cut short", "unknown name", "backend changed", "backend removed")),
    *("outlived a reload", "engine crashes", "engine hangs", "failed restarts", "upstream faults", "upstream outages"),
    *(f"store outages: {fault}" for fault in (*FAULTS, "emptied", "disk")),
    *(f"would {decision}" for decision in ("accept", "delay", "reduce", "route", "refuse")),
    "reloads that change a mode",
    *("Redis audits", "midnights", "freezes", "drains", "ordinary requests served"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedules")
    with redis_server(folder) as redis:
        yield partial(run_schedule, tokenizer=Tokenizer(write_tokenizer(folder)), redis=redis.client)


def test_blocks_quotas_and_records_add_up_whatever_happens(run, request, capsys):
    first, _, last = request.config.getoption("seeds").partition("-")
    seeds, seen = range(int(first), int(last or first) + 1) if first else QUICK_SEEDS, Counter()
    assert seeds, "--seeds takes FIRST-LAST, the lower one first"
    for seed in seeds:
        try:
            seen += run(seed)[0]
        except Exception as error:
            error.add_note(f"Replay seed {seed} with: pytest tests/test_schedules.py -k add_up --seeds {seed}")
            raise
    if first:
        with capsys.disabled():
            print("", *(f"{count:>10,}  {event}" for event, count in sorted(seen.items())), sep="\n")
    if len(seeds) >= len(QUICK_SEEDS):
        assert [event for event in EVENTS if seen[event] < len(seeds) / 200] == []


def test_a_seed_gives_the_same_run_whatever_ran_before(run):
    runs = [run(seed) for seed in range(8)]
    assert runs == [run(seed) for seed in reversed(range(8))][::-1]
    assert len({story for _, story in runs}) == len(runs)


def keeps_a_block(release):
    return lambda self, blocks, background: release(self, blocks[1:], background)


def forgets_a_refusal(settle):
    return lambda self, lease, used, *rest: 0 if used is None else settle(self, lease, used, *rest)


def counts_only_up(count):
    return lambda self, admission, sign: count(self, admission, abs(sign))


def records_twice(close):
    async def close_again(self, settle):
        self._closed = False
        await close(self, settle)

    return close_again


def places_as_usual(_):
    return placement.place


def does_nothing(_):
    return lambda *_: ()


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (BlockPool, "release", keeps_a_block, "reference count|sequences use"),
        (RateLimiter, "settle", forgets_a_refusal, "leases are off"),
        (ReplicaPool, "_count", counts_only_up, "blocks are miscounted"),
        (RequestLifecycle, "close", records_twice, "settled twice|has 2 records"),
        (Dispatcher, "_cancel", does_nothing, "load and its engine disagree"),
        (SessionTable, "leave", does_nothing, "turn outlived its request"),
        (AdmissionController, "advance", does_nothing, "never ended"),
        (observing, "pass_on", places_as_usual, "observed request waits|is observed, and got"),
        (SharedQuotaStore, "_resync", does_nothing, "in Redis (is|are) off|ledger and the log disagree"),
    ],
)
def test_a_planted_bug_is_caught(run, monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    with pytest.raises(Exception, match=complaint):
        [run(seed) for seed in QUICK_SEEDS]
