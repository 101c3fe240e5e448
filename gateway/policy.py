"""A contract made ready to serve: its secrets resolved and its rules compiled. A reload swaps it whole."""

import os
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from kvgate.gateway.errors import StartError
from kvgate.policies.contract.model import Contract, KeySource
from kvgate.policies.identity import Identity
from kvgate.policies.rules import Rules

MAX_KEY_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Policy:
    contract: Contract
    identity: Identity
    rules: Rules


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
        changed = replace(first, engine=replace(first.engine, model=model))
        contract = replace(contract, backends={**contract.backends, first.name: changed})
    return Policy(contract, Identity(contract, _key_owners(contract)), Rules(contract))


def needing_restart(old: Contract, new: Contract) -> list[str]:
    """The contract paths that differ and that a running gateway cannot change."""
    changed = {"service": old.service != new.service, "state.dir": old.state_dir != new.state_dir}
    for name in {**old.backends, **new.backends}:
        if name in old.backends and name in new.backends:
            changed[f"backends.{name}.engine"] = old.backends[name].engine != new.backends[name].engine
        else:
            changed[f"backends.{name}"] = True
    return [path for path, differs in changed.items() if differs]


def _key_owners(contract: Contract) -> dict[str, str]:
    """Only digests outlive this call, so there is no key to print by mistake."""
    owners: dict[str, str] = {}
    problems = []
    for tenant in contract.tenants.values() if contract.identity == "keys" else ():
        for index, source in enumerate(tenant.api_keys):
            try:
                owner = owners.setdefault(_digest(source), tenant.name)
                if owner != tenant.name:
                    raise StartError(f"tenant {owner} has the same key")
            except StartError as error:
                problems.append(f"tenants.{tenant.name}.api_keys[{index}]: {error}")
    if problems:
        raise StartError("\n".join(problems))
    return owners


def _digest(source: KeySource) -> str:
    if source.kind == "sha256":
        return source.value.lower()
    if source.kind == "env":
        return key_digest(env_key(source.value), f"the environment variable {source.value}")
    try:
        with Path(source.value).open("rb") as file:
            key = file.read(MAX_KEY_BYTES + 1)
    except OSError as error:
        raise StartError(f"cannot read the file {source.value}: {error.strerror}") from None
    return key_digest(key.removeprefix(b"\xef\xbb\xbf"), f"the file {source.value}")


def env_key(name: str) -> bytes:
    if name not in os.environ:
        raise StartError(f"the environment variable {name} is not set")
    return os.fsencode(os.environ[name])


def key_digest(key: bytes, origin: str) -> str:
    """Space around a key is dropped, as it is from an HTTP header. Raises StartError if no client could send it."""
    if len(key) > MAX_KEY_BYTES:
        raise StartError(f"{origin} holds more than {MAX_KEY_BYTES} bytes; it should hold one key")
    key = key.strip()
    if not key:
        raise StartError(f"{origin} is empty")
    if not (key.isascii() and key.decode().isprintable()):
        raise StartError(f"{origin} should hold one key, on one line, in printable ASCII")
    return sha256(key).hexdigest()
