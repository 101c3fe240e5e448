"""A contract made ready to serve: its secrets resolved and its rules compiled. A reload swaps it whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256

from kvgate.gateway.errors import StartError
from kvgate.gateway.secret import Secret, read_secret
from kvgate.policies.contract.model import BackendSpec, Contract, KeySource
from kvgate.policies.identity import Identity
from kvgate.policies.rules import Rules


@dataclass(frozen=True, slots=True)
class Policy:
    contract: Contract
    identity: Identity
    rules: Rules
    upstream_keys: Mapping[str, Secret]  # by backend


def compile_policy(contract: Contract, *, model: str | None, public_bind: bool) -> Policy:
    """`model` replaces the first backend's. Raises StartError."""
    if public_bind and contract.identity == "header" and not contract.identity_is_stated:
        raise StartError(
            "the contract has no API keys, so anyone who can reach this address could use it as any tenant. "
            "Give tenants `api_keys`, or write `identity: header` if a proxy in front authenticates callers, "
            "or bind to 127.0.0.1"
        )
    if model is not None:
        first = next(iter(contract.backends.values()))
        contract = replace(contract, backends={**contract.backends, first.name: first.with_model(model)})
    return Policy(contract, Identity(contract, _key_owners(contract)), Rules(contract), _upstream_keys(contract))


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


def _key_owners(contract: Contract) -> dict[str, str]:
    """Only digests outlive this call, so there is no key to print by mistake."""
    owners: dict[str, str] = {}
    problems = []
    for tenant in contract.tenants.values() if contract.identity == "keys" else ():
        for index, source in enumerate(tenant.api_keys):
            try:
                owner = owners.setdefault(key_digest(source), tenant.name)
                if owner != tenant.name:
                    raise StartError(f"tenant {owner} has the same key")
            except StartError as error:
                problems.append(f"tenants.{tenant.name}.api_keys[{index}]: {error}")
    if problems:
        raise StartError("\n".join(problems))
    return owners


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
