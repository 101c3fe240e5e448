"""Random contracts, and the edits that an operator might make to one."""

import json
from hashlib import sha256

CLASSES = ("chat", "code", "bulk")
TENANTS = ("acme", "bolt", "cold")
UPSTREAM = "hosted"
URLS = ("http://one.invalid/v1", "http://two.invalid/v1", "http://three.invalid/v1")  # only ever a fake's names


def some(rng, chance, **choices):
    """Each key by that chance, with one of its values."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < chance}


def random_backends(rng):
    def engine():
        kv_cache = some(rng, 0.3, prefix_sharing=("all", "all", "none"))
        return {"engine": {"model": "tiny", "replicas": rng.choice((1, 1, 1, 2)), "kv_cache": kv_cache}}

    upstream = {"kind": "openai", "model": "theirs", "urls": _urls(rng), "max_concurrent_requests": rng.randint(2, 5)}
    backends = {"main": engine(), "spare": engine(), UPSTREAM: {"upstream": upstream}}
    names = rng.choice([["main"]] * 4 + [["main", "spare"]] * 2 + [["main", UPSTREAM]] * 2 + [[UPSTREAM, "main"]])
    return {name: backends[name] for name in names}


def random_contract(rng, backends, state, has_keys):
    backends = {name: spec | _price(rng, 1 if name == "main" else 0.6) for name, spec in backends.items()}
    classes = {name: _class(rng, list(backends)) for name in rng.sample(CLASSES, rng.choice((1, 2, 3, 3)))}
    tenants = {name: _terms(rng, list(classes)) for name in rng.sample(TENANTS, rng.choice((1, 2, 3, 3)))}
    if has_keys:
        for name, terms in tenants.items():
            terms["api_keys"] = [{"sha256": sha256(key_of(name).encode()).hexdigest()}]
    elif rng.random() < 0.9:
        tenants["*"] = _terms(rng, list(classes))
    guards = some(
        rng,
        0.3,
        reject_if_kv_pressure_above_percent=(50, 90),
        reject_if_prompt_exceeds_class_budget=(False,),
        cancel_releases_kv_blocks=("required",),
    )
    guards |= some(rng, 0.1, reject_if_output_exceeds_class_budget=(True,))
    if "redis" in state:
        state = state | some(rng, 0.4, on_outage=("refuse",))
    sections = {"backends": backends, "traffic_classes": classes, "tenants": tenants, "guards": guards, "state": state}
    return {"service": "schedule", **some(rng, 0.1, mode=("observe",)), **sections}


def edited(rng, contract, has_keys):
    """The kind of edit, and the new file's text. Only `valid` may be applied."""
    backends = json.loads(json.dumps(contract["backends"]))
    kind = rng.choice(["valid"] * 4 + ["cut short", "unknown name", "backend changed", "backend removed"])
    if kind == "cut short":
        return kind, json.dumps(contract)[: rng.randint(1, 200)]
    if kind == "backend changed":
        backends["main"]["engine"]["replicas"] += 1
    elif kind == "backend removed":
        backends["renamed"] = backends.pop("main")
    elif UPSTREAM in backends:
        backends[UPSTREAM]["upstream"]["urls"] = _urls(rng)
    new = random_contract(rng, backends, contract["state"], has_keys)
    if kind == "unknown name":
        next(iter(new["tenants"].values()))["classes"] = ["gone"]
    return kind, json.dumps(new)


def key_of(tenant):
    return f"key-of-{tenant}"


def _urls(rng):
    return rng.sample(URLS, rng.randint(1, 2))


def _price(rng, chance):
    prices = (1, 0.000007, 9), (1000, 0.1, 3000)
    keys = "input_per_million", "cached_input_per_million", "output_per_million"
    return some(rng, chance, price=[dict(zip(keys, each, strict=True)) for each in prices])


def _class(rng, backends):
    keys = {"max_prompt_tokens": rng.choice((60, 120, 120)), "max_output_tokens": rng.choice((12, 24, 40, 40))}
    keys |= some(rng, 0.5, priority=("high", "low"), p95_ttft_ms=(120, 400, 1500), backend=backends)
    keys |= some(rng, 0.25, p95_tpot_ms=(25, 80), max_kv_percent=(60, 80))
    keys |= some(rng, 0.15, mode=("observe", "observe", "enforce"))
    if reduce := some(rng, 0.3, output=({"min_tokens": 4},), prompt=("keep_tail", "truncate_middle")):
        keys["reduce"] = reduce
    policy = keys["queue_policy"] = rng.choice(["delay"] * 3 + ["delay_or_route"] * 2 + ["route", "refuse"])
    if "route" in policy:
        targets = [name for name in (*backends, "batch") if name != keys.get("backend", backends[0])]
        keys["route_to"] = rng.sample(targets, rng.randint(1, len(targets)))
    return keys | some(rng, 0.4 * ("delay" in policy), max_queue_ms=(60, 300, 2000))


def _terms(rng, classes):
    quotas = some(rng, 0.6, tokens_per_day=(500, 100_000, 100_000), max_concurrent_requests=(2, 5, 50))
    quotas |= some(rng, 0.25, requests_per_minute=(4, 600), tokens_per_minute=(500, 9000), max_kv_percent=(50, 80))
    quotas |= some(rng, 0.3, cost_per_month=(0.5, 1000))
    return {"quotas": quotas, **some(rng, 0.15, weight=(0.5, 3), classes=(classes[:2],))}
