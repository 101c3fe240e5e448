"""The report of `bench`."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from kvgate.lab.load import text
from kvgate.lab.load.result import BenchResult
from kvgate.lab.reports.charts import Axis, ChartLine, format_number, latency_charts, legend, line_chart, share_chart
from kvgate.lab.reports.markup import Content, heading, notes, page, pill, table, tag
from kvgate.lab.reports.summary import sections
from kvgate.lab.results.text import attainment_line


def bench_html(service: str, facts: Mapping[str, object], bench: BenchResult, assumed: Sequence[str] = ()) -> str:
    found: list[Content] = [notes(assumed), *(_search(bench) if bench.searched else ())]
    for title, trial in text.notable_trials(bench):
        remarks = [*text.refusal_lines(trial), *trial.warnings]
        if bench.searched:
            found.append(tag("h2", "part", f"{title}: {text.rate_text(trial)}"))
            remarks = [attainment_line(trial.summary), text.leak_text(trial.blocks), *remarks]
        found += [notes(remarks), *sections(trial.summary)]
    return page("bench", service, facts, "good" if bench.passed else "bad", text.conclusion(bench), *found)


def _search(bench: BenchResult) -> list[Content]:
    trials = sorted((trial for trial in bench.trials if not trial.fell_behind), key=lambda trial: trial.rate)
    titles, *rows = text.trial_rows(bench)
    listed = table(
        [*((title, "number") for title in titles[:-1]), (titles[-1], "")],
        ([*row[:-1], pill("good" if row[-1] == "kept" else "bad", row[-1])] for row in rows),
    )
    if not trials:
        return [heading("Rates"), listed]
    x = Axis.reaching(max(trial.requests_per_second for trial in trials), lambda pace: f"{format_number(pace)}/s")
    offered = ChartLine("cached", [(trial.requests_per_second, trial.requests_per_second) for trial in trials])
    served = ChartLine("good", [(trial.requests_per_second, text.goodput(trial)) for trial in trials])
    chart = line_chart("Requests a second, by the rate sent", x, Axis(x.top, x.step, format_number), [offered, served])

    def class_card(name: str) -> Element:
        series = {"info": [(trial.requests_per_second, trial.summary.classes.get(name)) for trial in trials]}
        is_first = bench.first_failure is not None and bench.first_failure.traffic_class == name
        return tag(
            "article",
            "card",
            tag("div", "spread", tag("h3", "", name), pill("bad", "breaks first") if is_first else None),
            share_chart(x, series),
            *latency_charts(x, series, trials[0].summary.budgets[name]),
        )

    names = [name for name in trials[0].summary.budgets if any(name in trial.summary.classes for trial in trials)]
    return [
        heading("Rates"),
        tag("div", "card", chart, legend([("cached", "sent"), ("good", "served whole and within budget")])),
        listed,
        heading("Classes by rate", "all classes' requests a second, left to right"),
        tag("div", "cards", *map(class_card, names)),
    ]
