import json
import sys
from xml.etree import ElementTree

import load_sweep
import pytest
from sweep.cases import Case
from sweep.results import Point
from sweep.runs import BEST_CAP, NO_ADMISSION, Run, perform
from sweep.tables import targets_of
from sweep.work import arrivals_at, work_s

CONTRACT = """
service: sweep
traffic_classes:
  any: {max_prompt_tokens: 9000, max_output_tokens: 9, p95_ttft_ms: 900, p95_tpot_ms: 900}
"""
SESSIONS = "{turns: 3, added_tokens: 3000, pause_ms: 500}"


@pytest.fixture
def case_of(tmp_path):
    def case_of(traffic):
        (tmp_path / "contract").write_text(CONTRACT)
        (tmp_path / "traffic").write_text(traffic)
        return Case("own", "own", tmp_path / "contract", tmp_path / "traffic")

    return case_of


@pytest.fixture
def trace(case_of):
    return case_of("at_s,prompt_tokens,output_tokens\n" + "".join(f"{at_s},4000,1\n" for at_s in range(30)))


def test_load_1_fills_what_the_steps_leave_of_each_replica(trace):
    costs, (arrivals, seconds) = trace.hardware(1).costs, arrivals_at(1, trace, 3, 0)
    assert arrivals[-1].at_s == pytest.approx(seconds)
    assert 30 * costs.of_prefill(0, 4000) / seconds == pytest.approx(3 * (1 - costs.step_s / 0.9))


def test_a_sessions_history_is_not_work_and_a_cap_turns_sessions_away(case_of, monkeypatch):
    monkeypatch.setattr("sweep.work._SAMPLED_REQUESTS", 300)
    source = f"{{per_second: 1, prompt_tokens: 100, output_tokens: 1, sessions: {SESSIONS}}}"
    case = case_of(f"seconds: 6\nsources:\n  s: {source}")
    hardware = case.hardware(1)
    [[_, _, last_s]] = work_s(case.draw(1, 0)[0][:1], hardware)
    assert last_s == pytest.approx(hardware.costs.of_prefill(3102, 3000))
    figures = perform(Run(case, 1, 3, BEST_CAP, 0))
    assert 0 < figures["sessions"]["finished"] == figures["sessions"]["offered"] - figures["sessions"]["refused"]
    assert figures["sessions"]["refused"] > 0


def test_a_sweep_resumes_and_a_new_label_redoes_only_admission(trace, tmp_path, monkeypatch, capsys):
    def perform_here(runs, results, jobs):
        for run in runs:
            results.add(run, perform(run))

    def sweep(*more):
        files = [tmp_path / "runs", "--case", trace.contract_file, trace.traffic_file, "--chart", tmp_path / "svg"]
        options = ["--loads", "0.5", "3", "--replicas", "1", "--seeds", "0", *more]
        monkeypatch.setattr(sys, "argv", ["load_sweep.py", *map(str, files), *options])
        assert load_sweep.main() == 0
        return [json.loads(line) for line in (tmp_path / "runs").read_text().splitlines()]

    monkeypatch.setattr(load_sweep, "perform_all", perform_here)
    first = sweep()
    light, _, admitted, flooded = (line["figures"] for line in first)
    assert (light["kept"], light["goodput"]) == (True, pytest.approx(light["bound"]))
    assert flooded["goodput"] < 0.5 < admitted["goodput"] <= admitted["bound"] == 1
    assert "1 of 1" in capsys.readouterr().out
    assert ElementTree.parse(tmp_path / "svg").getroot().tag.endswith("svg")
    assert sweep() == first
    assert [line["run"]["policy"] for line in sweep("--label", "new")[4:]] == ["new", "new"]


@pytest.mark.parametrize(("shares", "is_met"), [((0.5, 0.96, 1), True), ((0.94, 0.94, 1), False)])
def test_a_target_is_judged_on_the_median_seed(shares, is_met):
    def point(*shares):
        return Point([{"classes": {"c": {"attainment": s}}, "sessions": {"broken": 0, "finished": 0}} for s in shares])

    points = {("own", 1, 0.5, "kvgate"): point(*shares), ("own", 1, 0.5, NO_ADMISSION): point(1)}
    assert [target.is_met for target in targets_of(points, "kvgate")] == [is_met]
