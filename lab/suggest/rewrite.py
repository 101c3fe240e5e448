"""A contract's new data written over its old text, so that what did not change keeps its spelling and its comments."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from pathlib import Path
from typing import Any

import yaml

from kvgate.policies.contract.diagnostics import ContractError, printable
from kvgate.policies.contract.document import Document
from kvgate.policies.contract.load import load_document
from kvgate.policies.contract.schema import contract_schema
from kvgate.policies.contract.source import SourceFile
from kvgate.policies.contract.tree import YamlNode, read_tree

_HEADER = "# Suggested by `kvgate suggest`"
_PATHS = re.compile(r"state\.dir|(backends|tenants|state)\..*\.file")
_FOLDERS_OR_HUB_IDS = re.compile(r"backends\..+\.(engine\.(model|adapters\..+)|draft_model|(caller_)?tokenizer)")


@dataclass(frozen=True, slots=True)
class Commented:
    """A value of the new data, and the one-line comment that says where it came from."""

    value: Any
    comment: str


def plain(data: Any) -> Any:
    """Without its comments."""
    if isinstance(data, Commented):
        return plain(data.value)
    return {key: plain(value) for key, value in data.items()} if isinstance(data, dict) else data


def read_data(text: str | bytes) -> dict[str, Any]:
    """Raises ContractError."""

    def data_of(document: Document) -> dict[str, Any]:
        return document.data

    return load_document(text, "<contract>", contract_schema(), "contract", data_of)


def with_absolute_paths(data: Any, folder: Path, key: str = "") -> Any:
    """The data of a contract in this folder, for a file in another. A reload finds the very same paths in it."""
    if isinstance(data, dict):
        return {name: with_absolute_paths(each, folder, f"{key}.{name}".lstrip(".")) for name, each in data.items()}
    if isinstance(data, list):
        return [with_absolute_paths(each, folder, key) for each in data]
    if not isinstance(data, str) or data.startswith(("/", "~")):
        return data
    is_path = _PATHS.fullmatch(key) or (_FOLDERS_OR_HUB_IDS.fullmatch(key) and data.startswith("."))
    return str(folder.absolute() / data) if is_path else data


def rewrite(content: bytes, new: Mapping[str, Any], source_note: str) -> str:
    """The file's comments are lost only if it is in flow style, or has an alias of something that changed."""
    source, header = SourceFile(""), printable(f"{_HEADER} {source_note}")
    text = source.decode(content)
    lines, root = text.rstrip().split("\n"), read_tree(text, source)
    if _is_block(root, lines):
        body = [line for line in _merged(lines, 0, len(lines), root, read_data(content), new) if _HEADER not in line]
        try:
            if _in_order(read_data(merged := "\n".join([header, *body, ""]))) == _in_order(plain(new)):
                return merged
        except ContractError:
            pass
    return "\n".join([header, *(line for key, value in new.items() for line in _entry(key, value, 0)), ""])


def _in_order(data: Any) -> Any:
    """The order of classes and of backends has a meaning."""
    return [(key, _in_order(value)) for key, value in data.items()] if isinstance(data, dict) else data


def _is_block(node: YamlNode, lines: list[str]) -> bool:
    """Whether each of a mapping's keys opens a line of its own, below the last."""
    spans = [span for span, _ in (node.entries or {}).values()]
    opens = all(not lines[span.line - 1][: span.column - 1].strip() for span in spans)
    is_flow = lines[node.span.line - 1][node.span.column - 1 :].startswith("{")
    return bool(spans) and opens and not is_flow and spans == sorted(spans) and len({s.column for s in spans}) == 1


def _merged(
    lines: list[str], start: int, end: int, node: YamlNode, old: Mapping[str, Any], new: Mapping[str, Any]
) -> Iterator[str]:
    """The mapping that is written in `lines[start:end]`. An entry owns the comments and blank lines above it."""
    entries = node.entries or {}
    at = {key: span.line - 1 for key, (span, _) in entries.items()}
    indent = next(iter(entries.values()))[0].column - 1
    tops = {key: _top(lines, line, start, indent) for key, line in at.items()}
    ends = dict(zip(tops, [*list(tops.values())[1:], end], strict=True))
    yield from lines[start : min(tops.values())]
    for key, value in new.items():
        if key not in entries or key not in old:
            yield from _entry(key, value, indent)
            continue
        child, line = entries[key][1], at[key]
        if isinstance(value, Commented):  # what the old comments said of it is no longer so
            yield from _entry(key, value, indent)
        elif value == old[key]:
            yield from lines[tops[key] : ends[key]]
        elif isinstance(value, dict) and child.span.line > line + 1 and _is_block(child, lines):
            yield from lines[tops[key] : line + 1]
            yield from _merged(lines, line + 1, ends[key], child, old[key], value)
        else:
            yield from lines[tops[key] : line]
            yield from _entry(key, value, indent, is_spaced=False)


def _top(lines: list[str], line: int, start: int, indent: int) -> int:
    """The file's first comments are about all of it, and belong to no key."""
    top = line
    while top > start and (not lines[top - 1].strip() or lines[top - 1][: indent + 1].strip().startswith("#")):
        top -= 1
    return top or line


def _entry(key: str, value: Any, indent: int, *, is_spaced: bool = True) -> Iterator[str]:
    comment = f"  # {printable(value.comment)}" if isinstance(value, Commented) else ""
    value = value.value if isinstance(value, Commented) else value
    opening = f"{' ' * indent}{_inline(key)}:"
    if is_spaced and not indent and (comment or isinstance(value, dict)):
        yield ""
    if isinstance(value, dict) and value:
        yield opening + comment
        for name, each in value.items():
            yield from _entry(name, each, indent + 2)
    else:
        yield f"{opening} {_inline(value)}{'%' * key.endswith('_percent')}{comment}"


def _inline(value: Any) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if type(value) is int:
        return f"{value:_}" if value >= 100_000 else str(value)
    return yaml.safe_dump([value], default_flow_style=True, width=inf, allow_unicode=True, sort_keys=False)[1:-2]
