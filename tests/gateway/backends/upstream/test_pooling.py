"""Embeddings and rerank under the contract, in front of mock servers."""

import json
import threading
from contextlib import ExitStack, closing

import pytest
from aiohttp import web

from kvgate.cli import main
from kvgate.gateway.backends.upstream.pooling.reply import VectorParser
from kvgate.lab.profiling.estimate import stand_in_profile
from kvgate.lab.profiling.profile_file import write_profile
from support import batches
from support.gate import until
from support.pooling import EMBEDDINGS, RERANK, PoolingUpstream, honest, vector_of, write_encoder_tokenizer
from support.server import CHAT, HOUR_MS, serving
from support.tokenizer import IM_END, IM_START
from support.upstream import backend, error, upstreams

DAY_TOKENS = 1000
TENANTS = {"*": {}, "metered": {"quotas": {"tokens_per_day": DAY_TOKENS}}, "chatter": {"backends": ["main"]}}


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    """An engine, and a backend of each kind for each task. Those that embed all have one model."""
    folder = tmp_path_factory.mktemp("pooling")
    tokenizer = write_encoder_tokenizer(folder / "encoder")
    with closing(PoolingUpstream()) as mock:
        backends = {"main": {"engine": {}}}
        for kind in ("vllm", "sglang", "kvgate", "openai"):
            for task in ("embed", "rerank"):
                backends[f"{kind}-{task}"] = backend(mock, kind=kind, task=task, tokenizer=tokenizer)
        backends["sglang-embed"]["upstream"]["caller_tokenizer"] = tokenizer
        backends["vllm-embed"]["model_names"] = ["org/embedder"]
        classes = {"chat": CHAT | {"max_prompt_tokens": 8000, "reduce": {"prompt": "keep_tail"}}}
        limits = batches.QUICK | {"upstream_check_every_s": 0.5}
        with serving(folder, backends=backends, traffic_classes=classes, tenants=TENANTS, limits=limits) as server:
            yield server, mock


@pytest.fixture
def server(fronted):
    return fronted[0]


@pytest.fixture
def mock(fronted):
    fronted[1].requests.clear()
    return fronted[1]


def embed(server, given="Hello", headers=None, **fields):
    return server.http.post(EMBEDDINGS, json={"input": given, **fields}, headers=headers)


def vectors(reply):
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def test_2048_inputs_go_in_one_call_though_together_they_exceed_the_window(server, mock):
    texts = ["a" * (1 + index % 9) for index in range(2048)]
    reply = embed(server, texts)
    assert vectors(reply) == list(map(vector_of, texts))
    assert [call["input"] for call in mock.requests] == [texts]
    assert embed(server, [*texts, "a"]).json()["error"]["param"] == "input"


def test_a_request_is_recorded_with_no_generated_token_and_no_session(server):
    reply = embed(server, ["ab", "cde"], {"X-Session-Id": "s", "X-Tenant-Id": "logged"})
    record = server.record(reply.headers["x-request-id"])
    expected = {"operation": "embeddings", "backend": "vllm-embed", "outcome": "within_budget", "prompts": 2}
    expected |= {"prompt_tokens": 9, "generated_tokens": 0, "session": None, "turn": None, "finish_reason": "stop"}
    assert {name: record[name] for name in expected} == expected
    assert record["time_to_first_token"] > 0
    assert server.metric("kvgate_tokens_total", '"vllm-embed"', '"generated"') == 0
    assert "x-kvgate-ignored" not in reply.headers


def test_quotas_are_charged_the_servers_count_of_all_inputs_and_nothing_more(server, mock):
    def left():
        return server.status()["tenants"]["metered"]["quotas"]["tokens_per_day"]["remaining"]

    too_much = embed(server, ["a" * 400] * 3, tenant_id="metered").json()["error"]
    assert (too_much["reason"], too_much["param"]) == ("exceeds_tenant_limit", "input")
    mock.script.append(web.json_response(honest({"input": ["a", "b"]}) | {"usage": {"prompt_tokens": 40, "cost": 2}}))
    usage = embed(server, ["a", "b"], tenant_id="metered").json()["usage"]
    assert (usage, left()) == ({"prompt_tokens": 40, "total_tokens": 40, "cost": 2}, DAY_TOKENS - 40)
    assert vectors(embed(server, "a" * (left() - 2), tenant_id="metered"))
    assert embed(server, tenant_id="metered").status_code == 429


def test_a_long_input_is_refused_by_name_unless_the_caller_asks_a_server_to_cut_it(server, mock):
    texts = ["Hi", "a" * 4095]
    assert vectors(embed(server, "a" * 4094))
    for model, fields in (("vllm-embed", {}), ("sglang-embed", {"truncate_prompt_tokens": 9})):
        refusal = embed(server, texts, model=model, **fields).json()["error"]
        assert (refusal["code"], refusal["param"]) == ("context_length_exceeded", "input[1]")
    assert vectors(embed(server, texts, truncate_prompt_tokens=9))
    assert (mock.requests[-1]["input"], mock.requests[-1]["truncate_prompt_tokens"]) == (texts, 9)


@pytest.mark.parametrize(
    ("kind", "sent", "ignored"),
    [
        ("vllm", {"priority", "cache_salt", "use_activation"}, "mood,lora_path"),
        ("sglang", {"priority", "cache_salt"}, "use_activation,mood,lora_path"),
        ("kvgate", {"priority", "cache_salt", "use_activation", "user"}, "mood,lora_path"),
        ("openai", {"user"}, "use_activation,mood,lora_path"),
    ],
)
def test_each_kind_is_sent_the_fields_that_it_takes(server, mock, kind, sent, ignored):
    fields = {"dimensions": 3, "user": "u", "use_activation": False, "mood": 1, "lora_path": "x"}
    assert embed(server, model=f"{kind}-embed", **fields).headers["x-kvgate-ignored"] == ignored
    assert mock.requests[0].keys() == {"path", "headers", "model", "input", "dimensions", *sent}


def test_tenants_do_not_share_a_cache(server, mock):
    for tenant in "aab":
        embed(server, tenant_id=tenant)
    first, again, other = (call["cache_salt"] for call in mock.requests)
    assert first == again != other


def test_the_ids_of_another_tokenizer_are_refused_unless_the_api_is_hosted(server):
    for foreign in ([[72, 105]], [[IM_START, 9906, IM_END]]):
        assert "check_embedding_ctx_length=False" in embed(server, foreign).json()["error"]["message"]
        assert vectors(embed(server, foreign, model="openai-embed"))


def test_the_ids_of_a_caller_tokenizer_reach_the_server_as_text(server, mock):
    assert vectors(embed(server, [list("Hé".encode()), [33]], model="sglang-embed"))
    assert mock.requests[0]["input"] == ["Hé", "!"]
    assert embed(server, [[33], [9906]], model="sglang-embed").json()["error"]["param"] == "input[1]"


def test_a_log_with_such_requests_can_be_replayed_and_diagnosed(server, capsys):
    for reply in (server.complete(), embed(server)):
        server.record(reply.headers["x-request-id"])
    log, profile = str(server.contract.with_name("requests.jsonl")), server.contract.with_name("profile.json")
    write_profile(stand_in_profile(), profile)
    assert main(["simulate", str(server.contract), "--trace", log, "--profile", str(profile)]) == 0
    assert "a request to embed or rank is left out" in "".join(capsys.readouterr())
    assert main(["diagnose", log]) == 0


@pytest.mark.parametrize(
    "answer",
    [
        {"results": [{"index": 1, "relevance_score": 0.75}, {"index": 0, "relevance_score": -1}]},
        [{"index": 1, "score": 0.75, "meta_info": {"prompt_tokens": 7}}, {"index": 0, "score": -1, "meta_info": None}],
        {"data": [{"index": 0, "relevance_score": -1}, {"index": 1, "relevance_score": 0.75}]},
    ],
    ids=["vllm", "sglang", "voyage"],
)
def test_every_servers_scores_come_back_in_one_form(server, mock, answer):
    mock.script.append(web.json_response(answer))
    reply = server.http.post("/v2/rerank", json={"query": "q", "documents": ["a", {"text": "é", "id": 7}]}).json()
    assert reply["results"] == [
        {"index": 1, "relevance_score": 0.75, "document": {"text": "é", "id": 7}},
        {"index": 0, "relevance_score": -1, "document": {"text": "a"}},
    ]
    assert (mock.requests[0]["path"], mock.requests[0]["documents"]) == (RERANK, ["a", "é"])


def test_the_window_must_hold_the_query_with_each_document(server):
    body = {"query": "q" * 4000, "documents": ["a" * 93], "top_n": 1, "return_documents": False}
    assert server.http.post(RERANK, json=body).json()["results"] == [{"index": 0, "relevance_score": 93 / 8}]
    body["documents"].append("a" * 94)
    assert server.http.post(RERANK, json=body).json()["error"]["param"] == "documents[1]"


@pytest.mark.parametrize("failure", [error(500), web.json_response(honest({"input": ["only one"]}))])
def test_a_call_that_fails_or_lacks_a_vector_is_tried_again(server, mock, failure):
    mock.script.append(failure)
    assert vectors(embed(server, ["a", "bc"])) == [vector_of("a"), vector_of("bc")]
    assert len(mock.requests) == 2


def test_a_request_does_not_reach_a_backend_of_another_task(server, mock):
    for reply in (embed(server, model="main"), embed(server, model="vllm-rerank"), server.complete(model="vllm-embed")):
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")
    assert embed(server, tenant_id="chatter").status_code == 403
    assert not mock.requests


def test_a_reply_of_many_writes_arrives_whole(server, mock):
    large = [[index + 0.5] * 30_000 for index in range(6)]
    mock.script.append(web.json_response({"data": [{"embedding": vector} for vector in large]}))
    assert vectors(embed(server, ["a"] * 6)) == large


def test_a_batch_job_embeds_though_the_server_spreads_a_vector_over_lines(server, mock, monkeypatch):
    monkeypatch.setattr(mock, "otherwise", lambda body: web.Response(text=json.dumps(honest(body), indent=2)))
    rows = [{"custom_id": text, "method": "POST", "url": EMBEDDINGS, "body": {"input": text}} for text in ("a", "bc")]
    job = batches.start(server.openai, "\n".join(map(json.dumps, rows)).encode(), EMBEDDINGS)
    job = batches.ended(server.openai, job)
    bodies = {row["custom_id"]: row["response"]["body"] for row in batches.results(server.openai, job.output_file_id)}
    assert {text: body["data"][0]["embedding"] for text, body in bodies.items()} == {
        t: vector_of(t) for t in ("a", "bc")
    }
    assert (job.usage.input_tokens, job.usage.output_tokens) == (7, 0)


def test_a_model_is_shown_only_to_a_tenant_that_may_use_it(server):
    assert server.openai.models.retrieve("org/embedder").id == "org/embedder"
    assert server.http.get("/v1/models/org/embedder").json() in server.http.get("/v1/models").json()["data"]
    for name in ("org/embedder", "nothing"):
        hidden = server.http.get(f"/v1/models/{name}", headers={"X-Tenant-Id": "chatter"})
        assert (hidden.status_code, hidden.json()["error"]["code"]) == (404, "model_not_found")


def test_an_unknown_route_is_counted_under_a_label_that_no_caller_wrote(server):
    for path in ("/v1/images/secret", "/v1/images/edits", "/api/chat", "/secret", "/v1/imagessecret"):
        assert server.http.post(path).status_code == 404
    counts = {label: server.metric("kvgate_unknown_routes_total", f'"{label}"') for label in ("/v1/images", "other")}
    assert counts == {"/v1/images": 2, "other": 2}
    assert "secret" not in server.metrics()


def test_vectors_are_the_same_at_whatever_bytes_a_reply_is_cut():
    content = b'{"model": "\\"embedding\\": [", "data": [{"embedding" : [1e-3, -2], "object": "embedding", "index": 1},'
    content += b" " * 200 + b'{"index": 0, "embedding":\n"AA\\/A"}], "usage": {"total_tokens": 5}}'
    for size in range(1, len(content)):
        parser = VectorParser(2)
        for at in range(0, len(content), size):
            parser.feed(content[at : at + size])
        reply = parser.end()
        assert (reply.outputs, reply.prompt_tokens) == ([b'"AA\\/A"', b"[1e-3, -2]"], 5)


class _SlowUpstream(PoolingUpstream):
    """By the gateway's clock, its probe takes a second for each hundred characters."""

    skip = None

    def answer_probe(self, body):
        until(lambda: self.skip, "the gateway's clock")(len(body["input"]) * len(body["input"][0]) / 100)
        return super().answer_probe(body)


def test_a_query_passes_bulk_that_is_sent_in_slices_and_a_broken_server_fails_a_canary(tmp_path):
    pooled = {"backend": "embed", "max_output_tokens": 1, "max_queue_ms": HOUR_MS}
    classes = {
        "chat": CHAT,
        "search": pooled | {"max_prompt_tokens": 100, "priority": "high", "p95_ttft_ms": 60_000},
        "bulk": pooled | {"max_prompt_tokens": 10**6},
    }
    with ExitStack() as stack:
        mock = stack.enter_context(closing(_SlowUpstream()))
        embedder = backend(mock, task="embed", tokenizer=write_encoder_tokenizer(tmp_path / "encoder"))
        backends = {"main": {"engine": {}}, "embed": embedder}
        server = stack.enter_context(serving(tmp_path, ready=False, backends=backends, traffic_classes=classes))
        mock.skip = server.skip
        server.wait_until("ready")
        go_on, texts = threading.Event(), ["a" * (50 + index) for index in range(40)]

        def answer(body):
            return [*([] if body["input"] == ["query"] else [go_on]), json.dumps(honest(body)).encode()]

        mock.otherwise, bulk = answer, server.connect()
        bulk.connection.request("POST", EMBEDDINGS, json.dumps({"input": texts}))
        mock.wait_for_open(1)
        query = embed(server, "query")
        assert (query.headers["x-kvgate-class"], query.headers["x-kvgate-decision"]) == ("search", "accept")
        go_on.set()
        reply = bulk.json()
        assert [each["embedding"] for each in reply["data"]] == list(map(vector_of, texts))
        assert reply["usage"]["prompt_tokens"] == sum(map(len, texts)) + 2 * len(texts)
        first, second, *rest = (call["input"] for call in mock.requests)
        assert second == ["query"]
        assert rest
        assert sum(rest, first) == texts

        mock.otherwise = mock.answer_probe = lambda body: error(500)
        assert embed(server).status_code == 503
        until(lambda: server.backend("embed")["replicas"][0]["state"] == "down", "the replica to be ejected")
        assert mock.probes[-1]["input"] == ["Hello"]


def test_no_other_models_vectors_pass_for_those_asked_for(tmp_path):
    with upstreams(1) as [chats], serving(tmp_path, backends={"main": backend(chats)}) as server:
        refused = embed(server, model="text-embedding-3-small")
        assert (refused.status_code, chats.requests) == (404, [])
        assert "`task: embed`" in refused.json()["error"]["message"]
