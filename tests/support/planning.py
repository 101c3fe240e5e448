"""A small contract and trace in the working folder, and the planning commands on them."""

import json
from pathlib import Path

import pytest
import yaml

from kvgate.cli import main

ROOT = Path(__file__).parents[2]
PROFILE = str(ROOT / "examples/planning/llama-2-70b-4xh100.json")
CHAT = {"max_prompt_tokens": 2000, "max_output_tokens": 100, "p95_ttft_ms": 900}
PLAY = ["--trace", "trace.csv", "--profile", PROFILE]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("old.yaml")
    rows = [f"{index},{1500 if index % 4 else 300},20,{'big' if index % 4 else 'small'}\n" for index in range(20)]
    Path("trace.csv").write_text("at_s,prompt_tokens,output_tokens,tenant\n" + "".join(rows))


def write(name, chat=None, **keys):
    Path(name).parent.mkdir(exist_ok=True)
    contract = {"service": "api", "traffic_classes": {"chat": CHAT | (chat or {})}, **keys}
    Path(name).write_text(yaml.safe_dump(contract, sort_keys=False))
    return name


def run(capsys, *arguments):
    status = main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["passed"] == (status == 0)
    return status, result
