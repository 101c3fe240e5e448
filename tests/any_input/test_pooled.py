"""Whatever a request to embed or rank holds, and whatever its server says, the caller gets a sound answer."""

from contextlib import closing

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from support.damage import damaged, examples
from support.gate import until
from support.pooling import EMBEDDINGS, RERANK, PoolingUpstream, honest, write_encoder_tokenizer
from support.server import serving
from support.soundness import assert_answered, no_error_logged
from support.tokenizer import IM_END, IM_START
from support.upstream import backend

TERMS = {"model": "chat", "task_type": "chat", "tenant_id": "acme", "priority": "low", "deadline_ms": 600_000}
LABELS = {"request_id": "r", "cache_salt": "s", "user": "u"}
TEXTS = {"input": ["Hi", "Ho"], "dimensions": 3}
DOCUMENTS = {"query": "Hi", "documents": ["a", {"text": "b", "id": 1}]}
BODIES = [
    (EMBEDDINGS, TEXTS | TERMS | {"encoding_format": "base64"}),
    (EMBEDDINGS, {"input": [[IM_START, 72, IM_END]], "truncate_prompt_tokens": 9, **LABELS}),
    (RERANK, DOCUMENTS | LABELS | {"top_n": 1, "return_documents": True}),
]
EXCHANGES = [
    (EMBEDDINGS, TEXTS, honest(TEXTS)),
    (EMBEDDINGS, TEXTS, honest(TEXTS | {"encoding_format": "base64"})),
    (RERANK, DOCUMENTS, honest(DOCUMENTS) | {"usage": {"total_tokens": 9, "cost": 0.5}}),
    (RERANK, DOCUMENTS, [{"index": index, "score": 0.5, "meta_info": {"prompt_tokens": 4}} for index in (0, 1)]),
]
WORDS = ["input", "stream", "text", "error", "embedding", "index", "data", "results"]


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    tokenizer = write_encoder_tokenizer(folder / "encoder")
    with closing(PoolingUpstream()) as mock:
        backends = {task: backend(mock, task=task, tokenizer=tokenizer) for task in ("embed", "rerank")}
        with serving(folder, backends={"main": {"engine": {}}, **backends}) as server, no_error_logged():
            yield server, mock


def test_what_gets_damaged_is_valid(fronted):
    server, mock = fronted
    for path, body in BODIES:
        assert server.http.post(path, json=body).status_code == 200
    for path, body, answer in EXCHANGES:
        mock.script.append(web.json_response(answer))
        mock.requests.clear()
        assert (server.http.post(path, json=body).status_code, len(mock.requests)) == (200, 1)


@examples(60)
@given(st.one_of(st.tuples(st.just(path), damaged(body, words=WORDS)) for path, body in BODIES))
def test_any_body_is_answered(fronted, sent):
    (server, _), (path, body) = fronted, sent
    with no_error_logged():
        assert_answered(server.http.post(path, content=body))


@examples(30)
@given(st.one_of(st.tuples(st.just((path, body)), damaged(answer, words=WORDS)) for path, body, answer in EXCHANGES))
def test_any_reply_is_passed_on_soundly_or_fails_clearly(fronted, exchange):
    (server, mock), ((path, body), answer) = fronted, exchange
    with no_error_logged():
        mock.script.append(web.Response(body=answer))
        assert_answered(server.http.post(path, json=body))
        mock.script.clear()
        until(lambda: server.http.post(path, json=body).status_code == 200, "the next caller to be served")
