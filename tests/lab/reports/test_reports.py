"""The three reports, as Chromium shows them."""

import json
from pathlib import Path

import pytest

from kvgate.cli import main
from kvgate.lab.reports.bench import bench_html
from kvgate.lab.reports.charts import Axis
from kvgate.lab.results import Outcome
from kvgate.lab.results.text import percent
from support.bench import made_up_trial, searched

PROFILE = Path(__file__).parents[3] / "examples" / "planning" / "llama-2-70b-4xh100.json"
MARKUP = "</td><img src=x onerror=alert(1)>"
CONTRACT = """service: shop
traffic_classes:
  chat: {max_prompt_tokens: %d, max_output_tokens: 20, p95_ttft_ms: 400, p95_tpot_ms: 200}
  long: {max_prompt_tokens: 4000, max_output_tokens: 20}
"""


@pytest.fixture
def report(tmp_path, monkeypatch, capsys, browser):
    """Runs a command, opens its report, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    Path("old.yaml").write_text(CONTRACT % 1000)
    Path("new.yaml").write_text(CONTRACT % 600)
    rows = [f"{index / 20},{(500, 900)[index % 2]},5,{(MARKUP, 'w' * 128)[index % 2]},x" for index in range(60)]
    Path("trace.csv").write_text("\n".join([f"at_s,prompt_tokens,output_tokens,tenant,{MARKUP}", *rows]))

    def run(*arguments):
        assert main([*arguments, "--json", "--html", "report.html"]) in (0, 1)
        open_report(browser, tmp_path / "report.html")
        return json.loads(capsys.readouterr().out)

    return run


def open_report(browser, path):
    browser.open(path.as_uri())
    browser.check_readable()
    assert browser.texts("img, script, [src], [href]:not([href='data:,'])") == []
    assert browser.complaints() == []


def test_simulate_shows_its_figures_and_keeps_names_as_text(report, browser):
    result = report("simulate", "old.yaml", "--trace", "trace.csv", "--profile", str(PROFILE))
    assert browser.texts(".verdict strong") == ["Simulated: the promise is missed"]
    assert browser.texts("article .figure") == [percent(result["classes"]["chat"]["attainment"])]
    assert browser.texts("td.name code") == list(result["total"]["refusals"]) != []
    assert MARKUP in browser.texts("td.name")
    assert MARKUP in browser.texts(".notes")[0]
    heights = "return [...document.querySelectorAll(arguments[0])].map((n) => n.getBBox().height)"
    drawn = {name: sum(browser.run(heights, f".chart rect.{name}")) for name in ("refused", "within_budget")}
    counts = result["total"]["outcomes"]
    assert drawn["refused"] / drawn["within_budget"] == pytest.approx(counts["refused"] / counts["within_budget"], 0.01)


def test_a_sized_fleet_shows_each_one_tried(report, browser):
    result = report("simulate", "old.yaml", "--trace", "trace.csv", "--profile", str(PROFILE), "--replicas", "auto")
    assert browser.texts("td .pill") == ["kept" if each["kept"] else "missed" for each in result["sizing"]]
    assert browser.texts(".verdict strong") == ["Simulated: the promise holds"]


def test_diff_shows_the_changes_and_whose_requests_move(report, browser):
    result = report("diff", "old.yaml", "new.yaml", "--trace", "trace.csv", "--profile", str(PROFILE))
    assert browser.texts("td code") == ["traffic_classes.chat.max_prompt_tokens", "1000", "600"]
    assert f"{result['effect']['shifted']} of 60 requests change" in browser.texts(".verdict")[0]
    assert "chat → long" in browser.texts("td.name")
    assert browser.texts("article h3") == ["chat", "long"]

    report("diff", "old.yaml", "old.yaml")
    assert browser.texts(".verdict strong") == ["Passed: nothing changes in meaning."]


def test_bench_shows_the_frontier_and_what_breaks_first(browser, tmp_path):
    bench = searched(lambda rate: made_up_trial(rate, *(Outcome.LATE, "ttft") * (rate > 3), name=MARKUP))
    (tmp_path / "report.html").write_text(bench_html(MARKUP, {"Traffic": "caf\udce9.csv"}, bench), encoding="utf-8")
    open_report(browser, tmp_path / "report.html")
    assert browser.texts(".verdict strong") == ["Stability frontier: rate 2.83, 3.11 requests a second"]
    assert browser.texts("h3:has(+ .pill.bad)")[0] == MARKUP
    assert browser.texts("td .pill") == ["kept"] * 3 + ["missed"] * 3
    assert [title[:17] for title in browser.texts("h2.part")] == ["At the frontier: ", "At the first miss"]


@pytest.mark.parametrize("most", [0, 1e-4, 0.3, 1, 7, 1000, 1001, 86_400])
def test_an_axis_holds_its_largest_value_in_a_few_steps(most):
    axis = Axis.reaching(most, str)
    assert most <= axis.top * (1 + 1e-9)
    assert axis.ticks[-1] == pytest.approx(axis.top)
    assert 3 <= len(axis.ticks) <= 5
