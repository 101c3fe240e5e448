"""A body may come as gzip, on every route that takes one. The limits count what it holds."""

import gzip
import json
import random

import httpx2
import pytest

from support.batches import COMPLETIONS, QUICK, lines, upload
from support.server import reply_to, serving, user

GZIP = {"Content-Encoding": "gzip"}
LIMIT = 1 << 20
ASK = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}
BODY = json.dumps(ASK).encode()


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gzip"), limits=QUICK | {"body_bytes": LIMIT, "file_bytes": LIMIT}) as server:
        yield server


def form(content):
    request = httpx2.Request("POST", "http://localhost", data={"purpose": "batch"}, files={"file": ("a", content)})
    return request.read(), {"Content-Type": request.headers["content-type"]}


@pytest.fixture(params=[COMPLETIONS, "/v1/chat/completions", "/kvgate/decide", "/tokenize", "/v1/batches", "/v1/files"])
def post(request, server):
    """Sends a valid body to the route, as `encode` makes it."""
    path, headers = request.param, {}
    if path == "/v1/files":
        body, headers = form(lines(1))
    elif path == "/v1/batches":
        job = {"input_file_id": upload(server.openai, lines(1)).id, "endpoint": COMPLETIONS, "completion_window": "24h"}
        body = json.dumps(job).encode()
    else:
        body = json.dumps({"messages": user("Hi")} if path != COMPLETIONS else ASK).encode()
    return lambda name, encode: server.http.post(
        path, content=encode(body), headers=headers | {"Content-Encoding": name}
    )


def test_every_route_takes_gzip(post):
    assert post("GZip", gzip.compress).status_code == 200
    assert post("identity", bytes).status_code == 200


def test_every_route_answers_another_encoding_with_a_415(post):
    for name in ("br", "gzip, gzip"):
        reply = post(name, bytes)
        assert reply.status_code == 415
        assert reply.headers["accept-encoding"] == "gzip"
        assert name in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "damage", [bytes, lambda body: gzip.compress(body)[:-1], lambda body: gzip.compress(body) + b"and more"]
)
def test_a_body_that_is_not_whole_gzip_is_a_400_that_says_so(post, damage):
    reply = post("gzip", damage)
    assert reply.status_code == 400
    assert "not valid gzip" in reply.json()["error"]["message"]


def test_joined_members_are_one_body_however_they_are_cut(server):
    encoded = gzip.compress(BODY[:9]) + gzip.compress(b"") + gzip.compress(BODY[9:])
    for content in (encoded, (bytes([byte]) for byte in encoded)):
        reply = server.http.post(COMPLETIONS, content=content, headers=GZIP)
        assert reply.status_code == 200
        assert reply.json()["choices"][0]["text"] == reply_to("Hello", 4)


def test_the_body_limit_counts_decoded_bytes(server):
    encoded = [gzip.compress(BODY.ljust(size)) for size in (LIMIT, LIMIT + 1)]
    assert [server.http.post(COMPLETIONS, content=each, headers=GZIP).status_code for each in encoded] == [200, 413]


def test_a_bomb_is_refused_before_it_has_all_been_sent(server):
    call, bomb = server.connect(), gzip.compress(b" " * 4 * LIMIT)
    call.send_head(GZIP | {"Content-Length": str(len(bomb))}, bomb[: len(bomb) // 2])
    assert call.response.status == 413


def test_gzip_that_holds_nothing_cannot_go_on_for_ever(server):
    endless_name = b"\x1f\x8b\x08\x08" + b"a" * LIMIT
    assert server.http.post(COMPLETIONS, content=iter([endless_name]), headers=GZIP).status_code == 413


def test_an_upload_is_stored_decoded_and_held_to_the_file_limit(server):
    def send(content):
        body, headers = form(content)
        return server.http.post("/v1/files", content=gzip.compress(body), headers=headers | GZIP)

    content = random.Random(0).randbytes(LIMIT // 2).ljust(LIMIT)
    stored = send(content)
    assert stored.status_code == 200
    assert server.openai.files.content(stored.json()["id"]).content == content
    assert send(content + b" ").json()["error"]["code"] == "file_too_large"
