import random
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from math import inf

import pytest

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Adapter, Job, Sampling, Urgency
from kvgate.engine.scheduling.plan import PENDING, Chunk
from kvgate.engine.scheduling.report import Finish, TierFault, TierMove
from kvgate.engine.scheduling.scheduler import Scheduler
from kvgate.engine.scheduling.sequence import MAX_PREEMPTIONS
from kvgate.engine.scheduling.tiers import host
from kvgate.engine.scheduling.tiers.interface import Tiers
from kvgate.engine.scheduling.tiers.scheduler import TieredScheduler
from support.runner import FakeRunner, expected_logprob, expected_output
from support.tiers import FakeMemory, FakeStore, blocks_of

COSTS = StepCosts(0.01, 0.002, 1e-6, 0.002, 1e-6, error=0.05)
ARRIVAL_STEPS = 150
ADAPTERS = [None] * 4 + [Adapter(name, name) for name in "abcd"]


def random_job(rng, job_id, stems, now_s):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(0, len(stem))] + [rng.randrange(90) for _ in range(rng.randint(1, 20))]
    urgency = Urgency(
        rank=rng.randrange(3),
        due_s=now_s + rng.uniform(0, 2),
        token_gap_s=rng.choice([inf, 0.005, 0.03, 0.1]),
        max_prefill_s=rng.choice([inf, 0.05]),
        background=rng.random() < 0.15,
        keep_kv_s=rng.choice([0, 0, 0.3, 2, inf]),
    )
    job = Job(job_id, prompt, rng.randint(1, 70), cache_scope=rng.choice([None, b"a", b"a", b"b"]), urgency=urgency)
    return replace(job, adapter=rng.choice(ADAPTERS), wants_prompt_logprobs=rng.random() < 0.1)


def propose_at_random(rng, budget):
    """Right for a while, then perhaps wrong."""
    rows = budget.rows
    for slot in budget.slots:
        count = rng.randint(0, min(slot.max_tokens, rows))
        truth = expected_output(slot.sequence.tokens, count)
        slot.chunk.draft_tokens = [token if rng.random() < 0.7 else rng.randrange(90) for token in truth]
        rows -= count


def random_tiers(rng, runner):
    memory = FakeMemory(runner, slots=rng.choice([1, 4, 12, 60]), block_s=rng.choice([0, 0.012, 0.012, 0.03]))
    return rng.choice(
        [Tiers(memory), Tiers(memory, keeps_prefixes=False), *[Tiers(memory, store=FakeStore(memory))] * 2]
    )


def work_at_random(rng, store):
    """Transfers end late and out of order, some fail, and the store loses blocks."""
    while store.pending and rng.random() < 0.6:
        store.finish(rng.randrange(len(store.pending)), fails=rng.random() < 0.1)
    if store.values and rng.random() < 0.02:
        del store.values[rng.choice(list(store.values))]


def run_schedule(seed, has_tiers):
    rng = random.Random(seed)
    runner = FakeRunner(total_blocks=rng.randint(10, 24), step_tokens=rng.choice([3, 17, 64]), step_sequences=8)
    runner.adapter_slots = rng.randint(1, 3)
    tiers = random_tiers(rng, runner) if has_tiers else None
    scheduler = TieredScheduler(runner.capacity, tiers) if tiers else Scheduler(runner.capacity)
    stems = [[rng.randrange(90) for _ in range(64)] for _ in range(3)]
    if tiers and tiers.store:  # another instance has seen them
        for stem in stems:
            for scope in (b"a", b"b"):
                tiers.store.values |= blocks_of(scope, stem)
    plans_ahead, proposer = rng.choice([(0, None), (0, partial(propose_at_random, rng)), (1, None)])
    jobs, outputs, live, in_flight, seen = {}, {}, set(), deque(), Counter()
    preemptions = Counter()

    for step in range(20_000):
        now_s = step * 0.03
        if step >= ARRIVAL_STEPS and not scheduler.busy:
            break
        if step < ARRIVAL_STEPS and rng.random() < 0.15:
            jobs[step], outputs[step] = random_job(rng, step, stems, now_s), []
            live.add(step)
            scheduler.submit(jobs[step])
        plan = scheduler.plan(now_s, COSTS, proposer)
        in_flight.append((plan, runner.run(plan)))  # a device runs plans and copies in the order of their making
        assert plans_ahead or plan or not live or scheduler.awaited, "a step advanced nothing"
        if tiers:
            seen.update(scheduler.take_tier_events(), swapped=scheduler.load().swapped > 0)
            if tiers.store:
                work_at_random(rng, tiers.store)
        if step < ARRIVAL_STEPS and jobs and rng.random() < 0.05:
            victim = rng.choice(list(jobs))
            seen["cancels"] += victim in live
            live.discard(victim)
            scheduler.cancel(victim)
        if len(in_flight) > plans_ahead:
            plan, results = in_flight.popleft()
            seen["pending"] += any(chunk.tokens is PENDING for chunk in plan)
            for progress in scheduler.commit(plan, results, now_s):
                job = jobs[progress.job_id]
                if not progress.blocks:
                    preemptions[job.id] += 1
                    assert job.urgency.background or preemptions[job.id] <= MAX_PREEMPTIONS
                    continue
                assert job.id in live
                if job.wants_prompt_logprobs and progress.tokens and not outputs[job.id]:
                    assert progress.prompt_logprobs == [expected_logprob(token, 0) for token in job.prompt[1:]]
                else:
                    assert not progress.prompt_logprobs
                outputs[job.id] += progress.tokens
                seen["accepted_tokens"] += len(progress.tokens) > 1
                if progress.finish:
                    assert progress.finish is Finish.LENGTH
                    assert outputs[job.id] == expected_output(job.prompt, job.max_tokens)
                    seen["hits"] += progress.cached_tokens > 0
                    live.remove(job.id)
                    if rng.random() < 0.3:  # so that later prompts reuse the blocks that replies have filled
                        stems[rng.randrange(3)] = (job.prompt + outputs[job.id])[:64]
        scheduler.audit()
        seen["only_kept"] += scheduler.pool.kept > 0 == scheduler.pool.spare

    load = scheduler.load()
    assert not live
    assert (load.held_blocks, load.claimed_blocks, load.prefill, load.decode) == (0, 0, 0, 0)
    assert (load.swapped, load.host_held_blocks) == (0, 0)
    assert load.free_blocks + load.cached_blocks == load.total_blocks
    return seen + Counter(preemptions=scheduler.preemptions)


@pytest.mark.parametrize("has_tiers", [False, True])
def test_random_arrivals_cancels_preemptions_and_draft_tokens_keep_every_block_and_token(has_tiers, monkeypatch):
    monkeypatch.setattr(host, "LEAST_PIECE", 1)  # so that copies lag behind the accounts even in these tiny pools
    seen = Counter()
    for seed in range(70 if has_tiers else 120):
        try:
            seen += run_schedule(seed, has_tiers)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen["cancels"], seen["hits"], seen["preemptions"], seen["pending"], seen["accepted_tokens"]) > 100, seen
    assert seen["only_kept"] > 100
    if has_tiers:
        assert min(seen[event] for event in ("swapped", *TierMove, TierFault.SLOW, TierFault.UNREACHABLE)) > 50, seen


def test_the_fake_runner_notices_a_stale_block():
    runner = FakeRunner()
    runner.run([Chunk(0, [1] * 32, 0, [0, 1], None)])
    runner.run([Chunk(1, [2] * 16, 0, [1], None)])
    with pytest.raises(AssertionError, match="stale block at position 16"):
        runner.run([Chunk(0, [1], 32, [0, 1, 2], Sampling())])
