import openai
import pytest

from support.gate import until
from support.server import CHAT, serving

DAY = 100_000
TENANTS = {
    "anonymous": {},
    "three": {"quotas": {"max_concurrent_requests": 3}},
    "one": {"quotas": {"max_concurrent_requests": 1}},
    "spent": {"quotas": {"tokens_per_day": 12}},
    "*": {"quotas": {"tokens_per_day": DAY}},
}
CLASSES = {"chat": CHAT, "impatient": {"max_prompt_tokens": 100, "max_output_tokens": 100, "queue_policy": "refuse"}}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quotas")
    with serving(folder, tenants=TENANTS, traffic_classes=CLASSES, sizes={"step_sequences": 1}) as server:
        yield server


def used(server, tenant):
    return DAY - server.status()["tenants"][tenant]["quotas"]["tokens_per_day"]["remaining"]


def test_with_room_for_three_exactly_three_of_fifty_get_in(server):
    server.gate.shut()
    calls = [server.begin(tenant_id="three", max_tokens=1) for _ in range(50)]
    until(lambda: sum(record["tenant"] == "three" for record in server.records()) == 47)
    server.gate.open()
    assert sorted(call.response.status for call in calls) == [200] * 3 + [429] * 47


def test_with_a_limit_of_one_back_to_back_calls_are_never_refused(server):
    for number in range(40):
        assert server.complete(tenant_id="one", stream=bool(number % 2), max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("caps", "cap"),
    [({"max_tokens": 7}, 7), ({"max_tokens": 9, "max_completion_tokens": 8}, 8), ({"task_type": "impatient"}, 100)],
)
def test_the_reservation_is_all_that_the_engine_may_generate(server, caps, cap):
    tenant = f"reserves-{cap}"
    call = server.occupy(tenant_id=tenant, **caps)
    assert used(server, tenant) == len("Hello") + cap
    assert call.response.headers["x-ratelimit-remaining-tokens"] == str(DAY - len("Hello") - cap)
    server.gate.open()
    assert 1 + len(call.events()) == cap
    assert used(server, tenant) == len("Hello") + cap


def test_a_short_reply_is_charged_what_it_used(server):
    usage = server.complete("[[ok then]]", stop=" ", tenant_id="short", max_tokens=900).json()["usage"]
    assert used(server, "short") == usage["total_tokens"] == len("[[ok then]]") + len("ok ")


def test_a_cancelled_stream_is_charged_the_work_done(server):
    server.occupy(tenant_id="leaver", request_id="leaver", max_tokens=900).hang_up()
    server.record("leaver")
    assert used(server, "leaver") == len("Hello") + 1


def test_a_request_cancelled_in_mid_prefill_is_charged_what_was_computed(server):
    server.gate.shut()
    server.gate.allow()
    call = server.begin("x" * 500, tenant_id="early", request_id="early")
    until(lambda: server.backend()["kv"]["held_blocks"])
    call.hang_up()
    server.record("early")
    assert 0 < used(server, "early") <= 64  # one step's worth


def test_a_list_of_prompts_that_is_cut_short_is_charged_and_counted_only_for_those_computed(tmp_path):
    with serving(tmp_path, tenants={"*": TENANTS["*"]}) as server:
        server.gate.shut()
        server.gate.allow()
        call = server.begin(["Hello", "x" * 500], stream=True, tenant_id="list", request_id="list", max_tokens=9)
        assert call.response.status == 200
        call.hang_up()
        server.record("list")
        assert len("Hello") < used(server, "list") <= 64 + 1  # one step's worth, and its token
        assert server.metric("kvgate_tokens_total", 'kind="prompt"') + 1 == used(server, "list")
        server.gate.open()


def test_a_refusal_and_a_question_cost_nothing(server):
    server.occupy()
    assert server.complete(tenant_id="refused", task_type="impatient").status_code == 503
    assert server.http.post("/kvgate/decide", json={"tenant_id": "refused", "prompt_tokens": 9}).status_code == 200
    assert used(server, "refused") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_withdrawn_prefill_is_a_refusal_and_costs_nothing(tmp_path, stream):
    classes = {"chat": CHAT, "promised": {"max_prompt_tokens": 500, "max_output_tokens": 5, "p95_ttft_ms": 600_000}}
    tenants = {"*": {"quotas": {"tokens_per_day": DAY}}}
    with serving(tmp_path, tenants=tenants, traffic_classes=classes, limits={"step_timeout_s": 86_400}) as server:
        server.gate.shut()
        server.gate.allow()
        call = server.begin("x" * 500, task_type="promised", stream=stream, tenant_id="slow", request_id="slow")
        until(lambda: server.backend()["kv"]["held_blocks"])
        server.begin(tenant_id="rival", max_tokens=1)
        server.wait_for_requests(2)
        server.skip(1201)  # past twice its budget

        headers = call.response.headers
        assert (call.response.status, headers["x-kvgate-decision"], "retry-after" in headers) == (503, "refuse", True)
        record = server.record("slow")
        assert (record["backend"], record["outcome"], record["finish_reason"]) == ("default", "refused", None)
        assert record["rejection_reason"] == call.json()["error"]["reason"] == "budget_unreachable"
        score = server.status()["classes"]["promised"]["total"]
        assert (score["offered"], score["refused"], used(server, "slow")) == (1, 1, 0)


def test_a_spent_quota_is_a_429_that_says_when_it_has_room(server):
    request = {"prompt": "Hello", "max_tokens": 4, "tenant_id": "spent"}
    assert server.complete(**request).status_code == 200
    with pytest.raises(openai.RateLimitError) as raised:
        server.openai.post("/completions", body=request, cast_to=object)
    headers = raised.value.response.headers
    assert raised.value.body["rule"] == "tenants.spent.quotas.tokens_per_day"
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == ("12", "3")
    assert int(headers["retry-after"]) > 0
    asked = server.http.post("/kvgate/decide", json={"tenant_id": "spent", "prompt_tokens": 5, "max_tokens": 4})
    assert (asked.status_code, asked.json()["reason"]) == (200, "quota_exceeded")


@pytest.mark.parametrize(
    ("reason", "fields", "named"),
    [
        ("prompt_exceeds_class_budget", {"task_type": "impatient", "model": "default"}, ("impatient", "default")),
        ("unknown_class", {"task_type": "private words", "model": "more of them"}, (None, None)),
        ("exceeds_tenant_limit", {"tenant_id": "spent", "model": "chat"}, ("chat", "chat")),
    ],
)
def test_the_record_of_an_early_refusal_holds_what_a_replay_needs(server, reason, fields, named):
    server.complete("x" * 200, {"X-Deadline-Ms": "8000"}, priority="low", max_tokens=7, request_id=reason, **fields)
    record = server.record(reason)
    assert (record["rejection_reason"], record["asked_class"], record["asked_model"]) == (reason, *named)
    assert [record[key] for key in ("prompt_tokens", "max_tokens", "priority", "deadline_ms")] == [200, 7, "low", 8000]


def test_daily_usage_survives_a_restart(tmp_path):
    with serving(tmp_path, tenants=TENANTS) as server:
        assert server.complete(tenant_id="spent").status_code == 200
    with serving(tmp_path, tenants=TENANTS) as server:
        assert server.complete(tenant_id="spent").status_code == 429
