"""Which edits kvgate diff fails, and who it says is worse off."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from kvgate.cli import main
from support.logged import logged_lines, write_log
from support.virtual import contract_of, hardware, request

PROFILE = str(Path(__file__).parents[2] / "examples/planning/llama-2-70b-4xh100.json")
CHAT = {"max_prompt_tokens": 2000, "max_output_tokens": 100, "p95_ttft_ms": 900}
LONG = {"max_prompt_tokens": 8000, "max_output_tokens": 100}
OLD = {"service": "api", "traffic_classes": {"chat": CHAT, "long": LONG}, "tenants": {"big": {}, "small": {}}}
KEYED = {"tenants.big.api_keys": [{"env": "A"}, {"env": "B"}], "tenants.small.api_keys": [{"env": "C"}]}
TWO_BACKENDS = {"backends": {"main": {}, "spare": {}}}
JWT = {"identity": "jwt", "jwt": {"issuer": "https://a.test", "audience": "kvgate", "jwks": "https://a.test/keys"}}
GONE = object()


def trace(rows):
    """Each row is a time, a prompt, a reply, a tenant and the class that it names."""
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    Path("trace.csv").write_text(f"at_s,prompt_tokens,output_tokens,tenant,class\n{text}")


def steady(count=150, every_s=1.0, named=""):
    trace([(at * every_s, 1500, 20, "small" if at == 7 else "big", named) for at in range(count)])


def edited(contract, edits):
    contract = deepcopy(contract)
    for path, value in edits.items():
        *parents, key = path.split(".")
        entry = contract
        for parent in parents:
            entry = entry.setdefault(parent, {})
        if value is GONE:
            del entry[key]
        else:
            entry[key] = deepcopy(value)
    return contract


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    """Plays trace.csv if there is one."""
    monkeypatch.chdir(tmp_path)

    def run(edits, *options, base=None, as_json=True):
        old = edited(OLD, base or {})
        for file, contract in (("old.yaml", old), ("new.yaml", edited(old, edits))):
            Path(file).write_text(yaml.safe_dump(contract, sort_keys=False))
        play = ["--trace", "trace.csv", "--profile", PROFILE] * Path("trace.csv").exists()
        status = main(["diff", "old.yaml", "new.yaml", *play, *options, *["--json"] * as_json])
        printed = capsys.readouterr()
        assert printed.out, printed.err
        if not as_json:
            return printed.out
        result = json.loads(printed.out)
        assert status == (not result["passed"]) == bool(result["worse_off"] or result["unkept_budgets"])
        return result

    return run


def rows(result, *keys, under="worse_off"):
    return [tuple(each[key] for key in keys) for each in result[under]]


LOCKOUTS = {
    "a removed tenant": ({}, {"tenants.small": GONE}, ("small", "tenants.small", None)),
    "a removed keyed tenant": (KEYED, {"tenants.small": GONE}, ("small", "tenants.small", None)),
    "a removed key": (KEYED, {"tenants.big.api_keys": [{"env": "A"}]}, ("big", "tenants.big.api_keys", "key {env: B}")),
    "no more strangers": ({"tenants.*": {}}, {"tenants.*": GONE}, ("*", "tenants.*", None)),
    "a first list of tenants": ({"tenants": GONE}, {"tenants.big": {}}, ("*", "tenants", None)),
    "keys in place of headers": ({}, KEYED, (None, "identity", "identity: header")),
    "a removed class": ({}, {"traffic_classes.long": GONE}, (None, "traffic_classes", "class long")),
    "a class taken away": ({}, {"tenants.small.classes": ["long"]}, ("small", "tenants.small.classes", "class chat")),
    "a class taken from a plan": (
        {"plans.free": {}, "tenants.small.plan": "free"},
        {"plans.free.classes": ["long"]},
        ("small", "plans.free.classes", "class chat"),
    ),
    "a backend taken away": (
        TWO_BACKENDS,
        {"tenants.small.backends": ["main"]},
        ("small", "tenants.small.backends", "model spare"),
    ),
    "a key that has expired": (
        KEYED | {"tenants.big.api_keys": [{"env": "A", "name": "ci"}, {"env": "B"}]},
        {"tenants.big.api_keys": [{"env": "A", "name": "ci", "expires": "2020-01-01"}, {"env": "B"}]},
        ("big", "tenants.big.api_keys", "key ci"),
    ),
    "another audience": (JWT, {"jwt.audience": "other"}, (None, "jwt.audience", "audience kvgate")),
    "a class taken from a plan that tokens name": (
        JWT | {"jwt.plan_claim": "plan", "plans.free": {}},
        {"plans.free.classes": ["long"]},
        (None, "plans.free.classes", "class chat"),
    ),
    "a removed plan": ({"plans": {"a": {}, "b": {}}}, {"plans.b": GONE}, (None, "plans", "plan b")),
    "a tenant id required": (
        {"tenants.*": {}},
        {"guards.reject_without_tenant_id": True},
        ("anonymous", "guards.reject_without_tenant_id", None),
    ),
    "a removed origin": (
        {"cors.origins": ["https://a.example"]},
        {"cors": GONE},
        (None, "cors.origins", "origin https://a.example"),
    ),
}


@pytest.mark.parametrize("name", LOCKOUTS)
def test_an_edit_that_locks_someone_out_fails_with_no_traffic(name, diff):
    base, edits, expected = LOCKOUTS[name]
    assert rows(diff(edits, base=base), "tenant", "rule", "lost") == [expected]


@pytest.mark.parametrize(
    ("base", "edits"),
    [
        ({}, {"tenants.new": {}, "traffic_classes.bulk": LONG}),
        ({"tenants.*": {}}, {"tenants.small": GONE}),
        (KEYED, {"tenants.big.api_keys": [{"env": "B"}, {"env": "A"}, {"env": "D"}]}),
        (KEYED, {"tenants.small.api_keys": [{"env": "C", "name": "ci", "expires": "2999-01-01"}]}),
        (KEYED | {"tenants.small.api_keys": [{"env": "C", "expires": "2020-01-01"}]}, KEYED),
        (JWT, {"jwt.jwks": "https://a.test/other"}),
        ({"tenants.small.classes": ["chat"]}, {"tenants.small.classes": GONE}),
    ],
)
def test_an_edit_that_takes_no_access_away_passes_with_no_traffic(base, edits, diff):
    assert diff(edits, base=base)["verdict"] == "Passed: the edit locks nobody out."


def test_a_keys_name_and_expiry_and_the_keys_of_jwt_are_listed(diff):
    for expires in ("2999-01-01", "2999-01-01T12:00:00Z"):
        result = diff({"tenants.small.api_keys": [{"env": "C", "name": "ci", "expires": expires}]}, base=KEYED)
        assert rows(result, "new", under="changes") == [(f"[{{env: C, name: ci, expires: {expires}}}]",)]
    found = rows(diff({"jwt.plan_claim": "tier"}, base=JWT | {"plans.a": {}}), "path", "old", "new", under="changes")
    assert found == [("jwt.plan_claim", None, "tier")]


def test_a_tighter_limit_is_said_to_need_traffic(diff):
    [remark] = diff({"traffic_classes.chat.max_prompt_tokens": 10})["remarks"]
    assert "what tightening traffic_classes.chat.max_prompt_tokens does" in remark


def test_a_tenant_of_one_request_that_is_locked_out_leads_every_report(diff):
    steady()
    verdict = "Failed: the edit is worse for tenant small, by tenants.small."
    result = diff({"tenants.small": GONE}, "--html", "report.html")
    assert (result["verdict"], rows(result, "harm", "tenant", "worse")) == (verdict, [("locked_out", "small", 1)])
    assert f'<div class="verdict bad"><strong>{verdict}' in Path("report.html").read_text()
    assert diff({"tenants.small": GONE}, as_json=False).replace("`", "").startswith(f"**{verdict}**")


def test_a_removed_key_fails_though_traffic_holds_no_keys(diff):
    steady(10)
    assert rows(diff({"tenants.big.api_keys": [{"env": "A"}]}, base=KEYED), "harm", "tenant") == [("locked_out", "big")]


def test_a_first_list_of_model_names_fails_since_no_traffic_shows_who_sends_another(diff):
    base, edits = {"backends.main": {}}, {"backends.main.model_names": ["gpt-4o"]}
    assert rows(diff(edits, base=base), "reason", "lost") == [("unknown_model", "any unlisted model name")]
    steady(5)
    assert not diff(edits, base=base)["passed"]
    assert diff({"backends.main.model_names": ["gpt-4o", "o3"]}, base=edits)["passed"]


@pytest.mark.parametrize(
    ("key", "is_untried"),
    [
        ("tenants.small.quotas.max_prompt_tokens", True),
        ("plans.free.quotas.max_prompt_tokens", True),
        ("traffic_classes.long.max_prompt_tokens", True),
        ("tenants.big.quotas.max_prompt_tokens", False),
        ("traffic_classes.chat.max_prompt_tokens", False),
    ],
)
def test_a_pass_says_which_tighter_terms_the_traffic_never_met(key, is_untried, diff):
    steady(5)
    result = diff({key: 1900}, base={"plans.free": {}, "tenants.small.plan": "free"})
    assert (result["passed"], f"no request for {key}" in " ".join(result["remarks"])) == (True, is_untried)


@pytest.mark.parametrize(
    ("key", "value", "harm", "tenant", "reason"),
    [
        ("tenants.small.classes", ["long"], "rejected", "small", "class_not_allowed"),
        ("tenants.small.quotas.max_prompt_tokens", 1000, "rejected", "small", "exceeds_tenant_limit"),
        ("tenants.big.quotas.requests_per_minute", 10, "rejected", "big", "quota_exceeded"),
        ("traffic_classes.chat.max_prompt_tokens", 1000, "rejected", "small", "prompt_exceeds_class_budget"),
        ("traffic_classes.chat.max_output_tokens", 10, "cut", "big", None),
    ],
)
def test_a_rule_that_rejects_or_cuts_is_named_with_its_tenant(key, value, harm, tenant, reason, diff):
    steady(30, named="chat")
    assert (harm, tenant, reason, key) in rows(diff({key: value}), "harm", "tenant", "reason", "rule")


def test_a_size_limit_that_catches_under_one_in_a_hundred_is_shown_and_passes(diff):
    trace([(at, 1900 if at == 7 else 300, 5, "big", "chat") for at in range(150)])
    result = diff({"traffic_classes.chat.max_prompt_tokens": 1000})
    assert (result["passed"], rows(result, "harm", "worse", under="not_counted")) == (True, [("rejected", 1)] * 2)


def renamed(**keys):
    return {"traffic_classes": {"talk": CHAT | keys, "long": LONG}}


def test_a_renamed_class_fails_only_if_a_caller_names_it(diff):
    steady(20)
    result = diff(renamed())
    assert (result["passed"], rows(result, "lost", under="not_counted")) == (True, [("class chat",)])
    trace([(at, 300, 5, "big", "chat" * (at == 7)) for at in range(150)])
    assert rows(diff(renamed()), "tenant", "traffic_class", "reason", "worse") == [
        (None, "chat", "unknown_class", 1),
        ("big", None, "unknown_class", 1),
    ]


def test_callers_are_followed_to_their_renamed_class(diff):
    steady(20)
    found = rows(diff(renamed(max_output_tokens=10)), "harm", "traffic_class", "rule", "worse")
    assert ("cut", "chat", "traffic_classes.talk.max_output_tokens", 20) in found


def flooded(chat_named="chat"):
    """Chats that are on time only while they go ahead of the long prompts."""
    chats = [(at + 0.5, 300, 5, "small", chat_named) for at in range(30)]
    trace(sorted(chats + [(at * 0.6, 7000, 5, "big", "long") for at in range(50)]))


def test_a_looser_budget_does_not_hide_that_requests_got_slower(diff):
    flooded()
    edits = {"traffic_classes.chat.p95_ttft_ms": 60_000, "traffic_classes.chat.priority": "low"}
    result = diff(edits, base={"traffic_classes.chat.priority": "high"})
    assert result["effect"]["new"]["classes"]["chat"]["outcomes"]["late"] == 0
    assert ("late", "chat", "traffic_classes.chat.p95_ttft_ms") in rows(result, "harm", "traffic_class", "rule")


def test_a_class_with_no_budget_may_not_get_much_slower(diff):
    flooded()
    base = {"traffic_classes.chat.p95_ttft_ms": GONE, "traffic_classes.chat.priority": "high"}
    result = diff({"traffic_classes.chat.priority": "low"}, base=base)
    assert rows(result, "harm", "traffic_class") == [("slower_ttft", "chat")]


def test_a_tighter_budget_that_changes_nothing_for_callers_is_said_as_that(diff):
    steady(20)
    result = diff({"traffic_classes.chat.p95_ttft_ms": 100}, base={"mode": "observe"})
    assert result["verdict"] == "Failed: no caller is worse off, but the tighter budget of class chat is not kept."
    assert diff({"traffic_classes.chat.p95_ttft_ms": 600})["passed"]


def test_starting_to_enforce_is_judged_by_what_callers_get(diff):
    steady(20)
    result = diff({"mode": "enforce"}, base={"mode": "observe"})
    assert (result["passed"], rows(result, "path", "new", under="changes")) == (True, [("mode", "enforce")])
    steady(60, every_s=0.1)
    result = diff({"traffic_classes.chat.mode": "enforce"}, base={"mode": "observe"})
    assert ("refused", "chat") in rows(result, "harm", "traffic_class")
    assert "only observed (traffic_classes.chat.mode)" in result["remarks"][0]


def test_a_spend_limit_rejects_and_prices_are_listed_as_written(diff):
    steady(30)
    price = {"input_per_million": 0.20, "output_per_million": 0.60}
    edits = {"tenants.big.quotas.cost_per_month": 0.005, "backends.main.price.output_per_million": 10}
    result = diff(edits, base={"backends.main.price": price, "state.dir": "state"})
    assert rows(result, "tenant", "reason", "rule") == [("big", "quota_exceeded", "tenants.big.quotas.cost_per_month")]
    assert rows(result, "path", "old", "new", "remarks", under="changes") == [
        ("backends.main.price.output_per_million", "0.6", "10", []),
        ("tenants.big.quotas.cost_per_month", None, "0.005", ["tighter"]),
    ]


def logged(arrivals):
    contract = contract_of(OLD["traffic_classes"], tenants=OLD["tenants"], service="api")
    return ["--trace", str(write_log(Path("log.jsonl"), logged_lines(contract, hardware(), arrivals)))]


def test_a_log_needs_no_profile_and_a_replay_that_disagrees_with_it_is_said_first(diff):
    log = logged([request(2 * at, "chat", 100 + 7 * at, 30, tenant="big") for at in range(30)])
    edits = {"tenants.new": {}}
    result = diff(edits, *log)
    assert (result["passed"], result["effect"]["agreement"]["agrees"]) == (True, True)
    assert diff(edits, *log, "--profile", PROFILE)["verdict"].endswith("But the replay disagrees with its log.")


def test_a_logged_session_that_loses_a_later_turn_is_broken(diff):
    log = logged([request(2 * at, "chat", 100 + 50 * (at == 119), 5, tenant="big", session="s") for at in range(120)])
    result = diff({"traffic_classes.chat.max_prompt_tokens": 120}, *log, "--profile", PROFILE)
    assert set(rows(result, "harm", "worse", "out_of")) == {("broken_sessions", 1, 1)}


@pytest.mark.parametrize("seed", range(3))
def test_noise_near_capacity_does_not_fail_a_harmless_edit(seed, diff):
    trace([(at * 0.17, 1000 + at * 379 % 1000, 20, f"team{at % 7}", "") for at in range(200)])
    result = diff({"traffic_classes.chat.p95_ttft_ms": 930}, "--seed", str(seed), base={"tenants": GONE})
    assert result["effect"]["shifted"] > 0
    assert result["worse_off"] == []
