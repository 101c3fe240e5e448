"""A prompt for an upstream is counted only as far as needed, and every ruling is that of an exact count."""

import json
from dataclasses import replace
from random import Random
from statistics import mean

import pytest

from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.backends.upstream.tracking import PrefixIndex
from kvgate.gateway.generation import Chat
from kvgate.gateway.prompts.counting import ChatCounter
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt, form_of
from kvgate.gateway.telemetry.replay import HASH_CHARS, RUNGS, prefix_hashes
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import AdmissionParams, BackendLimits, Caller
from kvgate.policies.rules.classify import Rules
from support.texts import KINDS, mixed_text
from support.tokenizer import HERMES_TEMPLATE, write_trained_tokenizer

FAR = 10**9


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    base = Tokenizer(write_trained_tokenizer(folder, "byte_level", HERMES_TEMPLATE, ["<|im_start|>", "<|im_end|>"]))
    counter = ChatCounter(base)
    return BackendTokenizer(base, base.vocab_size, "m", "tenant", False, False, counter, lambda tenant, part: 100)


def chat_of(*texts):
    return Chat(tuple({"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)))


def prompt_of(reader, source, needs="estimate", tenant="acme"):
    return RequestPrompt(source, {"main": reader}, tenant, None, needs=needs)


def true_length(reader, source):
    return len(prompt_of(reader, source, "ids").encode("main").tokens)


def random_source(rng):
    texts = [mixed_text(rng, rng.choice([30, 1500, 6000])) for _ in range(rng.choice([1, 3, 5]))]
    return "".join(texts) if rng.random() < 0.2 else chat_of(*texts)


def test_a_length_is_on_the_same_side_of_any_limit_as_the_true_one(reader):
    estimates = 0
    for seed in range(80):
        rng = Random(seed)
        source = random_source(rng)
        true, prompt = true_length(reader, source), prompt_of(reader, source)
        for limit in FAR, *(round(true * rng.uniform(0, 2)) for _ in range(2)), true - 1, true:
            encoded = prompt.encode("main", limit)
            assert (len(encoded.tokens) > limit) == (true > limit), seed
            assert encoded.is_estimate or len(encoded.tokens) == true, seed
            estimates += encoded.is_estimate
        assert len(prompt.encode("main").tokens) == true, seed
    assert estimates > 60


def random_contract(rng, size):
    def near():
        return max(64, round(size * rng.choice([0.3, 0.97, 1, 1.03, 1.5, 6, 6])) + rng.randint(-1, 1))

    classes = {}
    for at, limit in enumerate(sorted({near() for _ in range(rng.randint(1, 3))})):
        classes[f"c{at}"] = {"max_prompt_tokens": limit, "max_output_tokens": 200}
        if rng.random() < 0.3:
            strategy = rng.choice(["keep_tail", "truncate_middle", "drop_oldest_turns"])
            classes[f"c{at}"]["reduce"] = {"prompt": strategy, "output": {"min_tokens": 10}}
    quotas = rng.choice([{}, {}, {"max_prompt_tokens": near()}, {"tokens_per_day": 20 * size + 10**4}])
    upstream = {"kind": "vllm", "urls": ["http://127.0.0.1:1/v1"], "model": "m"}
    terms = {
        "service": "s",
        "backends": {"main": {"upstream": upstream}},
        "traffic_classes": classes,
        "tenants": {"acme": {"quotas": quotas} if quotas else {}},
        "guards": {"reject_if_prompt_exceeds_class_budget": rng.random() < 0.5},
    }
    return parse_contract(json.dumps(terms)), {"main": BackendLimits(near() + 100, near() // 8, 16)}


def test_every_ruling_and_reservation_is_that_of_an_exact_count(reader):
    kinds = set()
    for seed in range(100):
        rng = Random(seed)
        source = random_source(rng)
        contract, limits = random_contract(rng, true_length(reader, source))
        caller = Caller("acme", contract.tenants["acme"].terms)
        params = AdmissionParams(
            traffic_class=rng.choice([None, None, *contract.traffic_classes]),
            max_tokens=rng.choice([None, 50, 200]),
            max_tokens_is_ceiling=rng.random() < 0.3,
            n=rng.choice([1, 1, 1, 2]),
        )
        outcomes = []
        for needs in "estimate", "ids":
            try:
                classified = Rules(contract).classify(caller, params, prompt_of(reader, source, needs), limits)
            except RefusedError as error:
                outcomes.append(error.ruling)
                kinds.add("refused")
                continue
            ran = classified.primary
            reserved = ran.most_tokens if caller.terms.quotas.tokens_per_day else None
            outcomes.append((classified.traffic_class.name, ran.max_tokens, ran.rulings, reserved))
            outcomes[-1] += (form_of(ran.prompt).input,)
            kinds.add("estimated" if ran.prompt.is_estimate else "changed" if ran.rulings else "counted")
        assert outcomes[0] == outcomes[1], seed
    assert kinds == {"refused", "estimated", "changed", "counted"}


@pytest.mark.parametrize("kind", ["prose", "code", "chinese", "russian", "digits", "base64"])
def test_an_estimate_follows_the_density_of_its_own_text(reader, kind):
    errors = []
    for seed in range(8):
        chat = chat_of(KINDS[kind](Random(seed), 12_000))
        encoded = prompt_of(reader, chat, tenant=f"{kind}{seed}").encode("main", FAR)
        assert encoded.is_estimate
        errors.append(abs(len(encoded.tokens) / true_length(reader, chat) - 1))
    assert mean(errors) < 0.1


def test_new_prose_is_brought_under_a_limit_by_the_vocabularys_words_and_stays_an_estimate(reader):
    text = KINDS["prose"](Random(1), 40_000)
    [most] = reader.counter.texts.words.closer_most([text.encode()])
    assert most + 200 < len(text)
    encoded = prompt_of(reader, text, tenant="writer").encode("main", most + 200)
    assert encoded.is_estimate
    assert len(encoded.tokens) == pytest.approx(true_length(reader, text), rel=0.1)


def test_a_counted_history_is_not_counted_again_in_its_scope_even_after_some_turns_are_dropped(reader):
    rng = Random(1)
    texts = [KINDS["code"](rng, 3000) for _ in range(9)]
    prompt_of(reader, chat_of(*texts), "count").encode("main")
    for later in chat_of(*texts, "Yes.", "And then?"), chat_of(*texts[:1], *texts[3:]):
        encoded = prompt_of(reader, later).encode("main", FAR)
        assert (encoded.is_estimate, len(encoded.tokens)) == (False, true_length(reader, later))
    assert prompt_of(reader, chat_of(*texts), tenant="other").encode("main", FAR).is_estimate
    unshared = replace(reader, prefix_sharing="none")
    prompt_of(unshared, chat_of(*texts), "count").encode("main")
    assert prompt_of(unshared, chat_of(*texts)).encode("main", FAR).is_estimate


def test_an_index_finds_how_much_of_a_prompt_is_new_to_within_a_block_of_text(reader):
    for seed in range(20):
        rng, index = Random(seed), PrefixIndex(10**5)
        texts = [KINDS[rng.choice(["prose", "code"])](rng, rng.choice([200, 5000, 12_000])) for _ in range(5)]
        first, second = chat_of(*texts[:3]), chat_of(*texts)
        needs = rng.sample(["estimate", "count"], 2)
        index.add(prompt_of(reader, first, needs[0], f"t{seed}").encode("main", FAR).block_keys)
        encoded = prompt_of(reader, second, needs[1], f"t{seed}").encode("main", FAR)
        new, true_new = len(encoded.tokens) - 16 * index.held_blocks(encoded.block_keys), true_length(reader, second)
        true_new -= true_length(reader, first)
        assert 0.7 * true_new <= new <= 1.3 * true_new + 1100, seed
        assert not index.held_blocks(prompt_of(reader, second, tenant="other").encode("main", FAR).block_keys)


def test_an_index_holds_as_many_tokens_of_text_as_its_pool_and_drops_tails_first(reader):
    prompts = [prompt_of(reader, KINDS["prose"](Random(seed), 9000), "count").encode("main") for seed in (1, 2)]
    old, new = (prompt.block_keys for prompt in prompts)
    index = PrefixIndex(len(new) + len(old) // 2)
    index.add(old)
    index.add(new)
    assert index.held_blocks(new) == len(new)
    assert 0 < index.held_blocks(old) <= 0.6 * len(old)


def test_the_logs_hashes_part_where_the_texts_do_whether_or_not_they_were_counted(reader):
    shared, rng = KINDS["prose"](Random(1), 10_000), Random(2)
    one = prompt_of(reader, shared + KINDS["digits"](rng, 9000), "count").encode("main")
    other = prompt_of(reader, shared + KINDS["prose"](rng, 9000)).encode("main", FAR)
    hashes = [prefix_hashes(each.block_keys) for each in (one, other)]
    alike = sum(hashes[0][:end] == hashes[1][:end] for end in range(HASH_CHARS, len(hashes[0]) + 1, HASH_CHARS))
    assert 64 * RUNGS[alike - 1] <= len(shared) + 256 < 64 * RUNGS[alike] + 256
