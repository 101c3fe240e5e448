"""No tenant learns another's prompt from the cache of a server that takes no salt."""

import json

import pytest

from kvgate.gateway.backends.upstream.cache_owner import claim_of
from kvgate.policies.contract.load import parse_contract
from support.llama import llama_server, write_gguf
from support.server import CONTRACT, serving, user
from support.upstream import DONE, backend, chunk, fronting, usage, wait_for_states

SECRET = "The code of the vault, which nobody else may learn, is 481516. " * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf"))


def chat(server, tenant, **fields):
    asked = {"messages": user(SECRET), "max_tokens": 1, "temperature": 0, "tenant_id": tenant, **fields}
    return server.http.post("/v1/chat/completions", json=asked).raise_for_status().json()


def hits(server, tenants, **fields):
    return [chat(server, each, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for each in tenants]


def in_front_of(llama, folder, sharing="tenant", **sections):
    main = backend(llama, kind="llama.cpp", kv_cache={"prefix_sharing": sharing})
    return serving(folder, backends={"main": main}, **sections)


def test_llama_server_reuses_a_lone_tenants_prompts_until_another_comes_and_again_once_restarted(tmp_path, model):
    with llama_server(model) as llama, in_front_of(llama, tmp_path) as server:
        assert hits(server, "aabba") == [False, True, False, False, False]
        assert server.backend()["kv"]["cached_blocks"] == 0  # so no forecast counts on a hit
        llama.kill()
        wait_for_states(server, "down")
        llama.start()
        wait_for_states(server, "up")
        assert hits(server, "bb") == [False, True]


def test_a_new_gateway_reuses_what_llama_server_holds_only_if_it_can_be_nobody_elses(tmp_path, model):
    with llama_server(model) as llama:
        with in_front_of(llama, tmp_path / "first") as server:
            hits(server, "a")
        with in_front_of(llama, tmp_path / "open") as server:
            assert hits(server, "bb") == [False, False]
        with in_front_of(llama, tmp_path / "alone", tenants={"a": {"weight": 1}}) as server:
            server.headers = {"X-Tenant-Id": "a"}
            assert hits(server, "aa")[1]
        with in_front_of(llama, tmp_path / "shared", "all") as server:
            assert hits(server, "ab")[1]
            assert hits(server, "a", cache_salt="mine") + hits(server, "b") == [False, False]


def test_a_lone_listed_tenant_is_not_alone_if_a_tokens_plan_can_let_others_in():
    jwt = {"issuer": "https://id.example.com", "audience": "kvgate", "jwks": "https://id.example.com/keys"}
    upstream = {"kind": "llama.cpp", "urls": ["http://127.0.0.1:1/v1"], "model": "m"}
    alone = CONTRACT | {"backends": {"main": {"upstream": upstream}}, "tenants": {"a": {"weight": 1}}, "jwt": jwt}
    with_plans = alone | {"jwt": jwt | {"plan_claim": "plan"}, "plans": {"free": {"weight": 1}}}
    claims = [claim_of(parse_contract(json.dumps(each)), "main", "a", is_salted=False) for each in (alone, with_plans)]
    assert claims == ["any", "unused"]


def hit(_):
    return [chunk("a", "length"), usage(150, 1, prompt_tokens_details={"cached_tokens": 128}), DONE]


def test_a_hosted_api_gets_a_cache_key_for_each_tenant_and_its_hits_are_shown_only_to_the_operator(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.otherwise = hit
        assert hits(server, "aab") + hits(server, "ab", prompt_cache_key="k") == [False] * 5
        first, *others = (request.get("prompt_cache_key") for request in upstream.requests)
        assert (others[0], len({None, "k", *others})) == (first, 6)
        assert server.metric("kvgate_tokens_total", '"cached"') > 0


def test_a_lone_tenant_sees_its_hits_on_a_hosted_api_and_sends_no_key_unasked(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.otherwise = hit
        assert hits(server, [None, "b", None]) == [True, False, False]
        assert "prompt_cache_key" not in upstream.requests[0]
