"""From contract text to decisions, with no I/O but reading the contract."""

from typing import TYPE_CHECKING

from kvgate.policies.contract.diagnostics import ContractError, Diagnostic
from kvgate.policies.contract.model import Contract

__all__ = ["Contract", "ContractError", "Diagnostic", "load_contract"]

if TYPE_CHECKING:
    from kvgate.policies.contract.load import load_contract
else:

    def __getattr__(name):
        # The loader brings in PyYAML and jsonschema, which the rest of the package does without.
        if name == "load_contract":
            from kvgate.policies.contract.load import load_contract

            return load_contract
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
