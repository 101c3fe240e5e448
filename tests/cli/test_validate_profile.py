"""validate --profile, as a user runs it."""

import json
import shutil
from pathlib import Path

import pytest

from kvgate.cli import main

PLANNING = Path(__file__).parents[2] / "examples" / "planning"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PLANNING / "llama-2-70b-4xh100.json", "p.json")
    text = (PLANNING / "contract.yaml").read_text()
    Path("good.yaml").write_text(text)
    Path("tight.yaml").write_text(text.replace("p95_ttft_ms: 8000", "p95_ttft_ms: 2000"))
    Path("busy.yaml").write_text(text.replace("requests_per_minute: 240", "requests_per_minute: 300"))
    Path("wrong.yaml").write_text(text.replace("prompt_tokens: 9000", "prompt_tokens: 90000"))
    Path("three.yaml").write_text(text.replace("32k.json}", "32k.json, replicas: 3}"))
    Path("pool.yaml").write_text(text.replace("32k.json}", "32k.json, kv_cache: {tokens: 20000}}"))


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ("tight.yaml", 0, "tight.yaml: ok\n"),
        ("good.yaml --profile p.json --replicas 3 --strict", 0, "65% of 3 replicas of backend main"),
        ("three.yaml --profile p.json --strict", 0, "65% of 3 replicas of backend main"),
        ("three.yaml --profile p.json --replicas 1", 1, "it needs 3 replicas"),
        ("good.yaml --profile main=p.json", 1, "it needs 3 replicas"),
        ("busy.yaml --profile p.json --replicas 3", 0, "warning[little-headroom]"),
        ("busy.yaml --profile p.json --replicas 3 --strict", 1, "it needs 4 replicas"),
        ("busy.yaml --profile p.json --replicas main=auto --strict", 0, "of 4 replicas"),
        ("pool.yaml --profile p.json --replicas 99", 1, "KV pool of backend main holds 20,000"),
        ("wrong.yaml --profile main=p.json", 1, "above this class's `max_prompt_tokens` of 24000"),
        ("good.yaml --profile absent.json", 2, "cannot read absent.json"),
        ("good.yaml --profile good.yaml", 2, "good.yaml:1: not valid JSON"),
        ("good.yaml --profile mian=p.json", 2, "backend main has no profile"),
        ("good.yaml --profile p.json --profile mian=p.json", 2, "the backends are main"),
        ("good.yaml --profile p.json --profile p.json", 2, "given twice"),
        ("good.yaml --replicas 2", 2, "needs a --profile"),
        ("good.yaml --profile p.json --replicas 0", 2, "a whole number from 1"),
    ],
)
def test_the_status_and_the_words_tell_the_outcome(args, status, words, capsys):
    assert main(["validate", *args.split()]) == status
    out, err = capsys.readouterr()
    assert words in (err if status == 2 else out)


@pytest.mark.parametrize(
    ("form", "place"),
    [("text", "tight.yaml:23:5"), ("json", '"line": 23'), ("github", "line=23"), ("sarif", '"startLine": 23')],
)
def test_every_format_has_the_shortfall_on_its_line_and_names_the_profile(form, place, capsys):
    assert main(["validate", "tight.yaml", "--profile", "p.json", "--replicas", "3", "--format", form]) == 1
    out = capsys.readouterr().out
    assert "summary needs 12,000 prompt tokens a second for a 24,000-token prompt; backend main does " in out
    assert place in out
    assert "on 4xh100, fitted to a table" in out


def test_json_has_the_sizing_as_numbers(capsys):
    main(["validate", "good.yaml", "--profile", "p.json", "--json"])
    [sizing] = json.loads(capsys.readouterr().out)["files"][0]["capacity"]
    assert (sizing["replicas"], sizing["replicas_needed"], sizing["limited_by"]) == (1, 3, "prefill")
    assert sizing["utilization"] == pytest.approx(1.94, abs=0.01)


def test_the_manuals_report_is_real(capsys):
    main(["validate", "tight.yaml", "--profile", "p.json"])
    assert capsys.readouterr().out in (PLANNING.parents[1] / "docs" / "planning.md").read_text()
