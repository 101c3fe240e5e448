"""The semantic checks of a contract: those that span several keys, which a JSON Schema cannot express.

They run even when the document has errors, so that one run reports every problem. Any key may therefore be absent,
but those that are present have the right type.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from math import prod
from urllib.parse import SplitResult, urlsplit

from kvgate.policies.contract.build import (
    DEFAULT_BACKENDS,
    PARALLEL_KEYS,
    Data,
    expiry_of,
    identity_of,
    place_of,
    terms_of,
)
from kvgate.policies.contract.diagnostics import Code, quote, suggest
from kvgate.policies.contract.document import Document, KeyPath
from kvgate.policies.contract.guarded_fields import GUARDED_FIELDS
from kvgate.policies.contract.model import BATCH_LANE, DEFAULT_MODEL, OTHER_TENANTS, QueuePolicy, Task

_NOUNS = {"backends": "backend", "traffic_classes": "traffic class", "plans": "plan"}

MAX_PROCESSES = 64  # of one backend, over all its replicas


def check_semantics(document: Document) -> None:
    data = document.data
    _check_references(document)
    _check_model_names(document)
    _check_engines(document)
    _check_upstreams(document)
    _check_tasks(document)
    _check_adapters(document)
    _check_prices(document)
    _check_spend_limits(document)
    for name, spec in data.get("traffic_classes", {}).items():
        _check_queueing(document, ("traffic_classes", name), spec)
        _check_sizes(document, ("traffic_classes", name), spec)
    _check_identity(document)
    _check_jwt(document)
    _check_shared_keys(document)
    _check_expiries(document)
    if not document.has_fault(("traffic_classes",)):
        _check_terms(document)
    state = data.get("state", {})
    if "on_outage" in state and "redis" not in state and not document.has_fault(("state",)):
        message = "`on_outage` has no effect, because there is no `redis` to lose"
        document.report(Code.UNUSED_SETTING, ("state", "on_outage"), message, "add `redis`, or remove it", at_key=True)
    if "other" in data.get("tenants", {}):
        message = "metrics will mix this tenant with those past `max_tenant_labels`, which are labelled `other`"
        document.report(Code.SHARED_LABEL, ("tenants", "other"), message, "rename the tenant", at_key=True)


def _references(data: Data) -> Iterator[tuple[KeyPath, str, str]]:
    """Each use of a name: where, the name, and the section that must define it."""
    for section, key, target in (
        ("traffic_classes", "backend", "backends"),
        ("traffic_classes", "route_to", "backends"),
        ("plans", "classes", "traffic_classes"),
        ("plans", "backends", "backends"),
        ("tenants", "plan", "plans"),
        ("tenants", "classes", "traffic_classes"),
        ("tenants", "backends", "backends"),
    ):
        for owner, spec in data.get(section, {}).items():
            value = spec.get(key, [])
            if isinstance(value, str):
                yield (section, owner, key), value, target
            else:
                yield from (((section, owner, key, index), name, target) for index, name in enumerate(value))


def _check_references(document: Document) -> None:
    for path, name, section in _references(document.data):
        if not document.data.get(section) and document.has_fault((section,)):
            continue
        known: Collection[str] = document.data.get(section, DEFAULT_BACKENDS if section == "backends" else {})
        if path[2] == "route_to":
            known = [*known, BATCH_LANE]
        if name not in known:
            fix = suggest(name, known) if known else f"define it under `{section}`"
            document.report(Code.UNKNOWN_NAME, path, f"no {_NOUNS[section]} is named {quote(name)}", fix)


def _check_model_names(document: Document) -> None:
    data = document.data
    # The implicit backend claims no name: it serves every class, so a class called `default` hides nothing.
    backends = data.get("backends", {})
    owners: dict[str, str] = {}

    def claim(name: str, owner: str, path: KeyPath, *, at_key: bool = False) -> None:
        if owners.setdefault(name, owner) != owner:
            message = f"as a request's `model`, {quote(name)} would select both {owners[name]} and {owner}"
            document.report(Code.NAME_CLASH, path, message, "rename one of them", at_key=at_key)

    for name, spec in backends.items():
        model = spec.get("upstream", spec.get("engine", {})).get("model", DEFAULT_MODEL)
        owners.setdefault(model, f"backend {quote(name)}")
    for name, spec in backends.items():
        claim(name, f"backend {quote(name)}", ("backends", name), at_key=True)
        for index, alias in enumerate(spec.get("model_names", ())):
            claim(alias, f"backend {quote(name)}", ("backends", name, "model_names", index))
    if "model_class" in data:
        claim(data["model_class"], f"backend {quote(next(iter(backends or DEFAULT_BACKENDS)))}", ("model_class",))
    for name in data.get("traffic_classes", {}):
        claim(name, f"class {quote(name)}", ("traffic_classes", name), at_key=True)
    for name, spec in backends.items():  # several backends may have one adapter, as they may run one model
        for adapter, path in _adapters_of(name, spec):
            claim(adapter, f"adapter {quote(adapter)}", path, at_key="engine" in path[2:3])
    if BATCH_LANE in backends:
        message = f"`{BATCH_LANE}` is the name of the built-in background lane"
        document.report(Code.RESERVED_NAME, ("backends", BATCH_LANE), message, "rename the backend", at_key=True)


def _check_queueing(document: Document, path: KeyPath, spec: Data) -> None:
    policy_path, routes_path = (*path, "queue_policy"), (*path, "route_to")
    for index, target in enumerate(spec.get("route_to", ())):
        only_backend = list(document.data.get("backends", DEFAULT_BACKENDS)) == [target]
        if target != BATCH_LANE and (target == spec.get("backend") or only_backend):
            message = f"this class already runs on {quote(target)}, so it cannot be routed there"
            document.report(Code.CONTRADICTION, (*routes_path, index), message, "name another backend, or `batch`")
    if document.has_fault(policy_path):
        return
    policy = spec.get("queue_policy", QueuePolicy.DELAY)
    lacks_routes = "route_to" not in spec and not document.has_fault(routes_path)
    if policy == QueuePolicy.ROUTE and lacks_routes:
        fix = "add `route_to`, with backends or `batch`"
        document.report(Code.MISSING_KEY, policy_path, "`queue_policy: route` needs `route_to`", fix)
    elif policy == QueuePolicy.DELAY_OR_ROUTE and lacks_routes:
        message = "with no `route_to`, `delay_or_route` only delays"
        document.report(Code.NO_ROUTE, policy_path, message, "to route, add `route_to`, with backends or `batch`")
    for key, verb, users in (
        ("route_to", "routes", (QueuePolicy.DELAY_OR_ROUTE, QueuePolicy.ROUTE)),
        ("max_queue_ms", "waits", (QueuePolicy.DELAY_OR_ROUTE, QueuePolicy.DELAY)),
    ):
        if key in spec and policy not in users:
            message = f"`{key}` has no effect, because `queue_policy: {policy}` never {verb}"
            fix = f"set `queue_policy` to {' or '.join(users)}, or remove `{key}`"
            document.report(Code.UNUSED_SETTING, (*path, key), message, fix, at_key=True)


def _check_sizes(document: Document, path: KeyPath, spec: Data) -> None:
    least, most = spec.get("reduce", {}).get("output", {}).get("min_tokens"), spec.get("max_output_tokens")
    if least and most and least > most > 0:
        message = f"`min_tokens` is {least}, above this class's `max_output_tokens` of {most}"
        document.report(Code.CONTRADICTION, (*path, "reduce", "output", "min_tokens"), message, f"write {most} or less")
    for key in ("prompt_tokens", "output_tokens"):
        mean, most = spec.get("expected", {}).get(key), spec.get(f"max_{key}")
        if mean and most and mean > most > 0:
            message = f"the expected `{key}` is {mean}, above this class's `max_{key}` of {most}"
            document.report(Code.CONTRADICTION, (*path, "expected", key), message, f"write {most} or less")


def _check_identity(document: Document) -> None:
    if document.has_fault(("identity",)):
        return
    tenants = document.data.get("tenants", {})
    keyed = {n for n, spec in tenants.items() if "api_keys" in spec or document.has_fault(("tenants", n, "api_keys"))}
    if (identity := identity_of(document.data)) != "keys":
        for name in tenants:
            if "api_keys" in tenants[name]:
                effect = "any caller can act as this tenant" if identity == "header" else "these keys will not work"
                message = f"`identity: {identity}` checks no API key, so {effect}"
                fix = "write `identity: keys`, or remove the keys"
                document.report(Code.UNUSED_SETTING, ("tenants", name, "api_keys"), message, fix, at_key=True)
        return
    if not keyed and not document.has_fault(("tenants",)):
        message = "`identity: keys` would refuse every request, because no tenant has a key"
        document.report(Code.CONTRADICTION, ("identity",), message, "give a tenant `api_keys`, or write `header`")
    for name in tenants:
        if name == OTHER_TENANTS:
            message = '`"*"` stands for unlisted tenants, but callers identified by key are always listed'
            fix = "remove it, or write `identity: header` and remove the keys"
            document.report(Code.CONTRADICTION, ("tenants", name), message, fix, at_key=True)
        elif keyed and name not in keyed:
            message = f"callers are identified by key and {quote(name)} has none, so nobody can call as it"
            document.report(Code.UNUSED_SETTING, ("tenants", name), message, "add `api_keys`", at_key=True)


def _check_jwt(document: Document) -> None:
    data, identity = document.data, identity_of(document.data)
    if document.has_fault(("identity",)) or document.has_fault(("jwt",)):
        return
    if "jwt" not in data:
        if identity == "jwt":
            fix = "add `jwt: {issuer: ..., audience: ..., jwks: ...}`"
            document.report(Code.MISSING_KEY, ("identity",), "`identity: jwt` needs a `jwt` section", fix)
        return
    if identity != "jwt":
        message, fix = f"`identity: {identity}` checks no token", "write `identity: jwt`, or remove the section"
        document.report(Code.CONTRADICTION, ("jwt",), message, fix, at_key=True)
    if "plan_claim" in data["jwt"] and not data.get("plans") and not document.has_fault(("plans",)):
        message, fix = "there are no `plans` for this claim to name", "define some, or remove it"
        document.report(Code.CONTRADICTION, ("jwt", "plan_claim"), message, fix, at_key=True)
    if "jwks" in data["jwt"] and (url := _split_url(document, ("jwt", "jwks"), data["jwt"]["jwks"])):
        is_local = re.fullmatch(r"localhost|::1|127(\.[0-9]+){3}", url.hostname or "")
        if url.scheme == "http" and not is_local:
            message = "anyone on the way to this URL could put in a key of their own, and act as any tenant"
            document.report(Code.PLAIN_HTTP, ("jwt", "jwks"), message, "use https://")


def _check_expiries(document: Document) -> None:
    for name, spec in document.data.get("tenants", {}).items():
        for index, key in enumerate(spec.get("api_keys", ())):
            try:
                if "expires" in key:
                    expiry_of(key["expires"])
            except (ValueError, OverflowError):
                path, fix = ("tenants", name, "api_keys", index, "expires"), "write year, month and day, before 9999"
                document.report(Code.INVALID_VALUE, path, "`expires` is not a date that exists", fix)


def _check_shared_keys(document: Document) -> None:
    holders: dict[tuple[str, str], str] = {}
    for name, spec in document.data.get("tenants", {}).items():
        for index, key in enumerate(spec.get("api_keys", ())):
            holder = holders.setdefault(place_of(key), name)
            if holder != name:
                line = document.line(("tenants", holder))
                message = f"{quote(name)} has the same API key as {quote(holder)} on line {line}"
                fix = "give each tenant its own key"
                document.report(Code.SHARED_KEY, ("tenants", name, "api_keys", index), message, fix)


def _owners_of_terms(data: Data) -> list[tuple[str, str]]:
    return [(section, name) for section in ("plans", "tenants") for name in data.get(section, {})]


def _check_terms(document: Document) -> None:
    data = document.data
    widest_of = cache(partial(_widest_request, data.get("traffic_classes", {})))  # most tenants share their terms
    for path in _owners_of_terms(data):
        section, name = path
        if document.has_fault(path) or document.has_fault(("plans", data[section][name].get("plan"))):
            continue
        terms = terms_of(data, section, name)
        if widest := widest_of(terms.classes, terms.backends, terms.quotas.max_prompt_tokens):
            _check_token_quotas(document, path, *widest)
        elif section == "tenants" and widest_of(terms.classes, None, None):
            message = f"every class that {quote(name)} may use runs on a backend that it may not use"
            document.report(Code.CONTRADICTION, path, message, "allow that backend, or another class", at_key=True)


def _widest_request(
    classes: Data, allowed: tuple[str, ...] | None, backends: tuple[str, ...] | None, max_prompt_tokens: int | None
) -> tuple[str, int] | None:
    """The class that takes the largest request on these terms, and its tokens. None if no class can be used."""
    tokens = {}
    for name in allowed or classes:
        spec = classes.get(name)
        if spec is not None and (backends is None or "backend" not in spec or spec["backend"] in backends):
            prompt = spec.get("max_prompt_tokens", 0)
            tokens[name] = int(min(prompt, max_prompt_tokens or prompt) + spec.get("max_output_tokens", 0))
    return max(tokens.items(), key=lambda entry: entry[1], default=None)


def _check_token_quotas(document: Document, path: tuple[str, str], widest: str, tokens: int) -> None:
    for key, quota in document.data[path[0]][path[1]].get("quotas", {}).items():
        if key in ("tokens_per_minute", "tokens_per_day") and quota < tokens:
            message = f"class {quote(widest)} allows requests of {tokens} tokens, but none above {quota} can ever pass"
            fix = f"raise it to {tokens}, or narrow `classes` or `quotas.max_prompt_tokens`"
            document.report(Code.QUOTA_TOO_SMALL, (*path, "quotas", key), message, fix)


def _check_prices(document: Document) -> None:
    for name, spec in document.data.get("backends", {}).items():
        path, price = ("backends", name, "price"), spec.get("price")
        if price is None or document.has_fault(path) or document.has_fault(("backends", name, "upstream", "task")):
            continue
        generates = spec.get("upstream", {}).get("task", Task.GENERATE) == Task.GENERATE
        if generates and "output_per_million" not in price:
            message, fix = (
                "this backend generates, so `price` needs `output_per_million`",
                "add it; 0 makes replies free",
            )
            document.report(Code.MISSING_KEY, path, message, fix, at_key=True)
        elif not generates and price.get("output_per_million"):
            message = "`output_per_million` has no effect, because this backend generates no tokens"
            document.report(Code.UNUSED_SETTING, (*path, "output_per_million"), message, "remove it", at_key=True)
        if (cached := price.get("cached_input_per_million", 0)) > (most := price.get("input_per_million", cached)):
            message = f"a cached token at {cached} would cost more than an uncached one at {most}"
            document.report(Code.CONTRADICTION, (*path, "cached_input_per_million"), message, f"write {most} or less")


def _check_spend_limits(document: Document) -> None:
    data = document.data
    if document.has_fault(("backends",)):
        return
    priced = {name for name, spec in data.get("backends", {}).items() if any(spec.get("price", {}).values())}
    for section, name in _owners_of_terms(data):
        if "cost_per_month" not in data[section][name].get("quotas", {}):
            continue
        path = section, name, "quotas", "cost_per_month"
        if not priced:
            message = "no backend has a price, so nothing would ever count against `cost_per_month`"
            fix = "give a backend `price: {input_per_million: ..., output_per_million: ...}`"
            document.report(Code.MISSING_KEY, path, message, fix, at_key=True)
        elif priced.isdisjoint(terms_of(data, section, name).backends or priced):
            message = f"`cost_per_month` has no effect, because no backend that {quote(name)} may use has a price"
            document.report(Code.UNUSED_SETTING, path, message, "give one a `price`, or remove it", at_key=True)


def _check_engines(document: Document) -> None:
    for name, spec in document.data.get("backends", {}).items():
        path, engine = ("backends", name, "engine"), spec.get("engine", {})
        _check_device(document, path, engine)
        _check_processes(document, path, engine)
        _check_tiers(document, (*path, "kv_cache"), engine)
        _check_host_room(document, name, engine.get("kv_cache", {}))


def _check_device(document: Document, path: KeyPath, engine: Data) -> None:
    device = engine.get("device", "auto")
    if device == "cpu" and engine.get("quantization") == "fp8":
        fix = "write `int8`, which takes the same memory"
        document.report(Code.INVALID_VALUE, (*path, "quantization"), "fp8 weights need a GPU, not `device: cpu`", fix)
    split_by = [key for key in ("tensor_parallel", "expert_parallel") if engine.get(key, 1) > 1]
    if device == "cpu" and engine.get("dtype") == "bfloat16" and split_by:
        message = f"with `{split_by[0]}`, a CPU computes in float32, not in bfloat16"
        document.report(Code.INVALID_VALUE, (*path, "dtype"), message, "write `auto`, or remove the key")
    if device.startswith("cuda") and engine.get("dtype") == "float32":
        message = "a GPU computes in bfloat16, not in float32"
        document.report(Code.INVALID_VALUE, (*path, "dtype"), message, "write `auto`, or remove the key")
    if device.startswith("cuda") and engine.get("kv_cache", {}).get("dtype") == "float32":
        message = "a GPU computes in 16 bits, so it keeps no float32 KV cache"
        document.report(Code.INVALID_VALUE, (*path, "kv_cache", "dtype"), message, "write `auto`, or remove the key")


def _check_processes(document: Document, path: KeyPath, engine: Data) -> None:
    sizes = {key: engine[key] for key in (*PARALLEL_KEYS, "replicas") if engine.get(key, 1) > 1}
    if (processes := prod(sizes.values())) > MAX_PROCESSES >= max(sizes.values()):
        product = " times ".join(f"`{key}: {size}`" for key, size in sizes.items())
        message = f"{product} is {processes} processes, and the limit is {MAX_PROCESSES}"
        fix = "lower one of them; to span hosts, use an `upstream`"
        document.report(Code.OUT_OF_RANGE, (*path, list(sizes)[-1]), message, fix)


def _check_tiers(document: Document, path: KeyPath, engine: Data) -> None:
    if "shared" not in (kv_cache := engine.get("kv_cache", {})):
        return
    if engine.get("weights") == "random":
        message = "random weights differ between devices, so their KV cannot be `shared`"
        document.report(Code.CONTRADICTION, (*path, "shared"), message, "remove one of them", at_key=True)
    if "host_tokens" not in kv_cache and not document.has_fault((*path, "host_tokens")):
        message = "`shared` needs `host_tokens`, because its blocks pass through host memory"
        fix = "add `host_tokens`, with room for at least twice the longest prompt"
        document.report(Code.MISSING_KEY, (*path, "shared"), message, fix, at_key=True)
    if kv_cache.get("prefix_sharing") == "none":
        message = "`shared` holds prefixes for reuse, and `prefix_sharing: none` reuses none"
        document.report(Code.CONTRADICTION, (*path, "shared"), message, "remove one of them", at_key=True)


def _check_host_room(document: Document, backend: str, kv_cache: Data) -> None:
    """Only half the host tier may wait to be sent, and a prompt can be computed before any of it has gone."""
    path = ("backends", backend, "engine", "kv_cache")
    is_shared = "url" in kv_cache.get("shared", {}) and kv_cache.get("prefix_sharing") != "none"
    if not is_shared or "host_tokens" not in kv_cache or document.has_fault(path):
        return
    prompts = {
        name: spec.get("max_prompt_tokens", 0)
        for name, spec in document.data.get("traffic_classes", {}).items()
        if backend in (spec.get("backend", backend), *spec.get("route_to", ()))
    }
    longest = max(prompts, key=prompts.__getitem__, default=None)
    if longest is not None and kv_cache["host_tokens"] < (needed := 2 * prompts[longest]):
        message = (
            f"class {quote(longest)} allows prompts of {prompts[longest]} tokens, but only half of `host_tokens` "
            "can wait to be sent to `shared`, and the rest is dropped"
        )
        fix = f"raise it to {needed}, twice the longest prompt"
        document.report(Code.HOST_TIER_TOO_SMALL, (*path, "host_tokens"), message, fix)


def _check_upstreams(document: Document) -> None:
    for name, spec in document.data.get("backends", {}).items():
        if "upstream" not in spec:
            continue
        path, upstream = ("backends", name, "upstream"), spec["upstream"]
        if "engine" in spec:
            message, fix = "a backend has an `engine` or an `upstream`, not both", "make them two backends"
            document.report(Code.CONTRADICTION, path, message, fix, at_key=True)
        for index, url in enumerate(upstream.get("urls", ())):
            _check_url(document, (*path, "urls", index), url, upstream.get("kind"))
        for index, field in enumerate(upstream.get("forward_fields", ())):
            if effect := GUARDED_FIELDS.get(field):
                message = f"`{field}` is never forwarded, because it would let a caller {effect}"
                document.report(Code.GUARDED_FIELD, (*path, "forward_fields", index), message, "remove it")
            elif len(names := field.replace(",", " ").split()) > 1:
                message, fix = f"`{field}` would be the name of one field", f"write a list: [{', '.join(names)}]"
                document.report(Code.INVALID_VALUE, (*path, "forward_fields", index), message, fix)
        if upstream.get("kind") == "llama.cpp" and upstream.get("adapters"):
            message = "`adapters` selects nothing, because llama.cpp does not choose an adapter by a request's `model`"
            fix = "give each adapter a server and a backend of its own"
            document.report(Code.UNUSED_SETTING, (*path, "adapters"), message, fix, at_key=True)


def _check_tasks(document: Document) -> None:
    if document.has_fault(("backends",)) or document.has_fault(("traffic_classes",)):
        return
    upstreams = {name: spec.get("upstream", {}) for name, spec in document.data.get("backends", {}).items()}
    tasks = {name: upstream.get("task", Task.GENERATE) for name, upstream in upstreams.items()}
    classes = document.data.get("traffic_classes", {})
    for name, task in tasks.items():
        if "caller_tokenizer" in upstreams[name] and task != Task.EMBED:
            path, message = ("backends", name, "upstream", "caller_tokenizer"), "`caller_tokenizer` needs `task: embed`"
            document.report(Code.UNUSED_SETTING, path, message, "remove it", at_key=True)
        reached = (name in (each.get("backend", name), *each.get("route_to", ())) for each in classes.values())
        if task != Task.GENERATE and not any(reached):
            message, fix = "every class runs on another backend", f"add a class with `backend: {name}`"
            document.report(Code.UNUSED_SETTING, ("backends", name, "upstream", "task"), message, fix)
    for name, spec in classes.items():
        for index, target in enumerate(spec.get("route_to", ())):
            if (own := spec.get("backend")) not in tasks or target not in tasks:
                continue
            if tasks[own] != tasks[target]:
                why = f"its task is `{tasks[target]}`, and that of {quote(own)} is `{tasks[own]}`"
            elif tasks[own] == Task.EMBED and upstreams[own]["model"] != upstreams[target]["model"]:
                why = f"its `model` is not that of {quote(own)}, so their vectors would not compare"
            else:
                continue
            message = f"nothing is routed to {quote(target)}: {why}"
            document.report(Code.UNUSED_SETTING, ("traffic_classes", name, "route_to", index), message, "remove it")


def _split_url(document: Document, path: KeyPath, url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        if parts.port == 0 or not (parts.hostname or "").encode("idna"):
            raise ValueError
    except ValueError:
        message, fix = "this URL's host or port cannot exist", "write it as in http://127.0.0.1:8001/v1"
        document.report(Code.INVALID_VALUE, path, message, fix)
        return None
    return parts


def _check_url(document: Document, path: KeyPath, url: str, kind: str | None) -> None:
    if (parts := _split_url(document, path, url)) is None:
        return
    route = parts.path.rstrip("/")
    if route.endswith("/completions") or (kind not in (None, "openai") and not route.endswith("/v1")):
        message, fix = "this is not a server's base URL", "end it with /v1, as for an OpenAI client"
        document.report(Code.INVALID_VALUE, path, message, fix)


def _adapters_of(backend: str, spec: Data) -> Iterator[tuple[str, KeyPath]]:
    """Each one's name, and where it is written."""
    for name in spec.get("engine", {}).get("adapters", ()):
        yield name, ("backends", backend, "engine", "adapters", name)
    for index, name in enumerate(spec.get("upstream", {}).get("adapters", ())):
        yield name, ("backends", backend, "upstream", "adapters", index)


def _check_adapters(document: Document) -> None:
    if document.has_fault(("backends",)):
        return
    homes: dict[str, list[str]] = {}
    for backend, spec in document.data.get("backends", {}).items():
        for name, _ in _adapters_of(backend, spec):
            homes.setdefault(name, []).append(backend)
    for section, owner in _owners_of_terms(document.data):
        _check_allowed(document, section, owner, homes)


def _check_allowed(document: Document, section: str, owner: str, homes: Mapping[str, list[str]]) -> None:
    for index, name in enumerate(document.data[section][owner].get("adapters", ())):
        path = section, owner, "adapters", index
        if name not in homes:
            fix = suggest(name, homes) if homes else "define it under a backend's `engine.adapters`"
            document.report(Code.UNKNOWN_NAME, path, f"no adapter is named {quote(name)}", fix)
        elif (allowed := terms_of(document.data, section, owner).backends) and not set(allowed) & set(homes[name]):
            message = f"adapter {quote(name)} is on no backend that {quote(owner)} may use"
            document.report(Code.UNUSED_SETTING, path, message, f"allow backend {quote(homes[name][0])}, or remove it")
