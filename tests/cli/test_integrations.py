"""The GitHub Action's script and the pre-commit hook's entry, run against the installed command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvgate.cli import main

ROOT = Path(__file__).parents[2]
STEPS = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]


@pytest.fixture
def action(tmp_path):
    (tmp_path / "kvgate").mkdir()
    (tmp_path / "kvgate" / "bin").symlink_to(Path(sys.executable).parent)
    main(["init", str(tmp_path / "a b.yaml")])

    def run(files, strict="false", profile="", replicas=""):
        inputs = {
            "FILES": files,
            "STRICT": strict,
            "PROFILE": profile,
            "REPLICAS": replicas,
            "RUNNER_TEMP": str(tmp_path),
        }
        command = ["bash", "-eo", "pipefail", "-c", STEPS[-1]["run"]]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | inputs, capture_output=True, text=True)

    return run


def test_the_action_expands_globs_and_annotates_problems(action, tmp_path):
    (tmp_path / "-w.yml").write_text((tmp_path / "a b.yaml").read_text() + "tenants: {other: {}}\n")
    done = action("*.yaml\n\n  -w.yml\n", strict="true")
    assert done.returncode == 1
    assert "a b.yaml: ok" in done.stdout
    assert "::warning file=-w.yml," in done.stdout


@pytest.mark.parametrize("pattern", ["deploy/**/*.yaml", "deploy/**.yaml", "deploy/**", "**/kvgate.yaml"])
def test_two_stars_in_the_actions_pattern_reach_every_depth(action, tmp_path, pattern):
    (tmp_path / "deploy/eu/prod").mkdir(parents=True)
    for folder in ("deploy", "deploy/eu"):
        main(["init", str(tmp_path / folder / "kvgate.yaml")])
    (tmp_path / "deploy/eu/prod/kvgate.yaml").write_text("service: broken\n")
    done = action(pattern)
    assert done.returncode == 1
    assert "::error file=deploy/eu/prod/kvgate.yaml," in done.stdout
    assert re.findall(r"(\S+): ok", done.stdout) == ["deploy/eu/kvgate.yaml", "deploy/kvgate.yaml"]


def test_the_action_checks_the_hardware_when_given_a_profile(action, tmp_path):
    planning = ROOT / "examples" / "planning"
    contract, profile = str(planning / "contract.yaml"), f"\nmain={planning / 'llama-2-70b-4xh100.json'}\n"
    assert "title=kvgate over-capacity::" in action(contract, profile=profile).stdout
    assert action(contract, strict="true", profile=profile, replicas="3").returncode == 0


def test_the_action_takes_its_inputs_as_text(action, tmp_path):
    assert action("$(touch ran)\n`touch ran`\n; touch ran").returncode == 2
    assert action("a b.yaml", strict="$(touch ran)").returncode == 2
    assert not (tmp_path / "ran").exists()
    assert not any("${{" in step.get("run", "") for step in STEPS)


def test_the_hook_checks_the_file_that_init_writes(tmp_path, monkeypatch):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    monkeypatch.chdir(tmp_path)
    main(["init"])
    [written] = tmp_path.iterdir()
    assert re.search(hook["files"], written.name)
    assert not re.search(hook["files"], "docker-compose.yaml")
    assert main([*hook["entry"].split()[1:], written.name]) == 0
