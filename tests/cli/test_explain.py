"""kvgate explain and kvgate test, on the examples and beside a real server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvgate.cli import main
from support.server import CHAT, serving

ROOT = Path(__file__).parents[2]
PROFILE = ["--profile", "llama-2-70b-4xh100.json"]
CHAT_REQUEST = {"tenant_id": "acme", "task_type": "chat", "prompt_tokens": 800, "max_tokens": 200}
CASE = "cases:\n  - name: one\n    request: {tenant_id: acme, prompt_tokens: 10}\n    expect: {decision: accept}\n"


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "planning", tmp_path / "planning"))


@pytest.fixture
def explain(capsys):
    def run(request, load=None, contract="contract.yaml", options=PROFILE):
        Path("r.json").write_text(json.dumps(request))
        Path("l.yaml").write_text(json.dumps(load or {}))
        status = main(["explain", str(contract), "r.json", "--load", "l.yaml", "--json", *options])
        told = json.loads(capsys.readouterr().out)
        assert told["passed"] == (status == 0)
        return {"status": status, **told}

    return run


def test_the_example_cases_pass_and_reach_every_rule(capsys):
    assert main(["test", "contract.yaml", "cases.yaml", "--strict", *PROFILE]) == 0
    assert "14 passed, 0 failed; 12 of 12 rules reached." in capsys.readouterr().out


def test_a_backends_limits_are_named_by_their_contract_keys(explain):
    rules = {step["rule"] for step in explain(CHAT_REQUEST, {"version": 1})["steps"]}
    assert {"backends.main.engine.model", "backends.main.engine.kv_cache.tokens"} <= rules


def test_cases_cover_adapters_formats_and_n(capsys):
    Path("c.yaml").write_text("""
service: s
backends: {main: {engine: {adapters: {sql: ./sql}}}}
traffic_classes: {extract: {max_prompt_tokens: 99, max_output_tokens: 99, require_structured_output: true}}
tenants: {acme: {quotas: {tokens_per_day: 200}}, guest: {adapters: []}}
""")
    Path("t.yaml").write_text("""
cases:
  - {name: a, request: &a {tenant_id: acme, prompt_tokens: 20, model: sql, structured: yes}, expect: {decision: accept}}
  - {name: b, request: {<<: *a, n: 4}, expect: {decision: accept, max_tokens: 45}}
  - {name: c, request: {<<: *a, tenant_id: guest}, expect: {decision: refuse, rule: tenants.guest.adapters}}
  - {name: d, request: {<<: *a, structured: false}, expect: {decision: refuse, reason: invalid_request}}
""")
    assert main(["test", "c.yaml", "t.yaml", "--json", *PROFILE]) == 0
    told = json.loads(capsys.readouterr().out)
    reached = {"tenants.guest.adapters", "traffic_classes.extract.require_structured_output"}
    assert set(told["rules"]) - set(told["unreached"]) == reached


def test_a_ceiling_is_lowered_to_the_days_quota_in_an_explanation_and_in_a_case(explain):
    Path("c.yaml").write_text("""
service: s
traffic_classes: {chat: {max_prompt_tokens: 99, max_output_tokens: 99}}
tenants: {acme: {quotas: {tokens_per_day: 200}}}
""")
    asked = {"tenant_id": "acme", "prompt_tokens": 20, "max_tokens": 90}
    ceiling, load = asked | {"max_tokens_is_ceiling": True}, {"tokens_today": 150}
    assert explain(asked, load, "c.yaml")["decision"] == "refuse"
    assert explain(ceiling, load, "c.yaml")["max_tokens"] == 30
    case = {"name": "a", "request": ceiling, "load": load, "expect": {"decision": "reduce", "max_tokens": 30}}
    Path("t.yaml").write_text(json.dumps({"cases": [case]}))
    assert main(["test", "c.yaml", "t.yaml", *PROFILE]) == 0


def test_an_edit_that_changes_a_decision_fails_its_case_and_says_how(capsys):
    Path("contract.yaml").write_text(Path("contract.yaml").read_text().replace("tokens: 2000", "tokens: 3000"))
    assert main(["test", "contract.yaml", "cases.yaml", *PROFILE]) == 1
    out = capsys.readouterr().out
    assert (
        "FAILED  a chat cannot carry a document (cases.yaml:17)\n        decision: expected refuse, got accept" in out
    )
    assert "No case reaches:\n  traffic_classes.chat.max_prompt_tokens\n\n13 passed, 1 failed" in out


def test_a_rule_that_is_only_passed_is_not_reached_and_strict_fails_on_that(capsys):
    Path("one.yaml").write_text(CASE)
    assert main(["test", "contract.yaml", "one.yaml", "--strict", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["cases"][0]["passed"], result["unreached"]) == (True, result["rules"])
    assert main(["test", "contract.yaml", "one.yaml"]) == 0
    assert "stand-in" in capsys.readouterr().out


def test_every_kind_of_rule_that_can_be_named_as_unreached_can_be_reached(capsys):
    size = {"max_prompt_tokens": 4000, "max_output_tokens": 400}
    classes = {
        "moved": {"max_prompt_tokens": 10, "max_output_tokens": 10},
        "cut": size | {"reduce": {"prompt": "keep_tail", "output": {"min_tokens": 10}}},
        "never": size | {"queue_policy": "refuse"},
        "patient": size | {"p95_ttft_ms": 1000, "max_queue_ms": 600_000},
        "small": size | {"max_kv_percent": "0.5%"},
    }
    quotas = {"max_concurrent_requests": 1, "tokens_per_minute": 3000, "max_prompt_tokens": 2900}
    tenants = {"a": {}, "b": {"plan": "free"}, "c": {"quotas": {"max_kv_percent": "0.5%"}}, "d": {"backends": "two"}}
    contract = {"service": "s", "backends": {"one": {}, "two": {}}, "traffic_classes": classes, "tenants": tenants}
    contract |= {"plans": {"free": {"quotas": quotas}}, "guards": {"reject_if_prompt_exceeds_class_budget": False}}
    busy = {"backends": {"one": {"prefill_tokens": 50_000}}}

    def case(decision, tenant, name, prompt, load=None, **more):
        request = {"tenant_id": tenant, "task_type": name, "prompt_tokens": prompt, **more}
        return {"name": name, "request": request, "load": load or {}, "expect": {"decision": decision}}

    cases = [
        case("accept", "a", "moved", 50),
        case("reduce", "a", "cut", 5000),
        case("reduce", "a", "cut", 100, max_tokens=399, deadline_ms=3000),
        case("refuse", "a", "never", 50, busy),
        case("delay", "a", "patient", 50, busy),
        case("refuse", "a", "small", 3000),
        case("refuse", "b", "never", 2950),
        case("refuse", "b", "never", 2800, max_tokens=400),
        case("refuse", "b", "never", 9, {"earlier": {"request": {"tenant_id": "b", "prompt_tokens": 9}}}),
        case("refuse", "c", "never", 3000),
        case("refuse", "d", "never", 9, model="one"),
    ]
    Path("c.yaml").write_text(json.dumps(contract))
    Path("t.yaml").write_text(json.dumps({"cases": cases}))
    status = main(["test", "c.yaml", "t.yaml", "--json", *PROFILE])
    result = json.loads(capsys.readouterr().out)
    assert [each for each in result["cases"] if not each["passed"]] == []
    plain = ("max_prompt_tokens", "max_output_tokens")
    assert [rule for rule in result["unreached"] if not (rule.startswith("traffic") and rule.endswith(plain))] == []
    assert (status, len(result["rules"]) - len(result["unreached"])) == (0, 14)


@pytest.mark.parametrize(("earlier", "routes"), [(0, False), (1, False), (4, False), (4, True)])
def test_the_manuals_decisions_are_real(explain, earlier, routes):
    chat, contract = {"tenant_id": "new", "task_type": "chat", "prompt_tokens": 1200}, Path("contract.yaml")
    if routes:
        keys = "priority: high\n    queue_policy: delay_or_route\n    route_to: [batch]"
        contract.write_text(contract.read_text().replace("priority: high", keys))
    told = explain(chat, {"earlier": [{"count": earlier, "request": chat}]} if earlier else None)
    quotes = (ROOT / "docs" / "reference" / "decisions.md").read_text().replace("\n> ", " ")
    assert told["steps"][-1]["detail"] in quotes


def test_the_manuals_explanation_is_real(capsys):
    assert main(["explain", "contract.yaml", "request.json", "--load", "load.yaml", *PROFILE]) == 0
    out = capsys.readouterr().out
    shown = (ROOT / "docs" / "reference" / "cli.md").read_text().split("```text\n")[1].partition("```")[0]
    assert [line.split()[:2] for line in shown.splitlines()] == [line.split()[:2] for line in out.splitlines()]


@pytest.mark.parametrize(
    ("changes", "load", "status", "stage", "reason"),
    [
        ({}, None, 0, "admission", None),
        ({"tenant_id": None}, None, 0, "identity", "missing_tenant"),
        ({"task_type": "poem"}, None, 0, "selection", "unknown_class"),
        ({"prompt_tokens": 2001}, None, 0, "size", "prompt_exceeds_class_budget"),
        ({"tenant_id": "new"}, {"tokens_today": 99_500}, 0, "quota", "quota_exceeded"),
        ({"deadline_ms": 100}, None, 1, "admission", "deadline_unreachable"),
        ({}, {"earlier": [{"count": 3, "request": CHAT_REQUEST}]}, 0, "admission", "backend_busy"),
        ({}, {"backends": {"main": {"kv_percent": 95}}}, 1, "admission", "kv_pressure"),
        ({}, {"backends": {"main": {"down": True}}}, 1, "admission", "backend_unavailable"),
    ],
)
def test_the_last_step_is_the_one_that_decides(changes, load, status, stage, reason, explain):
    told = explain(CHAT_REQUEST | changes, load)
    *passed, last = told["steps"]
    assert (told["status"], last["stage"], last["result"], told["reason"]) == (status, stage, told["decision"], reason)
    assert {step["result"] for step in passed} <= {"pass", "over"}


def test_more_replicas_or_more_time_absorb_a_burst(explain):
    burst = {"count": 12, "request": CHAT_REQUEST}
    assert explain(CHAT_REQUEST, {"earlier": burst})["decision"] == "refuse"
    assert explain(CHAT_REQUEST, {"earlier": burst | {"over_seconds": 12}})["decision"] == "accept"
    assert explain(CHAT_REQUEST, {"earlier": burst}, options=[*PROFILE, "--replicas", "8"])["decision"] == "accept"


def test_it_answers_as_the_server_does(tmp_path, explain):
    classes = {"chat": CHAT | {"max_output_tokens": 50}, "cut": CHAT | {"reduce": {"prompt": "keep_tail"}}}
    requests = [
        {"prompt_tokens": 20, "max_tokens": 99},
        {"prompt_tokens": 5000, "task_type": "chat"},
        {"prompt_tokens": 1500, "model": "cut", "max_tokens": 9},
        {"prompt_tokens": 9, "task_type": "poem"},
    ]
    with serving(tmp_path / "server", traffic_classes=classes) as server:
        for request in requests:
            served = server.http.post("/kvgate/decide", json=request).json() | {"forecast": None}
            told = explain(request, contract=server.contract) | {"forecast": None}
            assert {key: told[key] for key in served} == served


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("prompt_tokens", "promt_tokens", "t.yaml:3:32: error[unknown-key]"),
        ("accept", "acept", "did you mean `accept`?"),
        ("    expect: {decision: accept}\n", "", "needs `expect`"),
        ("    expect", "    load: {backends: {mian: {}}}\n    expect", "t.yaml:4:23: error[unknown-name]"),
        ("    expect", "    load: {backends: {main: {kv_percent: 0.9}}}\n    expect", "could be a fraction"),
        (
            "    expect",
            "    load: {earlier: {request: {prompt_tokens: 5}}}\n    expect",
            "t.yaml:4: an earlier request",
        ),
        ("    expect", "    load: {earlier: {count: 99999, request: {prompt_tokens: 5}}}\n    expect", "at most 20000"),
        ("cases:", "version: 2\ncases:", "reads cases files of version 1"),
        (CASE, "cases: []", "`cases` is empty"),
        (CASE, "# soon\n", "a cases file has the keys version, cases"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_cases_file_gets_its_line_and_the_cause(old, new, said, capsys):
    Path("t.yaml").write_text(CASE.replace(old, new))
    assert main(["test", "contract.yaml", "t.yaml"]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (json.dumps(CHAT_REQUEST).encode("utf-16"), 0, ""),
        (b'{"prompt_tokens": 5,\n}', 2, "(line 2, column 1)"),
        (b'{"prompt_tokens": 5, "max_token": 1}', 2, "max_tokens"),
        (b'{"prompt": "Hello"}', 2, "give `prompt_tokens`"),
        (b'{"tenant_id": "\xe9"}', 2, "save it as UTF-8"),
    ],
)
def test_a_request_file_is_read_or_its_fault_is_named(content, status, said, capsys):
    Path("r.json").write_bytes(content)
    assert main(["explain", "contract.yaml", "r.json"]) == status
    assert said in capsys.readouterr().err


def test_an_absent_file_is_2_and_a_broken_contract_is_1():
    assert main(["explain", "contract.yaml", "absent.json"]) == 2
    assert main(["test", "absent.yaml", "cases.yaml"]) == 2
    assert main(["test", "cases.yaml", "cases.yaml"]) == 1


def test_planning_needs_only_the_light_install():
    Path("log.jsonl").write_text('{"version": 1, "arrived_at": 0, "outcome": "within_budget"}')
    Path("one.yaml").write_text(CASE)
    script = """if True:
        import sys
        absent = "torch numpy starlette uvicorn opentelemetry tokenizers jinja2 huggingface_hub psutil aiohttp numba"
        sys.modules.update(dict.fromkeys([*absent.split(), "prometheus_client"]))
        from kvgate.cli import main
        print(*[main(command.split()) for command in sys.argv[1:]], file=sys.stderr)
    """
    commands = [
        "profile contract.yaml --gpu 4xh100 --output p.json",
        "validate contract.yaml --profile p.json --replicas auto",
        "explain contract.yaml request.json",
        "test contract.yaml one.yaml",
        "diagnose log.jsonl",
        "profile --output p.json",
        "profile --output p.json --gpu h100 --model absent/model",
    ]
    done = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, text=True)
    assert done.stderr.endswith("0 0 0 0 0 2 2\n"), done.stderr
    assert done.stderr.count("the `serve` extra") == 2
