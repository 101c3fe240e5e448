from dataclasses import replace
from random import Random

import pytest

from kvgate.lab.simulator import Replay
from kvgate.lab.simulator.slots import SlotCache
from kvgate.lab.traffic import Prefix
from kvgate.lab.traffic.trace import Trace
from support.llama import SLOTS, llama_server, write_gguf
from support.virtual import COSTS, contract_of, hardware, request, traffic_class

STEADY = replace(hardware(sequences=3), costs=replace(COSTS, error=0))
SYSTEM = Prefix((1,), 300)


def play(arrivals, sharing="all", **keys):
    upstream = {"kind": "llama.cpp", "urls": ["http://a/v1"], "model": "m", "kv_cache": {"prefix_sharing": sharing}}
    contract = contract_of({"chat": traffic_class()}, backends={"default": {"upstream": upstream}}, **keys)
    results = {}
    Replay(Trace(arrivals)).run(contract, {"default": STEADY}, results.__setitem__)
    return [results[index] for index in sorted(results)]


@pytest.mark.parametrize("is_unified", [False, True])
def test_the_slots_hold_what_a_real_llama_servers_do(tmp_path, is_unified):
    rng, cache = Random(1), SlotCache(SLOTS, is_unified=is_unified)

    def words(most):
        return rng.choices(range(33, 97), k=rng.randint(most // 4, most))

    systems, real, simulated = [words(200), words(60), []], [], []
    chats = [list(rng.choice(systems)) for _ in range(7)]
    with llama_server(write_gguf(tmp_path), *["--kv-unified"] * is_unified) as llama:
        for _ in range(60):
            (chat := rng.choice(chats)).extend(words(40))
            usage = llama.http.post("/v1/completions", json={"prompt": chat, "max_tokens": 1}).json()["usage"]
            real.append(usage["prompt_tokens_details"]["cached_tokens"])
            simulated.append(cache.take(chat))
            cache.leave(chat)
    assert len(set(real)) > 20
    assert simulated == real


def test_a_prefix_is_computed_again_for_each_slot_that_needs_it():
    arrivals = [request(at_s, "chat", 320, 100, prefix=SYSTEM) for at_s in (0, 1, 20, 20.5)]
    assert [each.cached_tokens for each in play(arrivals)] == [0, 0, 300, 300]


def test_each_slot_of_a_log_that_begins_warm_holds_what_was_logged_until_it_is_used():
    cache = SlotCache(2, is_unified=False)
    assert [cache.take([1] * 50, logged_tokens=40) for _ in range(2)] == [40, 40]
    cache.leave([1] * 50)
    assert cache.take([2] * 50, logged_tokens=40) == 0


def test_a_prompt_holds_up_a_running_reply_for_all_of_its_prefill():
    [alone], (beside, _) = (
        play([request(0, "chat", output=51)]),
        play([request(0, "chat", output=51), request(0.4, "chat", 500, 1)]),
    )
    assert 50 * (beside.tpot_s - alone.tpot_s) == pytest.approx(COSTS.of_prefill(0, 500), rel=0.01)


def test_nothing_is_reused_once_two_tenants_have_shared_the_server():
    arrivals = [request(5 * at, "chat", 320, tenant=name, prefix=SYSTEM) for at, name in enumerate("aaba")]
    assert [each.cached_tokens for each in play(arrivals, "tenant")] == [0, 300, 0, 0]


def test_an_observed_prompt_beyond_the_window_is_rejected_as_the_server_would():
    results = play([request(0, "chat", 9000), request(1, "chat", 5000)], mode="observe")
    assert [each.reason for each in results] == ["exceeds_model_context", None]


def test_every_request_ends_with_its_own_length_whoever_hangs_up_or_waits():
    rng = Random(0)
    arrivals = [
        replace(request(rng.uniform(0, 20), "chat", rng.randint(1, 900), 90, n=rng.choice([1, 1, 2])), **keys)
        for keys in [{"output_tokens": rng.randint(1, 90)} for _ in range(25)] + [{"leaves_after_s": 0.7}] * 15
    ]
    results = play(arrivals, mode="observe")
    assert len(results) == 40
    stayed = [each for each in results if each.arrival.leaves_after_s is None]
    assert [each.generated_tokens for each in stayed] == [
        each.arrival.n * each.arrival.output_tokens for each in stayed
    ]
