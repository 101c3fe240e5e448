import json
from dataclasses import replace

import pytest

from kvgate.lab.reports.summary import simulate_html
from kvgate.lab.results import Collector, Outcome, RequestResult, SessionOutcomes
from kvgate.lab.results.text import summary_text
from kvgate.lab.simulator import Replay
from kvgate.lab.traffic import Prefix, open_traffic
from kvgate.lab.traffic.arrival import ScriptedTurn, SessionScript
from kvgate.lab.traffic.trace import Trace
from support.virtual import contract_of, hardware, request, simulation_of, traffic_class


def session(at_s, turns, prompt=100, added=30, **keys):
    script = SessionScript((ScriptedTurn(2.0, added, 50, 50),) * (turns - 1))
    return request(at_s, "chat", prompt, 50, session=str(at_s), script=script, **keys)


def play(arrivals, replicas=1, without_admission=False, **keys):
    results, contract = [], contract_of({"chat": traffic_class(max_prompt_tokens=1000)}, **keys)
    fleet, replay = {"default": replace(hardware(), replicas=replicas)}, Replay(Trace(arrivals))
    run = replace(replay, without_admission=without_admission).run
    return run(contract, fleet, lambda _, result: results.append(result)).summary, results


@pytest.mark.parametrize("without_admission", [False, True])
@pytest.mark.parametrize("prefix", [None, Prefix((7,), 40)])
def test_a_turn_finds_the_last_prompt_and_its_reply_cached_on_its_replica(prefix, without_admission):
    busy = request(0, "chat", output=100)  # so that the session's replica is not the first
    summary, results = play([busy, session(0.1, 4, prefix=prefix)], 2, without_admission)
    turns = [result for result in results if result.arrival.script]
    assert [turn.arrival.prompt_tokens for turn in turns] == [100, 180, 260, 340]
    assert [turn.cached_tokens for turn in turns] == [0, 144, 224, 304]  # whole blocks, short of the last token
    assert turns[1].arrival.at_s == pytest.approx(0.1 + turns[0].ttft_s + 49 * turns[0].tpot_s + 2)
    assert (summary.sessions, summary.kept) == (SessionOutcomes(offered=1, finished=1), True)


def test_broken_sessions_miss_a_contract_whose_requests_are_all_in_budget():
    summary, _ = play([session(0, 3), session(20, 3, prompt=1001), session(40, 5, added=400)])
    assert summary.sessions == SessionOutcomes(offered=3, finished=1, refused=1, broken=1)
    assert (summary.total.attainment, summary.missed, summary.kept) == (1, [], False)
    assert "Missed: chat had 50.0% of begun sessions finish (1 broken)." in summary_text(summary)
    assert "1 broken at a later one" in simulate_html("test", {}, summary, [], {})


@pytest.mark.parametrize(("retries", "finished"), [(0, 0), (1, 1)])
def test_a_refusal_ends_a_session_only_if_it_outlasts_the_retries(retries, finished):
    summary, _ = play([session(0, 3, retries=retries)], tenants={"*": {"quotas": {"requests_per_minute": 2}}})
    assert summary.sessions == SessionOutcomes(offered=1, finished=finished, broken=1 - finished)
    assert summary.as_json()["class_sessions"] == {"chat": {"begun": 1, "broken": 1 - finished}}


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(("crowd_class", "crowd_turns"), [("chat", 2), ("agent", 1)])
def test_neither_another_class_nor_single_turns_hide_broken_sessions(order, crowd_class, crowd_turns):
    def served(arrival, name):
        while arrival:
            yield RequestResult(arrival, Outcome.WITHIN_BUDGET, name, generated_tokens=1)
            arrival = arrival.next_turn(0, 1)

    first, second = served(session(0, 2), "agent")
    lost = RequestResult(second.arrival, Outcome.REJECTED, "agent", reason="quota_exceeded")
    retried = replace(second, arrival=replace(second.arrival, attempt=1))
    collector = Collector({})
    for result in order([*served(session(0, crowd_turns), crowd_class)] * 100 + [first, lost] * 2 + [retried]):
        collector.add(result)
    summary = collector.summary()
    assert summary.as_json()["sessions"] == {"offered": 102, "finished": 101, "refused": 0, "broken": 1}
    assert summary_text(summary).endswith("Missed: agent had 50.0% of begun sessions finish (1 broken).")


def test_a_logs_turns_share_their_session_and_every_other_request_has_its_own(tmp_path):
    line = {"version": 1, "tenant": "acme", "prompt_tokens": 9, "generated_tokens": 2}
    lines = [line | {"arrived_at": at_s, "session": key} for at_s, key in enumerate(["aa", "bb", "aa", None, None])]
    (tmp_path / "log").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    attempts = simulation_of({"chat": traffic_class()}).run(open_traffic(tmp_path / "log").arrivals())
    keys = [attempt.admission.classified.session for attempt in attempts]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 3, 4]


def test_the_reports_figure_is_of_all_sessions_and_is_not_green_when_many_are_refused():
    summary, _ = play([session(0, 2), *(session(at_s, 2, prompt=1001) for at_s in (1, 2, 3))])
    report = simulate_html("test", {}, summary, [], {})
    assert '<div class="warn"><span class="figure">25.0%</span>' in report
    assert "Of those that began, 100.0% finished" in report
