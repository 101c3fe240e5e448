"""`n` and lists of prompts: several sequences that are one request."""

import re
import threading

import pytest

from support.gate import until
from support.server import CHAT, reply_to, serving, user
from support.upstream import DIE, DONE, HANG, chunk, error, fronting


def texts_of(events):
    texts = {}
    for choice in (choice for event in events for choice in event.get("choices", ())):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return [texts[index] for index in range(len(texts))]


def test_choices_differ_and_a_seed_repeats_them_streamed_or_whole(server):
    asked = {"temperature": 1, "seed": 5, "max_tokens": 12}
    texts = texts_of([server.complete(n=3, **asked).json()])
    assert len(set(texts)) == 3
    assert texts_of(server.begin_stream(n=3, **asked).events()) == texts
    assert texts_of([server.complete(**asked).json()]) == texts[:1]
    assert not set(texts) & set(texts_of([server.complete(n=3, **asked | {"seed": 6}).json()]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [str, lambda text: list(text.encode())], ids=["text", "ids"])
def test_a_list_of_prompts_is_answered_in_order_and_each_counts_once(server, request, stream, form):
    prompts, label = ["a longer prompt " * 8, "short"], request.node.name
    options = {"stream": stream, "stream_options": {"include_usage": True}, "request_id": label, "cache_salt": label}
    call = server.begin(list(map(form, prompts)), n=2, max_tokens=3, **options)
    events = call.events() if stream else [call.json()]
    assert texts_of(events) == [reply_to(prompt, 3) for prompt in prompts for _ in range(2)]
    counts = {"prompt_tokens": 133, "completion_tokens": 12, "total_tokens": 145}
    assert events[-1]["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
    record = server.record(label)
    assert [record[key] for key in ("n", "prompts", "prompt_tokens", "generated_tokens")] == [2, 2, 133, 12]


def test_each_choice_ends_for_its_own_reason(server):
    reply = server.complete(["[[ab]]", "[[a!bc]]", "[[abcdefg]]", "[[xyz]]"], stop="!", stop_token_ids=[ord("y")])
    ends = [(choice["text"], choice["finish_reason"]) for choice in reply.json()["choices"]]
    assert ends == [("ab", "stop"), ("a", "stop"), ("abcd", "length"), ("x", "stop")]
    assert reply.json()["usage"]["completion_tokens"] == 3 + 2 + 4 + 2


def test_each_streamed_choice_of_a_chat_has_a_role_and_a_finish(server):
    with server.openai.chat.completions.stream(model="", messages=user("[[Hi.]]"), n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(c.message.role, c.message.content, c.finish_reason) for c in choices] == [("assistant", "Hi.", "stop")] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_every_choice_within_one_step(server, stream):
    server.gate.shut()
    server.gate.allow()
    call = server.begin(n=4, stream=stream, max_tokens=100, request_id=f"left-{stream}")
    until(lambda: server.backend()["kv"]["held_blocks"])
    call.hang_up()
    assert server.record(f"left-{stream}")["finish_reason"] == "cancelled"
    server.gate.allow()
    server.wait_for_free_blocks()


def test_a_passed_deadline_counts_the_tokens_of_every_choice(server):
    server.gate.shut()
    server.gate.allow()
    call = server.begin(["ab", "cd"], n=2, max_tokens=50, deadline_ms=30_000, stream=True)
    call.event()
    server.skip(40)  # not long enough for the engine to seem hung
    assert re.search(r"passed after [1-4] tokens", call.events()[-1]["error"]["message"])


def test_one_failed_choice_ends_them_all(server):
    reply = server.complete(["sound", "[nan]"], max_tokens=900, request_id="poisoned")
    assert (reply.status_code, reply.json()["error"]["reason"]) == (503, "backend_unavailable")
    assert server.record("poisoned")["generated_tokens"] < 900


def test_every_choice_is_reserved_and_only_what_was_used_is_charged(tmp_path):
    with serving(tmp_path, tenants={"*": {"quotas": {"tokens_per_day": 1000}}}) as server:
        assert server.complete(n=10, max_tokens=100).json()["error"]["reason"] == "exceeds_tenant_limit"
        held = server.complete("[[ab]]", n=4, max_tokens=100).headers["x-ratelimit-remaining-tokens"]
        assert int(held) == 1000 - 6 - 400
        left = server.complete("x", max_tokens=1).headers["x-ratelimit-remaining-tokens"]
        assert int(left) == 1000 - (6 + 4 * 3) - 2


def test_choices_share_their_prompt_even_where_requests_may_not(tmp_path):
    backends = {"main": {"engine": {"model": "m", "kv_cache": {"prefix_sharing": "none"}}}}
    with serving(tmp_path, backends=backends, sizes={"total_blocks": 20}) as server:
        for _ in range(2):
            reply = server.complete("x" * 170, n=8).json()  # 88 blocks, unless they share
            assert texts_of([reply]) == [reply_to("x" * 170, 4)] * 8
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_an_upstream_gets_a_call_for_each_choice_and_one_failure_ends_the_rest(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        reply = server.complete(["one", "three"], n=2, seed=1, max_tokens=2, echo=True).json()
        assert texts_of([reply]) == ["oneaa", "oneaa", "threeaa", "threeaa"]
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8, 8)
        assert len({(sent["seed"]) for sent in upstream.requests}) == 4
        assert len({sent["headers"]["x-request-id"] for sent in upstream.requests}) == 4

        upstream.script += [[chunk("a"), HANG], error(400)]
        assert server.complete(n=2).status_code == 400
        upstream.wait_for_open(0)
        upstream.script += [[chunk("a"), HANG], [chunk("b"), 0.05, DIE]]
        assert "error" in server.begin_stream(n=2).events()[-1]


def test_the_clients_stream_helper_follows_choices_that_begin_out_of_order(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        first_may_begin = threading.Event()

        def answer(body):
            return [first_may_begin, chunk("a", "stop"), DONE] if body["seed"] == 7 else [chunk("b", "stop"), DONE]

        upstream.otherwise = answer
        with server.openai.chat.completions.stream(model="", messages=user("Hi"), n=2, seed=7) as stream:
            first_may_begin.set()
            assert [choice.message.content for choice in stream.get_final_completion().choices] == ["a", "b"]


def test_asking_first_counts_every_choice(tmp_path):
    classes = {"chat": CHAT | {"max_output_tokens": 100}}
    with serving(tmp_path, traffic_classes=classes, tenants={"*": {"quotas": {"tokens_per_day": 1000}}}) as server:

        def decide(**fields):
            return server.http.post("/kvgate/decide", json=fields).json()

        assert decide(prompt=["ab", "cde"], n=2, logprobs=1, echo=True)["prompt_tokens"] == 5
        assert decide(prompt_tokens=5, n=2, logprobs=True, min_p=0.1)["decision"] == "accept"
        assert decide(prompt_tokens=5, n=10, max_tokens=100)["reason"] == "exceeds_tenant_limit"
        assert decide(prompt_tokens=5, logit_bias={"258": 1})["error"]["param"] == "logit_bias"
