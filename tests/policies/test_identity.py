from hashlib import sha256

import pytest

from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import RefusedError
from kvgate.policies.identity import MAX_TENANT_ID_CHARS, Identity

BASE = """
service: s
traffic_classes: {chat: {max_prompt_tokens: 100, max_output_tokens: 10}}
plans: {free: {weight: 0.5}, pro: {weight: 4}}
"""
KEY = "sk-marker-key"
KEYED = "tenants: {acme: {api_keys: [{env: ACME_KEY}], weight: 2}, beta: {api_keys: [{env: BETA_KEY}]}}"
LISTED = "tenants: {acme: {weight: 2}}"
OPEN = "tenants: {acme: {weight: 2}, '*': {plan: free}}"


def identify(extra, api_key=None, tenant_id=None, plan=None):
    owners = {sha256(KEY.encode()).hexdigest(): "acme"} if extra == KEYED else {}
    caller = Identity(parse_contract(BASE + extra), owners).identify(api_key=api_key, tenant_id=tenant_id, plan=plan)
    return caller.tenant, caller.terms.weight


def refusal(extra, **sent):
    with pytest.raises(RefusedError) as caught:
        identify(extra, **sent)
    return caught.value.ruling


def test_a_key_alone_decides_the_tenant_and_its_terms():
    assert identify(KEYED, api_key=KEY, tenant_id="beta", plan="pro") == ("acme", 2)


@pytest.mark.parametrize("key", [None, "", KEY + "x", KEY.upper(), "\ud800", sha256(KEY.encode()).hexdigest()])
def test_a_missing_or_wrong_key_is_refused_and_not_echoed(key):
    ruling = refusal(KEYED, api_key=key, tenant_id="acme")
    assert ruling.reason == "invalid_api_key"
    assert "marker" not in ruling.message.lower()


@pytest.mark.parametrize(
    ("extra", "sent", "expected"),
    [
        ("", {"tenant_id": "anyone", "api_key": "clients-always-send-one"}, ("anyone", 1)),
        ("", {"tenant_id": "Müller & Söhne"}, ("Müller & Söhne", 1)),
        ("", {}, ("anonymous", 1)),
        ("", {"tenant_id": " "}, ("anonymous", 1)),
        ("", {"tenant_id": "new", "plan": "pro"}, ("new", 4)),
        (LISTED, {"tenant_id": "acme", "plan": "pro"}, ("acme", 2)),
        (LISTED, {"tenant_id": "new", "plan": "pro"}, ("new", 4)),
        (OPEN, {"tenant_id": "new"}, ("new", 0.5)),
        (OPEN, {"tenant_id": "new", "plan": "pro"}, ("new", 4)),
        (OPEN, {}, ("anonymous", 0.5)),
        ("tenants: {anonymous: {weight: 3}}", {}, ("anonymous", 3)),
    ],
)
def test_headers_decide_the_tenant_and_its_terms(extra, sent, expected):
    assert identify(extra, **sent) == expected


@pytest.mark.parametrize(
    ("extra", "sent", "reason", "rule"),
    [
        ("guards: {reject_without_tenant_id: true}", {}, "missing_tenant", "guards.reject_without_tenant_id"),
        (LISTED, {"tenant_id": "new"}, "unknown_tenant", "tenants"),
        (LISTED, {}, "unknown_tenant", "tenants"),
        (OPEN, {"tenant_id": "new", "plan": "gold"}, "invalid_request", "plans"),
    ],
)
def test_a_caller_that_the_contract_has_no_place_for_is_refused(extra, sent, reason, rule):
    ruling = refusal(extra, **sent)
    assert (ruling.reason, ruling.rule) == (reason, rule)


@pytest.mark.parametrize("tenant_id", ["x" * (MAX_TENANT_ID_CHARS + 1), "a\nb", "a\x00", "\x1b[2J", "\ud800", "*"])
def test_an_unusable_tenant_id_is_refused_with_a_clean_message(tenant_id):
    ruling = refusal(OPEN, tenant_id=tenant_id)
    assert (ruling.reason, ruling.param) == ("invalid_request", "tenant_id")
    assert ruling.message.isprintable()
