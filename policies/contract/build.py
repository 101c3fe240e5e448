"""The construction of a `Contract` from validated data."""

import hashlib
import json
import os.path
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from kvgate.policies.contract.model import (
    DEFAULT_IMAGE_TOKENS,
    DEFAULT_MODEL,
    REQUEST_FIELDS,
    BackendSpec,
    Contract,
    EngineSpec,
    Expected,
    Guards,
    JwtSpec,
    KeySource,
    Mode,
    Observability,
    Price,
    Priority,
    PromptStrategy,
    QueuePolicy,
    Quotas,
    Task,
    Tenant,
    Terms,
    TrafficClass,
    UpstreamKind,
    UpstreamSpec,
)

Data = Mapping[str, Any]

DEFAULT_BACKENDS: Data = {"default": {}}
PARALLEL_KEYS = ("tensor_parallel", "pipeline_parallel", "expert_parallel")
_ENGINE_COUNTS = (*PARALLEL_KEYS, "replicas", "max_resident_adapters", "max_adapter_rank")


def build_contract(data: Data, path: Path | None) -> Contract:
    # The digest covers paths as written, so that copies of one file agree wherever they lie.
    as_written = _contract(data, folder=None)
    digest = hashlib.sha256(json.dumps(as_written, default=_meaning).encode()).hexdigest()
    return replace(_contract(data, path.parent if path else Path()), digest=digest, path=path)


def identity_of(data: Data) -> Literal["keys", "jwt", "header"]:
    has_keys = any("api_keys" in tenant for tenant in data.get("tenants", {}).values())
    identity = data.get("identity", "jwt" if "jwt" in data else "keys" if has_keys else "header")
    return "keys" if identity == "keys" else "jwt" if identity == "jwt" else "header"


def place_of(key: Data) -> tuple[Any, str]:
    """The kind of a key's source, and its value."""
    return next(entry for entry in key.items() if entry[0] not in ("name", "expires"))


def expiry_of(written: str) -> datetime:
    """A date alone lasts to its end. Raises ValueError and OverflowError."""
    moment = datetime.fromisoformat(written)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC) + timedelta(days=1)


def terms_of(data: Data, section: str, name: str) -> Terms:
    """The terms of one plan or tenant, a tenant's laid over its plan's key by key."""
    own = data[section][name]
    plan = own.get("plan")
    settings: dict[str, Any] = {}
    quotas: dict[str, Any] = {}
    rules = {}
    for origin, layer in ((f"plans.{plan}", data.get("plans", {}).get(plan, {})), (f"{section}.{name}", own)):
        for key, convert in (("weight", float), ("classes", tuple), ("backends", tuple), ("adapters", tuple)):
            if key in layer:
                settings[key], rules[key] = convert(layer[key]), f"{origin}.{key}"
        for key, limit in layer.get("quotas", {}).items():
            quotas[key], rules[f"quotas.{key}"] = limit, f"{origin}.quotas.{key}"
    return Terms(**settings, quotas=Quotas(**quotas), rules=rules, plan=name if section == "plans" else plan)


def _contract(data: Data, folder: Path | None) -> Contract:
    guards = dict(data.get("guards", {}))
    guards["cancel_releases_kv_blocks"] = "cancel_releases_kv_blocks" in guards
    observability = dict(data.get("observability", {}))
    emitted = observability.get("emit_per_request", REQUEST_FIELDS)
    observability["emit_per_request"] = tuple(name for name in REQUEST_FIELDS if name in emitted)
    state = data.get("state", {})
    state_dir, mode = state.get("dir"), data.get("mode", "enforce")
    return Contract(
        service=data["service"],
        traffic_classes={name: _traffic_class(name, spec, mode) for name, spec in data["traffic_classes"].items()},
        backends={name: _backend(name, spec, folder) for name, spec in data.get("backends", DEFAULT_BACKENDS).items()},
        model_class=data.get("model_class"),
        identity=identity_of(data),
        identity_is_stated="identity" in data,
        plans={name: terms_of(data, "plans", name) for name in data.get("plans", {})},
        tenants={name: _tenant(data, name, folder) for name in data.get("tenants", {})},
        state_dir=None if state_dir is None else Path(_locate(state_dir, folder)),
        redis_url=_redis_url(state.get("redis", {}), folder),
        on_outage=state.get("on_outage", "local"),
        guards=Guards(**guards),
        observability=Observability(**observability),
        allowed_hosts=tuple(host.lower() for host in data.get("allowed_hosts", ())),
        cors_origins=tuple(origin.lower() for origin in data.get("cors", {}).get("origins", ())),
        jwt=JwtSpec(**data["jwt"]) if identity_of(data) == "jwt" else None,
    )


def _backend(name: str, spec: Data, folder: Path | None) -> BackendSpec:
    model_names, price = tuple(spec.get("model_names", ())), _price(spec["price"]) if "price" in spec else None
    if "upstream" in spec:
        adapters = {adapter: adapter for adapter in spec["upstream"].get("adapters", ())}
        return BackendSpec(name, EngineSpec(), model_names, _upstream(spec["upstream"], folder), adapters, price)
    engine = spec.get("engine", {})
    kv_cache = engine.get("kv_cache", {})
    shared = kv_cache.get("shared", {})
    speculation = engine.get("speculation", {})
    return BackendSpec(
        name,
        EngineSpec(
            _model(engine.get("model", DEFAULT_MODEL), folder),
            engine.get("device", "auto"),
            kv_cache.get("tokens"),
            kv_cache.get("prefix_sharing", "tenant"),
            weights=engine.get("weights", "checkpoint"),
            dtype=engine.get("dtype", "auto"),
            quantization=engine.get("quantization", "none"),
            kv_dtype=kv_cache.get("dtype", "auto"),
            ngram_speculation=speculation.get("ngram"),
            draft_model=_model(speculation["draft_model"], folder) if "draft_model" in speculation else None,
            host_tokens=kv_cache.get("host_tokens"),
            shared_url=_redis_url(shared, folder),
            shared_lifetime_minutes=shared.get("lifetime_minutes", 60),
            **{key: engine[key] for key in _ENGINE_COUNTS if key in engine},
        ),
        model_names,
        adapters={adapter: _model(place, folder) for adapter, place in engine.get("adapters", {}).items()},
        price=price,
    )


def _price(spec: Data) -> Price:
    of_input = spec["input_per_million"]
    return Price(of_input, spec.get("cached_input_per_million", of_input), spec.get("output_per_million", Decimal(0)))


def _model(name: str, folder: Path | None) -> str:
    return _locate(name, folder) if name.startswith((".", "~")) else name  # no Hugging Face id does


def _upstream(spec: Data, folder: Path | None) -> UpstreamSpec:
    kv_cache, tokenizer = spec.get("kv_cache", {}), spec.get("tokenizer")
    return UpstreamSpec(
        UpstreamKind(spec["kind"]),
        tuple(spec["urls"]),
        spec["model"],
        api_key=_key_source(spec["api_key"], folder) if "api_key" in spec else None,
        tokenizer=tokenizer and _model(tokenizer, folder),
        image_tokens=spec.get("image_tokens", DEFAULT_IMAGE_TOKENS),
        forward_fields=tuple(spec.get("forward_fields", ())),
        caller_tokenizer=_model(spec["caller_tokenizer"], folder) if "caller_tokenizer" in spec else None,
        task=Task(spec.get("task", "generate")),
        max_concurrent_requests=spec.get("max_concurrent_requests"),
        kv_tokens=kv_cache.get("tokens"),
        prefix_sharing=kv_cache.get("prefix_sharing", "tenant"),
    )


def _key_source(written: Data, folder: Path | None) -> KeySource:
    kind, value = place_of(written)
    expires = expiry_of(written["expires"]) if "expires" in written else None
    return KeySource(kind, _locate(value, folder) if kind == "file" else value, written.get("name"), expires)


def _redis_url(spec: Data, folder: Path | None) -> KeySource | str | None:
    url = spec.get("url")
    return _key_source(url, folder) if isinstance(url, dict) else url


def _traffic_class(name: str, spec: Data, mode: str) -> TrafficClass:
    reduce = spec.get("reduce", {})
    return TrafficClass(
        name,
        spec["max_prompt_tokens"],
        spec["max_output_tokens"],
        priority=Priority[spec.get("priority", "normal").upper()],
        p95_ttft_ms=spec.get("p95_ttft_ms"),
        p95_tpot_ms=spec.get("p95_tpot_ms"),
        min_output_tokens=reduce.get("output", {}).get("min_tokens"),
        prompt_strategy=PromptStrategy(reduce["prompt"]) if "prompt" in reduce else None,
        backend=spec.get("backend"),
        queue_policy=QueuePolicy(spec.get("queue_policy", "delay")),
        route_to=tuple(spec.get("route_to", ())),
        max_queue_ms=spec.get("max_queue_ms"),
        max_kv_percent=spec.get("max_kv_percent"),
        expected=Expected(**spec["expected"]) if "expected" in spec else None,
        require_structured_output=spec.get("require_structured_output", False),
        mode=Mode(spec.get("mode", mode)),
    )


def _tenant(data: Data, name: str, folder: Path | None) -> Tenant:
    keys = tuple(_key_source(key, folder) for key in data["tenants"][name].get("api_keys", ()))
    return Tenant(name, terms_of(data, "tenants", name), keys)


def _locate(written: str, folder: Path | None) -> str:
    if folder is None:
        return written
    # Path.expanduser raises for a user that exists only on the serving host.
    return str(folder.absolute() / os.path.expanduser(written))  # noqa: PTH111


def _meaning(value: Any) -> Any:
    """Leaves out defaults, so that a release which adds a key changes no digest."""
    if isinstance(value, Path):
        return value.as_posix()
    if isinstance(value, Decimal | datetime):
        return str(value)
    settings = ((spec, getattr(value, spec.name)) for spec in fields(value) if spec.compare)
    return {spec.name: setting for spec, setting in settings if setting != spec.metadata.get("default", spec.default)}
