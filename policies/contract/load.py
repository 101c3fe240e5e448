"""From a file to a `Contract`: decode, parse, read by the schema, check, build."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvgate.policies.contract.build import build_contract
from kvgate.policies.contract.checks.constraints import check_constraints
from kvgate.policies.contract.checks.whole import check_meaning
from kvgate.policies.contract.diagnostics import ContractError, Diagnostic, Finding
from kvgate.policies.contract.document import Document
from kvgate.policies.contract.model import Contract
from kvgate.policies.contract.source import MAX_FILE_BYTES, Source, UnreadableError
from kvgate.policies.contract.tree import read_tree

Review = Callable[[Contract], Iterable[Finding]]


@dataclass(frozen=True, slots=True)
class Checked:
    contract: Contract | None  # None if any diagnostic but a review's is an error
    diagnostics: tuple[Diagnostic, ...]

    def unwrap(self) -> Contract:
        if self.contract is None:
            raise ContractError(self.diagnostics)
        return self.contract


def load_contract(path: str | os.PathLike[str]) -> Contract:
    """Reads and checks a contract file, without resolving its secrets.

    Raises ContractError with every problem if any is an error, and OSError if the file cannot be read.
    """
    return check_file(path).unwrap()


def parse_contract(text: str | bytes, name: str = "<contract>") -> Contract:
    """As `load_contract`, with relative paths taken from the current folder."""
    return check_text(text, name).unwrap()


def check_file(path: str | os.PathLike[str], review: Review | None = None) -> Checked:
    """`review` looks at a valid contract, and what it finds is reported on the lines that it names."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    # Links are not followed: a Kubernetes volume swaps their target on every update.
    return check_text(content, os.fspath(path), Path(path).absolute(), review)


def check_text(
    text: str | bytes, name: str = "<contract>", path: Path | None = None, review: Review | None = None
) -> Checked:
    source = Source(name)
    contract = None
    with suppress(UnreadableError):
        document = Document(read_tree(source.decode(text), source), source)
        check_constraints(document)
        check_meaning(document)
        if not source.errors:
            contract = build_contract(document.data, path)
            for code, key, message, fix in review(contract) if review else ():
                document.report(code, key if document.has(key) else ("service",), message, fix, at_key=True)
    return Checked(contract, source.diagnostics())
