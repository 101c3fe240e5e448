"""The checks on adapters that a schema cannot make. Any key may be absent."""

from collections.abc import Iterator, Mapping

from kvgate.policies.contract.build import Data, terms_of
from kvgate.policies.contract.diagnostics import Code, quote, suggest
from kvgate.policies.contract.document import Document, KeyPath


def adapters_of(backend: str, spec: Data) -> Iterator[tuple[str, KeyPath]]:
    """Each one's name, and where it is written."""
    for name in spec.get("engine", {}).get("adapters", ()):
        yield name, ("backends", backend, "engine", "adapters", name)
    for index, name in enumerate(spec.get("upstream", {}).get("adapters", ())):
        yield name, ("backends", backend, "upstream", "adapters", index)


def check_adapters(document: Document) -> None:
    if document.has_fault(("backends",)):
        return
    homes: dict[str, list[str]] = {}
    for backend, spec in document.data.get("backends", {}).items():
        for name, _ in adapters_of(backend, spec):
            homes.setdefault(name, []).append(backend)
    for section in ("plans", "tenants"):
        for owner in document.data.get(section, {}):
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
