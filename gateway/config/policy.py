"""A contract made ready to serve: secrets resolved, rules compiled and adapters checked. A reload swaps it whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256

from kvgate.engine.checkpoint import ModelError, find_config
from kvgate.engine.scheduling.job import Adapter
from kvgate.gateway.config.secret import Secret, read_secret
from kvgate.gateway.errors import StartError
from kvgate.policies.contract.model import BackendSpec, Contract, KeySource
from kvgate.policies.identity import Identity
from kvgate.policies.rules.classify import Rules


@dataclass(frozen=True, slots=True)
class Policy:
    """An immutable snapshot of the configuration. A request keeps the one under which it arrived."""

    contract: Contract
    identity: Identity
    rules: Rules
    upstream_keys: Mapping[str, Secret]  # by backend
    adapters: Mapping[tuple[str, str], Adapter]  # by backend and name; an upstream keeps its own


def compile_policy(contract: Contract, *, model: str | None, public_bind: bool) -> Policy:
    """`model` replaces the first backend's. It reads every adapter, so keep it off the loop. Raises StartError."""
    if public_bind and contract.identity == "header" and not contract.identity_is_stated:
        raise StartError(
            "the contract has no API keys, so anyone who can reach this address could use it as any tenant. "
            "Give tenants `api_keys`, or add `jwt`, or write `identity: header` if a proxy in front authenticates "
            "callers, or bind to 127.0.0.1"
        )
    if model is not None:
        first = next(iter(contract.backends.values()))
        contract = replace(contract, backends={**contract.backends, first.name: first.with_model(model)})
    identity = Identity(contract, *_tenant_keys(contract))
    return Policy(contract, identity, Rules(contract), _upstream_keys(contract), _adapters(contract))


def needing_restart(old: Contract, new: Contract) -> list[str]:
    """The contract paths that differ and that a running gateway cannot change."""
    changed = {"service": old.service != new.service, "state.dir": old.state_dir != new.state_dir}
    changed["state.redis"] = old.redis_url != new.redis_url
    for name in {**old.backends, **new.backends}:
        if name in old.backends and name in new.backends:
            changed[new.backends[name].path] = _fixed_part(old.backends[name]) != _fixed_part(new.backends[name])
        else:
            changed[f"backends.{name}"] = True
    return [path for path, differs in changed.items() if differs]


def _fixed_part(spec: BackendSpec) -> object:
    return replace(spec.upstream, urls=(), api_key=None) if spec.upstream else spec.engine


def _tenant_keys(contract: Contract) -> tuple[dict[str, str], dict[str, KeySource]]:
    """Each key's owner and source. Only digests outlive this call, so there is no key to print by mistake."""
    owners: dict[str, str] = {}
    sources: dict[str, KeySource] = {}
    problems = []
    for tenant in contract.tenants.values() if contract.identity == "keys" else ():
        for index, source in enumerate(tenant.api_keys):
            try:
                owner = owners.setdefault(digest := key_digest(source), tenant.name)
                if owner != tenant.name:
                    raise StartError(f"tenant {owner} has the same key")
                earlier = sources.setdefault(digest, source)
                if (earlier.name, earlier.expires) != (source.name, source.expires):
                    raise StartError("the same key is listed earlier, with another `name` or `expires`")
            except StartError as error:
                problems.append(f"tenants.{tenant.name}.api_keys[{index}]: {error}")
    if problems:
        raise StartError("\n".join(problems))
    return owners, sources


def key_digest(source: KeySource) -> str:
    """Raises StartError."""
    if source.kind == "sha256":
        return source.value.lower()
    return sha256(read_secret(source).reveal().encode()).hexdigest()


def _upstream_keys(contract: Contract) -> dict[str, Secret]:
    keys = {}
    for name, spec in contract.backends.items():
        if spec.upstream and spec.upstream.api_key:
            try:
                keys[name] = read_secret(spec.upstream.api_key)
            except StartError as error:
                raise StartError(f"{spec.path}.api_key: {error}") from None
    return keys


def _adapters(contract: Contract) -> dict[tuple[str, str], Adapter]:
    specs = [spec for spec in contract.backends.values() if spec.adapters and not spec.upstream]
    if not specs:
        return {}
    try:  # a gateway that only fronts upstreams is installed without numpy
        from kvgate.engine.model.adapters import find_adapter
        from kvgate.engine.model.families import read_config
    except ModuleNotFoundError as error:
        raise StartError(f"adapters need {error.name}. Install it with: pip install 'kvgate[serve]'") from None

    adapters, problems = {}, []
    for spec in specs:
        try:
            config = read_config(find_config(spec.model), sizes_only=True)
        except ModelError as error:
            raise StartError(f"{spec.path}.model: {error}") from None
        for name, source in spec.adapters.items():
            try:
                adapters[spec.name, name] = find_adapter(source, config, spec.engine.max_adapter_rank)
            except ModelError as error:
                problems.append(f"{spec.path}.adapters.{name}: {error}")
    if problems:
        raise StartError("\n".join(problems))
    return adapters
