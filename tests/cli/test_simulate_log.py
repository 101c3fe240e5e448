import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kvgate.cli import main
from kvgate.gateway.telemetry.replay import server_id
from kvgate.lab.profiling.profile_file import read_profile, write_profile
from kvgate.lab.simulator import Hardware
from kvgate.lab.traffic import SteadySource, generate
from kvgate.policies import load_contract
from support.logged import logged_lines, write_log

ROOT = Path(__file__).parents[2]
PROFILE = ROOT / "examples/planning/llama-2-70b-4xh100.json"
CHAT = {"max_prompt_tokens": 2000, "max_output_tokens": 100, "p95_ttft_ms": 900}
SIMULATE = ["simulate", "c.yaml", "--trace", "log.jsonl"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text(json.dumps({"service": "api", "traffic_classes": {"chat": CHAT}}))
    profile, arrivals = read_profile(PROFILE), generate([SteadySource("chat", 1, (200, 1500), (20, 60))], 120, seed=0)
    write_log(Path("log.jsonl"), logged_lines(load_contract("c.yaml"), Hardware.of(profile), arrivals))
    write_profile(replace(profile, costs=profile.costs.at_pace(5, 0)), "slow.json")


def test_a_log_that_was_all_within_budget_is_never_just_missed(capsys):
    assert main([*SIMULATE, "--profile", "slow.json", "--html", "report.html"]) == 1
    missed, finding, own, cause = capsys.readouterr().out.splitlines()[-4:]
    assert missed.startswith("Missed: chat had")
    assert finding.startswith("The replay disagrees with its log, so do not rely on it: chat has a p95 TTFT of")
    assert own == "The log itself kept its contract, with 100.0% within budget."
    assert cause.startswith("Likely cause: the profile is slower")
    assert "the promise is missed, but the replay disagrees with its log" in Path("report.html").read_text()
    main([*SIMULATE, "--profile", "slow.json", "--json"])
    agreement = json.loads(capsys.readouterr().out)["agreement"]
    assert (agreement["agrees"], agreement["classes"]["chat"]["logged"]["attainment"]) == (False, 1)


def test_with_no_profile_one_is_fitted_to_the_log_and_that_is_said(capsys):
    assert main([*SIMULATE, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert "backend default has no --profile, so its speed is fitted to log.jsonl" in result["notes"]
    assert result["agreement"]["agrees"]


@pytest.mark.parametrize(
    ("server", "speed", "agrees"),
    [(None, 1, False), ("another", 1, False), ("own", 1, True), ("own", 2, False)],
    ids=["no server", "another server", "its own", "its own, since made twice as fast"],
)
def test_a_replay_follows_a_slow_spell_only_with_the_profile_of_the_logs_own_server(capsys, server, speed, agrees):
    contract, profile = load_contract("c.yaml"), read_profile(PROFILE)
    drifting = replace(Hardware.of(profile), paces=[(0, 0.9), (50, 1.7), (80, 0.9)])
    arrivals = generate([SteadySource("chat", 1.5, (200, 1500), (20, 60))], 120, seed=1)
    write_log(Path("log.jsonl"), logged_lines(contract, drifting, arrivals))
    server = server_id(contract.backends["default"]) if server == "own" else server
    costs = profile.costs.at_pace(1 / speed, profile.costs.error)
    write_profile(replace(profile, costs=costs, server=server), "own.json")
    main([*SIMULATE, "--profile", "own.json", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["agreement"]["agrees"] is agrees, result["agreement"]["message"]
    assert any("at the pace that the log shows" in note for note in result["notes"]) == agrees


def test_other_traffic_still_needs_a_profile(capsys):
    Path("log.jsonl").write_text("at_s,prompt_tokens,output_tokens\n0,5,5\n")
    assert main(SIMULATE) == 2
    assert "--profile is required, since log.jsonl is not a request log" in capsys.readouterr().err


def test_a_released_log_replays_with_a_note_on_what_it_lacks(capsys):
    shutil.copy(ROOT / "tests/stable/samples/inputs/requests.jsonl", "log.jsonl")
    main([*SIMULATE, "--profile", str(PROFILE)])
    printed = capsys.readouterr()
    assert "tells of no shared prefix, cached tokens or plan" in printed.err
    assert "The log itself" in printed.out


def test_observed_classes_are_said_to_have_had_nothing_enforced(capsys):
    Path("c.yaml").write_text(json.dumps({"service": "api", "mode": "observe", "traffic_classes": {"chat": CHAT}}))
    main([*SIMULATE, "--profile", "slow.json", "--rate", "5"])
    printed = capsys.readouterr().out
    assert "Observed: chat; no budget, size limit or quota was enforced there" in printed
    assert "Refusals" not in printed
