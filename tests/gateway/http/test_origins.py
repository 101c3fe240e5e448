"""A web page can make its visitor's browser call any address. Only the contract lets one in."""

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from kvgate.gateway import create_app
from kvgate.gateway.http.routes import build_router
from kvgate.policies import ContractError, load_contract
from support.batches import lines, upload
from support.gate import PATIENCE_S
from support.scripted import scripted
from support.server import serving, write_contract

APP = "https://app.example.com"
FOREIGN = {"Host": "evil.example:8000"}
PROBES = {"/health", "/ready"}
FOR_OPERATORS = {"/metrics", "/kvgate/status", "/kvgate/", "/kvgate"}
FETCH = """
const [url, options] = arguments;
return fetch(url, options).then(
  async (reply) => ({status: reply.status, headers: Object.fromEntries(reply.headers), body: await reply.text()}),
  (error) => error.name,
);
"""


def paths_of(server):
    return {route.path for route in create_app(server.contract).routes}


def refused_paths(server, headers, reason):
    replies = {path: server.http.get(path, headers=headers) for path in paths_of(server)}
    return {path for path, reply in replies.items() if reply.status_code == 403 and reason in reply.text}


def test_without_keys_only_the_probes_answer_to_a_foreign_host(server):
    file = upload(server.openai, lines(1))
    reply = server.http.get(f"/v1/files/{file.id}/content", headers=FOREIGN | {"Origin": "http://evil.example:8000"})
    assert reply.status_code == 403
    assert reply.json()["error"]["rule"] == "allowed_hosts"
    assert refused_paths(server, FOREIGN, "host_not_allowed") == paths_of(server) - PROBES


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("LocalHost:1", "localhost.", "app.localhost", "10.1.2.3:8000", "[::1]", "[::1]:80")),
        *((host, 403) for host in ("localhost.evil.example", "127.0.0.1.evil.example", "notlocalhost", "kvgate:8000")),
    ],
)
def test_a_host_is_foreign_if_somebodys_dns_could_point_it_here(server, host, status):
    assert server.complete(headers={"Host": host}).status_code == status


def test_a_route_that_needs_a_key_answers_to_any_host_and_one_that_needs_none_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "key-of-acme")
    monkeypatch.setenv("KVGATE_METRICS_KEY", "key-of-prometheus")
    with serving(tmp_path, tenants={"acme": {"api_keys": [{"env": "ACME_KEY"}]}}) as server:
        server.headers = {"Authorization": "Bearer key-of-acme"}
        assert refused_paths(server, FOREIGN | server.headers, "host_not_allowed") == FOR_OPERATORS - {"/metrics"}
        assert server.complete(headers=FOREIGN | server.headers).status_code == 200
        scrape = {"Host": "kvgate:8000", "Authorization": "Bearer key-of-prometheus"}
        assert server.http.get("/metrics", headers=scrape).status_code == 200
        assert refused_paths(server, server.headers | {"Origin": APP}, "origin_not_allowed") == paths_of(server)


@pytest.mark.parametrize("origin", [APP, "null", "http://127.0.0.1:1", "http://localhost"])
def test_a_foreign_origin_is_refused_on_every_route(server, origin):
    reply = server.complete(headers={"Origin": origin, "Content-Type": "text/plain"})
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers
    assert refused_paths(server, {"Origin": origin}, "origin_not_allowed") == paths_of(server)


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "Via"])
def test_a_proxy_on_loopback_does_not_open_the_operator_routes_to_its_callers(server, header):
    replies = [server.http.get(path, headers={header: "proxy"}, follow_redirects=True) for path in FOR_OPERATORS]
    assert {reply.status_code for reply in replies} == {401}
    assert server.complete(headers={header: "proxy"}).status_code == 200


def test_the_gateways_own_origin_is_not_foreign(server):
    assert server.complete(headers={"Origin": server.url}).status_code == 200


def test_a_reload_admits_hosts_and_origins_and_shuts_them_out_again(tmp_path):
    def statuses():
        hosts = ("llm.example.com:8443", "other.example.com:1", "other.example.com:2")
        asked = [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in (APP, f"{APP}.evil.example")]
        return [server.complete(headers=headers).status_code for headers in asked]

    with serving(tmp_path) as server:
        server.reload(allowed_hosts=["LLM.example.com", "other.example.com:1"], cors={"origins": [APP]})
        assert statuses() == [200, 200, 403, 200, 403]
        server.reload(allowed_hosts=["*"], cors={"origins": ["*"]})
        assert statuses() == [200] * 5
        server.reload()
        assert statuses() == [403] * 5


def test_a_listed_origin_may_send_anthropics_headers(server):
    asked = "anthropic-dangerous-direct-browser-access,anthropic-version,api-key,x-api-key"
    preflight = {"Origin": APP, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": asked}
    server.reload(cors={"origins": [APP]})
    granted = server.http.options("/v1/messages", headers=preflight)
    server.reload()
    assert (granted.status_code, granted.headers["access-control-allow-headers"]) == (204, asked)


def test_a_host_that_is_listed_with_another_port_is_refused_with_its_own(tmp_path):
    with serving(tmp_path, allowed_hosts=["kvgate:8000"]) as server:
        assert "'kvgate:9000'" in server.complete(headers={"Host": "kvgate:9000"}).json()["error"]["message"]


def test_a_mounted_app_checks_hosts_and_origins_too(server):
    async def statuses():
        app = Starlette(routes=[Mount("/llm", build_router(server.gateway))])
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://testserver") as client:
            asked = {}, FOREIGN, {"Origin": APP}
            return [(await client.get("/llm/v1/models", headers=headers)).status_code for headers in asked]

    assert server.run(statuses()).result(PATIENCE_S) == [200, 403, 403]


def test_in_a_browser_a_page_generates_and_reads_the_headers_only_once_its_origin_is_listed(tmp_path, browser):
    tenants = {"*": {"quotas": {"tokens_per_day": 1000}}}
    with scripted(metrics=lambda: "Another site") as site, serving(tmp_path, tenants=tenants) as server:

        def fetch(body, **options):
            return browser.run(FETCH, f"{server.url}/v1/completions", {"method": "POST", "body": body, **options})

        browser.open(site.url)
        fetch('{"prompt": "Hello", "max_tokens": 2}', mode="no-cors")
        assert server.status()["decisions"] == []

        server.reload(tenants=tenants, cors={"origins": [site.url.removesuffix("/v1")]})
        headers = {"Content-Type": "application/json", "Authorization": "Bearer any", "X-Tenant-Id": "acme"}
        body = '{"prompt": "Hello", "max_tokens": 600, "temperature": 0, "stream": true}'
        served, refused = fetch(body, headers=headers), fetch(body, headers=headers)
        assert (served["status"], served["headers"]["x-kvgate-decision"]) == (200, "accept")
        assert served["body"].endswith("data: [DONE]\n\n")
        assert (refused["status"], refused["headers"]["x-kvgate-reason"]) == (429, "quota_exceeded")
        assert int(refused["headers"]["retry-after"]) > 0
        assert browser.run(FETCH, f"{server.url}/v1/files/none", {"method": "DELETE"})["status"] == 404


@pytest.mark.parametrize(
    "keys",
    [
        *({"allowed_hosts": [host]} for host in ("https://llm.example.com", "*.example.com")),
        *({"cors": {"origins": [origin]}} for origin in ("app.example.com", f"{APP}/", f"{APP}:443", "null")),
    ],
)
def test_an_entry_that_could_never_match_is_an_error(tmp_path, keys):
    with pytest.raises(ContractError, match=r"as in .*example\.com"):
        load_contract(write_contract(tmp_path / "contract.yaml", **keys))
