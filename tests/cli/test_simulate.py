import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvgate.cli import main
from support.planning import PLAY, PROFILE, ROOT, folder, run, write  # noqa: F401 (`folder` is a fixture)
from support.server import serving, user


def test_simulate_runs_the_contracts_replicas_and_names_what_it_leaves_out(capsys):
    write("new.yaml", backends={"main": {"engine": {"replicas": 3, "kv_cache": {"host_tokens": 64}}}})
    _, result = run(capsys, "simulate", "new.yaml", *PLAY)
    assert result["backends"]["main"]["replicas"] == 3
    assert "backend main is simulated without its KV tiers" in result["notes"]


def test_without_admission_nothing_is_refused_and_the_budgets_still_judge(capsys):
    status, result = run(capsys, "simulate", "old.yaml", *PLAY, "--rate", "50", "--without-admission")
    outcomes = result["total"]["outcomes"]
    assert (status, result["without_admission"], outcomes["refused"]) == (1, True, 0)
    assert outcomes["late"] > 0
    assert result["sessions"] == {"offered": 0, "finished": 0, "refused": 0, "broken": 0}


def test_simulate_exits_1_when_the_contract_is_missed_and_replicas_mend_it(capsys):
    status, result = run(capsys, "simulate", "old.yaml", *PLAY)
    assert (status, result["kept"], result["total"]["requests"], list(result["tenants"])) == (
        0,
        True,
        20,
        ["big", "small"],
    )
    assert main(["simulate", "old.yaml", *PLAY, "--rate", "50"]) == 1
    assert "Missed: chat had" in capsys.readouterr().out
    status, result = run(capsys, "simulate", "old.yaml", *PLAY, "--rate", "50", "--replicas", "auto")
    kept = {each["replicas"]: each["kept"] for each in result["sizing"]}
    count = result["backends"]["default"]["replicas"]
    assert (status, kept[count - 1], kept[count]) == (0, False, True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["simulate", "old.yaml", "--trace", "absent", "--profile", PROFILE], "cannot read absent"),
        (["simulate", "old.yaml", "--trace", "trace.csv", "--profile", "trace.csv"], "trace.csv:1: not valid JSON"),
        (["simulate", "old.yaml", "--trace", "old.yaml", "--profile", PROFILE], "old.yaml:1:1: unknown key `service`"),
        (["simulate", "old.yaml", *PLAY, "--replicas", "0"], "from 1 to"),
        (["simulate", "old.yaml", *PLAY, "--replicas", "other=2"], "the backends are default"),
        (["simulate", "old.yaml", *PLAY, "--rate", "nan"], "is not a number"),
        (["diff", "old.yaml", "old.yaml", "--rate", "2"], "need a --trace"),
        (["diff", "old.yaml", "old.yaml", *PLAY, "--replicas", "auto"], "takes a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_usage_is_explained(capsys, arguments, said):
    assert main(arguments) == 2
    assert said in capsys.readouterr().err


def test_a_fleet_too_large_to_hold_is_refused(capsys):
    contract = write("large.yaml", backends={"main": {"engine": {"kv_cache": {"tokens": 1_000_000}}}})
    assert main(["simulate", contract, *PLAY, "--replicas", "1000"]) == 2
    assert "too many to simulate" in capsys.readouterr().err


def test_the_examples_simulate_in_a_plain_install():
    arguments = ["simulate", "contracts/gpu.yaml", "--trace", "examples/planning/mix.yaml", "--profile", PROFILE]
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "starlette", "opentelemetry", "tokenizers", "aiohttp", "psutil"]))
from kvgate.cli import main
sys.exit(main({arguments} + ["--rate", "0.05"]) or main(["diff", "contracts/gpu.yaml", "contracts/gpu.yaml"]))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Prefix cache:" in done.stdout


@pytest.mark.parametrize("command", [["simulate"], ["diff", "old.yaml"]])
def test_a_report_never_replaces_a_backends_profile(capsys, command):
    Path("p.json").write_text(Path(PROFILE).read_text())
    assert main([*command, "old.yaml", *PLAY[:3], "default=p.json", "--html", "p.json"]) == 2
    assert "--html would replace p.json" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["simulate"], ["diff", "old.yaml"]])
def test_traffic_that_was_not_made_for_the_contract_is_told_why_it_is_rejected(capsys, command):
    Path("trace.csv").write_text("at_s,prompt_tokens,output_tokens,class\n0,9,1,chat\n1,9,1,\n2,9,1,bulk\n")
    quotas = {"quotas": {"requests_per_minute": 1}}
    _, result = run(capsys, *command, write("new.yaml", tenants={"*": quotas}), *PLAY)
    of_class, of_tenant = result["notes"]
    assert "such as `bulk`, and the contract has chat" in of_class
    assert "`default`, which had 2 of 3 requests rejected" in of_tenant
    assert result["profiles"] == {"default": "llama-2-70b-32k on 4xh100, fitted to a table of step times"}
    assert run(capsys, *command, write("new.yaml", tenants={"default": quotas}), *PLAY)[1]["notes"] == [of_class]


def test_a_servers_own_log_replays_with_the_same_decisions(capsys, tmp_path):
    classes = {"chat": {"max_prompt_tokens": 100, "max_output_tokens": 50}}
    with serving(tmp_path, traffic_classes=classes) as server:
        for text in ("[[Hi]]", "long " * 200):
            server.http.post("/v1/chat/completions", json={"model": "any", "messages": user(text)})
    [log] = tmp_path.glob("*.jsonl")
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    _, result = run(capsys, "simulate", write("c.yaml", traffic_classes=classes), "--trace", str(log), *PLAY[2:])
    assert result["total"]["refusals"] == {logged[1]["rejection_reason"]: 1}
    assert result["total"]["generated_tokens"] == sum(line["generated_tokens"] for line in logged) > 0


def test_an_upstream_has_a_replica_for_each_url_and_its_scheduler_is_said_to_be_ours(capsys):
    upstream = {"kind": "vllm", "urls": ["http://a/v1", "http://b/v1"], "model": "m"}
    _, result = run(capsys, "simulate", write("up.yaml", backends={"pool": {"upstream": upstream}}), *PLAY)
    assert result["backends"]["pool"]["replicas"] == 2
    assert result["notes"] == ["backend pool is simulated with kvgate's scheduler, not that of vllm"]


def agents(per_second, seconds, turns):
    sessions = {"turns": turns, "added_tokens": 50, "pause_ms": 100}
    source = {"per_second": per_second, "prompt_tokens": 300, "output_tokens": 5, "sessions": sessions}
    Path("mix.yaml").write_text(yaml.safe_dump({"seconds": seconds, "sources": {"agent": source}}))
    return ["--trace", "mix.yaml", "--profile", PROFILE]


def test_a_fleet_is_not_sized_by_turning_sessions_away(capsys):
    burst = ["simulate", write("new.yaml", {"p95_ttft_ms": 400}), *agents(200, 0.05, 20)]
    assert main(burst) == 0
    assert "sessions were turned away at their first turn." in capsys.readouterr().out.splitlines()[-1]
    status, result = run(capsys, *burst, "--replicas", "auto")
    assert (status, result["sessions"]["refused"]) == (0, 0)
    assert [result["sizing"][0][key] for key in ("replicas", "kept", "passed")] == [1, True, False]


def test_sizing_fails_if_no_fleet_lets_the_sessions_in(capsys, monkeypatch):
    monkeypatch.setattr("kvgate.cli.fleet.MAX_REPLICAS", 1)
    burst = ["simulate", write("new.yaml", {"p95_ttft_ms": 400}), *agents(200, 0.05, 20)]
    assert main([*burst, "--replicas", "auto", "--html", "report.html"]) == 1
    assert "With 1, only " in capsys.readouterr().out
    report = Path("report.html").read_text()
    assert ("the promise holds" in report, "sessions refused" in report) == (False, True)


@pytest.mark.parametrize("retries", [0, 2])
def test_sizing_does_not_count_sessions_that_a_quota_turned_away(capsys, retries):
    play, tenants = agents(1, 5, 2), {"capped": {"quotas": {"requests_per_minute": 2}}, "*": {"weight": 1}}
    with Path("mix.yaml").open("a") as mix:
        sizes = "prompt_tokens: 30, output_tokens: 5, sessions: {turns: 1, added_tokens: 1, pause_ms: 1}"
        mix.write(f"  capped: {{per_second: 4, tenants: capped, retries: {retries}, {sizes}}}\n")
    status, result = run(capsys, "simulate", write("new.yaml", tenants=tenants), *play, "--replicas", "auto")
    assert (status, result["backends"]["default"]["replicas"], result["sessions"]["refused"] > 5) == (0, 1, True)


def test_the_agents_example_is_late_without_admission_as_the_guide_says(capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/planning")
    [command] = [line for line in (ROOT / "docs/planning.md").read_text().splitlines() if "simulate agents" in line]
    status, result = run(capsys, *command.split()[1:], "--without-admission")
    assert (status, result["missed"]) == (1, ["agent"])
    assert result["sessions"]["finished"] == result["sessions"]["offered"] > 0
