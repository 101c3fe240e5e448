"""The API keys that requests are sent with."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvgate.lab.load import BenchError
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import Contract

_MAX_KEY_BYTES = 4096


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
        keys[tenant or None] = checked_key(os.environ[variable], f"the environment variable {variable}")
    return keys


def contract_keys(contract: Contract, tenants: Iterable[str]) -> dict[str | None, str]:
    """For each tenant, the first of its keys that can be read here."""
    keys: dict[str | None, str] = {}
    for name in tenants:
        for source in contract.tenants[name].api_keys if name in contract.tenants else ():
            if source.kind == "env" and source.value in os.environ:
                keys[name] = checked_key(os.environ[source.value], f"the environment variable {source.value}")
                break
            if source.kind == "file" and os.access(source.value, os.R_OK):
                with Path(source.value).open(encoding="utf-8-sig", errors="replace") as file:
                    keys[name] = checked_key(file.read(_MAX_KEY_BYTES + 1), f"the file {source.value}")
                break
        else:
            raise BenchError(
                f"the server wants API keys, and the contract has none for tenant {quote(name)} that can be read here. "
                f"Put one in an environment variable, and add --key {name}=VARIABLE"
            )
    return keys


def checked_key(text: str, origin: str) -> str:
    if len(text) > _MAX_KEY_BYTES or not re.fullmatch(r"[ -~]+", text.strip()):
        raise BenchError(f"{origin} should hold one key, on one line, in printable ASCII")
    return text.strip()
