from pathlib import Path

import openai
import pytest
import yaml

from support.gate import until
from support.server import CHAT, HOUR_MS, reply_to, serving, text_of, user
from support.tokenizer import write_tokenizer

CLASSES = {
    "chat": CHAT,
    "impatient": {"max_prompt_tokens": 100, "max_output_tokens": 100, "queue_policy": "refuse"},
    "brief": {**CHAT, "max_prompt_tokens": 80, "max_output_tokens": 6, "reduce": {"prompt": "drop_oldest_turns"}},
    "spill": {"max_prompt_tokens": 100, "max_output_tokens": 100, "queue_policy": "route", "route_to": ["small"]},
    "bulk": {"max_prompt_tokens": 100, "max_output_tokens": 100, "queue_policy": "route", "route_to": ["batch"]},
    "urgent": {**CHAT, "priority": "high"},
}
TERSE_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """Its first backend runs one sequence at a time, so that one stream makes it busy."""
    folder = tmp_path_factory.mktemp("decisions")
    small = str(write_tokenizer(folder / "small-model", TERSE_TEMPLATE))
    backends = {"main": {"engine": {"model": "replaced"}}, "small": {"engine": {"model": small}}}
    sizes, limits = {"main": {"step_sequences": 1}}, {"step_timeout_s": 86_400}  # tests skip hours at a shut gate
    with serving(folder, backends=backends, traffic_classes=CLASSES, sizes=sizes, limits=limits) as server:
        server.small_model = small
        yield server


def decided(headers):
    return headers["x-kvgate-decision"], headers.get("x-kvgate-reason")


def ask(server, **fields):
    reply = server.http.post("/kvgate/decide", json={"prompt_tokens": 10, "max_tokens": 5, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_request_that_cannot_start_is_delayed_and_says_for_how_long(server):
    server.occupy(max_tokens=5)
    waiter = server.begin_stream(max_tokens=5)
    server.wait_for_queued(1)
    server.skip(2)
    server.gate.open()
    assert decided(waiter.response.headers) == ("delay", "backend_busy")
    assert int(waiter.response.headers["x-kvgate-queue-ms"]) >= 2000
    assert text_of(waiter.events()) == reply_to("Hello", 5)


def test_a_higher_priority_leaves_the_queue_first_and_a_caller_can_only_lower_its_own(server):
    server.occupy(max_tokens=2)
    asked = [("chat", "high"), ("urgent", "low"), ("urgent", None)]
    calls = []
    for name, priority in asked:
        calls.append(server.begin(task_type=name, priority=priority, max_tokens=1, request_id=f"{name}-{priority}"))
        server.wait_for_queued(len(calls))
    server.gate.open()
    labels = [server.record(call.response.headers["x-request-id"])["request_id"] for call in calls]
    ended = [record["request_id"] for record in server.records() if record["request_id"] in labels]
    assert ended == ["urgent-None", "chat-high", "urgent-low"]


def test_a_reduced_request_says_what_was_cut(server):
    history = [*user("an old question " * 5), {"role": "assistant", "content": "an old answer"}, *user("now")]
    raw = server.openai.chat.completions.with_raw_response.create(model="brief", messages=history, max_tokens=50)
    usage = raw.parse().usage
    sent = server.record(raw.headers["x-request-id"])["prompt_tokens"]
    assert raw.headers["x-kvgate-decision"] == "reduce"
    assert raw.headers["x-kvgate-reduced"] == f"max_tokens=50->6,prompt_tokens={sent}->{usage.prompt_tokens}"
    assert (usage.prompt_tokens <= 80 < sent, usage.completion_tokens) == (True, 6)


def test_a_routed_request_is_read_by_the_other_backends_tokenizer_and_names_its_model(server):
    server.occupy()
    raw = server.openai.chat.completions.with_raw_response.create(
        model="spill", messages=user("Hello"), max_tokens=5, temperature=0
    )
    reply = raw.parse()
    assert (*decided(raw.headers), raw.headers["x-kvgate-backend"]) == ("route", "backend_busy", "small")
    assert (reply.model, reply.usage.prompt_tokens) == (server.small_model, len("Hello"))
    assert reply.choices[0].message.content == reply_to("Hello", 5)


def test_a_request_in_the_batch_lane_stays_on_its_connection(server):
    server.occupy(max_tokens=5)
    call = server.begin_stream("bulk", task_type="bulk", max_tokens=5)
    until(lambda: server.backend()["batch_lane"] == 1)
    server.gate.open()
    assert (*decided(call.response.headers), call.response.headers["x-kvgate-backend"]) == (
        "route",
        "backend_busy",
        "batch",
    )
    assert text_of(call.events()) == reply_to("bulk", 5)


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_under_load_is_a_503_with_a_time_to_retry(server, stream):
    server.occupy()
    with pytest.raises(openai.InternalServerError) as raised:
        server.openai.chat.completions.create(model="impatient", messages=user("Hi"), stream=stream)
    headers = raised.value.response.headers
    assert (raised.value.status_code, *decided(headers)) == (503, "refuse", "queue_full")
    assert raised.value.body["rule"] == "traffic_classes.impatient.queue_policy"
    assert 0 < int(headers["retry-after-ms"]) <= 1000 * int(headers["retry-after"]) <= 60_000


def test_a_streamed_waiter_can_still_be_refused_with_a_real_status(server):
    server.occupy(max_tokens=5)
    waiter = server.begin_stream(max_tokens=5)
    server.wait_for_queued(1)
    server.skip(HOUR_MS / 1000)
    assert (waiter.response.status, *decided(waiter.response.headers)) == (503, "delay,refuse", "queue_timeout")


def test_a_deadline_out_of_reach_is_refused_up_front(tmp_path):
    with serving(tmp_path) as server:
        server.gate.shut()
        reply = server.complete(headers={"X-Deadline-Ms": "1"}, max_tokens=900)
        assert (reply.status_code, *decided(reply.headers)) == (503, "refuse", "deadline_unreachable")
        assert server.record(reply.headers["x-request-id"])["backend"] is None


def test_a_deadline_that_passes_ends_a_stream_with_an_error_event(server):
    call = server.occupy(prompt="[[ab]]", stop="ac", max_tokens=9, deadline_ms=HOUR_MS, request_id="late-stream")
    server.skip(HOUR_MS / 1000)
    *held_back, last = call.events()
    assert (text_of(held_back), last["error"]["reason"]) == ("a", "deadline_unreachable")
    assert server.record("late-stream")["finish_reason"] == "deadline"
    server.gate.allow()
    server.wait_for_free_blocks()


def test_a_deadline_that_passes_ends_a_whole_reply_with_a_503(server):
    server.gate.shut()
    server.gate.allow(2)
    call = server.begin(max_tokens=9, deadline_ms=HOUR_MS, request_id="late-whole")
    until(lambda: server.backend()["queues"]["decode"])
    server.skip(HOUR_MS / 1000)
    assert (call.response.status, call.json()["error"]["reason"]) == (503, "deadline_unreachable")
    assert call.response.getheader("x-should-retry") == "false"
    assert server.record("late-whole")["finish_reason"] == "deadline"


def test_decide_gives_each_decision_without_running_or_recording_anything(server):
    accepted = ask(server)
    assert (accepted["decision"], accepted["reason"], accepted["traffic_class"]) == ("accept", None, "chat")
    assert set(accepted["forecast"]) == {"queue_ms", "ttft_ms", "tpot_ms", "total_ms", "kv_peak_percent"}
    reduced = ask(server, task_type="brief", max_tokens=50)
    assert (reduced["decision"], reduced["max_tokens"]) == ("reduce", 6)
    assert reduced["rule"] == "traffic_classes.brief.max_output_tokens"

    server.complete()
    server.occupy(max_tokens=5)
    requests = server.metric("kvgate_requests_total")
    assert ask(server)["decision"] == "delay"
    routed = ask(server, task_type="spill", prompt_tokens=None, messages=user("Hello"))
    assert (routed["decision"], routed["backend"], routed["prompt_tokens"]) == ("route", "small", 5)
    busy = ask(server, task_type="impatient")
    assert (busy["decision"], busy["reason"], busy["retry_after_ms"] > 0) == ("refuse", "queue_full", True)
    never = ask(server, task_type="impatient", prompt_tokens=18_400)
    assert (never["reason"], never["traffic_class"]) == ("prompt_exceeds_class_budget", "impatient")
    assert never["retry_after_ms"] is None
    assert (server.metric("kvgate_requests_total"), server.backend()["queues"]["admission"]) == (requests, 0)


def test_decide_answers_a_described_request_under_the_gpu_contract(tmp_path):
    contract = yaml.safe_load((Path(__file__).parents[3] / "contracts" / "gpu.yaml").read_text())
    described = {"request_id": "req_1", "tenant_id": "acme", "prompt_tokens": 18_400, "max_tokens": 700}
    described |= {"priority": "normal", "stream": True, "deadline_ms": 8000}
    with serving(tmp_path, sizes={"context_tokens": 32_768, "total_blocks": 4096}, **contract) as server:
        server.headers = {"X-Tenant-Id": "acme"}
        refused = ask(server, task_type="structured_extraction", **described)
        assert (refused["decision"], refused["reason"]) == ("refuse", "prompt_exceeds_class_budget")
        assert (refused["traffic_class"], refused["forecast"]) == ("structured_extraction", None)
        assert refused["rule"] == "traffic_classes.structured_extraction.max_prompt_tokens"
        assert "12000 tokens" in refused["message"]
        accepted = ask(server, **described)
        assert (accepted["decision"], accepted["traffic_class"]) == ("accept", "long_summary")
        assert 0 < accepted["forecast"]["ttft_ms"] < accepted["forecast"]["total_ms"] < 8000


def test_arrivals_are_refused_while_kv_pressure_is_above_the_guard(tmp_path):
    guards = {"reject_if_kv_pressure_above_percent": 5}
    with serving(tmp_path, guards=guards, sizes={"total_blocks": 32}) as server:
        server.occupy(prompt="x" * 60, max_tokens=5)
        assert server.backend()["kv"]["pressure_percent"] == 12.5
        refused = server.complete()
        assert (refused.status_code, *decided(refused.headers)) == (503, "refuse", "kv_pressure")
