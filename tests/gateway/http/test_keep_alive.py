"""A stream is never silent for as long as a load balancer would put up with."""

import json
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import HOUR_MS, SteppedLoop, reply_to, serving, text_of

BALANCER_S = 29  # the least patient close at 30 s
KEEP_ALIVE = b": keep-alive\n\n"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("keep-alive"), sizes={"step_sequences": 1}, loop=SteppedLoop()) as server:
        yield server


def has_bytes(call):
    return bool(select.select([call.connection.sock], [], [], 0)[0])


def next_block(call):
    return call.response.readline() + call.response.readline()


def test_a_stream_that_waits_long_gets_its_status_line_and_comments_and_then_its_reply(server):
    server.gate.shut()
    call = server.begin_stream(max_tokens=4)
    server.gate.wait_for_a_step()
    server.idle(BALANCER_S)
    assert has_bytes(call)
    assert (call.response.status, call.response.headers["content-type"]) == (200, "text/event-stream")
    assert next_block(call) == KEEP_ALIVE
    server.idle(BALANCER_S)
    assert next_block(call) == KEEP_ALIVE
    server.gate.open()
    assert text_of(call.events()) == reply_to("Hello", 4)


def test_a_stream_that_falls_silent_between_tokens_gets_comments(server):
    call = server.occupy(max_tokens=4)
    server.idle(BALANCER_S)
    server.gate.open()
    assert next_block(call) == KEEP_ALIVE
    assert text_of([call.first, *call.events()]) == reply_to("Hello", 4)


def test_a_stream_whose_tokens_keep_coming_gets_no_comment(server):
    call = server.occupy(max_tokens=5)
    for _ in range(4):
        server.idle(10)
        server.gate.allow()
        assert next_block(call).startswith(b"data: ")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_client_reads_past_the_comments(server):
    server.gate.shut()
    with ThreadPoolExecutor() as pool:
        ask = {"model": "any", "prompt": "Hello", "max_tokens": 4, "temperature": 0, "stream": True}
        opening = pool.submit(server.openai.completions.create, **ask)
        server.gate.wait_for_a_step()
        server.idle(BALANCER_S)
        server.gate.open()
        assert "".join(chunk.choices[0].text for chunk in opening.result()) == reply_to("Hello", 4)


def test_a_refusal_after_a_long_wait_is_an_error_event_and_its_headers_are_comments(server):
    server.occupy(max_tokens=5)
    waiter, whole = server.begin_stream(max_tokens=5, request_id="waited"), server.begin(max_tokens=5)
    server.wait_for_queued(2)
    server.idle(BALANCER_S)
    server.skip(HOUR_MS / 1000)
    assert (waiter.response.status, whole.response.status) == (200, 503)
    *comments, error, done, _ = waiter.response.read().decode().split("\n\n")
    assert {": x-kvgate-decision: delay,refuse", ": x-kvgate-reason: queue_timeout"} < set(comments)
    assert any(comment.startswith(": retry-after: ") for comment in comments)
    assert (json.loads(error.removeprefix("data: "))["error"]["reason"], done) == ("queue_timeout", "data: [DONE]")
    assert server.record("waited")["outcome"] == "refused"


def test_a_caller_who_leaves_after_the_comments_have_begun_gives_up_its_place(server):
    server.occupy(max_tokens=5)
    waiter = server.begin_stream(max_tokens=5)
    server.wait_for_queued(1)
    server.idle(BALANCER_S)
    assert has_bytes(waiter)
    waiter.hang_up()
    server.wait_for_queued(0)
