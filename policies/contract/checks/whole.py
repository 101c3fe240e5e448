"""The checks that span several keys, which a schema cannot make.

They run even when the document has errors, so any key may be absent; those present have the right type.
"""

from collections.abc import Collection, Iterator
from functools import cache, partial

from kvgate.policies.contract.build import DEFAULT_BACKENDS, Data, identity_of, terms_of
from kvgate.policies.contract.checks.adapters import adapters_of, check_adapters
from kvgate.policies.contract.checks.engine import check_engines
from kvgate.policies.contract.checks.upstream import check_upstreams
from kvgate.policies.contract.diagnostics import Code, quote, suggest
from kvgate.policies.contract.document import Document, KeyPath
from kvgate.policies.contract.model import BATCH_LANE, DEFAULT_MODEL, OTHER_TENANTS, QueuePolicy

_NOUNS = {"backends": "backend", "traffic_classes": "traffic class", "plans": "plan"}


def check_meaning(document: Document) -> None:
    data = document.data
    _check_references(document)
    _check_model_names(document)
    check_engines(document)
    check_upstreams(document)
    check_adapters(document)
    for name, spec in data.get("traffic_classes", {}).items():
        _check_queueing(document, ("traffic_classes", name), spec)
        _check_reduction(document, ("traffic_classes", name), spec)
        _check_expected(document, ("traffic_classes", name), spec)
    _check_identity(document)
    _check_shared_keys(document)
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
        owners.setdefault(
            spec.get("upstream", spec.get("engine", {})).get("model", DEFAULT_MODEL), f"backend {quote(name)}"
        )
    for name, spec in backends.items():
        claim(name, f"backend {quote(name)}", ("backends", name), at_key=True)
        for index, alias in enumerate(spec.get("model_names", ())):
            claim(alias, f"backend {quote(name)}", ("backends", name, "model_names", index))
    if "model_class" in data:
        claim(data["model_class"], f"backend {quote(next(iter(backends or DEFAULT_BACKENDS)))}", ("model_class",))
    for name in data.get("traffic_classes", {}):
        claim(name, f"class {quote(name)}", ("traffic_classes", name), at_key=True)
    for name, spec in backends.items():  # several backends may have one adapter, as they may run one model
        for adapter, path in adapters_of(name, spec):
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


def _check_reduction(document: Document, path: KeyPath, spec: Data) -> None:
    least, most = spec.get("reduce", {}).get("output", {}).get("min_tokens"), spec.get("max_output_tokens")
    if least and most and least > most > 0:
        message = f"`min_tokens` is {least}, above this class's `max_output_tokens` of {most}"
        document.report(Code.CONTRADICTION, (*path, "reduce", "output", "min_tokens"), message, f"write {most} or less")


def _check_expected(document: Document, path: KeyPath, spec: Data) -> None:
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
    if identity_of(document.data) == "header":
        for name in tenants:
            if "api_keys" in tenants[name]:
                message = "`identity: header` checks no API key, so any caller can act as this tenant"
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


def _check_shared_keys(document: Document) -> None:
    holders: dict[tuple[str, str], str] = {}
    for name, spec in document.data.get("tenants", {}).items():
        for index, key in enumerate(spec.get("api_keys", ())):
            holder = holders.setdefault(next(iter(key.items())), name)
            if holder != name:
                line = document.line(("tenants", holder))
                message = f"{quote(name)} has the same API key as {quote(holder)} on line {line}"
                fix = "give each tenant its own key"
                document.report(Code.SHARED_KEY, ("tenants", name, "api_keys", index), message, fix)


def _check_terms(document: Document) -> None:
    data = document.data
    widest_of = cache(partial(_widest_request, data.get("traffic_classes", {})))  # most tenants share their terms
    for path in [(section, name) for section in ("plans", "tenants") for name in data.get(section, {})]:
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
