from itertools import count

import pytest

from kvgate.engine.channel import Frames, frame
from kvgate.engine.scheduling.block_pool import BlockLeakError
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.prefix import block_keys
from support.scheduling import Bench, prompt

SCOPE = b"a"


class Sessions(Bench):
    def __init__(self, total_blocks=16):
        super().__init__(total_blocks=total_blocks, step_tokens=256)
        self.ids = count(100)

    def turn(self, tokens, **urgency):
        self.submit(job_id := next(self.ids), tokens, max_tokens=1, scope=SCOPE, **urgency)
        self.finish()
        return self.ended[job_id].cached_tokens

    def flood(self, prompts=8, tokens=49):
        for _ in range(prompts):
            self.turn([88, *prompt(tokens - 1, next(self.ids))])

    def blocks_of(self, tokens):
        return len(self.scheduler.pool.lookup(block_keys(SCOPE, tokens)))


@pytest.mark.parametrize(("keep_kv_s", "cached"), [(0, 0), (60, 96)])
def test_one_shot_prompts_do_not_flush_a_paused_session(keep_kv_s, cached):
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=keep_kv_s)
    bench.flood()
    assert bench.turn(prompt(120)) == cached


def test_a_keep_reaches_the_engines_process():
    frames = Frames()
    frames.feed(frame(Job(1, [1], 1, urgency=Urgency(keep_kv_s=7))))
    assert [job.urgency.keep_kv_s for job in frames] == [7]


def test_a_reply_that_is_cancelled_is_kept_with_its_prompt():
    bench = Sessions()
    bench.submit(1, prompt(60), max_tokens=50, scope=SCOPE, keep_kv_s=60)
    for _ in range(22):
        bench.step()
    bench.scheduler.cancel(1)
    bench.flood()
    assert bench.blocks_of(prompt(60) + bench.outputs[1]) == 5


def test_after_its_time_a_keep_is_the_most_recently_used_of_the_ordinary_blocks():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=60)
    bench.flood()
    bench.now_s += 60
    bench.flood(prompts=3)
    assert (bench.scheduler.pool.kept, bench.blocks_of(prompt(97))) == (0, 6)
    bench.flood(prompts=1)
    assert bench.blocks_of(prompt(97)) == 3


def test_a_request_takes_kept_blocks_at_once_and_from_the_tail_of_the_keep_with_the_longest_to_run():
    bench = Sessions()
    for salt, keep_kv_s in enumerate((50, 70, 60)):
        bench.turn(prompt(65, salt), keep_kv_s=keep_kv_s)
    bench.submit(1, prompt(96, 9), max_tokens=1)
    assert bench.step() == {1: 96}
    assert [bench.blocks_of(prompt(65, salt)) for salt in range(3)] == [4, 2, 4]


def test_a_keep_that_has_lost_blocks_loses_the_rest_before_a_newer_one_loses_any():
    bench = Sessions(total_blocks=12)
    for salt in range(4):
        bench.turn(prompt(65 if salt < 3 else 33, salt), keep_kv_s=60)
    assert [bench.blocks_of(prompt(65, salt)) for salt in range(4)] == [4, 1, 4, 2]


def test_sessions_that_outgrow_the_pool_do_not_evict_each_other_in_a_ring():
    bench = Sessions()
    rounds = [[bench.turn(prompt(65, salt), keep_kv_s=60) for salt in range(5)] for _ in range(4)]
    assert all(cached.count(64) >= 2 for cached in rounds[1:]), rounds


def test_a_shared_prefix_is_kept_while_any_keep_wants_it():
    bench = Sessions()
    brief, lasting = prompt(32) + prompt(33, 1), prompt(32) + prompt(33, 2)
    bench.turn(lasting, keep_kv_s=600)
    bench.turn(brief, keep_kv_s=5)
    bench.now_s += 5
    bench.flood()
    assert (bench.blocks_of(brief), bench.blocks_of(lasting)) == (2, 4)


def test_a_turn_replaces_the_keep_of_the_turn_before():
    bench = Sessions()
    for tokens in (33, 49, 49, 65):
        bench.turn(prompt(tokens), keep_kv_s=60)
    assert list(bench.scheduler.pool._keeps.keepers.values()) == [1] * 4


def test_a_batch_job_runs_in_the_blocks_that_are_not_kept():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=600)
    for job_id in range(8):
        bench.submit(job_id, prompt(20, 1 + job_id), max_tokens=50, scope=SCOPE, background=True)
    assert max(map(len, bench.finish())) > 1
    assert bench.blocks_of(prompt(97)) == 6


def test_a_batch_request_that_needs_kept_blocks_takes_them_rather_than_leave_the_engine_idle():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=600)
    bench.submit(1, prompt(170, 1), max_tokens=20, background=True)
    assert all(bench.finish())
    assert (bench.preempted, bench.blocks_of(prompt(97))) == ([], 4)


def test_a_live_request_preempts_the_batch_lane_before_it_takes_a_kept_block():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=600)
    bench.submit(1, prompt(100, 1), max_tokens=20, background=True)
    bench.step()
    bench.submit(2, prompt(100, 2))
    bench.finish()
    assert (bench.preempted, bench.blocks_of(prompt(97))) == ([1], 6)


def test_jobs_that_differ_only_in_their_keep_compute_a_common_prefix_once():
    bench = Bench(step_tokens=32)
    bench.submit(1, prompt(100), scope=SCOPE, keep_kv_s=60)
    bench.submit(2, prompt(100), scope=SCOPE)
    bench.step()
    assert bench.scheduler._kv_cache.prefix_leader(bench.scheduler._sequences[2]).id == 1


def test_a_block_that_is_withdrawn_ends_the_keeps_that_need_it():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=60)
    pool = bench.scheduler.pool
    pool.unpublish(pool.lookup(block_keys(SCOPE, prompt(97)))[3:])
    bench.scheduler.audit()
    assert (pool.kept, pool.cached) == (0, 3)


def test_the_audit_finds_a_block_that_is_kept_for_nobody():
    bench = Sessions()
    bench.turn(prompt(97), keep_kv_s=60)
    bench.scheduler.pool._keeps.expire(100)
    with pytest.raises(BlockLeakError, match="6 blocks are kept"):
        bench.scheduler.audit()
