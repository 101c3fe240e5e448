from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from kvgate.costs.profile import Origin, ProfileError
from kvgate.costs.step import NO_WORK
from kvgate.lab.profiling import from_log
from kvgate.lab.profiling.from_log import fit_log
from kvgate.lab.profiling.profile_file import read_profile, write_profile
from kvgate.lab.simulator import Hardware
from kvgate.lab.traffic import Arrival, Prefix
from kvgate.policies.contract.load import parse_contract
from support.logged import logged_lines, write_log

TRUTH = read_profile(Path(__file__).parents[3] / "examples/planning/llama-2-70b-4xh100.json")
CLASSES = "service: api\nmode: observe\ntraffic_classes: {all: {max_prompt_tokens: 6144, max_output_tokens: 2048}}\n"
ENGINE = parse_contract(CLASSES)


def upstream(kind, urls="http://a/v1"):
    return parse_contract(CLASSES + f"backends: {{default: {{upstream: {{kind: {kind}, model: m, urls: [{urls}]}}}}}}")


def traffic(count, per_second=None, replies=(10, 40), **fields):
    """With no rate, each request is alone."""
    rng, at_s = Random(0), 0.0
    for _ in range(count):
        at_s += rng.expovariate(per_second) if per_second else 10
        prompt_tokens = rng.randint(100, 2000) + (4000 if "prefix" in fields else 0)
        yield Arrival(at_s, prompt_tokens, rng.randint(*replies), **fields)


def served(arrivals, contract=ENGINE, slots=256, replicas=1):
    profile = replace(TRUTH, capacity=replace(TRUTH.capacity, step_sequences=slots))
    return logged_lines(contract, Hardware.of(profile, replicas), arrivals)


def fitted(tmp_path, lines, contract=ENGINE):
    fit = fit_log(write_log(tmp_path / "requests.jsonl", lines), contract)
    return fit.profiles["default"], " ".join(fit.notes)


def prefill_s(profile, tokens, start=0):
    return profile.costs.of_step(NO_WORK.with_chunk(start, tokens))


def decode_s(profile, replies):
    return profile.costs.of_step(profile.costs.decoding(replies, 1000 * replies))


def test_a_busy_log_gives_the_costs_of_prefill_and_of_batching(tmp_path):
    profile, _ = fitted(tmp_path, served(traffic(150, per_second=4)))
    assert prefill_s(profile, 1000) == pytest.approx(prefill_s(TRUTH, 1000), rel=0.15)
    for replies in (1, 8):
        assert decode_s(profile, replies) == pytest.approx(decode_s(TRUTH, replies), rel=0.15)
    assert (profile.origin, profile.capacity.context_tokens) == (Origin.LOG, 8192)


def test_batching_that_was_never_seen_is_taken_to_save_nothing(tmp_path):
    profile, notes = fitted(tmp_path, served(traffic(20)))
    assert prefill_s(profile, 1000) == pytest.approx(prefill_s(TRUTH, 1000), rel=0.1)
    assert decode_s(profile, 1) == pytest.approx(decode_s(TRUTH, 1), rel=0.1)
    assert decode_s(profile, 4) > 3.5 * decode_s(profile, 1)
    assert "batching is taken to save no time" in notes


@pytest.mark.parametrize("slots", [1, 4])
def test_a_wait_for_a_slot_inside_the_server_is_not_taken_for_prefill(tmp_path, slots):
    contract = upstream("llama.cpp")
    lines = served(traffic(40, per_second=20), contract, slots)
    assert max(line["time_to_first_token"] - line["queue_time"] for line in lines) > 30 * prefill_s(TRUTH, 1000)
    profile, _ = fitted(tmp_path, lines, contract)
    assert profile.capacity.step_sequences == slots
    assert prefill_s(profile, 1000) == pytest.approx(prefill_s(TRUTH, 1000), rel=0.2)
    assert decode_s(profile, slots) == pytest.approx(decode_s(TRUTH, slots), rel=0.2)


def test_cached_tokens_are_not_taken_for_work(tmp_path):
    profile, _ = fitted(tmp_path, served(traffic(20, prefix=Prefix((1,), 4000))))
    assert prefill_s(profile, 1000, start=4000) == pytest.approx(prefill_s(TRUTH, 1000, start=4000), rel=0.15)
    assert prefill_s(profile, 5000) == pytest.approx(prefill_s(TRUTH, 5000), rel=0.25)


def test_replicas_are_not_taken_for_one_fast_server(tmp_path):
    contract = upstream("vllm", "http://a/v1, http://b/v1, http://c/v1")
    profile, notes = fitted(tmp_path, served(traffic(150, per_second=12), contract, replicas=3), contract)
    assert prefill_s(profile, 1000) == pytest.approx(prefill_s(TRUTH, 1000), rel=0.25)
    assert "shared the work evenly" in notes


def test_replies_of_one_token_give_a_profile_that_can_be_saved(tmp_path):
    profile, _ = fitted(tmp_path, served(traffic(20, replies=(1, 1))))
    write_profile(profile, tmp_path / "profile.json")
    assert prefill_s(read_profile(tmp_path / "profile.json"), 1000) == pytest.approx(prefill_s(TRUTH, 1000), rel=0.15)


def test_a_hosted_api_is_not_slowed_by_load(tmp_path):
    profile, notes = fitted(tmp_path, served(traffic(20)), upstream("openai"))
    assert decode_s(profile, 32) == pytest.approx(decode_s(TRUTH, 1), rel=0.1)
    assert "hosted API" in notes


def test_a_long_log_is_fitted_where_it_is_busiest(tmp_path, monkeypatch):
    monkeypatch.setattr(from_log, "MAX_REQUESTS", 60)
    quiet = [replace(arrival, at_s=arrival.at_s + 100) for arrival in traffic(80, replies=(3, 5))]
    profile, _ = fitted(tmp_path, served([*traffic(80, per_second=4), *quiet]))
    assert decode_s(profile, 4) == pytest.approx(decode_s(TRUTH, 4), rel=0.25)


def test_too_few_timings_are_an_error_that_says_how_many_it_takes(tmp_path):
    lines = served(traffic(12))
    for line in lines[:3]:
        line["time_to_first_token"] = None
    with pytest.raises(ProfileError, match=r"timings of 9 answered requests.* it takes 10"):
        fitted(tmp_path, lines)
