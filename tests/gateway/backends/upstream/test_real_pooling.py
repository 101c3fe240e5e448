"""Embeddings and rerank in front of real llama-servers."""

import openai
import pytest

from support.gate import until
from support.llama import llama_server, write_gguf
from support.pooling import EMBEDDINGS, RERANK, WIDTH, WINDOW_TOKENS, bert_server
from support.server import serving
from support.tokenizer import IM_END, IM_START
from support.upstream import backend

TEXTS = ["Hello", "日本語の本", "a somewhat longer sentence"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    with bert_server(folder / "e", ranks=False) as embedder, bert_server(folder / "r", ranks=True) as ranker:
        backends = {"main": {"engine": {}}}
        for task, llama in (("embed", embedder), ("rerank", ranker)):
            llama.wait_until_up()
            backends[task] = backend(llama, kind="llama.cpp", task=task, model=task, tokenizer=str(llama.model.parent))
        with serving(folder / "gateway", backends=backends) as gateway:
            yield gateway, embedder, ranker


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize("given", [TEXTS[0], TEXTS, [72, 105], [[IM_START, 72, IM_END], [IM_START, 105, IM_END]]])
def test_the_official_client_gets_the_vectors_that_the_server_gives(servers, given, encoding):
    gateway, embedder, _ = servers
    direct = embedder.http.post(EMBEDDINGS, json={"input": given}).json()
    reply = gateway.openai.embeddings.create(model="embed", input=given, encoding_format=encoding)
    assert [each.index for each in reply.data] == [each["index"] for each in direct["data"]]
    for ours, theirs in zip(reply.data, direct["data"], strict=True):
        assert ours.embedding == pytest.approx(theirs["embedding"], abs=1e-5)
    assert (reply.model, reply.usage.model_dump()) == ("embed", direct["usage"])


def test_documents_get_the_scores_that_the_server_gives(servers):
    gateway, _, ranker = servers
    body = {"query": "Hi", "documents": TEXTS, "top_n": 2}
    direct, reply = (each.http.post(RERANK, json=body) for each in (ranker, gateway))
    assert reply.json()["results"] == [
        each | {"relevance_score": pytest.approx(each["relevance_score"]), "document": {"text": TEXTS[each["index"]]}}
        for each in direct.json()["results"]
    ]
    assert gateway.record(reply.headers["x-request-id"])["prompt_tokens"] == direct.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("tokens", [600, WINDOW_TOKENS + 1], ids=["its batch", "its window"])
def test_an_input_that_is_too_long_for_the_server_is_an_overflow(servers, tokens):
    gateway, *_ = servers
    with pytest.raises(openai.BadRequestError) as refused:
        gateway.openai.embeddings.create(model="embed", input=["Hi", "a" * (tokens - 2)])
    assert refused.value.code == "context_length_exceeded"
    assert str(tokens) in refused.value.message


@pytest.mark.parametrize("encoding", ["base64", "float"])
def test_dimensions_that_the_server_passes_over_are_refused(servers, encoding):
    gateway, *_ = servers
    body = {"input": "Hi", "encoding_format": encoding}
    assert gateway.http.post(EMBEDDINGS, json=body | {"dimensions": WIDTH}).status_code == 200
    refused = gateway.http.post(EMBEDDINGS, json=body | {"dimensions": 8})
    assert refused.status_code == 400
    assert f"`dimensions` is 8, and it gives only vectors of {WIDTH}" in refused.json()["error"]["message"]


def fronting(folder, llama, **contract):
    """No `task` is stated."""
    main = backend(llama, kind="llama.cpp", model="m", tokenizer=str(llama.model.parent))
    return serving(folder / "gateway", backends={"main": main}, **contract)


def test_a_server_that_only_embeds_is_not_taken_for_one_that_generates(servers, tmp_path, caplog):
    main = backend(servers[1], kind="llama.cpp", model="m", tokenizer=str(servers[1].model.parent))
    with serving(tmp_path, backends={"engine": {"engine": {}}, "main": main}):
        until(lambda: "if its model embeds or ranks, set `task`" in caplog.text, "the advice")


def test_a_server_that_only_generates_says_what_is_needed_and_stays_up(tmp_path):
    with llama_server(write_gguf(tmp_path)) as llama, fronting(tmp_path, llama) as gateway:
        for _ in range(6):
            refused = gateway.http.post(EMBEDDINGS, json={"input": "Hi"})
            assert refused.status_code == 400
            assert "`task: embed`" in refused.json()["error"]["message"]
        assert gateway.complete(max_tokens=2).status_code == 200


def test_a_server_that_does_both_embeds_until_its_cache_holds_another_tenants_prompt(tmp_path):
    with (
        llama_server(write_gguf(tmp_path), "--embeddings", "--pooling", "last") as llama,
        fronting(tmp_path, llama) as gateway,
    ):
        assert gateway.complete(max_tokens=2).status_code == 200
        direct, reply = (each.http.post(EMBEDDINGS, json={"input": "Hi"}).json() for each in (llama, gateway))
        assert reply["data"][0]["embedding"] == pytest.approx(direct["data"][0]["embedding"], abs=1e-3)
        refused = gateway.http.post(EMBEDDINGS, json={"input": "Hi"}, headers={"X-Tenant-Id": "other"})
        assert refused.status_code == 400
        assert "other tenants' prompts" in refused.json()["error"]["message"]
