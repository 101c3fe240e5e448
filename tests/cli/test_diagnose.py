"""kvgate diagnose. The real policy and scheduler run into each bottleneck, and the real telemetry writes the log."""

import gzip
import json
import socket
from pathlib import Path

import pytest

from kvgate.cli import main
from kvgate.gateway.telemetry.recorder import Telemetry
from kvgate.lab.simulator import Simulation
from kvgate.lab.traffic import SteadySource, generate
from support.gate import until
from support.programs import redis_server
from support.server import CHAT, serving
from support.virtual import contract_of, hardware, traffic_class

BUDGETS = {"p95_ttft_ms": 3000, "p95_tpot_ms": 100}


def chats(per_second, prompt, output, tenant="a"):
    return SteadySource("chat", per_second, (prompt * 3 // 4, prompt), (output, output), tenant)


def write_log(path, sources, *, keys=(), seconds=20, blocks=2048, seed=1, **sections):
    contract = contract_of({"chat": traffic_class(**BUDGETS | dict(keys))}, **sections)
    telemetry = Telemetry(contract, dict, path)
    simulation = Simulation(
        contract, {"default": hardware(blocks)}, seed, lambda attempt: telemetry.record(attempt.record())
    )
    simulation.play(generate(sources, seconds, seed))
    telemetry.close()
    return path


@pytest.fixture
def diagnose(capsys):
    def run(source, *options):
        status = main(["diagnose", str(source), "--json", *options])
        found = json.loads(capsys.readouterr().out)
        assert status == (found["bottleneck"] is not None) == (not found["passed"])
        return found

    return run


# By name: the trouble, the bottleneck, the first key named, and a change to that key.
TROUBLES = {
    "no waiting allowed": (
        {"sources": [chats(1.5, 200, 10)], "keys": {"queue_policy": "refuse"}},
        ("admission", "traffic_classes.chat.queue_policy"),
        {"keys": {"queue_policy": "delay"}},
    ),
    "too many prompts": (
        {"sources": [chats(1.5, 800, 5)]},
        ("prefill", "traffic_classes.chat.max_prompt_tokens"),
        {"keys": {"max_prompt_tokens": 620}},
    ),
    "prompts late even alone": (
        {"sources": [chats(0.1, 2000, 5)], "seconds": 60},
        ("prefill", "traffic_classes.chat.max_prompt_tokens"),
        None,
    ),
    "too many replies": (
        {"sources": [chats(2, 20, 100)], "keys": {"p95_tpot_ms": 20}},
        ("decode", "traffic_classes.chat.p95_tpot_ms"),
        {"keys": {"p95_tpot_ms": 100}},
    ),
    "replies slow even alone": (
        {"sources": [chats(0.3, 20, 20)], "keys": {"p95_tpot_ms": 10}},
        ("decode", "traffic_classes.chat.p95_tpot_ms"),
        {"keys": {"p95_tpot_ms": 100}},
    ),
    "a small pool": (
        {"sources": [chats(1.5, 100, 80)], "blocks": 16},
        ("kv", "backends.default.engine.kv_cache.tokens"),
        {"blocks": 512},
    ),
    "a flood": (
        {"sources": [chats(6, 200, 5, "noisy"), chats(0.4, 200, 5, "a"), chats(0.4, 200, 5, "b")]},
        ("tenant", "tenants.noisy.quotas.tokens_per_minute"),
        {"tenants": {"noisy": {"quotas": {"tokens_per_minute": 900}}, "*": {}}},
    ),
    "everyone at once, one of them larger": (
        {"sources": [chats(3.4, 200, 5, "a"), chats(1.6, 200, 5, "b")]},
        ("prefill", "traffic_classes.chat.max_prompt_tokens"),
        None,
    ),
    "one tenant and a stray request": (
        {"sources": [chats(6, 200, 5, "a"), chats(0.1, 200, 5, "b")]},
        ("prefill", "traffic_classes.chat.max_prompt_tokens"),
        None,
    ),
    "overload that is only observed": (
        {"sources": [chats(4, 200, 5)], "mode": "observe"},
        ("prefill", "traffic_classes.chat.mode"),
        None,
    ),
    "everyone at once": (
        {"sources": [chats(3, 200, 5, "a"), chats(2, 200, 5, "b"), chats(2, 200, 5, "c")]},
        ("prefill", "traffic_classes.chat.max_prompt_tokens"),
        None,
    ),
}


@pytest.mark.parametrize("name", TROUBLES)
def test_each_bottleneck_is_named_and_the_change_that_it_suggests_cures_it(name, tmp_path, diagnose):
    trouble, named, cure = TROUBLES[name]
    found = diagnose(write_log(tmp_path / "before", **trouble))
    assert (found["bottleneck"], found["changes"][0]["key"]) == named, found["evidence"]
    if cure:
        after = diagnose(write_log(tmp_path / "after", **trouble | cure))
        assert after["classes"]["chat"]["attainment"] >= 0.95
        assert after["bottleneck"] == ("rejections" if after["classes"]["chat"]["rejected_for"] else None)


def test_the_text_gives_the_verdict_the_evidence_and_the_keys(tmp_path, capsys):
    assert main(["diagnose", str(write_log(tmp_path / "log", **TROUBLES["a flood"][0]))]) == 1
    out = capsys.readouterr().out
    assert out.startswith("Bottleneck: tenant. Tenant 'noisy' sends most of the load")
    assert "- 'noisy' asked for 88% of the work, and the next tenant for 6%. It missed " in out
    assert "Change one of these:\n  tenants.noisy.quotas.tokens_per_minute: " in out


def test_minutes_leave_out_trouble_that_has_passed(tmp_path, diagnose):
    log = write_log(tmp_path / "log", **TROUBLES["too many prompts"][0])
    calm = map(json.loads, write_log(tmp_path / "calm", [chats(0.5, 50, 5)]).read_text().splitlines())
    log.write_text(
        log.read_text() + "".join(json.dumps(r | {"arrived_at": r["arrived_at"] + 600}) + "\n" for r in calm)
    )
    assert diagnose(log)["bottleneck"] == "prefill"
    assert diagnose(log, "--minutes", "5")["summary"].startswith("All is well: 10 of 10 ")


def test_requests_refused_before_they_had_a_class_suggest_no_key_of_one(tmp_path, diagnose):
    (tmp_path / "log").write_text('{"version": 1, "arrived_at": 1, "outcome": "refused", "missed_in": "backend"}')
    assert [change["key"] for change in diagnose(tmp_path / "log")["changes"]] == ["backends.NAME"]


def write_turns(path, turns):
    """Each is a session, a turn and the reason for refusing it, if it was refused."""
    lines = [
        {"version": 1, "arrived_at": 1, "class": "agent", "session": session, "turn": turn, "rejection_reason": reason}
        | {"outcome": "refused" if reason else "within_budget", "missed_in": "kv" if reason else None}
        for session, turn, reason in turns
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_broken_sessions_fail_a_class_whose_requests_are_within_budget(tmp_path, diagnose):
    turns = [(session, turn, None) for session in "ab" for turn in range(1, 20)] + [("a", 20, "kv_pressure")]
    found = diagnose(write_turns(tmp_path / "log", turns))
    assert (found["bottleneck"], found["classes"]["agent"]["sessions"]) == (
        "kv",
        {"begun": 2, "refused": 0, "broken": 1},
    )
    assert found["evidence"][0] == "Classes in which over 5% of sessions broke midway: agent."
    assert diagnose(write_turns(tmp_path / "log", [*turns, ("a", 20, None)]))["passed"]


@pytest.mark.parametrize(("ttft_s", "broken"), [(None, 1), (99, 0)])
def test_a_late_turn_breaks_its_session_if_it_got_no_token(tmp_path, diagnose, ttft_s, broken):
    line = {"version": 1, "arrived_at": 1, "class": "agent", "session": "a", "turn": 2, "time_to_first_token": ttft_s}
    (tmp_path / "log").write_text(json.dumps(line | {"outcome": "late", "missed_in": "prefill"}))
    assert diagnose(tmp_path / "log")["classes"]["agent"]["sessions"] == {"begun": 1, "refused": 0, "broken": broken}


def test_sessions_that_are_turned_away_call_for_a_replica(tmp_path, diagnose):
    found = diagnose(write_turns(tmp_path / "log", [("a", 1, None), ("a", 2, None), ("b", 1.0, "sessions_full")]))
    assert found["summary"].startswith("The backend has no room for more sessions")
    assert "1 first turns got sessions_full; other refusals are not counted here." in " ".join(found["evidence"])
    assert found["changes"][0]["how"].startswith("add a replica")


def write_lines(path, *groups):
    """Each group is a count, a tenant, a class and the reason for which they were turned away, if they were."""
    lines = []
    for count, tenant, name, reason in groups:
        outcome = {None: "within_budget", "backend_unavailable": "refused"}.get(reason, "rejected")
        line = {"version": 1, "arrived_at": 1, "tenant": tenant, "class": name, "outcome": outcome}
        line |= {"rejection_reason": reason, "missed_in": "backend"} if reason else {"backend": "main"}
        lines += [line | {"generated_tokens": 0 if reason else 5}] * count
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize(
    ("rejected", "subject", "tenant", "key"),
    [
        ((200, "a", "chat", "invalid_request"), "The service had 200 of 300", "a", None),
        ((200, None, None, "invalid_api_key"), "The service had 200 of 300", None, "tenants.NAME.api_keys"),
        ((4, "b", "chat", "quota_exceeded"), "Tenant 'b' had 4 of 4", "b", "tenants.b.quotas"),
        (
            (4, "a", "long", "prompt_exceeds_class_budget"),
            "Class long had 4 of 4",
            "a",
            "traffic_classes.long.max_prompt_tokens",
        ),
    ],
)
def test_mostly_rejected_callers_are_named_with_the_reason_and_the_rule(
    rejected, subject, tenant, key, tmp_path, diagnose
):
    found = diagnose(write_lines(tmp_path / "log", (100, "a", "chat", None), rejected))
    assert (found["bottleneck"], found["tenant"]) == ("rejections", tenant)
    assert found["summary"].startswith(f"{subject} requests rejected: {rejected[0]} for {rejected[3]} (4")
    assert [change["key"] for change in found["changes"]] == [key] * bool(key)


@pytest.mark.parametrize(("count", "summary"), [(2, "All is well: 100 of 100 "), (30, "No bottleneck: 100 of 100 ")])
def test_a_minority_of_rejections_passes_and_is_mentioned(count, summary, tmp_path, diagnose):
    found = diagnose(write_lines(tmp_path / "log", (100, "a", "chat", None), (count, "a", None, "invalid_request")))
    assert (found["passed"], found["summary"][: len(summary)]) == (True, summary)
    assert f"{count} for invalid_request (400)" in found["evidence"][-1]


def test_a_backend_that_is_down_as_a_long_log_ends_is_named(tmp_path, diagnose):
    served, refused = (500, "a", "chat", None), (3, "a", "chat", "backend_unavailable")
    assert diagnose(write_lines(tmp_path / "log", served, refused))["changes"][0]["key"] == "backends.main"
    assert diagnose(write_lines(tmp_path / "log", served, refused, served))["passed"]


@pytest.mark.parametrize(
    ("reason", "then"),
    [
        ("backend_unavailable", [{"outcome": "within_budget", "generated_tokens": 0, "time_to_first_token": 0.1}]),
        ("shutting_down", []),
    ],
    ids=["embeddings are served again", "the gateway stops"],
)
def test_a_backend_that_works_is_not_said_to_be_down(reason, then, tmp_path, diagnose):
    log = write_lines(tmp_path / "log", (500, "a", "chat", None))
    failed = {"outcome": "failed", "missed_in": "backend", "rejection_reason": reason}
    line = {"version": 1, "arrived_at": 2, "class": "chat", "backend": "main"}
    log.write_text("\n".join([log.read_text(), *(json.dumps(line | each) for each in [*[failed] * 3, *then])]))
    assert diagnose(log)["passed"]


def test_under_observe_it_says_what_enforcing_would_do_and_how_good_the_forecasts_were(tmp_path, diagnose):
    log = write_log(tmp_path / "log", **TROUBLES["overload that is only observed"][0])
    lines = list(map(json.loads, log.read_text().splitlines()))
    refused = sum(line["would_decide"].endswith("refuse") for line in lines)
    found = diagnose(log)
    assert found["classes"]["chat"]["would"]["refuse"] == refused > 0
    assert found["classes"]["chat"]["forecast"]["requests"] == len(lines)
    assert found["summary"].startswith("Observed requests queue in the backend")
    assert f"refuse {refused}. The TTFT of chat was " in " ".join(found["evidence"])


def test_a_live_server_and_its_log_agree_on_rejections_and_on_what_was_observed(tmp_path, diagnose):
    tenants = {"a": {"quotas": {"requests_per_minute": 1}}, "anonymous": {}}
    with serving(tmp_path, tenants=tenants, mode="observe") as server:
        for index, tenant in enumerate(["a", "a", *["stranger"] * 4]):
            server.complete(tenant_id=tenant, request_id=f"r{index}")
            server.record(f"r{index}")
        live, logged = diagnose(server.url), diagnose(tmp_path / "requests.jsonl")
    assert live["summary"] == "The service had 4 of 6 requests rejected: 4 for unknown_tenant (403), by tenants."
    assert live["classes"]["chat"]["would"]["refuse"] == 1
    for found in (live, logged):
        found["would"] = found["classes"]["chat"]["would"]
    assert [live[key] for key in ("summary", "changes", "would")] == [
        logged[k] for k in ("summary", "changes", "would")
    ]


def test_redis_being_down_is_named(tmp_path, diagnose):
    with redis_server(tmp_path) as redis, serving(tmp_path, state={"redis": {"url": redis.url}}) as server:
        assert diagnose(server.url)["passed"]
        redis.kill()
        until(lambda: not server.status()["store"]["up"])
        found = diagnose(server.url)
    assert (found["bottleneck"], found["changes"][0]["key"]) == ("store", "state.redis.url")


def test_lines_that_are_not_records_are_counted_and_the_first_is_named(tmp_path, diagnose):
    log = write_log(tmp_path / "log", [chats(0.5, 50, 5)])
    log.write_bytes(gzip.compress(f'{log.read_text()}INFO draining\n{{"version": 1, "arr'.encode("utf-16")))
    found = diagnose(log)
    assert found["classes"]["chat"]["offered"] == 10
    assert found["notes"][0].startswith(
        f"2 of 12 lines were left out. The first is {log}:11: not one whole JSON object"
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "log:1: the file is empty"),
        ("time,tokens\n1,2\n", "log:1: not one whole JSON object"),
        ('{"version": 2, "arrived_at": 1, "outcome": "late"}', "reads logs of version 1, not `2`"),
        ('{"version": 1, "arrived_at": 1, "outcome": []}', "`outcome` must be an outcome"),
        ('{"version": 1, "arrived_at": 1, "outcome": "late"}', "has no `missed_in`"),
        ('{"version": 1, "arrived_at": 1, "outcome": "rejected", "turn": 0}', "`turn` must be a whole number"),
        ('{"version": 1, "arrived_at": NaN, "outcome": "rejected"}', "`arrived_at` must be a number"),
    ],
)
def test_a_file_with_no_record_gets_its_line_and_the_cause(text, said, tmp_path, capsys):
    (tmp_path / "log").write_text(text)
    assert main(["diagnose", str(tmp_path / "log")]) == 2
    assert said in capsys.readouterr().err


def test_a_live_server_and_its_log_agree(tmp_path, monkeypatch, diagnose, capsys):
    monkeypatch.setenv("KVGATE_ADMIN_KEY", "secret")
    classes = {"chat": {key: CHAT[key] for key in CHAT if key != "max_queue_ms"} | {"queue_policy": "refuse"}}
    with serving(tmp_path, traffic_classes=classes, sizes={"step_sequences": 1}) as server:
        server.operator_headers = {"Authorization": "Bearer secret"}
        assert diagnose(server.url)["summary"] == "No request has tested the promise."
        server.complete()
        assert diagnose(f"{server.url}/v1/")["summary"].startswith("All is well: 1 of 1 ")

        server.occupy(max_tokens=50)
        assert server.complete(request_id="refused").status_code == 503
        server.record("refused")
        live, logged = diagnose(server.url), diagnose(Path(tmp_path, "requests.jsonl"))
        assert (live["bottleneck"], live["classes"]["chat"]["attainment"]) == ("admission", 0.5)
        assert [live[key] for key in ("bottleneck", "changes")] == [logged[key] for key in ("bottleneck", "changes")]
        assert "Backend default now has 0 waiting, 0 in prefill and 1 in decode" in live["evidence"][-1]

        monkeypatch.delenv("KVGATE_ADMIN_KEY")
        assert [main(["diagnose", url]) for url in (server.url, f"{server.url}/other")] == [2, 2]
        err = capsys.readouterr().err
        assert "answered 401; set KVGATE_ADMIN_KEY to the gateway's admin key" in err
        assert "answered 404; is it a kvgate server?" in err


def test_a_backend_that_is_not_up_is_named(tmp_path, diagnose):
    with serving(tmp_path, ready=False, prepare=lambda gate: (gate.folder / "slow_load").touch()) as server:
        server.wait_until("loading")
        found = diagnose(server.url)
        (server.gate.folder / "slow_load").unlink()
    assert (found["bottleneck"], found["evidence"][0]) == ("backend", "Backend default is loading.")


def test_a_proxy_in_the_environment_is_not_used(tmp_path, monkeypatch, diagnose):
    with serving(tmp_path) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert diagnose(server.url)["passed"]


def test_a_server_that_is_not_there_is_2(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["diagnose", f"http://127.0.0.1:{unused.getsockname()[1]}"]) == 2
    assert "cannot reach" in capsys.readouterr().err
