"""Named and expiring API keys, and tokens that a real JWKS server vouches for."""

import logging
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import sha256

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from support.batches import QUICK, ended, lines, start
from support.gate import until
from support.issuer import bearer, issuing
from support.server import serving, user
from support.upstream import HANG

PLANS = {"free": {"quotas": {"requests_per_minute": 6000}}}
TENANTS = {"acme": {}, "beta": {}}
HOUR_S = 3600
SECRET = "a secret that anyone who fetches the keys can read"


@contextmanager
def trusting(folder, issuer, limits=None, **sections):
    limits = QUICK | {"jwks_refresh_s": HOUR_S, "jwks_retry_s": HOUR_S / 10} | (limits or {})
    settings = {"identity": "jwt", "jwt": issuer.section | {"plan_claim": "billing.plan"}, "plans": PLANS}
    with serving(folder, limits=limits, **settings, tenants=TENANTS, **sections) as server:
        server.settings, server.headers = settings | {"tenants": TENANTS}, bearer(issuer.token())
        yield server


@pytest.fixture
def issuer():
    with issuing() as started:
        yield started


@pytest.fixture(scope="module")
def trusted(tmp_path_factory):
    with issuing() as issuer:
        for algorithm in ("RS256", "PS256", "EdDSA"):
            issuer.add_key(algorithm, algorithm)
        issuer.add_key("weak", "RS256", rsa.generate_private_key(65537, 1024))
        shared = jwt.get_algorithm_by_name("HS256").to_jwk(SECRET, as_dict=True) | {"kid": "shared"}
        issuer.publish(*issuer.keys, beside=[shared, {"kty": "unheard of"}, {"kty": "RSA", "n": 7}, "text"])
        issuer.add_key("unpublished")
        with trusting(tmp_path_factory.mktemp("jwt"), issuer) as server:
            yield server, issuer


def status_for(server, token):
    return server.http.get("/v1/models", headers=bearer(token)).status_code


@pytest.mark.parametrize("key_id", ["first", "RS256", "PS256", "EdDSA"])
def test_a_token_alone_decides_the_tenant(trusted, key_id):
    server, issuer = trusted
    claimed = {"X-Tenant-Id": "beta", "X-Tenant-Plan": "free", "Host": "llm.example.com"}
    assert server.complete(headers=bearer(issuer.token(key_id)) | claimed, request_id=key_id).status_code == 200
    assert (server.record(key_id)["tenant"], server.record(key_id)["plan"]) == ("acme", None)


def test_a_token_needs_no_key_id_and_may_list_audiences_or_come_from_a_clock_that_is_ahead(trusted):
    server, issuer = trusted
    soon = int(time.time()) + 20
    assert status_for(server, issuer.token("EdDSA", headers={}, aud=["other", "kvgate"], nbf=soon, iat=soon)) == 200


def test_an_unlisted_tenant_gets_the_plan_of_its_token_and_nothing_without_one(trusted):
    server, issuer = trusted
    shown = server.http.get("/kvgate/usage", headers=bearer(issuer.token(org=42, billing={"plan": "free"}))).json()
    assert (shown["tenant"], shown["plan"], [*shown["quotas"]]) == ("42", "free", ["requests_per_minute"])
    assert status_for(server, issuer.token(org="new", billing={"plan": "gold"})) == 403
    assert server.complete(headers=bearer(issuer.token(org="new")) | {"X-Tenant-Plan": "free"}).status_code == 403


@pytest.mark.filterwarnings("ignore:The RSA key")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda issuer: issuer.token(exp=int(time.time()) - 1), "has expired"),
        (lambda issuer: issuer.token(exp=1), "has expired"),
        (lambda issuer: issuer.token(exp=None), "lacks one of the claims"),
        (lambda issuer: issuer.token(exp="never"), "not a JSON Web Token"),
        (lambda issuer: issuer.token(nbf=int(time.time()) + HOUR_S), "not valid yet"),
        (lambda issuer: issuer.token(iss="https://id.example"), "another issuer"),
        (lambda issuer: issuer.token(aud="billing"), "another audience"),
        (lambda issuer: issuer.token(aud=None), "lacks one of the claims"),
        (lambda issuer: issuer.token(org=None), "no claim `org`"),
        (lambda issuer: issuer.token(org=["acme"]), "not text"),
        (lambda issuer: issuer.token(org="*"), "cannot name one"),
        (lambda issuer: issuer.token(org="a\nb"), "control or invisible"),
        (lambda issuer: issuer.token("unpublished"), "not signed by any"),
        (lambda issuer: issuer.token("unpublished", {"kid": "first"}), "not signed by any"),
        (lambda issuer: issuer.token("first", {"kid": "RS256"}), "not signed by any"),
        (lambda issuer: issuer.token("weak"), "not signed by any"),
        (
            lambda issuer: jwt.encode({"org": "acme"}, jwt.Key.load(SECRET, "HS256"), "HS256", {"kid": "shared"}),
            "none of the algorithms",
        ),
        (lambda issuer: jwt.encode({"org": "acme"}, None, "none"), "none of the algorithms"),
        (lambda issuer: issuer.token(padding="x" * 20_000), "at most 16384"),
        (lambda issuer: "sk-an-api-key-and-no-token", "not a JSON Web Token"),
    ],
)
def test_a_bad_token_is_a_401_that_says_why_and_is_never_repeated(trusted, caplog, make, words):
    server, issuer = trusted
    caplog.set_level(logging.DEBUG, "kvgate")
    reply = server.complete(headers=bearer(token := make(issuer)))
    assert (reply.status_code, reply.json()["error"]["reason"]) == (401, "invalid_api_key")
    assert words in reply.text
    written = f"{reply.text}{caplog.text}{server.record(reply.headers['x-request-id'])}{server.status()}"
    assert not any(part in written for part in token.split(".") if part)


def test_every_route_of_a_tenant_takes_a_token_and_refuses_a_header_alone(trusted):
    server, issuer = trusted
    chat = {"model": "chat", "messages": user("Hi"), "max_tokens": 2}
    posts = dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/kvgate/decide"), chat)
    posts |= {"/v1/responses": {"input": "Hi", "max_output_tokens": 16}, "/tokenize": {"prompt": "Hi"}}
    gets = dict.fromkeys(("/v1/models", "/v1/models/chat", "/v1/files", "/v1/batches", "/kvgate/usage"))
    for path, body in (posts | gets).items():
        for headers, status in (({"x-api-key": issuer.token()}, 200), ({"X-Tenant-Id": "acme"}, 401)):
            reply = server.http.request("POST" if body else "GET", path, json=body, headers=headers)
            assert (path, reply.status_code) == (path, status)


def test_a_token_opens_no_operator_route_and_may_stand_in_for_keys_on_a_public_bind(tmp_path, issuer, monkeypatch):
    monkeypatch.setenv("KVGATE_ADMIN_KEY", "admin")
    with trusting(tmp_path, issuer, public_bind=True) as server:
        server.operator_headers = bearer("admin")
        for path in ("/metrics", "/kvgate/status", "/kvgate/"):
            assert server.http.get(path, headers=server.headers).status_code == 401
        assert status_for(server, "admin") == 401


def test_a_new_key_works_at_once_and_a_withdrawn_one_stops_at_the_next_refresh(tmp_path, issuer):
    with trusting(tmp_path, issuer) as server:
        old = issuer.token()
        assert [status_for(server, old), issuer.fetches] == [200, 1]
        issuer.add_key("second")
        issuer.publish("first", "second")
        server.headers = bearer(new := issuer.token("second"))
        assert [status_for(server, new), status_for(server, old), issuer.fetches] == [200, 200, 2]
        issuer.publish("second")
        server.skip(HOUR_S)
        until(lambda: status_for(server, old) == 401, "the withdrawn key to stop working")


def test_tokens_of_unknown_keys_cause_one_fetch_between_them(tmp_path, issuer):
    with trusting(tmp_path, issuer) as server:
        assert {status_for(server, issuer.token(headers={"kid": f"made-up-{n}"})) for n in range(20)} == {401}
        assert issuer.fetches == 2


def test_a_signature_is_checked_once_and_the_token_still_expires(tmp_path, issuer, monkeypatch):
    checks, decode, now = [], jwt.decode, time.time
    monkeypatch.setattr(jwt, "decode", lambda *args, **more: checks.append(1) or decode(*args, **more))
    with trusting(tmp_path, issuer) as server:
        token = issuer.token(exp=int(now()) + 600)
        assert ([status_for(server, token) for _ in range(3)], len(checks)) == ([200] * 3, 1)
        monkeypatch.setattr(time, "time", lambda: now() + 600)
        assert status_for(server, token) == 401


@pytest.mark.parametrize("page", [500, "<html>", '{"keys": 1}', "[" * 100_000, "x" * (2 << 20), HANG], ids=range(6))
def test_keys_outlast_an_outage_of_the_issuer(tmp_path, issuer, page, caplog):
    with trusting(tmp_path, issuer, {"jwks_timeout_s": 1} if page is HANG else {}) as server:
        issuer.server.pages["/keys"] = page
        server.skip(HOUR_S)
        until(lambda: issuer.fetches == 2)
        assert status_for(server, issuer.token(org="beta")) == 200
        until(lambda: "cannot fetch jwt.jwks" in caplog.text)
        assert server.http.get("/ready").status_code == 200
        assert server.reload(**server.settings, service="test", mode="enforce")["outcome"] == "applied"
        assert status_for(server, issuer.token(org="beta")) == 200


def test_a_gateway_that_starts_while_the_issuer_is_down_is_not_ready_until_it_has_keys(tmp_path, issuer, caplog):
    issuer.server.pages["/keys"] = 503
    with trusting(tmp_path, issuer, ready=False) as server:
        until(server.gateway.loading_over.is_set)
        reply = server.complete(headers=server.headers)
        assert (reply.status_code, reply.json()["error"]["rule"]) == (503, "jwt.jwks")
        assert [server.http.get(probe).status_code for probe in ("/health", "/ready")] == [200, 503]
        assert "so no token can be verified: it answered HTTP 503" in caplog.text
        issuer.publish("first")
        server.skip(HOUR_S / 10)
        server.wait_until("ready")
        assert server.complete(headers=server.headers).status_code == 200


def test_a_reload_applies_to_tokens_already_seen_and_cannot_name_keys_that_are_not_there(tmp_path, issuer):
    with trusting(tmp_path, issuer) as server:
        assert status_for(server, old := issuer.token()) == 200
        outcome = server.reload(**server.settings | {"jwt": issuer.section | {"jwks": issuer.section["jwks"] + "z"}})
        assert (outcome["outcome"], outcome["message"]) == ("rejected", "jwt.jwks: it answered HTTP 404")
        assert status_for(server, old) == 200
        server.reload(**server.settings | {"jwt": issuer.section | {"audience": "llm"}})
        server.headers = bearer(issuer.token(aud="llm"))
        assert status_for(server, old) == 401


def test_a_job_keeps_its_plan_and_outlives_its_token(tmp_path, issuer):
    with trusting(tmp_path, issuer) as server:
        claims = {"org": "new", "billing": {"plan": "free"}}
        server.gate.shut()
        batch = start(server.openai.with_options(api_key=(token := issuer.token(**claims))), lines(40))
        issuer.add_key("first")
        issuer.publish("first")
        server.skip(HOUR_S)
        until(lambda: status_for(server, token) == 401)
        server.gate.open()
        server.headers = bearer(issuer.token())
        assert ended(server.openai.with_options(api_key=issuer.token(**claims)), batch).request_counts.completed == 40
    assert {(each["tenant"], each["plan"]) for each in server.records() if each.get("batch")} == {("new", "free")}


def test_a_key_is_logged_by_its_name_and_works_until_it_expires(tmp_path, caplog):
    now = datetime.now(UTC)
    ends = {"ci": (now + timedelta(minutes=5)).date(), "old": now.date() - timedelta(1), "just": now - timedelta(0, 1)}
    keys = [{"sha256": sha256(f"sk-{name}".encode()).hexdigest(), "name": name, "expires": ends[name]} for name in ends]
    with serving(tmp_path, tenants={"acme": {"api_keys": keys}}, limits=QUICK) as server:
        server.headers, client = bearer("sk-ci"), server.openai.with_options(api_key="sk-ci")
        assert server.complete(headers=server.headers).status_code == 200
        ended(client, start(client, lines(1)))
        until(lambda: [record["key"] for record in server.records()] == ["ci", "ci"])
        refused = [server.complete(headers=bearer(f"sk-{name}")) for name in ("old", "just")]
    assert [reply.status_code for reply in refused] == [401, 401]
    assert f"expired at {now.date()} 00:00 UTC" in refused[0].text
    assert "tenants.acme.api_keys[1] has expired" in caplog.text
