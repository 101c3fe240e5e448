import json
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest
import yaml

from kvgate.cli import main
from kvgate.gateway.config.policy import needing_restart
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware, Simulation
from kvgate.lab.suggest import survey, trials
from kvgate.lab.traffic import Arrival
from kvgate.policies import load_contract
from kvgate.policies.contract.model import Mode, Priority
from support.logged import logged_lines, write_log

PROFILE = str(Path(__file__).parents[2] / "examples/planning/llama-2-70b-4xh100.json")
HARDWARE = Hardware.of(read_profile(PROFILE))
START = """# Ask the platform team before you change this.
service: api
mode: observe
backends:
  main:  # the big box
    upstream: {kind: vllm, model: m, urls: ["http://gpu/v1"]}
traffic_classes:
  all: {max_prompt_tokens: 24576, max_output_tokens: 8192}
"""
MIX = """seconds: 80
sources:
  chat: {per_second: 2, prompt_tokens: {median: 150, p95: 300, max: 500}, output_tokens: {min: 5, max: 40}}
  files: {per_second: 0.5, prompt_tokens: {min: 3000, max: 5000}, output_tokens: {min: 5, max: 40}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("start.yaml").write_text(START)


@pytest.fixture
def quick(monkeypatch):
    """For tests that do not look at the search for the limit, which takes most of the time."""
    monkeypatch.setattr(trials, "MOST_RATE", 1.25)


def traffic(count=30, gap_s=2.0, **fields):
    rng = Random(0)
    return [
        Arrival(gap_s * index, rng.randint(100, 200) if index % 3 else rng.randint(2000, 3000), 8, **fields)
        for index in range(count)
    ]


def log(arrivals, contract="start.yaml", more=()):
    lines = logged_lines(load_contract(contract), HARDWARE, sorted(arrivals, key=lambda arrival: arrival.at_s))
    write_log(Path("requests.jsonl"), [*lines, *({**lines[0], **line} for line in more)])


def suggest(capsys, *flags, trace="requests.jsonl", output="new.yaml", contract="start.yaml"):
    status = main(["suggest", contract, "--trace", trace, "--output", output, "--json", *flags])
    result = json.loads(capsys.readouterr().out)
    assert result["passed"] == (status == 0)
    assert main(["validate", "--strict", output]) == 0
    capsys.readouterr()
    return result, load_contract(output)


def simulate(capsys, *flags):
    main(["simulate", "new.yaml", "--profile", PROFILE, "--json", *flags])
    return json.loads(capsys.readouterr().out)


def play(contract, arrivals):
    return [each.result() for each in Simulation(contract, dict.fromkeys(contract.backends, HARDWARE)).run(arrivals)]


def edit(**sections):
    Path("start.yaml").write_text(yaml.safe_dump(yaml.safe_load(START) | sections, sort_keys=False))


def test_a_contract_suggested_from_one_draw_of_a_mix_is_kept_on_another_until_its_limit(capsys):
    Path("mix.yaml").write_text(MIX)
    result, contract = suggest(capsys, "--profile", PROFILE, trace="mix.yaml")
    assert list(contract.traffic_classes) == ["short", "long", "longest"]
    assert main(["validate", "--strict", "new.yaml", "--profile", PROFILE]) == 0
    capsys.readouterr()

    unseen = simulate(capsys, "--trace", "mix.yaml", "--seed", "1")
    assert unseen["kept"]
    assert not unseen["total"]["outcomes"]["rejected"]
    for name, group in unseen["classes"].items():
        assert 1 < contract.traffic_classes[name].p95_ttft_ms / group["ttft"]["p95_ms"] < 5

    rate, missed = result["headroom"]["rate"], result["headroom"]["missed"]
    assert 1 < rate < missed["rate"] < 1.3 * rate
    written = yaml.safe_load(Path("new.yaml").read_text())
    del written["tenants"]
    Path("new.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    assert not simulate(capsys, "--trace", "mix.yaml", "--rate", str(1.5 * missed["rate"]))["kept"]


def test_a_log_alone_gives_a_commented_contract_that_a_running_gateway_can_reload(capsys, quick):
    log(traffic())
    assert main(["suggest", "start.yaml", "--trace", "requests.jsonl", "--output", "new.yaml"]) == 0
    said, text, contract = capsys.readouterr(), Path("new.yaml").read_text(), load_contract("new.yaml")
    assert "fitted to a request log" in said.out
    assert "simulated" in said.out
    assert "batching is taken to save no time" in said.err
    assert not needing_restart(load_contract("start.yaml"), contract)
    assert {each.mode for each in contract.traffic_classes.values()} == {Mode.ENFORCE}
    assert [each.priority for each in contract.traffic_classes.values()] == list(Priority)
    assert "# Ask the platform team" in text
    assert "main:  # the big box" in text
    numbers = [line for line in text.splitlines() if line.partition(": ")[2][:1].isdigit()]
    assert len(numbers) == 3 * 4 + 3
    assert all("  # " in line for line in numbers)


def test_requests_like_those_of_the_log_are_neither_rejected_nor_cut(capsys, quick):
    log([*traffic(tenant="acme"), Arrival(1, 150, 8, max_tokens=3000, tenant="acme")])
    _, contract = suggest(capsys)
    unseen = [Arrival(100, 28_000, 30, tenant="acme"), Arrival(200, 150, 30, max_tokens=3000, tenant="newcomer")]
    results = play(contract, [*traffic(60, gap_s=1, tenant="acme"), *unseen])
    assert {(each.decisions[-1], each.reason) for each in results} == {("accept", None)}
    last = list(contract.traffic_classes.values())[-1]
    assert last.max_prompt_tokens + last.max_output_tokens == 32_768


def test_quotas_stop_a_flood_but_not_a_whole_day_at_the_pace_of_a_short_log(capsys, quick):
    arrivals = traffic(20, gap_s=0.5, tenant="acme")
    log(arrivals)
    _, contract = suggest(capsys)
    quotas = contract.tenants["acme"].terms.quotas
    assert quotas.tokens_per_day > sum(each.prompt_tokens + 8 for each in arrivals) * 86_400 / 10
    assert 120 < quotas.requests_per_minute < 600
    flood = [Arrival(index / 100, 10, 1, max_tokens=1, tenant="acme") for index in range(700)]
    assert "quota_exceeded" in {each.reason for each in play(contract, flood)}


def test_a_class_that_callers_name_keeps_its_name_its_settings_and_only_those_callers(capsys, quick):
    limits = {"max_prompt_tokens": 24576, "max_output_tokens": 8192}
    edit(traffic_classes={"all": limits, "short": limits | {"priority": "low", "max_queue_ms": 9000}, "idle": limits})
    named = [Arrival(1, 900, 8, traffic_class="short"), Arrival(3, 900, 8, model="short")]
    log([*traffic(), *named])
    result, contract = suggest(capsys)
    assert list(contract.traffic_classes) == ["short-prompts", "long", "longest", "short"]
    assert (contract.traffic_classes["short"].priority, contract.traffic_classes["short"].max_queue_ms) == (2, 9000)
    assert [each.traffic_class for each in play(contract, [*named, Arrival(5, 900, 8)])] == ["short", "short", "long"]
    assert any("left out: all, idle" in note for note in result["notes"])


def test_access_rules_plans_keys_prices_and_paths_keep_their_meaning_in_another_folder(capsys, quick):
    upstream = {"kind": "vllm", "model": "m", "urls": ["http://gpu/v1"], "tokenizer": "./tokens"}
    edit(
        backends={
            "main": {
                "price": {"input_per_million": 0.15, "output_per_million": 0.6},
                "upstream": upstream | {"api_key": {"file": "up"}},
            }
        },
        traffic_classes={
            "chat": {"max_prompt_tokens": 500, "max_output_tokens": 100, "mode": "observe"},
            "files": {"max_prompt_tokens": 2500, "max_output_tokens": 100},
        },
        plans={"free": {"classes": ["chat"], "quotas": {"requests_per_minute": 5}}},
        tenants={
            "no": {"api_keys": [{"file": "keys/no", "name": "ci"}], "quotas": {"cost_per_month": 12.5}},
            "trial": {"api_keys": [{"env": "TRIAL", "expires": "2999-01-01"}], "plan": "free"},
            "asleep": {"api_keys": [{"env": "ASLEEP"}]},
        },
        state={"dir": "state"},
    )
    log([*traffic(tenant="no"), *(Arrival(at_s + 0.5, 100, 8, tenant="trial") for at_s in range(8))])
    Path("out").mkdir()
    result, new = suggest(capsys, "--profile", PROFILE, output="out/new.yaml")
    old = load_contract("start.yaml")
    assert (new.backends, new.state_dir, new.plans, new.identity) == (old.backends, old.state_dir, old.plans, "keys")
    assert {name: each.api_keys for name, each in new.tenants.items()} == {
        name: each.api_keys for name, each in old.tenants.items()
    }
    assert new.tenants["asleep"] == old.tenants["asleep"]
    assert new.tenants["no"].terms.quotas.cost_per_month == Decimal("12.5")
    trial = new.tenants["trial"].terms
    assert (trial.classes, trial.quotas.requests_per_minute) == (("chat",), 5)
    assert any("such as `trial`, sent more than theirs allows" in note for note in result["notes"])
    chat, files, _ = new.traffic_classes.values()
    assert (chat.max_prompt_tokens, chat.mode) == (500, Mode.ENFORCE)
    assert files.max_prompt_tokens > 3000


def test_a_stranger_gains_no_access_and_a_listed_one_keeps_the_terms_that_it_had(capsys, quick):
    edit(tenants={"acme": {}})
    log(traffic(tenant="acme"))
    assert list(suggest(capsys)[1].tenants) == ["acme"]

    jwt = {"issuer": "https://id", "audience": "api", "jwks": "https://id/keys", "plan_claim": "plan"}
    edit(jwt=jwt, plans={"pro": {"weight": 2}})
    log(traffic(tenant="acme", plan="pro"))
    assert not suggest(capsys, "--force")[1].tenants

    edit(tenants={"*": {"weight": 0.5, "backends": ["main"], "quotas": {"max_kv_percent": "0.9%"}}})
    log(traffic(tenant="acme"))
    terms = suggest(capsys, "--force")[1].tenants["acme"].terms
    assert (terms.weight, terms.backends, terms.quotas.max_kv_percent) == (0.5, ("main",), 0.9)


def test_a_plan_whose_quota_the_new_classes_outgrow_keeps_that_quota(capsys, quick):
    classes = {"all": {"max_prompt_tokens": 4000, "max_output_tokens": 100}}
    edit(traffic_classes=classes, plans={"free": {"quotas": {"tokens_per_minute": 10_000}}})
    log(traffic())
    assert suggest(capsys, "--profile", PROFILE)[1].plans["free"].quotas.tokens_per_minute == 10_000


def test_names_from_the_log_stay_text(capsys, quick):
    names = ["010", "null", "a:b", "1e3", "x: {weight: 9} # y", "other"]
    log([replace(arrival, tenant=names[index % len(names)]) for index, arrival in enumerate(traffic())])
    _, contract = suggest(capsys)
    assert set(contract.tenants) == {"010", "null", "a:b", "1e3", "*"}
    assert {each.reason for each in play(contract, [Arrival(0, 100, 8, tenant=name) for name in names])} == {None}


def test_embeddings_keep_their_class_and_count_towards_quotas(capsys, quick):
    vectors = {"upstream": {"kind": "vllm", "model": "e", "task": "embed", "urls": ["http://cpu/v1"]}}
    start = yaml.safe_load(START)
    index = {"backend": "vectors", "max_prompt_tokens": 100_000, "max_output_tokens": 1, "p95_ttft_ms": 777}
    edit(backends=start["backends"] | {"vectors": vectors}, traffic_classes=start["traffic_classes"] | {"index": index})
    line = {"operation": "embeddings", "backend": "vectors", "class": "index", "tenant": "indexer"}
    log(traffic(), more=[line | {"prompt_tokens": 150_000, "generated_tokens": 0}] * 4)
    _, contract = suggest(capsys)
    index = contract.traffic_classes["index"]
    assert (index.backend, index.p95_ttft_ms) == ("vectors", 777)
    assert index.max_prompt_tokens >= 150_000
    assert contract.tenants["indexer"].terms.quotas.tokens_per_minute > 600_000


def test_traffic_that_is_too_much_is_reported_and_gets_budgets_that_shed_it(capsys):
    log(traffic(150, gap_s=0.04))
    result, contract = suggest(capsys)
    assert (result["passed"], result["overloaded"]) == (False, True)
    assert result["headroom"]["rate"] < 1
    waits_s = [json.loads(line)["time_to_first_token"] for line in Path("requests.jsonl").read_text().splitlines()]
    assert contract.traffic_classes["short"].p95_ttft_ms / 1000 < max(waits_s) / 4
    assert result["classes"]["short"]["simulated"]["attainment"] > 0.9


def test_a_client_that_waits_for_each_reply_is_no_overload_and_gets_budgets_near_its_own_times(capsys):
    lines = logged_lines(load_contract("start.yaml"), HARDWARE, traffic(60))
    at_s = 1.8e9
    for index, line in enumerate(lines):  # a machine that speeds up midway, so a replay at its mean pace falls behind
        pace = 1.0 if index < 40 else 0.4
        line["time_to_first_token"] *= pace
        line["time_per_output_token"] *= pace
        line["arrived_at"] = at_s
        at_s += line["time_to_first_token"] + 7 * line["time_per_output_token"] + 0.001
    write_log(Path("requests.jsonl"), lines)
    result, contract = suggest(capsys)
    assert (result["passed"], result["overloaded"]) == (True, False)
    assert contract.traffic_classes["short"].p95_ttft_ms <= 2000


def test_long_traffic_is_simulated_where_it_is_busiest(capsys, quick, monkeypatch):
    monkeypatch.setattr(survey, "MAX_STRETCH_REQUESTS", 50)
    times_s = [*range(0, 1000, 10), *(1000 + index / 2 for index in range(100)), *range(1050, 2000, 10)]
    Path("trace.csv").write_text("at_s,prompt_tokens,output_tokens\n" + "".join(f"{at},300,4\n" for at in times_s))
    result, _ = suggest(capsys, "--profile", PROFILE, trace="trace.csv")
    assert result["requests"] == len(times_s)
    assert result["simulated_seconds"] == pytest.approx(25, abs=1)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(yaml.safe_load(START), indent=1),
        START.replace("\n", "\r\n"),
        "---\n" + "".join(f"  {line}\n" for line in START.splitlines()) + "...\n",
        START
        + "  other: &a {max_prompt_tokens: &n 9000, max_output_tokens: 9}\nobservability: {max_tenant_labels: *n}",
    ],
    ids=["json", "crlf", "indented", "alias"],
)
def test_any_spelling_of_a_contract_gives_the_same_suggestion(capsys, quick, text):
    log(traffic(12))
    _, expected = suggest(capsys)
    Path("spelled.yaml").write_bytes(text.encode("utf-8-sig"))
    _, contract = suggest(capsys, "--force", contract="spelled.yaml")
    assert replace(contract, observability=expected.observability, digest=expected.digest) == expected


def test_a_suggestion_can_be_suggested_from_again(capsys, quick):
    log(traffic(tenant="acme"))
    _, first = suggest(capsys)
    _, second = suggest(capsys, "--force", contract="new.yaml")
    assert second == first
    assert Path("new.yaml").read_text().count("Suggested by") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--trace trace.csv --output new.yaml", "no timings to learn the speed of backend main from. Pass --profile"),
        ("--trace requests.jsonl --output new.yaml", "timings of 3 answered requests"),
        ("--trace requests.jsonl --output start.yaml", "it exists; pass --force"),
        ("--trace requests.jsonl --output requests.jsonl --force", "--output would replace requests.jsonl"),
        ("--trace requests.jsonl --output absent/new.yaml", "a folder that exists"),
        ("--trace absent.jsonl --output new.yaml", "cannot read absent.jsonl"),
        ("--trace requests.jsonl --output new.yaml --replicas auto", "give a number"),
        (f"--trace trace.csv --output new.yaml --profile {PROFILE}", "each request is longer than the window"),
    ],
)
def test_what_cannot_be_done_is_an_error_that_writes_nothing(capsys, arguments, words):
    log(traffic(3))
    Path("trace.csv").write_text("at_s,prompt_tokens,output_tokens\n0,50000,4\n")
    assert main(["suggest", "start.yaml", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert not Path("new.yaml").exists()
    assert Path("start.yaml").read_text() == START
