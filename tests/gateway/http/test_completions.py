from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.server import reply_to, text_of, user


def test_a_chat_is_answered_whole(server):
    raw = server.openai.chat.completions.with_raw_response.create(model="any", messages=user("[[Paris.]]"))
    reply = raw.parse()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Paris.", "stop")
    assert reply.model == server.model
    assert reply.usage.completion_tokens == len("Paris.") + 1
    assert raw.headers["x-kvgate-decision"] == "accept"
    assert (raw.headers["x-kvgate-class"], raw.headers["x-kvgate-backend"]) == ("chat", "default")
    assert int(raw.headers["x-kvgate-queue-ms"]) >= 0
    assert "x-kvgate-reason" not in raw.headers
    record = server.record(raw.headers["x-request-id"])
    assert (record["status"], record["finish_reason"], record["tenant"]) == (200, "stop", "anonymous")
    assert (record["id"], record["prompt_tokens"]) == (reply.id, reply.usage.prompt_tokens)


def test_a_streamed_chat_joins_to_the_whole_reply_with_its_usage(server):
    options = {"include_usage": True}
    with server.openai.chat.completions.stream(model="", messages=user("[[é€😀!]]"), stream_options=options) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        reply = stream.get_final_completion()
    assert list(filter(None, pieces)) == ["é", "€", "😀", "!"]
    assert (reply.choices[0].message.role, reply.choices[0].finish_reason) == ("assistant", "stop")
    assert reply.usage.completion_tokens == len("é€😀!".encode()) + 1


def test_token_ids_are_a_prompt_and_ignore_eos_runs_to_the_limit(server):
    reply = server.complete(list(b"[[ok]]"), max_tokens=9, ignore_eos=True).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("ok", "length")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 9)


def test_each_token_is_sent_as_it_is_made(server):
    call = server.occupy(max_tokens=3)
    server.gate.allow()
    assert text_of([call.first, call.event()]) == reply_to("Hello", 2)
    server.gate.open()
    assert [event["choices"][0]["finish_reason"] for event in call.events()] == ["length"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "max_tokens", "text", "finish", "tokens"),
    [
        ("one END two", 50, "one ", "stop", 7),
        ("one EN two", 50, "one EN two", "stop", 11),
        ("one END", 6, "one EN", "length", 6),
        ("one END", 7, "one ", "stop", 7),
    ],
)
def test_a_stop_string_ends_the_reply_and_held_text_is_not_lost(
    server, stream, script, max_tokens, text, finish, tokens
):
    options = {"continuous_usage_stats": True}
    call = server.begin(f"[[{script}]]", stop="END", max_tokens=max_tokens, stream=stream, stream_options=options)
    events = call.events() if stream else [call.json()]
    assert text_of(events) == text
    assert (events[-1]["choices"][0]["finish_reason"], events[-1]["usage"]["completion_tokens"]) == (finish, tokens)


def test_a_stop_string_frees_the_engine_at_once(server):
    server.gate.shut()
    server.gate.allow(2)
    reply = server.complete("[[ab and so on]]", stop="b", max_tokens=500)
    assert reply.json()["choices"][0]["text"] == "a"
    server.gate.allow()
    server.wait_for_free_blocks()


def test_a_seed_repeats_a_sampled_reply(server):
    texts = [server.complete(temperature=1, seed=seed).json()["choices"][0]["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_many_streams_at_once_each_get_their_own_text(server):
    def stream(prompt):
        chat = server.openai.chat.completions
        chunks = chat.create(model="", messages=user(f"[[{prompt}]]"), stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    prompts = [f"Reply number {n}" + "!" * n for n in range(40)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(stream, prompts)) == prompts


def test_two_live_requests_may_share_an_id(server):
    server.gate.shut()
    calls = {prompt: server.begin(prompt, {"X-Request-Id": "twin"}, max_tokens=8) for prompt in ("one", "two")}
    server.wait_for_requests(2)
    server.gate.open()
    for prompt, call in calls.items():
        assert text_of([call.json()]) == reply_to(prompt, 8)
        assert call.response.headers["x-request-id"] == "twin"


def test_a_header_beats_its_body_field(server):
    server.complete(headers={"X-Tenant-Id": "Zoë".encode(), "X-Request-Id": "head"}, tenant_id="b", request_id="body")
    assert server.record("head")["tenant"] == "Zoë"
    assert server.complete(tenant_id="b", request_id="body").headers["x-request-id"] == "body"
    assert server.record("body")["tenant"] == "b"


def test_the_prefix_cache_serves_only_the_tenant_that_filled_it(server):
    def cached(tenant, **fields):
        reply = server.complete("a secret prompt " * 4, tenant_id=tenant, **fields).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b"), cached("a", cache_salt="narrower")] == [0, 48, 0, 0]


def test_models_lists_what_a_caller_may_name(server):
    names = [model.id for model in server.openai.models.list()]
    assert (names[0], names[-1]) == (server.model, "chat")


def test_an_unknown_route_or_method_is_an_openai_error(server):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions") as raised:
        server.openai.moderations.create(input="text")
    assert raised.value.request_id
    wrong = server.http.get("/v1/completions")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert wrong.json()["error"]["code"] == "method_not_allowed"


def test_metrics_count_the_gaps_between_tokens(server):
    name = "kvgate_token_gap_seconds_count"
    server.complete()
    before = server.metric(name)
    server.complete(max_tokens=5)
    assert server.metric(name) == before + 4
