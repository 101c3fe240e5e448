import random
from dataclasses import dataclass, field
from functools import cache

import pytest

from kvgate.policies.contract.load import parse_contract
from kvgate.policies.contract.model import Priority, Terms
from kvgate.policies.decisions import PromptExcess, Reason, RefusedError
from kvgate.policies.feasibility import oversized_limits
from kvgate.policies.quotas import tokens_to_reserve
from kvgate.policies.request import AdmissionParams, BackendLimits, Caller, TokenizedPrompt
from kvgate.policies.rules.classify import Rules

CONTRACT = """
service: s
model_class: instruct
backends:
  main: {model_names: [gpt-4o-mini], engine: {model: org/main}}
  big: {engine: {model: org/big}}
traffic_classes:
  short: {max_prompt_tokens: 100, max_output_tokens: 50, priority: high}
  long: {max_prompt_tokens: 3000, max_output_tokens: 200}
  cut: {max_prompt_tokens: 2000, max_output_tokens: 200, reduce: {prompt: keep_tail}}
  brief: {max_prompt_tokens: 3000, max_output_tokens: 200, reduce: {output: {min_tokens: 40}}}
  both: {max_prompt_tokens: 3000, max_output_tokens: 900, reduce: {prompt: keep_tail, output: {min_tokens: 40}}}
  roam: {max_prompt_tokens: 3000, max_output_tokens: 200, queue_policy: delay_or_route, route_to: [batch, big]}
  stay: {max_prompt_tokens: 3000, max_output_tokens: 200, route_to: [big]}
  share: {max_prompt_tokens: 3000, max_output_tokens: 200, max_kv_percent: 25}
  pinned: {max_prompt_tokens: 100, max_output_tokens: 50, backend: big}
plans:
  free: {classes: [long, short], backends: [main]}
tenants:
  free: {plan: free}
  local: {backends: [main]}
  remote: {backends: [big]}
  terse: {quotas: {max_prompt_tokens: 60}}
  slice: {quotas: {max_kv_percent: 10}}
  minute: {quotas: {tokens_per_minute: 300}}
  day: {quotas: {tokens_per_day: 400}}
"""
LIMITS = {"main": BackendLimits(1000, 100, 16), "big": BackendLimits(4000, 1000, 16)}
SMALL_POOL = {**LIMITS, "main": BackendLimits(1000, 50, 16)}
MOVES = "guards: {reject_if_prompt_exceeds_class_budget: false}"


@dataclass
class CountedPrompt:
    """The second backend's tokenizer needs a tenth more tokens."""

    tokens: int
    shortest: int = 1
    unreadable_by: str | None = None
    encoded_for: list[str] = field(default_factory=list)

    def encode(self, backend, limit=None):
        self.encoded_for.append(backend)
        if backend == self.unreadable_by:
            raise RefusedError(Reason.INVALID_REQUEST, "Token ids belong to one model.")
        return TokenizedPrompt(range(self.tokens + (self.tokens // 10 if backend == "big" else 0)))

    def shorten(self, backend, strategy, max_tokens):
        assert max_tokens >= 1
        return TokenizedPrompt(range(max(max_tokens, self.shortest)))


compiled = cache(parse_contract)


def classify(prompt, name=None, *, tenant=None, limits=LIMITS, text=CONTRACT, **params):
    contract = compiled(text)
    caller = Caller(tenant or "anyone", contract.tenants[tenant].terms if tenant else Terms())
    prompt = CountedPrompt(prompt) if isinstance(prompt, int) else prompt
    return Rules(contract).classify(caller, AdmissionParams(traffic_class=name, **params), prompt, limits)


def refusal(*args, **kwargs):
    with pytest.raises(RefusedError) as caught:
        classify(*args, **kwargs)
    return caught.value.ruling


def shape(candidate):
    return candidate.backend, len(candidate.prompt.tokens), candidate.max_tokens


def rulings(candidate):
    return [(r.decision, r.reason, r.reduction and str(r.reduction)) for r in candidate.rulings]


def test_a_plain_request_gets_its_classs_priority_and_output_limit():
    placed = classify(100, deadline_ms=800)
    assert (placed.traffic_class.name, placed.priority, placed.deadline_ms) == ("short", Priority.HIGH, 800)
    assert (shape(placed.primary), placed.primary.rulings, placed.routes) == (("main", 100, 50), (), ())


@pytest.mark.parametrize(
    ("tokens", "sent", "name", "backend"),
    [
        (101, {}, "long", "main"),
        (10, {"tenant": "free"}, "long", "main"),
        (10, {"model": "long"}, "long", "main"),
        (10, {"model": "long", "name": "brief"}, "brief", "main"),
        (10, {"model": "org/big"}, "short", "big"),
        (10, {"model": "big"}, "short", "big"),
        (95, {"model": "org/big"}, "long", "big"),
        (10, {"model": "gpt-4o-mini"}, "short", "main"),
        (10, {"model": "instruct"}, "short", "main"),
        (10, {"model": "org/main", "name": "pinned"}, "pinned", "big"),
        (10, {"tenant": "remote"}, "short", "big"),
        (5000, {}, "both", "main"),
        (10, {"model": "anything", "text": CONTRACT.replace("model_names: [gpt-4o-mini], ", "")}, "short", "main"),
    ],
)
def test_class_and_backend_follow_the_request_the_tenant_and_the_file(tokens, sent, name, backend):
    placed = classify(tokens, **sent)
    assert (placed.traffic_class.name, placed.primary.backend) == (name, backend)


@pytest.mark.parametrize(("asked", "given"), [("HIGH", "NORMAL"), ("NORMAL", "NORMAL"), ("LOW", "LOW")])
def test_a_request_can_only_lower_its_priority(asked, given):
    assert classify(10, "long", priority=Priority[asked]).priority is Priority[given]


@pytest.mark.parametrize(
    ("tokens", "sent", "reason", "rule", "numbers"),
    [
        (10, {"name": "nope"}, "unknown_class", "traffic_classes", "'nope'"),
        (10, {"model": "nope"}, "unknown_model", "backends", "org/main"),
        (10, {"name": "cut", "tenant": "free"}, "class_not_allowed", "plans.free.classes", "long, short"),
        (10, {"model": "cut", "tenant": "free"}, "class_not_allowed", "plans.free.classes", "long, short"),
        (10, {"model": "org/big", "tenant": "free"}, "model_not_allowed", "plans.free.backends", "org/main"),
        (10, {"name": "pinned", "tenant": "local"}, "model_not_allowed", "tenants.local.backends", "big"),
        (101, {"name": "short"}, "prompt_exceeds_class_budget", "short.max_prompt_tokens", "has 101"),
        (3001, {"tenant": "free"}, "prompt_exceeds_class_budget", "long.max_prompt_tokens", "up to 3000"),
        (61, {"tenant": "terse"}, "exceeds_tenant_limit", "terse.quotas.max_prompt_tokens", "up to 60"),
        (1000, {}, "exceeds_model_context", "backends.main.engine.model", "maximum context length is 1000"),
        (900, {"max_tokens": 101}, "exceeds_model_context", "engine.model", "lower max_tokens to 100"),
        (700, {"max_tokens": 101, "limits": SMALL_POOL}, "exceeds_kv_capacity", "kv_cache.tokens", "800"),
        (1100, {"limits": SMALL_POOL}, "exceeds_model_context", "engine.model", "Shorten the prompt by 301"),
        (300, {"max_tokens": 101, "name": "share"}, "exceeds_kv_capacity", "share.max_kv_percent", "holds 400"),
        (160, {"tenant": "slice"}, "exceeds_tenant_limit", "slice.quotas.max_kv_percent", "holds 160"),
        (200, {"max_tokens": 101, "tenant": "minute"}, "exceeds_tenant_limit", "tokens_per_minute", "needs 301"),
        (300, {"max_tokens": 101, "tenant": "day"}, "exceeds_tenant_limit", "tokens_per_day", "needs 401"),
        (961, {"max_tokens": 100, "name": "brief"}, "exceeds_model_context", "engine.model", "needs 1061"),
        (1200, {"name": "stay"}, "exceeds_model_context", "engine.model", "1200"),
        (1200, {"name": "roam", "tenant": "local"}, "exceeds_model_context", "engine.model", "1200"),
    ],
)
def test_what_can_never_work_is_refused_with_its_rule_and_no_retry(tokens, sent, reason, rule, numbers):
    ruling = refusal(tokens, **sent)
    assert (ruling.reason, ruling.retry_after_s) == (reason, None)
    assert ruling.rule.endswith(rule)
    assert ruling.rule in ruling.message
    assert numbers in ruling.message


def test_a_callers_name_is_escaped_and_cut_in_a_refusal():
    message = refusal(10, model="\n" * 100_000).message
    assert message.isprintable()
    assert len(message) < 500


def test_a_backend_that_has_never_been_up_is_unavailable_and_not_asked_to_tokenize():
    prompt = CountedPrompt(10)
    ruling = refusal(prompt, limits={"big": LIMITS["big"]})
    assert (ruling.reason, ruling.rule, prompt.encoded_for) == ("backend_unavailable", "backends.main", [])
    assert ruling.retry_after_s > 0


@pytest.mark.parametrize(
    ("tokens", "sent", "left"),
    [
        (999, {}, 1),
        (700, {"limits": SMALL_POOL}, 100),
        (390, {"name": "share"}, 10),
        (280, {"tenant": "minute"}, 20),
        (990, {"name": "cut"}, 10),
    ],
)
def test_an_unstated_max_tokens_is_what_the_limits_leave(tokens, sent, left):
    primary = classify(tokens, **sent).primary
    assert (shape(primary), primary.rulings) == (("main", tokens, left), ())


def test_max_tokens_above_the_classs_limit_is_lowered_and_reported():
    primary = classify(10, max_tokens=4096).primary
    assert (primary.max_tokens, rulings(primary)) == (
        50,
        [("reduce", "output_exceeds_class_budget", "max_tokens=4096->50")],
    )


def test_the_output_guard_refuses_instead():
    text = CONTRACT + "guards: {reject_if_output_exceeds_class_budget: true}"
    assert classify(10, max_tokens=50, text=text).primary.rulings == ()
    ruling = refusal(10, max_tokens=51, text=text)
    assert (ruling.reason, ruling.param) == ("output_exceeds_class_budget", "max_tokens")


@pytest.mark.parametrize(
    ("tokens", "name", "sent", "left", "rule"),
    [
        (990, "long", {}, 10, "backends.main.engine.model"),
        (990, "cut", {}, 10, "backends.main.engine.model"),
        (950, "both", {}, 50, "traffic_classes.both.reduce.output"),
        (700, "long", {"limits": SMALL_POOL}, 100, "backends.main.engine.kv_cache.tokens"),
        (250, "long", {"tenant": "minute"}, 50, "tenants.minute.quotas.tokens_per_minute"),
        (200, "long", {"tenant": "minute", "n": 2}, 50, "tenants.minute.quotas.tokens_per_minute"),
    ],
)
def test_a_ceiling_is_lowered_to_what_the_whole_prompt_leaves(tokens, name, sent, left, rule):
    candidate = classify(tokens, name, max_tokens=32_000, max_tokens_is_ceiling=True, **sent).primary
    assert (shape(candidate), candidate.rulings[-1].rule) == (("main", tokens, left), rule)


def test_a_ceiling_is_refused_where_the_contract_says_so():
    ceiling = {"max_tokens": 32_000, "max_tokens_is_ceiling": True}
    guarded = CONTRACT + "guards: {reject_if_output_exceeds_class_budget: true}"
    assert refusal(10, "long", text=guarded, **ceiling).reason == "output_exceeds_class_budget"
    assert refusal(961, "brief", **ceiling).excess == PromptExcess(961, 960)


def test_llama_server_takes_any_max_tokens_for_a_ceiling():
    upstream = CONTRACT.replace("engine: {model: org/main}", "upstream: {kind: KIND, urls: ['http://a/v1'], model: m}")
    assert classify(990, "long", text=upstream.replace("KIND", "llama.cpp"), max_tokens=99).primary.max_tokens == 10
    assert refusal(990, "long", text=upstream.replace("KIND", "vllm"), max_tokens=99).param == "max_tokens"


def test_a_class_that_reduces_output_lowers_max_tokens_as_far_as_its_floor():
    assert rulings(classify(960, "brief", max_tokens=500).primary) == [
        ("reduce", "output_exceeds_class_budget", "max_tokens=500->200"),
        ("reduce", "exceeds_model_context", "max_tokens=200->40"),
    ]


@pytest.mark.parametrize(
    ("sent", "reason", "after", "max_tokens"),
    [
        ({"model": "big"}, "prompt_exceeds_class_budget", 2000, 200),
        ({"tenant": "terse"}, "exceeds_tenant_limit", 60, 200),
        ({}, "exceeds_model_context", 800, 200),
        ({"max_tokens": 10}, "exceeds_model_context", 990, 10),
        ({"limits": SMALL_POOL}, "exceeds_kv_capacity", 600, 200),
    ],
)
def test_a_prompt_is_cut_to_the_tightest_limit_with_room_for_the_reply(sent, reason, after, max_tokens):
    primary = classify(2500, "cut", **sent).primary
    (ruling,) = primary.rulings
    assert (ruling.reason, ruling.rule, ruling.reduction.after) == (reason, "traffic_classes.cut.reduce.prompt", after)
    assert shape(primary)[1:] == (after, max_tokens)


def test_a_prompt_and_a_reply_that_may_both_shrink_share_the_window():
    assert rulings(classify(2500, "both", max_tokens=900).primary) == [
        ("reduce", "exceeds_model_context", "prompt_tokens=2500->500"),
        ("reduce", "exceeds_model_context", "max_tokens=900->500"),
    ]


def test_the_guard_judges_what_is_left_after_cutting():
    ruling = refusal(CountedPrompt(2500, shortest=2100), "cut")
    assert ruling.reason == "prompt_exceeds_class_budget"
    assert "2100 even after keep_tail" in ruling.message


def test_without_the_prompt_guard_a_long_prompt_moves_and_takes_the_new_classs_terms():
    placed = classify(500, "short", max_tokens=150, text=CONTRACT + MOVES)
    assert (placed.traffic_class.name, placed.priority, placed.primary.max_tokens) == ("long", Priority.NORMAL, 150)
    assert rulings(placed.primary) == [("accept", "prompt_exceeds_class_budget", None)]


def test_a_move_stays_within_the_tenants_classes():
    assert refusal(5000, "short", tenant="free", text=CONTRACT + MOVES).reason == "prompt_exceeds_class_budget"


def test_routes_keep_their_order_and_each_has_its_own_tokens_and_rulings():
    placed = classify(100, "roam", max_tokens=999)
    batch, big = placed.routes
    assert (shape(placed.primary), batch, shape(big)) == (("main", 100, 200), None, ("big", 110, 200))
    assert rulings(big) == rulings(placed.primary) == [("reduce", "output_exceeds_class_budget", "max_tokens=999->200")]
    assert tokens_to_reserve(placed) == 310


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        (100, {"tenant": "local"}),
        (100, {"model": "org/big"}),
        (100, {"limits": {"main": LIMITS["main"]}}),
        (100, {"limits": {**LIMITS, "big": BackendLimits(110, 100, 16)}}),
        (CountedPrompt(100, unreadable_by="big"), {}),
    ],
)
def test_a_route_target_that_cannot_take_the_request_is_skipped(prompt, sent):
    assert classify(prompt, "roam", **sent).routes == (None,)


def test_a_class_whose_policy_does_not_route_has_no_routes_and_one_encoding():
    prompt = CountedPrompt(100)
    assert (classify(prompt, "stay").routes, prompt.encoded_for) == ((), ["main"])


def test_a_request_too_large_for_its_backend_starts_from_a_route_target():
    placed = classify(1200, "roam", max_tokens=100)
    assert (shape(placed.primary), placed.routes) == (("big", 1320, 100), (None,))
    assert rulings(placed.primary) == [("route", "exceeds_model_context", None)]


def test_choosing_among_many_classes_encodes_the_prompt_once():
    classes = "".join(f"  c{n}: {{max_prompt_tokens: {n}, max_output_tokens: 1}}\n" for n in range(1, 201))
    prompt = CountedPrompt(200)
    placed = classify(prompt, text=f"service: s\ntraffic_classes:\n{classes}", limits={"default": LIMITS["main"]})
    assert (placed.traffic_class.name, prompt.encoded_for) == ("c200", ["default"])


def test_a_tenant_is_told_exactly_the_models_that_it_may_send():
    contract = compiled(CONTRACT)
    names = Rules(contract).catalog.models(Caller("free", contract.tenants["free"].terms))
    assert names == ["org/main", "gpt-4o-mini", "main", "instruct", "long", "short"]
    assert {classify(10, model=name, tenant="free").primary.backend for name in names} == {"main"}
    assert "pinned" not in Rules(contract).catalog.models(Caller("local", contract.tenants["local"].terms))


def test_limits_beyond_a_backends_window_or_pool_are_warned_about():
    contract = compiled(CONTRACT)
    warnings = oversized_limits(contract, LIMITS)
    assert [warning.split()[0].removeprefix("traffic_classes.") for warning in warnings] == [
        *("long", "cut", "brief", "both", "roam", "stay", "share")
    ]
    assert "maximum context length is 1000" in warnings[0]
    assert "pool holds 800" in oversized_limits(contract, SMALL_POOL)[0]
    assert oversized_limits(contract, {"big": LIMITS["big"]}) == []


def test_every_candidate_fits_every_limit_and_reports_every_change():
    random_ = random.Random(1)
    contract, placed_count = compiled(CONTRACT + MOVES), 0
    for _ in range(3000):
        limits = {name: BackendLimits(random_.randint(2, 4000), random_.randint(1, 300), 16) for name in LIMITS}
        tokens = random_.randint(1, random_.choice([100, 4000]))
        prompt = CountedPrompt(tokens, shortest=random_.randint(1, tokens))
        asked = random_.choice([None, random_.randint(1, 1000)])
        name, tenant = (random_.choice([None, *names]) for names in (contract.traffic_classes, contract.tenants))
        try:
            placed = classify(prompt, name, tenant=tenant, limits=limits, text=CONTRACT + MOVES, max_tokens=asked)
        except RefusedError:
            continue
        placed_count += 1
        chosen, quotas = placed.traffic_class, placed.caller.terms.quotas
        for candidate in filter(None, (placed.primary, *placed.routes)):
            backend, length = limits[candidate.backend], len(candidate.prompt.tokens)
            total = length + candidate.max_tokens
            assert 1 <= candidate.max_tokens <= min(chosen.max_output_tokens, asked or total)
            assert length <= min(chosen.max_prompt_tokens, quotas.max_prompt_tokens or length)
            assert total <= min(
                backend.context_tokens, quotas.tokens_per_minute or total, quotas.tokens_per_day or total
            )
            for percent in (chosen.max_kv_percent, quotas.max_kv_percent):
                assert backend.blocks_for(total) <= backend.blocks_within(percent)
            reported = {r.reduction.field: r.reduction.after for r in candidate.rulings if r.reduction}
            assert reported.get("prompt_tokens", len(prompt.encode(candidate.backend).tokens)) == length
            assert reported.get("max_tokens", asked or candidate.max_tokens) == candidate.max_tokens
    assert placed_count > 500
