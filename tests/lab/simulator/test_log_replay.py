import json
from dataclasses import replace
from random import Random

import pytest

from kvgate.lab.results import Outcome
from kvgate.lab.simulator import Replay
from kvgate.lab.traffic import Arrival, Prefix, TrafficError, open_traffic
from kvgate.lab.traffic.trace import Trace
from kvgate.policies.contract.model import Mode
from support.logged import logged_lines, write_log
from support.server import serving
from support.virtual import COSTS, contract_of, hardware, request, traffic_class

STEADY = replace(hardware(), costs=replace(COSTS, error=0))
CLASSES = {"chat": traffic_class(p95_ttft_ms=3000), "agent": traffic_class(p95_ttft_ms=4000)}
CONTRACT = contract_of(CLASSES)
SIZES = {"output_tokens": {"min": 5, "max": 30}, "max_tokens": 50}
MIX = {
    "chat": {"per_second": 0.8, "prompt_tokens": {"min": 610, "max": 680}, "shared_prefix": {"tokens": 600}},
    "agent": {
        "per_second": 0.08,
        "prompt_tokens": 940,
        "shared_prefix": {"tokens": 900, "variants": 2},
        "sessions": {"turns": 8, "added_tokens": {"min": 20, "max": 90}, "pause_ms": {"min": 5, "max": 3000}},
    },
}


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    sources = {name: source | SIZES | {"class": name} for name, source in MIX.items()}
    (path := tmp_path_factory.mktemp("mix") / "mix.yaml").write_text(json.dumps({"seconds": 60, "sources": sources}))
    return logged_lines(CONTRACT, STEADY, open_traffic(path).arrivals(seed=3))


@pytest.fixture
def replay(tmp_path):
    def run(lines, contract=CONTRACT, fleet=STEADY, **settings):
        results = {}
        replayed = Replay(open_traffic(write_log(tmp_path / "log", lines)), **settings)
        result = replayed.run(contract, dict.fromkeys(contract.backends, fleet), results.__setitem__)
        return result, [results[index] for index in sorted(results)]

    return run


def without(lines, *keys):
    return [{key: value for key, value in line.items() if key not in keys} for line in lines]


def under_two_secrets(lines, is_other):
    return [
        line | {"prefix_hashes": line["prefix_hashes"][::-1][:4] + line["prefix_hashes"][4:].swapcase()}
        if is_other(index)
        else line
        for index, line in enumerate(lines)
    ]


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda lines: lines, id="whole"),
        pytest.param(lambda lines: lines[30:], id="begins warm"),
        pytest.param(lambda lines: under_two_secrets(lines, lambda index: index > 40), id="restart"),
        pytest.param(lambda lines: under_two_secrets(lines, lambda index: index % 2), id="two gateways"),
        pytest.param(lambda lines: without(lines, "prefix_hashes"), id="no hashes"),
        pytest.param(lambda lines: without(lines, "session", "session_is_named"), id="no sessions"),
    ],
)
def test_a_replay_finds_cached_what_its_log_did_and_agrees_with_it(lines, replay, saved):
    result, each = replay(saved(lines))
    total = result.summary.total
    assert total.cached_tokens > 0.85 * total.prompt_tokens
    differing = [one for one in each if one.cached_tokens != one.arrival.logged.cached_tokens]
    assert len(differing) <= 2
    assert result.agreement.agrees, result.agreement.sentences()


def test_prefixes_that_the_server_had_lost_are_found_by_a_larger_cache(replay):
    arrivals = [request(3 * index, "chat", 660, prefix=Prefix((index % 3,), 640)) for index in range(63)]
    lines = logged_lines(CONTRACT, replace(hardware(blocks=45), costs=STEADY.costs), arrivals)
    assert max(line["cached_tokens"] for line in lines) < 100
    result, each = replay(lines)
    assert [one.cached_tokens for one in each] == [0] * 3 + [640] * 60
    assert "their caches differ" in result.agreement.sentences()[-1]


def test_a_real_servers_log_gives_each_request_its_cached_tokens(tmp_path, replay):
    rng, classes = Random(0), {"chat": traffic_class()}
    systems = [rng.choices(range(97, 123), k=tokens) for tokens in (150, 333)]
    with serving(tmp_path, traffic_classes=classes) as server:
        for index in range(10):
            prompt = systems[index // 2 % 2] + rng.choices(range(97, 123), k=rng.randint(5, 60))
            server.complete(prompt, {"X-Tenant-Id": f"t{index % 2}"}, max_tokens=3)
    lines = [line | {"arrived_at": 10 * index} for index, line in enumerate(server.records())]
    logged = [line["cached_tokens"] for line in lines]
    assert set(logged) == {0, 144, 320}
    assert [one.cached_tokens for one in replay(lines, contract_of(classes))[1]] == logged


def test_a_turn_waits_for_a_slower_reply_unless_the_log_is_played_faster(lines, replay):
    slower = replace(STEADY, costs=STEADY.costs.at_pace(1.5, 0))

    def overlaps(results):
        ends_s, count = {}, 0
        for one in results:
            count += one.arrival.at_s < ends_s.get(one.arrival.unnamed_session, 0) - 1e-6
            seconds = (one.ttft_s or 0) + (one.tpot_s or 0) * (one.generated_tokens - 1)
            ends_s[one.arrival.unnamed_session] = one.arrival.at_s + seconds
        return count

    assert overlaps(replay(lines, fleet=slower)[1]) == 0
    assert overlaps(replay(lines, rate=2)[1]) > 0


def test_the_gateways_own_time_is_part_of_a_replayed_ttft(lines, replay):
    [plain], [slow] = (replay([lines[0] | {"queue_time": seconds}])[1] for seconds in (0, 0.25))
    assert slow.ttft_s == pytest.approx(plain.ttft_s + 0.25)


def test_a_callers_plan_is_replayed_and_one_that_the_contract_gave_follows_the_contract(replay):
    def contract(default):
        plans = {"free": {"classes": ["chat"]}, "pro": {"weight": 2}}
        return contract_of(CLASSES, plans=plans, tenants={"*": {"plan": default}})

    arrivals = [request(0, "agent", tenant="asks", plan="pro"), request(5, "agent", tenant="given")]
    lines = logged_lines(contract("pro"), STEADY, arrivals)
    assert [one.reason for one in replay(lines, contract("free"))[1]] == [None, "class_not_allowed"]


def test_only_a_reply_that_the_gateway_cut_is_replayed_as_longer(lines, replay):
    ended = lines[0] | {"finish_reason": "length", "generated_tokens": 20, "max_tokens": None}
    by_server, by_gateway = replay([ended | {"length_limit": 1000}, ended | {"length_limit": 20, "arrived_at": 1.9e9}])[
        1
    ]
    assert (by_server.generated_tokens, by_gateway.generated_tokens > 20) == (20, True)


def test_a_server_that_counts_a_longer_prompt_computes_as_many_tokens_in_the_replay(lines, replay):
    counted = {"prompt_tokens": 400, "cached_tokens": 420, "charge": {"prompt": 500}, "prefix_hashes": None}
    assert replay([lines[0] | counted])[1][0].cached_tokens == 320


def test_damaged_hashes_are_refused_with_their_line(lines, replay):
    with pytest.raises(TrafficError, match=r"log:2: prefix_hashes must be as kvgate wrote it"):
        replay([lines[0], lines[1] | {"prefix_hashes": "abc"}])


@pytest.mark.parametrize(
    ("saved", "pace", "cause"),
    [
        (lambda lines: lines, 2, "the profile is slower than the backend was"),
        (lambda lines: lines, 0.5, "the profile is faster than the backend was"),
        (lambda lines: without(lines, "cached_tokens", "prefix_hashes"), 1, "does not tell which prompts were cached"),
        (lambda lines: [x | {"outcome": "failed"} for x in lines[:9]] + lines[9:], 1, "failed them"),
    ],
)
def test_a_replay_that_disagrees_says_by_how_much_and_why(lines, replay, saved, pace, cause):
    agreement = replay(saved(lines), fleet=replace(STEADY, costs=STEADY.costs.at_pace(pace, 0)))[0].agreement
    finding, _, why = agreement.sentences()
    assert (agreement.agrees, " against " in finding) == (False, True)
    assert cause in why


@pytest.mark.parametrize(
    ("settings", "because"),
    [
        ({"rate": 2}, "its rate is 2 times"),
        ({"without_admission": True}, "no admission control"),
        ({"fleet": replace(STEADY, replicas=2)}, "another number of replicas"),
        ({"contract": contract_of(CLASSES, guards={"reject_if_kv_pressure_above_percent": 50})}, "another contract"),
        ({"contract": CONTRACT.with_mode(Mode.OBSERVE)}, "another contract"),
    ],
)
def test_a_replay_under_other_conditions_is_not_compared_but_gives_the_logs_verdict(lines, replay, settings, because):
    agreement = replay(lines, **settings)[0].agreement
    [sentence] = agreement.sentences()
    assert agreement.agrees is None
    assert sentence.startswith("The log itself kept its contract")
    assert because in sentence


def test_a_log_that_names_no_contract_is_compared_unless_its_lines_show_another(lines, replay):
    assert replay(without(lines, "contract"))[0].agreement.agrees
    stricter = contract_of(CLASSES | {"chat": traffic_class(p95_ttft_ms=100)})
    assert replay(without(lines, "contract"), stricter)[0].agreement.agrees is None


def outcomes(contract, arrivals):
    summary = Replay(Trace(arrivals)).run(contract, {"default": STEADY}).summary
    return {outcome: count for outcome, count in summary.total.outcomes.items() if count}


def test_an_observed_class_is_refused_nothing_and_its_use_counts_against_an_enforced_one():
    classes = {"watched": traffic_class(mode="observe", max_prompt_tokens=10), "chat": traffic_class()}
    contract = contract_of(classes, tenants={"*": {"quotas": {"tokens_per_day": 2000}}})
    watched, chat = [request(index, "watched", 490) for index in range(6)], request(30, "chat")
    assert outcomes(contract, [chat]) == {Outcome.WITHIN_BUDGET: 1}
    assert outcomes(contract, [*watched, chat]) == {Outcome.WITHIN_BUDGET: 6, Outcome.REJECTED: 1}


def test_a_spend_limit_rejects_what_the_month_cannot_pay_for():
    backends = {"default": {"engine": {}, "price": {"input_per_million": 1000, "output_per_million": 1000}}}
    contract = contract_of(CLASSES, backends=backends, tenants={"*": {"quotas": {"cost_per_month": 0.35}}})
    arrivals = [Arrival(5 * index, 90, 10, 10) for index in range(5)]
    assert outcomes(contract, arrivals) == {Outcome.WITHIN_BUDGET: 3, Outcome.REJECTED: 2}
