"""Sessions in `kvgate bench`: each turn sends the history so far, with the server's real replies."""

import itertools
import json
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from kvgate.cli import main
from kvgate.lab import LabError
from kvgate.lab.load import checks
from kvgate.lab.load.result import BenchResult
from kvgate.lab.load.text import bench_text
from kvgate.lab.results import SessionOutcomes
from kvgate.lab.traffic import Arrival
from kvgate.lab.traffic.arrival import ScriptedTurn, SessionScript
from kvgate.policies import load_contract
from support.bench import made_up_trial, outcomes, play, searched
from support.gate import until
from support.scripted import event, scripted, whole
from support.server import serving

TURN_TOKENS = 3  # what the template of `chatting` adds to each message


def session(name, turns=3, pause_s=0.0, added_tokens=30, **fields):
    script = SessionScript((ScriptedTurn(pause_s, added_tokens, 4, 4),) * (turns - 1))
    return Arrival(0, 40, 4, 4, session=name, script=script, **fields)


def size_of(body):
    return sum(TURN_TOKENS + len(message["content"].split()) for message in body["messages"])


def chatting(refuses=lambda body: False, field="content", window=1000):
    """A server whose tokens are words, and whose replies never repeat."""
    serials = itertools.count()

    def answer(body):
        if "prompt" in body:
            return 200, whole(body)
        if body["max_tokens"] > 1 and refuses(body):
            return 503, [], {"retry-after-ms": "1"}
        deltas = [{field: f" w{next(serials)}"} for _ in range(body["max_tokens"])]
        usage = {"prompt_tokens": min(size_of(body), window), "completion_tokens": len(deltas)}
        end = event(choices=[{"delta": {}, "finish_reason": "length"}], usage=usage)
        return 200, [*(event(choices=[{"delta": delta}]) for delta in deltas), end]

    return scripted(answer, first=answer)


def turns_of(server):
    return [(headers["x-session-id"], body) for headers, body in server.requests if "x-session-id" in headers]


def test_each_turn_extends_the_last_with_its_real_reply_and_has_the_planned_size():
    with chatting() as server:
        started_s = time.perf_counter()
        trial = play(server.url, [session("a", pause_s=0.05), Arrival(0, 9, 2)])
        assert time.perf_counter() - started_s > 0.1
        play(server.url, [session("a", turns=1)])
    names, bodies = zip(*turns_of(server), strict=True)
    assert names[0] == names[1] == names[2] != names[3]
    assert [size_of(body) for body in bodies[:3]] == [40, 74, 108]
    for last, body in itertools.pairwise(bodies[:3]):
        *history, reply, added = body["messages"]
        assert history == last["messages"]
        assert (reply["role"], added["role"]) == ("assistant", "user")
        assert [word[0] for word in reply["content"].split()] == ["w"] * 4
    assert (trial.summary.sessions, outcomes(trial)) == (SessionOutcomes(1, 1, 0, 0), {"within_budget": 4})
    assert any(len(body.get("prompt", ())) == 9 for _, body in server.requests)  # the others stay token ids


@pytest.mark.parametrize(
    ("refused_messages", "retries", "expected"),
    [(1, 0, SessionOutcomes(1, 0, 1, 0)), (3, 1, SessionOutcomes(1, 0, 0, 1)), (3, 2, SessionOutcomes(1, 1, 0, 0))],
)
def test_a_refusal_that_outlasts_the_retries_ends_the_session(refused_messages, retries, expected):
    refusals = iter([True, True, False])
    with chatting(lambda body: len(body["messages"]) == refused_messages and next(refusals)) as server:
        trial = play(server.url, [session("a", retries=retries)])
    assert trial.summary.sessions == expected
    tries = [body for _, body in turns_of(server) if len(body["messages"]) == refused_messages]
    assert tries == tries[:1] * (1 + retries)


def test_a_broken_session_fails_a_run_whose_requests_keep_the_contract():
    with chatting(lambda body: len(body["messages"]) > 40) as server:
        bench = BenchResult(server.url, False, [play(server.url, [session("a", turns=21, traffic_class="long")])])
    assert (bench.trials[0].summary.missed, bench.passed) == ([], False)
    assert bench.as_json()["sessions"] == {"offered": 1, "finished": 0, "refused": 0, "broken": 1}
    assert (bench.first_failure.traffic_class, bench.first_failure.cause) == ("long", "broken_sessions")


def test_a_search_names_broken_sessions_as_what_breaks_first():
    def trial_at(rate):
        trial = made_up_trial(rate)
        return replace(trial, summary=replace(trial.summary, sessions=SessionOutcomes(2, 1, 0, int(rate > 3))))

    bench = searched(trial_at)
    assert (bench.first_failure.cause, bench.as_json()["sessions"]["broken"]) == ("broken_sessions", 0)
    assert "sessions break midway" in bench_text(bench)


@pytest.mark.parametrize("below", [SessionOutcomes(20, 19, 1), SessionOutcomes()])
def test_a_search_needs_sessions_to_begin_and_a_plain_run_only_counts_them(below):
    def trial_at(rate):
        trial = made_up_trial(rate)
        sessions = SessionOutcomes(20, 18, 2) if rate > 3 else below
        return replace(trial, summary=replace(trial.summary, sessions=sessions))

    bench = searched(trial_at)
    assert bench.first_failure.cause == "refused_sessions"
    assert 2.7 < bench.frontier.rate <= 3 if below.offered else bench.frontier is None
    assert "only 90.0% of sessions begin, and 95% must." in bench_text(bench)
    plain = BenchResult("url", False, [trial_at(4)])
    assert plain.passed
    assert "within budget. But 2 of 20 sessions were turned away at their first turn." in bench_text(plain)


def test_a_history_that_the_server_cuts_is_a_miss_and_one_without_the_reasoning_is_not():
    with chatting(window=50) as server:
        assert outcomes(play(server.url, [session("a", turns=4)])) == {"within_budget": 1, "reduced": 3}
    assert size_of(turns_of(server)[-1][1]) == 142
    script = SessionScript((ScriptedTurn(0, 10, 40, 40),) * 2)
    with chatting(field="reasoning") as server:
        assert outcomes(play(server.url, [Arrival(0, 40, 40, script=script)])) == {"within_budget": 3}


def test_sessions_that_cannot_be_played_are_refused_with_the_cause():
    with scripted(first=lambda body: (404, []), answer=lambda body: (404, [])) as server:
        with pytest.raises(LabError, match="sessions are played as chats"):
            play(server.url, [session("a")])
        with pytest.raises(LabError, match="a prompt has 3,000,052 tokens"):
            play(server.url, [session("a", turns=4, added_tokens=1_000_000)])


def test_a_gateway_finds_each_turns_history_in_its_prefix_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checks, "_LAG_WITHOUT_BUDGET_MS", float("inf"))
    shape = "sessions: {turns: 3, added_tokens: 60, pause_ms: 1}"
    mix = tmp_path / "mix.yaml"
    mix.write_text(f"seconds: 0.1\nsources: {{a: {{per_second: 30, prompt_tokens: 160, output_tokens: 3, {shape}}}}}")
    with serving(tmp_path) as server:
        status = main(["bench", str(server.contract), "--url", server.url, "--trace", str(mix), "--json"])
    result = json.loads(capsys.readouterr().out)
    offered, total = result["sessions"]["offered"], result["trials"][0]["summary"]["total"]
    assert (status, result["sessions"]["finished"], total["requests"]) == (0, offered, 3 * offered)
    assert total["cached_tokens"] > 0.85 * (160 + 223) * offered > 0


def test_a_gateway_recognises_a_session_that_has_no_name_by_its_history(tmp_path):
    firsts = [replace(session(None, added_tokens=60), prompt_tokens=160, tenant="agents")] * 2
    with serving(tmp_path) as server:
        play(f"{server.url}/v1", firsts, load_contract(server.contract))
        logged = until(lambda: len(found := [r for r in server.records() if r["prompt_tokens"] > 150]) == 6 and found)
    turns = defaultdict(list)
    for record in logged:
        turns[record["session"]].append(record["turn"])
    assert list(turns.values()) == [[1, 2, 3]] * 2
