"""What a long prompt is charged and logged as, when it was admitted on an estimate."""

import json
from random import Random

import pytest

from kvgate.lab.traffic import open_traffic
from support.server import CHAT, serving, user
from support.texts import KINDS, mixed_text
from support.tokenizer import CHATML, write_trained_tokenizer
from support.upstream import DONE, HANG, backend, chunk, upstreams, usage

CLASSES = {"chat": CHAT | {"max_prompt_tokens": 200_000}}
REPLY = [chunk("It is cold, "), chunk("and then it is colder.", "stop")]


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tokenizer = write_trained_tokenizer(folder / "bpe", "byte_level", CHATML, ["<|im_start|>", "<|im_end|>"])
    with upstreams(1) as [mock]:
        mock.pages["/v1/models"] = json.dumps({"data": [{"id": "m", "max_model_len": 300_000}]})
        backends = {"main": backend(mock, tokenizer=str(tokenizer), kv_cache={"tokens": 10**6})}
        tenants = {"*": {"quotas": {"max_concurrent_requests": 9}}, "metered": {"quotas": {"tokens_per_day": 10**7}}}
        with serving(folder, backends=backends, traffic_classes=CLASSES, tenants=tenants) as server:
            yield server, mock


def count(server, messages):
    return server.http.post("/tokenize", json={"messages": messages}).json()["count"]


def chat(server, messages, label, tenant="acme", **fields):
    headers = {"x-request-id": label, "x-tenant-id": tenant}
    return server.http.post("/v1/chat/completions", json={"messages": messages, **fields}, headers=headers)


def test_the_servers_count_is_charged_and_logged(fronted):
    server, mock = fronted
    mock.script.append([*REPLY, usage(12_345, 2), DONE])
    assert chat(server, user(KINDS["prose"](Random(1), 30_000)), "usage").json()["usage"]["prompt_tokens"] == 12_345
    record = server.record("usage")
    assert record["prompt_tokens"] == record["charge"]["prompt"] == 12_345


@pytest.mark.parametrize("seed", range(4))
def test_without_usage_the_reply_the_charge_and_the_log_have_the_exact_count(fronted, seed):
    server, mock = fronted
    messages, label = user(mixed_text(Random(seed), 20_000)), f"silent-{seed}"
    mock.script.append([*REPLY, DONE])
    reply = chat(server, messages, label, stream=seed % 2 == 1, stream_options={"include_usage": True})
    whole = json.loads(reply.text.split("data: ")[-2]) if seed % 2 else reply.json()
    record = server.record(label)
    counts = whole["usage"]["prompt_tokens"], record["charge"]["prompt"], record["prompt_tokens"]
    assert counts == (count(server, messages),) * 3


@pytest.mark.parametrize("seed", range(10, 13))
def test_a_stream_that_is_left_before_its_usage_is_charged_the_exact_count(fronted, seed):
    server, mock = fronted
    prompt, label = mixed_text(Random(seed), 20_000), f"left-{seed}"
    mock.script.append([chunk("It"), HANG])
    call = server.begin_stream(prompt, {"x-request-id": label})
    call.event()
    call.hang_up()
    exact = server.http.post("/tokenize", json={"prompt": prompt}).json()["count"]
    assert (server.record(label)["finish_reason"], server.record(label)["charge"]["prompt"]) == ("cancelled", exact)


def test_a_quota_holds_the_exact_count_and_decide_tells_it(fronted):
    server, mock = fronted
    messages = user(KINDS["chinese"](Random(1), 9000))
    mock.script.append([*REPLY, usage(1, 2), DONE])
    left = chat(server, messages, "held", "metered", max_tokens=7).headers["x-ratelimit-remaining-tokens"]
    decided = server.http.post("/kvgate/decide", json={"messages": messages}).json()
    assert 10**7 - int(left) - 7 == decided["prompt_tokens"] == count(server, messages)


def test_a_replay_of_the_log_shares_the_prefixes_that_the_texts_shared(fronted, tmp_path):
    server, mock = fronted
    document, lines = KINDS["prose"](Random(5), 15_000), []
    for seed in range(3):
        messages = user(document + KINDS["prose"](Random(seed), 9000))
        mock.script.append([*REPLY, usage(count(server, messages), 2), DONE])
        chat(server, messages, f"shared-{seed}", "reader")
        lines.append(server.record(f"shared-{seed}"))
    (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    first, *others = open_traffic(log).arrivals(seed=1)
    for later in others:
        assert later.branches[0] == first.branches[0]
        assert 0.75 < later.branches[-1].start / count(server, user(document)) < 1.1
