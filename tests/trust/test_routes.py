"""Every route and method, with every feature on, against every kind of key."""

import re

import pytest

from kvgate.gateway import create_app
from support.batches import QUICK, ended, lines, start
from support.programs import redis_server
from support.server import serving
from support.upstream import backend, upstreams

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
KEYS = {name: f"key-of-{name}" for name in ("ACME_KEY", "BETA_KEY", "KVGATE_ADMIN_KEY", "KVGATE_METRICS_KEY")}
ACME, BETA, ADMIN, SCRAPER = KEYS.values()
NAMES = re.compile(r"acme|key-of|(file-|batch_)[0-9a-f]{8}|127\.0")
PUBLIC = {"/health", "/ready", "/kvgate"}  # the last only redirects
FOR_OPERATORS = {"/metrics", "/kvgate/status", "/kvgate/"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has `paths`, which name a file, a job and a response of acme's where they take an id."""
    folder = tmp_path_factory.mktemp("routes")
    with pytest.MonkeyPatch.context() as patch, redis_server(folder) as redis, upstreams(1) as [upstream]:
        for name, key in KEYS.items():
            patch.setenv(name, key)
        with serving(
            folder,
            limits=QUICK,
            tenants={name: {"api_keys": [{"env": f"{name.upper()}_KEY"}]} for name in ("acme", "beta")},
            backends={"own": {"engine": {"model": "x"}}, "far": backend(upstream, tokenizer=str(folder / "model"))},
            state={"dir": str(folder / "state"), "redis": {"url": redis.url}},
        ) as server:
            server.headers, server.operator_headers = bearer(ACME), bearer(ADMIN)
            client = server.openai.with_options(api_key=ACME)
            batch = ended(client, start(client, lines(1)))
            stored = client.responses.create(model="chat", input="Hi", max_output_tokens=1)
            ids = {"batches": batch.id, "files": batch.output_file_id, "responses": stored.id}
            forms = [route.path_format for route in create_app(server.contract).routes]
            server.paths = {form: form.format(id=ids.get(form.rpartition("/{id}")[0][4:], "none")) for form in forms}
            yield server


def walk(server, headers, query=""):
    return {
        (method, route): server.http.request(method, path + query, headers=headers)
        for route, path in server.paths.items()
        for method in METHODS
    }


def opened(replies):
    return {route for (_, route), reply in replies.items() if reply.status_code not in (401, 405)}


@pytest.mark.parametrize(
    ("headers", "query"),
    [
        ({}, ""),
        (bearer(ACME[:-1]), ""),
        ({"Api-Key": ACME[:-1], "Anthropic-Version": "2023-06-01"}, ""),
        ({"Authorization": f"Basic {ADMIN}", "X-Api-Key": ADMIN, "Cookie": f"key={ADMIN}"}, f"?api_key={ACME}"),
        ({"Authorization": "Bearer", "X-Tenant-Id": "acme", "X-Forwarded-For": "127.0.0.1", "Accept": "text/html"}, ""),
    ],
)
def test_without_a_key_only_the_probes_answer_and_no_reply_names_anything(server, headers, query):
    replies = walk(server, headers, query)
    assert opened(replies) == PUBLIC
    for where, reply in replies.items():
        assert not NAMES.search(f"{reply.text}{reply.headers}"), where


def test_an_operators_key_is_no_tenants(server):
    assert opened(walk(server, bearer(SCRAPER))) == PUBLIC | {"/metrics"}
    assert opened(walk(server, bearer(ADMIN) | {"X-Tenant-Id": "acme"})) == PUBLIC | FOR_OPERATORS


def test_a_tenants_key_opens_no_operator_route_and_nothing_of_another_tenants(server):
    replies = walk(server, bearer(BETA) | {"X-Tenant-Id": "acme"})
    assert opened(replies) == set(server.paths) - FOR_OPERATORS
    assert {reply.status_code for (_, route), reply in replies.items() if "{id}" in route} == {404, 405}
    assert [replies["GET", route].json()["data"] for route in ("/v1/files", "/v1/batches")] == [[], []]
    still_there = [route for route in server.paths if "{id}" in route and not re.search("cancel|models", route)]
    assert {server.http.get(server.paths[route], headers=bearer(ACME)).status_code for route in still_there} == {200}


@pytest.mark.parametrize("header", ["X-Api-Key", "Api-Key"])
def test_a_tenants_key_works_in_anthropics_header_and_in_azures(server, header):
    assert opened(walk(server, {header: BETA})) == set(server.paths) - FOR_OPERATORS
    assert server.http.get("/v1/models", headers=[(header, ACME), (header, BETA)]).status_code == 400
    assert server.http.get("/v1/files", headers={header: ACME, **bearer(BETA)}).json()["data"] == []


def test_a_missing_key_is_refused_in_anthropics_shape_on_its_routes(server):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        reply = server.http.post(path, json={})
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", "authentication_error")
        assert reply.headers["x-should-retry"] == "false"


def test_no_other_spelling_of_a_path_reaches_an_operator_route(server):
    for path in ("/kvgate//", "/kvgate/status/", "/kvgate//status", "/health/../metrics", "/%6detrics", "/METRICS"):
        call = server.connect()
        call.connection.request("GET", path)
        assert call.response.status in (401, 404), path
