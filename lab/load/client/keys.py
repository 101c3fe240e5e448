"""The API keys that requests are sent with."""

import os
from collections.abc import Iterable, Sequence

from kvgate.gateway.config.secret import read_secret
from kvgate.gateway.errors import StartError
from kvgate.lab.load import BenchError
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import Contract, KeySource


def stated_keys(options: Sequence[str]) -> dict[str | None, str]:
    """From `--key [TENANT=]VARIABLE`. No message repeats the option, in case it is the key itself."""
    keys: dict[str | None, str] = {}
    for option in options:
        tenant, _, variable = option.rpartition("=")
        if (tenant or None) in keys:
            raise BenchError("--key is given twice for one tenant")
        if variable not in os.environ:
            raise BenchError(
                "--key takes the name of an environment variable that holds the key, and that one is not set"
            )
        keys[tenant or None] = read_key(KeySource("env", variable))
    return keys


def contract_keys(contract: Contract, tenants: Iterable[str]) -> dict[str | None, str]:
    """For each tenant, the first of its keys that can be read here."""
    keys: dict[str | None, str] = {}
    for name in tenants:
        sources = contract.tenants[name].api_keys if name in contract.tenants else ()
        if (source := next(filter(_is_here, sources), None)) is None:
            raise BenchError(
                f"the server wants API keys, and the contract has none for tenant {quote(name)} that can be read here. "
                f"Put one in an environment variable, and add --key {name}=VARIABLE"
            )
        keys[name] = read_key(source)
    return keys


def read_key(source: KeySource) -> str:
    try:
        return read_secret(source).reveal()
    except StartError as error:
        raise BenchError(str(error)) from None


def _is_here(source: KeySource) -> bool:
    return (
        source.value in os.environ
        if source.kind == "env"
        else source.kind == "file" and os.access(source.value, os.R_OK)
    )
