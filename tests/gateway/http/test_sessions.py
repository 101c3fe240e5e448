"""Recognising sessions over HTTP, as the request log tells of them."""

import json

import pytest

from kvgate.engine.text.tools import HERMES
from kvgate.policies.admission.sessions import MAX_PAUSE_S
from support.batches import as_tenant, ended, lines, start
from support.gate import until
from support.server import serving, user
from support.tools import WEATHER
from support.upstream import DONE, HANG, chunk, error, event, fronting, usage

NAMES = ("X-Session-Id", "Session-Id", "X-Claude-Code-Session-Id", "X-Session-Affinity")
ARGUMENTS = '{"city": "東京", "days": 3}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sessions"), sizes={"context_tokens": 4096}) as served:
        yield served


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    with fronting(tmp_path_factory.mktemp("fronted")) as served:
        yield served


def place_of(server, reply):
    record = server.record(reply.headers["x-request-id"])
    return record["session"], record["turn"]


def chat(server, messages, headers=None, route="/v1/chat/completions", **fields):
    return server.http.post(route, json={"messages": messages, "max_tokens": 8, **fields}, headers=headers)


def answered(messages, reply, choice=0):
    return [*messages, reply.json()["choices"][choice]["message"], *user("Go on")]


def run_agent(server, label, turns, *, stream):
    """A tool loop in the official client, which sends each call back as a framework would: parsed and written anew."""
    messages = user(f"{label} [[{HERMES.head('weather')}{ARGUMENTS}{HERMES.tail}]]")
    for turn in range(turns):
        asked = {"messages": messages, "tools": [WEATHER], "extra_headers": {"x-request-id": f"{label}-{turn}"}}
        if stream:
            with server.openai.chat.completions.stream(model="m", max_tokens=100, **asked) as events:
                reply = events.get_final_completion()
        else:
            reply = server.openai.chat.completions.create(model="m", max_tokens=100, **asked)
        [call] = reply.choices[0].message.tool_calls
        function = {"name": call.function.name, "arguments": json.dumps(json.loads(call.function.arguments), indent=1)}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [{"id": call.id, "function": function}]},
            {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
        ]
    records = [server.record(f"{label}-{turn}") for turn in range(turns)]
    assert [record["turn"] for record in records] == list(range(1, turns + 1))
    [session] = {record["session"] for record in records}
    return session


def test_a_tool_loop_on_the_engine_is_one_session_streamed_or_not(server):
    assert run_agent(server, "whole", 2, stream=False) != run_agent(server, "streamed", 2, stream=True)


def test_so_is_one_through_an_upstream_that_reasons_and_numbers_its_calls(fronted):
    server, upstream = fronted
    pieces = [{"id": "call_0", "function": {"name": "weather"}}, {"function": {"arguments": ARGUMENTS}}]
    deltas = [{"reasoning_content": "Hm."}, {"content": "\n"}, *({"tool_calls": [{"index": 0, **p}]} for p in pieces)]
    reply = [*(event({"choices": [{"delta": delta}]}) for delta in deltas), chunk("", "tool_calls"), usage(9, 4), DONE]
    upstream.script.extend([reply] * 6)
    assert run_agent(server, "whole", 3, stream=False) != run_agent(server, "streamed", 3, stream=True)


def test_any_of_several_choices_continues_the_session(server):
    first = chat(server, asked := user("Three ways"), n=3, temperature=1, seed=1)
    assert len({choice["message"]["content"] for choice in first.json()["choices"]}) == 3
    for choice in range(3):
        assert place_of(server, chat(server, answered(asked, first, choice))) == (place_of(server, first)[0], 2)


def test_a_reply_is_known_as_far_as_its_stop_string(server):
    first = chat(server, asked := user("[[Act: look\nSeen: all]]"), stop="Seen:", max_tokens=30)
    assert first.json()["choices"][0]["message"]["content"] == "Act: look\n"
    assert place_of(server, chat(server, answered(asked, first))) == (place_of(server, first)[0], 2)


def test_a_history_is_nothing_to_another_tenant_or_after_a_long_pause(server):
    first = chat(server, asked := user("Mine"), tenant_id="a")
    assert place_of(server, chat(server, answered(asked, first), tenant_id="b"))[1] == 1
    server.skip(MAX_PAUSE_S)
    assert place_of(server, chat(server, answered(asked, first), tenant_id="a"))[1] == 1


def test_a_dry_run_and_a_failed_try_leave_the_turn_to_the_retry(fronted):
    server, upstream = fronted
    _, latest = [chat(server, asked := user("Hi")) for _ in range(2)]
    chat(server, answered(asked, latest), route="/kvgate/decide")
    upstream.script.append(error(400))
    tries = [chat(server, answered(asked, latest)) for _ in range(2)]
    assert [each.status_code for each in tries] == [400, 200]
    assert {place_of(server, each) for each in tries} == {(place_of(server, latest)[0], 2)}


def test_a_try_that_the_rules_refuse_leaves_its_session_to_the_retry(fronted):
    server, _ = fronted
    _, latest = [chat(server, asked := user("Hello")) for _ in range(2)]
    assert chat(server, answered(asked, latest), task_type="unheard of").is_client_error
    assert place_of(server, chat(server, answered(asked, latest))) == (place_of(server, latest)[0], 2)


def test_a_request_that_overlaps_another_of_its_name_is_no_later_turn(fronted):
    server, upstream = fronted
    chat(server, user("One"), prompt_cache_key="for all")
    upstream.script.append([chunk("Well"), HANG])
    asked = {"messages": user("Two"), "stream": True, "prompt_cache_key": "for all"}
    with server.http.stream("POST", "/v1/chat/completions", json=asked) as held:
        next(events := held.iter_lines())
        beside = chat(server, user("Three"), prompt_cache_key="for all")
        events.close()
    assert [place_of(server, each)[1] for each in (held, beside)] == [2, 1]


def test_a_stream_that_its_caller_cut_short_is_known_by_what_was_sent(fronted):
    server, upstream = fronted
    upstream.script.append([chunk("Well"), HANG])
    asked = {"messages": user("Tell me"), "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=asked) as first:
        next(first.iter_lines())
    session, _ = place_of(server, first)
    history = [*user("Tell me"), {"role": "assistant", "content": "Well"}, *user("No")]
    assert place_of(server, chat(server, history)) == (session, 2)


def test_each_way_to_name_a_session_beats_the_next(server):
    session, _ = place_of(server, server.complete(prompt_cache_key="a secret name"))
    for at, header in enumerate(NAMES):
        headers = {header: "a secret name"} | dict.fromkeys(NAMES[at + 1 :], "other") | dict.fromkeys(NAMES[:at], "")
        assert place_of(server, server.complete(headers=headers, prompt_cache_key="other")) == (session, at + 2)
    assert "secret" not in f"{server.records()} {server.status()} {server.metrics()}"


def test_one_name_is_a_session_for_each_tenant(server):
    places = [place_of(server, server.complete(prompt_cache_key="shared", tenant_id=tenant)) for tenant in "ab"]
    assert len({session for session, turn in places if turn == 1}) == 2


@pytest.mark.parametrize("header", NAMES)
def test_a_name_that_is_too_long_is_refused_by_its_header(server, header):
    reply = server.complete(headers={header: "x" * 1025})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, header)


def test_a_line_of_a_batch_job_has_no_session(server):
    client = as_tenant(server, "jobs")
    ended(client, start(client, lines(1)))
    [record] = until(lambda: [record for record in server.records() if record.get("batch")], "the line's record")
    assert (record["session"], record["turn"]) == (None, None)
