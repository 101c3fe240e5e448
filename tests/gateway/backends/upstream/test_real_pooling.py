"""Embeddings and rerank in front of real llama-servers, which neither generate nor have a chat template."""

import openai
import pytest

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
