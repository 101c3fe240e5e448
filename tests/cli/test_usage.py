"""`kvgate usage`, on logs that are made up, that an earlier release wrote, and that a real gateway writes."""

import csv
import gzip
import io
import json
import subprocess
import sys
from collections import defaultdict
from datetime import datetime
from fractions import Fraction
from itertools import count
from pathlib import Path
from random import Random

import pytest

from kvgate.cli import main
from kvgate.lab.reports import usage as report
from kvgate.lab.usage import tally
from support.batches import QUICK, as_tenant, ended, lines, start
from support.server import serving

EARLIER = Path(__file__).parents[1] / "stable/samples/inputs/requests.jsonl"
NAMES = [
    "=1+1",
    "+a",
    "-a",
    "@a",
    "\t=a",
    " =a",
    "'a",
    'a,"b"\r\nc',
    "\x1b[2J\u202e",
    "</td><img src=x>",
    "{0}%s",
    "模型",
]
_ids = count()


def line(tenant="acme", day="2027-01-04", prompt=10, cached=4, generated=5, cost="0.1", at="12:00", **fields):
    charge = {"day": day, "prompt": prompt, "cached": cached, "generated": generated, "cost": cost}
    head = {"version": 1, "arrived_at": datetime.fromisoformat(f"{day}T{at}Z").timestamp(), "id": f"cmpl-{next(_ids)}"}
    who = {"tenant": tenant, "key": None, "class": "chat", "model": "m", "outcome": "within_budget"}
    return json.dumps(head | who | {"charge": charge} | fields, separators=(",", ":")) + "\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def usage(capsys):
    """Runs the command, on a log of these lines if there are any, and returns what it printed."""

    def run(*flags, log=None):
        if log is not None:
            Path("log").write_text("".join(log))
        assert main(["usage", *["log"] * (log is not None), *map(str, flags)]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed

    return run


def test_text_has_a_row_for_each_tenant_and_exact_costs_that_line_up(usage):
    log = [line("beta", cost="1200.5", prompt=12_000), line(), line(cost="0.2", day="2027-01-05"), line(charge=None)]
    out, err = usage(log=[*log, line(None, cost="0.000003"), line("free", cost=None)])
    assert out.splitlines()[0].startswith("Usage for 2027-01-04 to 2027-01-05, in UTC.")
    assert out.splitlines()[2:] == [
        "tenant  requests  prompt  cached  generated   total          cost",
        "-              1      10       4          5      15      0.000003",
        "acme           2      20       8         10      30      0.300000",
        "beta           1  12,000       4          5  12,005  1,200.500000",
        "free           1      10       4          5      15             -",
        "",
        "all            5  12,040      20         25  12,065  1,200.800003",
    ]
    assert "nothing was charged: 1 request" in err
    assert "The cost leaves out 1 request with no price." in err


@pytest.mark.parametrize("groups_in_memory", [7, 100_000])
@pytest.mark.parametrize("by", ["day", "key,tenant", "tenant,class,model,key,day"])
def test_every_group_is_the_exact_sum_of_its_lines_however_few_fit_in_memory(usage, monkeypatch, by, groups_in_memory):
    monkeypatch.setattr(tally, "GROUPS_IN_MEMORY", groups_in_memory)
    rng, log, expected = Random(1), [], defaultdict(lambda: [0, 0, 0])
    for _ in range(1500):
        names = {"tenant": rng.choice(NAMES), "class": rng.choice("ab"), "model": rng.choice("xy")}
        names |= {"key": rng.choice(["ci", None]), "day": f"2027-01-0{rng.randint(1, 3)}"}
        prompt, cost = rng.randrange(10**12), f"{rng.randrange(10**18)}.{rng.randrange(10**12):012}"
        log.append(line(prompt=prompt, cost=cost, **names))
        sums = expected[tuple(names[name] for name in by.split(","))]
        sums[:] = sums[0] + 1, sums[1] + prompt + 5, sums[2] + Fraction(cost)
    result = usage("--by", by, "--json", log=log)
    assert len(result["groups"]) == len(expected)
    for group in result["groups"]:
        sums = [group["requests"], group["tokens"]["total"], Fraction(group["cost"])]
        assert sums == expected[tuple(group[name] for name in by.split(","))]
    assert Fraction(result["total"]["cost"]) == sum(sums[2] for sums in expected.values())


@pytest.mark.parametrize(
    ("flags", "prompts"),
    [
        ("--since 2027-01 --until 2027-01", 2 + 4 + 8),
        ("--since 2027-01-31", 4 + 8 + 16),
        ("--until 2027-01-01", 1 + 2),
        ("--since 2027-01-31T09:00 --until 2027-01-31T18:00", 4),
        ("--since 2027-01-31T20:00+02:00 --until 2027-01-31", 8),
        ("--since 2028-01", 0),
    ],
)
def test_a_period_takes_whole_months_and_days_as_they_were_charged_or_times_of_arrival(usage, flags, prompts):
    log = [line(day="2026-12-31", prompt=1), line(day="2027-01-01", prompt=2)]
    log += [line(day="2027-01-31", at="09:00", prompt=4), line(day="2027-01-31", at="18:00", prompt=8)]
    log += [line(day="2027-02-01", prompt=16, arrived_at=datetime.fromisoformat("2027-01-31T23:59Z").timestamp())]
    assert usage(*flags.split(), "--json", log=log)["total"]["tokens"]["prompt"] == prompts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("log --since 01/02/2027", "--since takes a month, a day or a time"),
        ("log --until 2027-02-30", "--until takes a month"),
        ("log --since 2027-02 --until 2027-01-31", "is after --until"),
        ("log --by tenant,team", "`team` is not one of tenant, class, model, key, day"),
        ("log --json --csv", "not allowed with"),
        ("log --html log", "--html would replace log"),
        ("log absent", "cannot read absent"),
        ("log cut.gz", "the gzip data is damaged"),
        ("notes", "no line is a record from `kvgate serve --request-log`"),
    ],
)
def test_a_mistake_is_named_and_no_figure_is_printed(capsys, flags, message):
    Path("log").write_text(line())
    Path("cut.gz").write_bytes(gzip.compress(line().encode())[:-12])
    Path("notes").write_text("hello\n")
    assert main(["usage", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, message in err) == ("", True)


def test_rotated_and_gzipped_logs_add_up_and_no_request_counts_twice(usage):
    older, newer = [line() for _ in range(3)], [line() for _ in range(2)]
    Path("log.1").write_text("".join(older), "utf-16", newline="\r\n")
    Path("log.1.gz").write_bytes(gzip.compress("".join(older + newer[:1]).encode()))
    Path("empty").touch()
    result = usage("log.1", "log.1.gz", "empty", "./log", "--json", log=newer)
    assert (result["total"]["requests"], result["total"]["cost"], result["left_out"]["repeated"]) == (5, "0.5", 6)
    assert "The first is log.1.gz:1." in result["notes"][0]


def test_what_is_no_record_is_left_out_and_said_to_be_and_a_record_behind_it_counts(usage):
    log = [
        "2027-01-04T11:46:49+0000 INFO ready\n",
        line()[:50] + "\n",
        line()[:50] + line(),
        "\0" * 300 + line(),
        "pod/gateway-0 2027-01-04T12:00:00Z " + line(),
        '{"version":1,"ended_at":1.5}\n[1]\n\n',
        line(version=2) + line(version=2, charge="in another form"),
        line(prompt=-1) + line(cost="1e999999") + line().replace("2027-01-04", "2027-13-04"),
        line(prompt=10.0),
        "[" * 100_000 + "\n",
        line()[:-9],
    ]
    result = usage("--json", log=log)
    assert (result["total"]["requests"], result["total"]["tokens"]["prompt"]) == (4, 40)
    assert result["left_out"] == {"torn": 3, "other_output": 4, "later_version": 2, "malformed": 3, "repeated": 0}
    assert (
        "Left out 3 lines with a value that no gateway writes. The first is log:11 (charge.prompt)." in result["notes"]
    )


def test_a_crashs_zero_bytes_and_bytes_that_are_no_text_stop_nothing(usage):
    Path("log").write_bytes(line().encode() + bytes(3 << 20) + b"\n\xff\xfe\n" + line().encode())
    assert usage("log", "--json")["total"]["requests"] == 2


def test_an_earlier_releases_lines_are_counted_as_its_quota_store_charged_them(usage):
    result = usage(EARLIER, "--json")
    tokens = {group["tenant"]: (group["requests"], group["tokens"]["total"]) for group in result["groups"]}
    assert tokens == {"acme": (3, 9 + 6 + 7), "anonymous": (1, 28), "beta": (1, 9)}
    assert (result["total"]["cost"], result["estimated_requests"], result["uncharged_requests"]) == (None, 5, 3)
    assert "5 requests whose lines an earlier release wrote" in result["notes"][1]


@pytest.mark.parametrize(
    ("changes", "requests", "tokens"),
    [
        ({"generated_tokens": 0, "finish_reason": "cancelled"}, 1, 0),
        ({"generated_tokens": 0, "finish_reason": "cancelled", "queue_time": None}, 0, 0),
        ({"generated_tokens": 0, "finish_reason": "error"}, 0, 0),
        ({"finish_reason": "error"}, 1, 9),
        ({"arrived_at": 86_399.99}, 1, 9),
    ],
)
def test_an_earlier_request_that_ended_early_or_after_midnight_is_counted_as_it_was(usage, changes, requests, tokens):
    served = json.loads(EARLIER.read_text().splitlines()[0])
    total = usage("--since", "1970-01-02", "--json", log=[json.dumps(served | changes)])["total"]
    assert (total["requests"], total["tokens"]["total"]) == (requests, tokens)


def test_an_earlier_log_without_token_counts_says_so(usage):
    served = json.loads(EARLIER.read_text().splitlines()[0])
    del served["prompt_tokens"], served["generated_tokens"]
    assert "Tokens are missing for 1 request" in usage(log=[json.dumps(served)]).err


def test_names_stay_text_in_the_csv_and_in_the_terminal(usage):
    log = [line(name, cost="0.00000010") for name in NAMES]
    rows = list(csv.DictReader(io.StringIO(usage("--csv", log=log).out, newline="")))
    assert sorted(row["tenant"].removeprefix("'") for row in rows) == sorted(NAMES)
    assert not any(row["tenant"].lstrip().startswith(tuple("=+-@")) for row in rows)
    assert {(row["cost"], row["total_tokens"]) for row in rows} == {("0.0000001", "15")}
    printed = usage("log").out.split("\n")
    assert len(printed) == len(NAMES) + 6
    assert all(each.isprintable() for each in printed)


def test_a_pipe_is_read_with_the_base_install():
    absent = "torch numpy starlette uvicorn opentelemetry tokenizers jinja2 huggingface_hub psutil aiohttp yarl redis"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); from kvgate.cli import main; main()"
    piped = gzip.compress((line() + line()).encode())
    done = subprocess.run([sys.executable, "-c", program, "usage", "-", "--json"], input=piped, capture_output=True)
    assert json.loads(done.stdout)["total"]["cost"] == "0.2", done.stderr


def test_the_report_adds_up_keeps_names_as_text_and_reads_on_a_phone(usage, browser, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "MAX_TABLE_ROWS", 11)
    days = ("2026-12-30", "2027-01-04")
    log = [line(name, day, cost=f"{rank}.005") for rank, name in enumerate(NAMES) for day in days]
    usage("--by", "tenant,day", "--html", "report.html", log=[*log, line()[:40]])
    browser.open((tmp_path / "report.html").as_uri())
    browser.check_readable()
    assert browser.texts("img, script, [src], [href]:not([href='data:,'])") == []
    assert browser.complaints() == []
    assert browser.texts(".verdict.warn strong") == ["Cost: 132.12"]
    assert "Left out 1 line cut short" in browser.texts(".notes li")[0]
    cells = "(table) => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent))"
    tenants, groups, months = browser.run(f"return [...document.querySelectorAll('tbody')].map({cells})")
    assert [row[0] for row in tenants[:3]] == NAMES[:-4:-1]
    assert (tenants[-2][0], groups[-2][0]) == ("1 more, which --csv lists", "13 more, which --csv lists")
    assert [row[0] for row in months] == ["2026-12", "2027-01", "All"]
    for rows, column in ((tenants, 1), (groups, 2), (months, 1)):
        assert sum(Fraction(row[column]) for row in rows[:-1]) == Fraction(rows[-1][column]) == Fraction("132.12")
    assert browser.cut_off(".card:nth-of-type(2) td:nth-child(-n+2)") == []


@pytest.mark.parametrize("flags", [[], ["--json"], ["--csv"], ["--html", "report.html"]])
@pytest.mark.parametrize(
    "log", [[], [line(cost=None)], [line(cost="0", prompt=0, generated=0), line(day="2031-01-01")]]
)
def test_every_format_takes_an_empty_an_unpriced_and_a_sparse_log(usage, flags, log):
    printed = usage("--by", "day", *flags, log=log)
    shown = Path("report.html").read_text() if "--html" in flags else str(printed)
    assert ("2027-01-04" in shown) == bool(log)


def test_the_totals_equal_the_quota_stores_after_served_refused_and_cancelled_requests_and_a_restart(usage, tmp_path):
    price = {"input_per_million": 0.2, "cached_input_per_million": 0.000003, "output_per_million": 0.7}
    tenants = {"acme": {"quotas": {"tokens_per_day": 100_000, "max_prompt_tokens": 500}}, "*": {}}
    settings = {"backends": {"main": {"price": price}}, "tenants": tenants, "limits": QUICK}
    for _ in range(2):
        with serving(tmp_path, sizes={"step_sequences": 1}, **settings) as server:
            for tenant in ("acme", "unlisted"):
                for length in (3, 70, 70, 600, 2000):
                    server.complete("x" * length, tenant_id=tenant, stream=length == 3)
                server.complete(tenant_id=tenant, temperature="hot")
                client = as_tenant(server, tenant)
                ended(client, start(client, lines(2)))
                running = server.occupy(tenant_id=tenant, max_tokens=900)
                waiting = server.begin(tenant_id=tenant)
                server.wait_for_queued(1)
                waiting.hang_up()
                server.wait_for_queued(0)
                running.hang_up()
                server.wait_for_requests(0)
                server.gate.open()
            asked = {
                name: server.http.get("/kvgate/usage", headers={"X-Tenant-Id": name}) for name in ("acme", "unlisted")
            }
    assert {"within_budget", "rejected", "cancelled", "batch_job"} <= {each["outcome"] for each in server.records()}
    for tenant, reply in asked.items():
        stored = reply.json()["this_month"]
        groups = usage("requests.jsonl", "--since", stored.pop("month"), "--json")["groups"]
        [logged] = [group for group in groups if group["tenant"] == tenant]
        assert logged == {"tenant": tenant, **stored, "unpriced_requests": 0}
        assert stored["tokens"]["cached"] > 0
