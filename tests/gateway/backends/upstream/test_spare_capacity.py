"""A job's lines on an upstream beside live requests. All in virtual time."""

import pytest

from kvgate.costs.step import StepWork
from kvgate.lab.traffic import SteadySource, generate
from kvgate.policies.admission.lane_history import LIVE_FOR_S, OVERDUE_FACTOR
from support.fronted import Fronted
from support.stepping import COSTS, SteppingServer
from support.virtual import request, traffic_class

CLASSES = {"chat": traffic_class(priority="high", p95_ttft_ms=1500, p95_tpot_ms=150), "any": traffic_class()}
EACH_ORDER = pytest.mark.parametrize("limits", [(256, 32), (512, 512)], ids=["together", "in turn"])


def fronted(limits, slots=8, **sizes):
    return Fronted(SteppingServer(*limits, slots=slots), CLASSES, slots=slots, **sizes)


def lines(count, prompt=200, output=30, at_s=0):
    return [request(at_s, "any", prompt, output, batch=True)] * count


def all_kept(run):
    return run.kept(run.of_class("chat")) == run.of_class("chat")


@EACH_ORDER
def test_a_job_gets_most_of_a_server_beside_light_traffic_that_keeps_its_budgets(limits):
    chats = generate([SteadySource("chat", 0.4, (50, 150), (15, 45))], 30, seed=1)
    alone, beside = (fronted(limits).run(live, job=lines(200), until_s=30) for live in ([], chats))
    assert all_kept(beside)
    assert len(beside.lines_done()) / beside.now_s() > 0.7 * len(alone.lines_done()) / alone.now_s()


@EACH_ORDER
@pytest.mark.parametrize(
    ("sizes", "line"),
    [({"slots": 4}, (20, 200)), ({"blocks": 60}, (20, 200)), ({"slots": 32}, (20, 100))],
    ids=["slots", "blocks", "time"],
)
def test_lines_make_way_for_a_surge_and_all_finish_afterwards(limits, sizes, line):
    surge = [request(4 + index / 3, "chat", 100, 30) for index in range(4)]
    job = lines(32 if sizes.get("slots") == 32 else 4, *line)
    run = fronted(limits, **sizes).run(surge, job=job, until_s=28)
    assert all_kept(run)
    assert run.refused
    assert len(run.lines_done()) == len(job)


def test_the_forecast_counts_a_lines_prefill():
    def forecast_ms(job):
        [live] = fronted((2048, 2048)).run([request(0.01, "any", 100)], job=job).of_class("any")
        return live.rulings[0].forecast.ttft_ms

    assert forecast_ms(lines(1, prompt=1000)) > forecast_ms([]) + 700


def test_a_line_too_long_for_the_live_budget_runs_once_it_is_overdue():
    chats = [request(at_s, "chat", 50, 2) for at_s in range(0, 80, 4)]
    run = fronted((2048, 2048)).run(chats, job=lines(2, prompt=1200, output=2, at_s=1))
    [line] = run.lines_done()
    assert line.started_s - 1 == pytest.approx(OVERDUE_FACTOR * line.estimate.work_s, abs=2)
    assert len(run.kept(run.of_class("chat"))) >= len(chats) - 1


def test_a_class_that_has_gone_quiet_holds_no_line_back():
    run = fronted((2048, 2048)).run([request(0, "chat", 50, 2)], job=lines(1, 1200, 2, at_s=1), until_s=35)
    assert [line.started_s for line in run.lines_done()] == [pytest.approx(LIVE_FOR_S, abs=0.1)]


def test_a_line_beside_a_reply_leaves_time_for_two_arrivals():
    burst = [request(0, "chat", 400, 60), request(0.6, "chat", 400, 60), request(0.6, "chat", 400, 60)]
    assert all_kept(fronted((2048, 2048)).run(burst))
    run = fronted((2048, 2048)).run(burst, job=lines(1, prompt=550, output=2, at_s=0.5), until_s=8)
    assert all_kept(run)
    [line] = run.lines_done()
    assert line.started_s >= run.of_class("chat")[0].usage.last_token_s


def test_the_work_of_a_withdrawn_line_is_not_charged_to_live_prompts():
    server = SteppingServer(2048, 2048, slots=1, slice_s=0.05)
    run = Fronted(server, CLASSES, slots=1).run([request(0.2, "chat", 100, 30)], job=lines(1, prompt=1000))
    assert run.refused
    prompt = StepWork.of([(0, 100)])
    assert run.estimator.costs.of_step(prompt) == pytest.approx(COSTS.of_step(prompt), rel=0.1)


def test_chats_in_a_row_are_spaced_so_that_a_step_slower_than_the_fit_makes_none_late():
    def time_of(work):
        return COSTS.of_step(work) * (1.7 if work.prefill_tokens and work.decodes > 1 else 1)

    chats = [request(index * 0.35, "chat", 200, 8) for index in range(5)]
    classes = {"chat": traffic_class(p95_ttft_ms=3000, p95_tpot_ms=150)}
    assert all_kept(Fronted(SteppingServer(2048, 2048, time_of, slots=8, slice_s=0.05), classes, slots=8).run(chats))
