"""What a person sees on the live page when something is wrong or only observed, in Chromium on a real gateway."""

import pytest

from support.issuer import bearer, issuing
from support.programs import redis_server
from support.server import CHAT, serving, write_contract
from support.upstream import backend, fronting, upstreams, wait_for_states

KEY = "a-key-for-operators"
IMPATIENT = {"max_prompt_tokens": 1000, "max_output_tokens": 1000, "queue_policy": "refuse"}
ONE_SLOT = {"step_sequences": 1}


@pytest.fixture(scope="module", autouse=True)
def _quick_polls(browser):
    browser.hasten_timers(5)


def by(tenant, traffic_class=None):
    return {"x-tenant-id": tenant} | ({"x-traffic-class": traffic_class} if traffic_class else {})


def open_when_green(browser, server):
    server.complete()
    browser.open(f"{server.url}/kvgate/")
    wait_for_headline(browser, "The promise holds", "good")


def wait_for_headline(browser, words, tone):
    """Returns all that the verdict says."""
    browser.wait_to_see("#verdict > :first-child strong", words)
    assert words in browser.driver.title
    [verdict] = browser.seen(f"#verdict.{tone}")
    return verdict


def check_layout(browser):
    browser.check_readable()
    for width in (360, 1024, 1220):
        browser.look(width, "light")
        assert browser.cut_off("td, .pill, code, pre, input, button") == [], width


def test_it_ranks_tenants_by_work_and_names_the_one_that_causes_an_overload(browser, tmp_path):
    with serving(tmp_path, sizes=ONE_SLOT, traffic_classes={"chat": IMPATIENT}) as server:
        server.occupy(headers=by("hog"), max_tokens=900)
        browser.open(f"{server.url}/kvgate/")
        assert "100%" in browser.wait_to_see("#tenants tbody tr", "hog")  # though none of its requests has ended
        for _ in range(3):
            assert server.complete("x" * 900, by("hog"), max_tokens=900).status_code == 503
        for _ in range(12):
            assert server.complete(headers=by("victim")).status_code == 503
        browser.wait_to_see("#verdict", "15 of 15 misses")
        assert "Tenant hog causes the overload" in wait_for_headline(browser, "The promise is missed for chat", "bad")
        assert "its fair share is 50%" in browser.seen("#verdict")[0]
        assert browser.seen("#tenants td.name") == ["hog causes the overload", "victim"]
        assert "Retry" in browser.seen("#decisions td.why")[0]
        check_layout(browser)


@pytest.mark.parametrize(
    ("sent", "weight"),
    [({"a": 8}, 1), ({"a": 8, "b": 7, "c": 6}, 1), ({"a": 18, "b": 2}, 9)],
    ids=["the only one", "the largest of its like", "within its weight"],
)
def test_it_blames_no_tenant_for_an_overload_that_none_causes_alone(browser, tmp_path, sent, weight):
    tenants = {"a": {"weight": weight}, "*": {}}
    with serving(tmp_path, sizes=ONE_SLOT, traffic_classes={"chat": IMPATIENT}, tenants=tenants) as server:
        server.occupy(headers=by("a"), max_tokens=4)
        for tenant, times in sent.items():
            for _ in range(times):
                server.complete(headers=by(tenant))
        browser.open(f"{server.url}/kvgate/")
        assert "Tenant" not in wait_for_headline(browser, "The promise is missed for chat", "bad")
        assert browser.seen("#tenants td.name") == list(sent)


def test_a_backend_that_is_down_is_named_with_its_cause(browser, tmp_path):
    with fronting(tmp_path) as (server, upstream):
        open_when_green(browser, server)
        upstream.stop()
        verdict = wait_for_headline(browser, "Backend main is down", "bad")
        assert server.backend()["last_failure"] in verdict
        check_layout(browser)
        upstream.start()
        wait_for_states(server, "up")


def test_a_replica_that_is_down_is_named_until_it_is_back(browser, tmp_path):
    with fronting(tmp_path, 2) as (server, _, second):
        open_when_green(browser, server)
        second.stop()
        verdict = wait_for_headline(browser, "A replica of main is down", "warn")
        assert f"1 of its 2 replicas left. replica {second.url}: it cannot be reached" in verdict
        check_layout(browser)
        second.start()
        wait_for_headline(browser, "The promise holds", "good")


def test_an_engine_that_is_restarting_is_named_and_no_tenant_is_blamed_for_the_misses(browser, tmp_path):
    with serving(tmp_path) as server:
        server.complete("x" * 900, by("large"))
        open_when_green(browser, server)
        server.gate.set("slow_load")
        server.gate.set("crash")
        server.complete()
        assert server.complete().status_code == 503
        browser.wait_to_see("#verdict", "2 of 2 misses")
        assert "overload" not in wait_for_headline(browser, "Backend default is restarting", "bad")
        assert browser.seen("#tenants td.name") == ["large over its share", "anonymous"]
        server.gate.clear("slow_load")


def test_redis_is_named_until_it_is_back(browser, tmp_path):
    with redis_server(tmp_path) as redis, fronting(tmp_path, state={"redis": {"url": redis.url}}) as (server, _):
        open_when_green(browser, server)
        redis.kill()
        wait_for_headline(browser, "Redis is down", "bad")
        assert browser.seen("#verdict pre")
        check_layout(browser)
        redis.start()
        wait_for_headline(browser, "The promise holds", "good")


def test_an_issuer_whose_keys_cannot_be_fetched_is_named(browser, tmp_path):
    limits = {"jwks_refresh_s": 0.05, "jwks_retry_s": 0.05}
    with issuing() as issuer, fronting(tmp_path, jwt=issuer.section, limits=limits) as (server, _):
        server.headers = bearer(issuer.token())
        server.complete(headers=server.headers)
        browser.open(f"{server.url}/kvgate/")
        wait_for_headline(browser, "The promise holds", "good")
        issuer.server.pages["/keys"] = 500
        wait_for_headline(browser, "The issuer's keys cannot be fetched", "warn")
        issuer.publish("first")
        wait_for_headline(browser, "The promise holds", "good")


def test_a_class_that_is_being_rejected_is_named_though_most_requests_are_served(browser, tmp_path):
    classes, tenants = {"chat": CHAT, "reports": CHAT}, {"*": {"classes": ["chat"]}}
    with fronting(tmp_path, traffic_classes=classes, tenants=tenants) as (server, _):
        for _ in range(40):
            server.complete()
        server.complete("x" * 2000, by("acme", "chat"))
        open_when_green(browser, server)  # one stray request is no incident
        for _ in range(3):
            assert server.complete(headers=by("acme", "reports")).status_code == 403
        browser.wait_to_see("#verdict", "3 of 3 requests were rejected: 3 for class_not_allowed.")
        wait_for_headline(browser, "Class reports is being rejected", "bad")
        assert browser.seen("#classes .pill") == ["kept", "rejected"]
        assert "3 for class_not_allowed, 1 for prompt_exceeds_class_budget" in browser.seen("#tenants tbody tr")[1]
        check_layout(browser)


def test_requests_that_are_rejected_before_they_have_a_class_count(browser, tmp_path):
    with fronting(tmp_path) as (server, _):
        server.complete()
        open_when_green(browser, server)
        server.complete(headers=by("acme", "no-such-class"))
        wait_for_headline(browser, "Some requests are rejected", "warn")
        for _ in range(2):
            server.http.post("/v1/completions", content="{")
        verdict = wait_for_headline(browser, "Most requests are rejected", "bad")
        assert "3 of 5 requests were rejected: 2 for invalid_request, 1 for unknown_class." in verdict
        check_layout(browser)


def test_a_rejected_edit_shows_its_cause_and_its_line_until_it_is_mended(browser, tmp_path):
    with serving(tmp_path) as server:
        open_when_green(browser, server)
        server.reload(traffic_classes={"chat": CHAT | {"p95_tft_ms": "<b>900</b>"}})
        wait_for_headline(browser, "The last edit of the contract was rejected", "warn")
        [cause] = browser.seen("#verdict pre")
        assert "contract.yaml:7:5" in cause
        assert "7 | p95_tft_ms: <b>900</b>" in cause
        assert browser.seen("#verdict mark") == ["p95_tft_ms"]
        assert "did you mean `p95_ttft_ms`?" in cause
        check_layout(browser)
        write_contract(server.contract)
        wait_for_headline(browser, "The promise holds", "good")


def test_a_green_headline_does_not_outlive_the_gateway(browser, tmp_path):
    with fronting(tmp_path) as (server, _):
        open_when_green(browser, server)
        server.signal_stop()
        wait_for_headline(browser, "The gateway is not answering", "bad")


def test_a_badly_pasted_key_gets_the_form_again_and_white_space_around_a_good_one_does_no_harm(
    browser, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVGATE_ADMIN_KEY", KEY)
    with fronting(tmp_path, service="private-service") as (server, _):
        browser.open(f"{server.url}/kvgate/")
        wait_for_headline(browser, "This page is for operators", "warn")
        for pasted, told in [
            (f'"{KEY}"', "without quotes"),
            (f"Bearer {KEY}", 'without "Bearer"'),
            (f"KVGATE_ADMIN_KEY={KEY}", "without the variable's name"),
            (f"{KEY[:5]}\n{KEY[5:]}", "a space or a line break"),
            (f"\u201c{KEY}\u201d", "Character 1 is U+201C"),
            (f"{KEY[:5]} {KEY[5:]}", "a space or a line break"),
            ("key \U0001f511", "Character 5 is U+1F511"),
            (f"{KEY}\x01", "U+0001"),
            ("k" * 100_000, "100,000 characters"),
            ("   ", "only white space"),
            ("wrong", "not this gateway's admin key"),
        ]:
            browser.submit("#key", pasted)
            assert KEY not in browser.wait_to_see("#verdict.warn", told)
            assert browser.seen("#unlock label, main") == ["Admin key"]
            assert browser.run("return [document.activeElement.id, sessionStorage.length]") == ["key", 0]
        check_layout(browser)
        browser.submit("#key", f"\u200b \t{KEY}\u00a0\r\n")
        browser.wait_to_see("h1", "private-service")
        assert browser.seen("#unlock") == []
        server.signal_stop()


def test_the_address_without_its_last_slash_leads_to_the_page(browser, tmp_path):
    with fronting(tmp_path) as (server, _):
        browser.open(f"{server.url}/kvgate")
        assert browser.driver.current_url == f"{server.url}/kvgate/"
        wait_for_headline(browser, "No recent traffic", "idle")


@pytest.mark.parametrize("width", [360, 390])
def test_on_a_phone_each_decision_and_its_reason_are_in_view(browser, tmp_path, width):
    with serving(tmp_path, sizes=ONE_SLOT, traffic_classes={"chat": IMPATIENT}) as server:
        server.complete("x" * 2000, by("w" * 128))
        server.occupy()
        reason = server.complete().json()["error"]["code"]
        browser.open(f"{server.url}/kvgate/", width)
        browser.wait_to_see("#decisions", reason)
        assert browser.seen("#decisions code") == [reason, "prompt_exceeds_class_budget"]
        assert browser.seen("#decisions .pill") == ["refuse", "refused", "refuse", "rejected"]
        assert browser.cut_off("#decisions td, #decisions td *") == []


def test_a_tenant_shows_its_months_spending_beside_its_tightest_quota(browser, tmp_path):
    price = {"input_per_million": 250_000, "output_per_million": 0}
    tenants = {"acme": {"quotas": {"cost_per_month": 1500, "tokens_per_day": 2080}}, "*": {}}
    with upstreams(1) as [upstream]:
        backends = {"main": backend(upstream) | {"price": price}}
        with serving(tmp_path, backends=backends, tenants=tenants) as server:
            server.complete("x" * 100, by("acme"))
            server.complete("y" * 101, by("acme"), max_tokens=3)
            browser.open(f"{server.url}/kvgate/")
            browser.wait_to_see("#tenants td.quota", "10% of tokens/day \u00b7 50.25 of 1,500 spent this month")
            check_layout(browser)


def test_it_says_which_classes_are_only_observed_and_what_enforcing_would_have_done(browser, tmp_path):
    classes = {"trial": CHAT | {"mode": "observe", "max_prompt_tokens": 100}, "chat": CHAT}
    with serving(tmp_path, traffic_classes=classes) as server:
        browser.open(f"{server.url}/kvgate/")
        assert "Only observing trial Nothing is delayed" in browser.wait_to_see("#observing", "trial")
        for prompt in ("Hello", "Hello again", "x" * 200):
            assert server.complete(prompt, by("acme", "trial")).status_code == 200
        server.complete(headers=by("acme", "chat"))
        browser.wait_to_see("#verdict", "4 of 4")
        assert "Of 3 recent requests, enforcing would have refused 1." in browser.seen("#observing")[0]
        trial, chat = browser.seen("#classes article")
        assert trial.startswith("trial observed kept")
        assert "Enforcing would have accepted 2 refused 1" in trial
        forecast = server.status()["classes"]["trial"]["forecast"]
        assert f"Forecasts within 2\u00d7 {forecast['within_2x']:.0%} of 3" in trial
        shown_ratio = float(trial.partition("first token took ")[2].partition("\u00d7")[0])
        assert shown_ratio == pytest.approx(forecast["median_ratio"], rel=0.05)
        assert "observed" not in chat
        assert "would" not in chat
        assert browser.seen("#decisions .would") == ["would refuse", "would accept", "would accept"]
        assert browser.seen("#decisions td.why")[1].startswith("If enforced: prompt_exceeds_class_budget")
        check_layout(browser)

        server.reload(traffic_classes=classes | {"trial": CHAT})
        browser.wait_to_see("#classes article", "trial kept")
        assert browser.seen("#observing, #classes .observed") == []
        assert browser.complaints() == []
