from collections import Counter

import pytest

from kvgate.engine.scheduling.block_pool import BlockLeakError
from kvgate.engine.scheduling.report import Finish, TierFault, TierMove
from kvgate.engine.scheduling.tiers.interface import Tiers
from kvgate.engine.scheduling.tiers.scheduler import TieredScheduler
from support.runner import expected_output
from support.scheduling import COSTS, Bench, prompt
from support.tiers import FakeMemory, FakeStore


class TieredBench(Bench):
    def __init__(self, slots=32, block_s=0.0, keeps_prefixes=True, shared=None, **runner_settings):
        """`shared` is what the shared tier holds, if there is one."""
        super().__init__(**{"total_blocks": 8, "step_tokens": 256} | runner_settings)
        self.memory = FakeMemory(self.runner, slots, block_s)
        self.store = None if shared is None else FakeStore(self.memory, shared)
        self.scheduler = TieredScheduler(self.runner.capacity, Tiers(self.memory, keeps_prefixes, self.store))
        self.events = Counter()

    def step(self):
        plan = super().step()
        self.events.update(self.scheduler.take_tier_events())
        return plan

    def answer(self, job_id, tokens, scope=b"a"):
        """Its cached tokens, with a shared tier that is prompt."""
        self.submit(job_id, tokens, scope=scope)
        while self.scheduler.busy:
            self.step()
            if self.store:
                self.store.finish_all()
        assert self.outputs[job_id] == expected_output(tokens, 4)
        assert self.scheduler.load().host_held_blocks == 0
        return self.ended[job_id].cached_tokens

    def preempt(self, scope=None):
        """Job 0 has 72 tokens of KV when job 1 takes the whole pool."""
        self.submit(0, prompt(70), max_tokens=20, scope=scope, rank=1)
        for _ in range(3):
            self.step()
        self.submit(1, prompt(120, salt=1))
        self.step()
        assert self.preempted == [0]


@pytest.mark.parametrize("scope", [None, b"a"])
def test_a_swapped_sequence_resumes_without_computing_anything_again(scope):
    bench = TieredBench()
    bench.preempt(scope)
    load = bench.scheduler.load()
    assert (load.swapped, load.prefill, load.decode, load.host_held_blocks) == (1, 0, 1, 5)
    assert {plan[0] for plan in bench.finish() if 0 in plan} == {1}
    assert bench.outputs[0] == expected_output(prompt(70), 20)
    assert (bench.ended[0].cached_tokens, bench.events[TierMove.SAVED], bench.events[TierMove.RESTORED]) == (0, 5, 5)


@pytest.mark.parametrize("settings", [{"block_s": 16 * COSTS.prefill_token_s}, {"slots": 4}], ids=["dear", "full"])
def test_it_is_computed_again_if_copies_cost_more_or_have_no_room(settings):
    bench = TieredBench(**settings)
    bench.preempt()
    assert bench.scheduler.load().swapped == 0
    assert max(plan.get(0, 0) for plan in bench.finish()) == 73
    assert bench.outputs[0] == expected_output(prompt(70), 20)


def test_a_cancel_while_swapped_gives_its_slots_back():
    bench = TieredBench()
    bench.preempt()
    bench.scheduler.cancel(0)
    assert not any(0 in plan for plan in bench.finish())
    load = bench.scheduler.load()
    assert (load.swapped, load.host_held_blocks, load.host_cached_blocks) == (0, 0, 0)


def test_the_audit_finds_a_lost_slot():
    bench = TieredBench()
    bench.preempt()
    bench.scheduler._kv_cache.swaps[0].slots.pop()
    with pytest.raises(BlockLeakError, match="host tier"):
        bench.scheduler.audit()


def test_a_prefix_that_others_still_use_is_not_swapped():
    bench = TieredBench()
    bench.submit(0, prompt(66), max_tokens=12, scope=b"a")
    bench.step()
    bench.submit(1, prompt(70), max_tokens=8, scope=b"a", rank=1)
    bench.step()
    bench.submit(2, prompt(20, salt=1))
    bench.step()
    assert (bench.preempted, bench.scheduler.load().host_held_blocks) == ([1], 1)
    assert {plan[1] for plan in bench.finish() if 1 in plan} == {1}
    assert bench.outputs[1] == expected_output(prompt(70), 8)


@pytest.mark.parametrize(("settings", "cached"), [({}, 96), ({"slots": 3}, 48), ({"keeps_prefixes": False}, 0)])
def test_an_evicted_prefix_comes_back_from_its_start_as_far_as_the_host_tier_kept_it(settings, cached):
    bench = TieredBench(**settings)
    bench.answer(0, prompt(100))
    bench.answer(1, prompt(120, salt=1), scope=None)
    assert bench.answer(2, prompt(100)) == cached
    assert bool(bench.events[TierMove.SAVED]) == bool(cached)


def test_kept_blocks_that_must_go_are_saved_to_the_host_tier():
    bench = TieredBench()
    bench.submit(0, prompt(100), scope=b"a", keep_kv_s=60)
    bench.finish()
    bench.answer(1, prompt(20, salt=1))
    assert not bench.events[TierMove.SAVED]
    bench.answer(2, prompt(120, salt=2), scope=None)
    assert (bench.scheduler.pool.kept, bench.answer(3, prompt(100))) == (0, 96)


def with_a_long_prefix_on_the_host():
    """Job 2 is decoding, and the 48 blocks of `prompt(780)` would take several of its steps to copy either way."""
    bench = TieredBench(slots=128, block_s=0.002, total_blocks=56)
    bench.answer(0, prompt(780))
    bench.answer(1, prompt(890, salt=1))
    bench.submit(2, prompt(5, salt=2), max_tokens=60)
    bench.step()
    bench.submit(3, prompt(780), scope=b"a")
    return bench


def test_a_running_reply_goes_on_while_a_long_prefix_is_restored_in_pieces_beside_its_steps():
    bench, pieces = with_a_long_prefix_on_the_host(), []
    while 3 not in (plan := bench.step()):
        assert plan == {2: 1}
        pieces.append(len(bench.memory.beside))
    assert sum(pieces) >= 2 * 48  # what it evicts goes out first
    assert max(pieces) * bench.memory.block_s / 2 < COSTS.step_s
    bench.finish()
    assert (bench.outputs[3], bench.ended[3].cached_tokens) == (expected_output(prompt(780), 4), 768)
    assert bench.outputs[2] == expected_output(prompt(5, salt=2), 60)


@pytest.mark.parametrize("next_prompt", [prompt(780), prompt(780, salt=3)], ids=["the same", "another"])
def test_a_cancel_in_the_middle_of_a_restore_leaves_no_wrong_block_for_the_next_job(next_prompt):
    bench = with_a_long_prefix_on_the_host()
    while not bench.events[TierMove.RESTORED]:
        bench.step()
    assert bench.events[TierMove.RESTORED] < 48
    bench.scheduler.cancel(3)
    bench.answer(4, next_prompt)
    assert bench.outputs[2] == expected_output(prompt(5, salt=2), 60)


def test_another_instance_hits_on_a_prompt_that_was_only_seen_and_does_not_send_it_back():
    shared = {}
    TieredBench(shared=shared).answer(0, prompt(100))
    second = TieredBench(shared=shared)
    assert second.answer(0, prompt(100)) == 96
    assert (second.events[TierMove.FETCHED], second.events[TierMove.SENT]) == (6, 0)
    assert second.answer(1, prompt(100), scope=b"b") == 0


def test_a_lost_prefix_is_looked_for_once_in_a_while_however_often_it_is_used():
    bench = TieredBench(shared=(shared := {}))
    for job_id in range(2):
        bench.answer(job_id, prompt(96))  # its last block is computed each time, and is no hit
    whole = dict(shared)
    shared.clear()
    bench.answer(2, prompt(96))
    assert not shared
    bench.now_s += 10
    bench.answer(3, prompt(96))
    assert (shared, len(whole)) == (whole, 6)


def test_a_prompt_too_long_for_the_backlog_is_completed_by_its_next_use():
    bench = TieredBench(slots=8, shared=(shared := {}))
    bench.answer(0, prompt(100))
    assert len(shared) == 4
    bench.answer(1, prompt(100))
    assert TieredBench(shared=shared).answer(0, prompt(100)) == 96


def test_jobs_with_one_prompt_fetch_it_once():
    shared = {}
    TieredBench(shared=shared).answer(0, prompt(100))
    second = TieredBench(shared=shared, total_blocks=16)
    second.submit(1, prompt(100), scope=b"a")
    assert second.answer(2, prompt(100)) == second.ended[1].cached_tokens == 96
    assert second.events[TierMove.FETCHED] == 6


def test_a_silent_store_holds_a_job_for_half_its_prefill_and_holds_no_other():
    bench = TieredBench(shared={}, total_blocks=32)
    bench.submit(0, prompt(100), scope=b"a")
    bench.submit(1, prompt(18, salt=1), scope=b"a")
    assert bench.step() == {1: 18}
    while 0 not in (bench.step()):
        assert bench.now_s < 0.5 * COSTS.of_prefill(0, 96) + 0.013
    assert bench.events[TierFault.SLOW] == 1
    bench.submit(2, prompt(100, salt=2), scope=b"a")
    assert bench.step()[2] == 100


def test_a_silent_store_gets_half_the_host_tier_and_the_rest_is_dropped():
    bench = TieredBench(slots=8, shared={})
    bench.store.may_deliver = lambda blocks, within_s: False
    bench.submit(0, prompt(100), scope=b"a")
    while 0 not in bench.ended:
        bench.step()
    assert (bench.scheduler.load().host_held_blocks, bench.events[TierMove.DROPPED]) == (4, 2)


def test_a_cancel_in_mid_fetch_keeps_the_slots_until_the_fetch_ends():
    bench = TieredBench(shared={})
    bench.submit(0, prompt(100), scope=b"a")
    bench.step()
    bench.scheduler.cancel(0)
    bench.step()
    assert bench.scheduler.load().host_held_blocks == 6
    bench.answer(1, prompt(5))


def test_the_blocks_of_a_job_whose_output_is_not_finite_leave_every_tier():
    bench = TieredBench(shared=(shared := {}), step_tokens=32)
    bench.submit(0, [*prompt(70), *b"[nan]"], scope=b"a")
    most_shared = 0
    while bench.scheduler.busy:
        bench.step()
        bench.store.finish_all()
        most_shared = max(most_shared, len(shared))
    assert bench.ended[0].finish is Finish.ERROR
    assert (most_shared, len(shared), bench.scheduler.load().host_cached_blocks) == (2, 0, 0)
