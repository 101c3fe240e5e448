"""What a server adds to its reply reaches the caller, streamed or whole, unless it would show what must stay hidden."""

import base64
import json

import pytest

from support.server import serving, user
from support.soundness import objects_of
from support.tokenizer import write_tokenizer
from support.tools import CLOCK
from support.upstream import DONE, backend, chunk, error, event, upstreams

LABELS = {"system_fingerprint": "fp_é", "service_tier": "default"}
CITATION = {"type": "url_citation", "url_citation": {"url": "https://example.com", "title": "日本\u2028"}}
SIGNATURE = {"google": {"thought_signature": "c2ln"}}
USAGE = {
    "prompt_tokens": 20,
    "completion_tokens": 3,
    "total_tokens": 23,
    "prompt_tokens_details": {"cached_tokens": 16, "audio_tokens": 2},
    "completion_tokens_details": {"reasoning_tokens": 1, "audio_tokens": 1},
    "prompt_cache_hit_tokens": 16,
    "cost": 0.25,
}
TIMINGS = {"cache_n": 16, "prompt_n": 4}
PAUSE_S = 0.01  # so that most chunks are read apart


def piece(delta, reply=None, **choice):
    return event({"choices": [{"delta": delta, "stop_reason": None, **choice}], **LABELS, **(reply or {})})


def detail(**fields):
    return {"type": "reasoning.text", "index": 0, "format": "f", **fields}


def sound(data):
    return {"id": "audio_1", "data": base64.b64encode(data).decode(), "transcript": data.decode()}


CALL = {"index": 4, "id": "c", "function": {"name": "clock", "arguments": "{}"}}
SEALED = {"type": "reasoning.encrypted", "index": 0, "data": "eA=="}
CHUNKS = [
    piece({"role": "assistant"}, {"prompt_token_ids": [1, 2]}),
    piece({"reasoning": "H", "reasoning_details": [detail(text="H")]}, token_ids=[3]),
    piece({"reasoning_details": [detail(text="m"), detail(signature="s"), SEALED, SEALED]}),
    piece({"content": "a", "audio": sound(b"a"), "channel": "final"}, token_ids=[4]),
    piece({"audio": sound(b"bc"), "channel": "final", "annotations": [CITATION], "tool_calls": [CALL]}, token_ids=[5]),
    piece({"tool_calls": [{"index": 4, "extra_content": SIGNATURE}]}),
    piece({}, finish_reason="tool_calls", stop_reason=7),
    event({"choices": [], "usage": USAGE, "timings": TIMINGS, **LABELS}),
    DONE,
]


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    model = str(write_tokenizer(tmp_path_factory.mktemp("model")))
    with upstreams(1) as [upstream]:
        own = backend(upstream, kind="openai", tokenizer=model, kv_cache={"prefix_sharing": "all"})
        backends = {"own": own, "shared": backend(upstream, kind="openai", tokenizer=model)}
        with serving(tmp_path_factory.mktemp("fronted"), backends=backends) as server:
            yield server, upstream


def ask(fronted, steps, **fields):
    server, upstream = fronted
    upstream.script.extend([steps] * fields.get("n", 1))
    asked = {"model": "own", "messages": user("Hi"), "tools": [CLOCK], **fields}
    reply = server.http.post("/v1/chat/completions", json=asked).raise_for_status()
    assert reply.content.isascii()
    return objects_of(reply)


def paced(chunks):
    return [step for each in chunks for step in (each, PAUSE_S)]


@pytest.mark.parametrize("steps", [[b"".join(CHUNKS)], paced(CHUNKS)], ids=["at once", "paced"])
def test_a_whole_reply_has_what_the_chunks_add_up_to(fronted, steps):
    [reply] = ask(fronted, steps)
    assert reply.items() >= {**LABELS, "prompt_token_ids": [1, 2], "timings": TIMINGS, "usage": USAGE}.items()
    [choice] = reply["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == ([3, 4, 5], 7)
    message = choice["message"]
    assert message["reasoning_details"] == [detail(text="Hm", signature="s"), SEALED, SEALED]
    assert (message["audio"], message["channel"], message["annotations"]) == (sound(b"abc"), "final", [CITATION])
    assert message["tool_calls"][0]["extra_content"] == SIGNATURE


def test_a_stream_has_each_field_where_clients_look_for_it(fronted):
    *chunks, last = ask(fronted, paced(CHUNKS), stream=True, stream_options={"include_usage": True})
    assert all(each.items() >= LABELS.items() for each in [*chunks, last])
    assert (chunks[0]["prompt_token_ids"], last["timings"], last["usage"]) == ([1, 2], TIMINGS, USAGE)
    choices = [each["choices"][0] for each in chunks]
    assert [token for choice in choices for token in choice.get("token_ids", ())] == [3, 4, 5]
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("tool_calls", 7)
    assert ask(fronted, CHUNKS, stream=True)[-1]["timings"] == TIMINGS


def test_the_official_clients_stream_helper_adds_them_up(fronted):
    server, upstream = fronted
    upstream.script.append(paced(CHUNKS[:2] + CHUNKS[3:]))
    with server.openai.chat.completions.stream(model="own", messages=user("Hi"), tools=[CLOCK]) as stream:
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert (reply.system_fingerprint, message.reasoning, message.reasoning_content) == ("fp_é", "H", "H")
    assert message.tool_calls[0].extra_content == SIGNATURE


def test_a_reply_that_is_validated_still_has_them_beside_its_finish(fronted):
    last = ask(fronted, paced(CHUNKS), stream=True, tool_choice="required")[-1]
    [choice] = last["choices"]
    assert (choice["finish_reason"], choice["stop_reason"], last["timings"]) == ("tool_calls", 7, TIMINGS)


def test_several_choices_add_up_their_costs_and_count_their_prompt_once(fronted):
    [reply] = ask(fronted, CHUNKS, n=2)
    added = {"completion_tokens": 6, "total_tokens": 26, "cost": 0.5}
    assert reply["usage"] == USAGE | added | {"completion_tokens_details": {"reasoning_tokens": 2, "audio_tokens": 2}}
    assert [choice["token_ids"] for choice in reply["choices"]] == [[3, 4, 5]] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_shows_a_hit_in_a_cache_that_tenants_share(fronted, stream):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    *chunks, last = ask(fronted, CHUNKS, model="shared", tenant_id="a", **streaming)
    assert last["usage"] == {
        **{name: USAGE[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        "completion_tokens_details": USAGE["completion_tokens_details"],
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert (last["system_fingerprint"], "timings" in json.dumps([*chunks, last])) == ("fp_é", False)


def test_echoes_of_the_request_as_it_was_sent_are_left_out(fronted):
    echoes = {"prompt_cache_key": "k", "request": {"cache_salt": "s"}, "__verbose": {"id_slot": 1}, "prompt": "Hi"}
    [reply] = ask(fronted, [piece({"content": "a"}, echoes | {"provider": "p"}, finish_reason="stop")])
    assert (reply["provider"], reply.keys() & echoes.keys()) == ("p", set())


def test_a_server_that_rejects_stream_options_is_asked_without_them_from_then_on(fronted):
    server, upstream = fronted

    def sent_options(*replies):
        upstream.requests.clear()
        upstream.script.extend(replies)
        status = server.complete(model="shared").status_code
        return status, ["stream_options" in request for request in upstream.requests]

    def rejection():
        return error(422, "Extra inputs are not permitted: stream_options")

    served = [chunk("ab", "stop"), DONE]
    assert sent_options(rejection(), rejection()) == (400, [True, False])  # so it was quoting the request
    assert sent_options(rejection(), served) == (200, [True, False])
    assert sent_options(served) == (200, [False])


def test_no_complaint_stops_the_gateway_asking_for_usage_once_that_has_worked(fronted):
    server, upstream = fronted
    upstream.script.extend([[chunk("ab", "stop"), DONE], error(400, "Cannot fetch http://localhost/stream_options")])
    assert [server.complete(model="own").status_code for _ in range(3)] == [200, 400, 200]
    assert all("stream_options" in request for request in upstream.requests[-3:])
