"""A mix's YAML file, read with the contract's own YAML reader, so the same spellings work in both."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from io import StringIO
from typing import NoReturn

from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival, TrafficError
from kvgate.lab.traffic.cells import MAX_NAME_CHARS, MAX_SEQUENCES, MAX_TOKENS
from kvgate.lab.traffic.lines import Line
from kvgate.lab.traffic.mix import MAX_VARIANTS, Bursts, Lengths, Mix, Stream
from kvgate.policies.contract.diagnostics import Code, quote, suggest
from kvgate.policies.contract.model import Priority
from kvgate.policies.contract.scalars import ScalarError, read_scalar
from kvgate.policies.contract.source import MAX_FILE_BYTES, Source, Span, UnreadableError
from kvgate.policies.contract.tree import Node, read_tree

VERSION = 1
SOURCE_KEYS = (
    *("per_second", "prompt_tokens", "output_tokens", "max_tokens", "class", "model", "priority", "deadline_ms"),
    *("tenants", "bursts", "cancel", "timeout_ms", "retries", "shared_prefix", "n", "prompts", "structured", "batch"),
)
_MAX_SECONDS = 31 * 86_400
_MAX_PER_SECOND = 100_000
_MAX_RETRIES = 10
_LEAST = 1e-6


def read_mix(lines: Iterable[Line], file: str) -> Mix:
    text, source = StringIO(), Source(file)
    for line in lines:
        text.write(line.text)
        if text.tell() > MAX_FILE_BYTES:
            raise TrafficError(f"{file}:{line.number}: a mix has at most {MAX_FILE_BYTES} characters")
    with suppress(UnreadableError):
        root = read_tree(source.decode(text.getvalue()), source)
        if not source.errors:
            return _mix(_Value(root, "the mix", root.span, source))
    raise TrafficError("; ".join(f"{file}:{d.line}:{d.column}: {d.message}; {d.help}" for d in source.diagnostics()))


class _Value:
    def __init__(self, node: Node, key: str, key_span: Span, source: Source) -> None:
        self.node, self.key, self._key_span, self._source = node, key, key_span, source

    def fail(self, message: str, fix: str) -> NoReturn:
        at = self._key_span if self.node.text is None else self.node.span
        self._source.stop(Code.INVALID_VALUE, at, message, fix)

    def entries(self) -> dict[str, "_Value"]:
        if not self.node.entries:
            self.fail(f"{quote(self.key)} takes a mapping", "write lines of `name: value`, without dashes")
        return {key: _Value(node, key, span, self._source) for key, (span, node) in self.node.entries.items()}

    def fields(self, known: Collection[str], required: Collection[str] = ()) -> dict[str, "_Value"]:
        entries = self.entries()
        for key in (key for key in entries if key not in known):
            self._source.stop(
                Code.UNKNOWN_KEY, entries[key]._key_span, f"unknown key {quote(key)}", suggest(key, known)
            )
        if missing := [f"`{key}`" for key in required if key not in entries]:
            self.fail(f"{quote(self.key)} needs {' and '.join(missing)}", "add what is missing")
        return entries

    def number(self, most: float, least: float = _LEAST, *, key: str | None = None) -> float:
        value = float(self._scalar("integer" if isinstance(least, int) else "number", key or self.key))
        if not least <= value <= most:
            self.fail(f"{quote(self.key)} is out of range", f"write a number from {least:g} to {most:,.0f}")
        return value

    def count(self, most: int = MAX_TOKENS, least: int = 1) -> int:
        return int(self.number(most, least))

    def seconds(self) -> float:
        return self.number(1000.0 * _MAX_SECONDS) / 1000

    def flag(self) -> bool:
        return bool(self._scalar("boolean", self.key))

    def name(self) -> str:
        if len(text := str(self._scalar("string", self.key))) > MAX_NAME_CHARS:
            self.fail(f"{quote(self.key)} is too long", f"use at most {MAX_NAME_CHARS} characters")
        return text

    def _scalar(self, kind: str, key: str) -> str | float:
        if self.node.text is None:
            self.fail(f"{quote(self.key)} takes a single value, but has {self.node.kind}", "write one after the colon")
        try:
            return read_scalar(self.node.text, key, {"type": kind})
        except ScalarError as error:
            self.fail(error.message, error.fix)


def _mix(root: _Value) -> Mix:
    if (version := root.entries().get("version")) and version.count() != VERSION:
        version.fail(f"this release reads mixes of version {VERSION}", "upgrade kvgate")
    keys = root.fields(("version", "seconds", "sources"), required=("seconds", "sources"))
    return Mix([_stream(value) for value in keys["sources"].entries().values()], keys["seconds"].number(_MAX_SECONDS))


def _stream(source: _Value) -> Stream:
    keys = source.fields(SOURCE_KEYS, required=SOURCE_KEYS[:3])
    prompt = _lengths(keys["prompt_tokens"])
    cancel = keys["cancel"].fields(*[("percent", "within_ms")] * 2) if "cancel" in keys else None
    prefix = keys["shared_prefix"].fields(("tokens", "variants"), ["tokens"]) if "shared_prefix" in keys else {}
    if prefix and prefix["tokens"].count() > prompt.most:
        prefix["tokens"].fail("the prefix is longer than any prompt", "`prompt_tokens` includes it, so raise that")
    prompts = keys["prompts"].count(MAX_SEQUENCES) if "prompts" in keys else 1
    template = Arrival(
        0.0,
        0,
        0,
        max_tokens=keys["max_tokens"].count() if "max_tokens" in keys else None,
        traffic_class=keys["class"].name() if "class" in keys else None,
        deadline_ms=1000 * keys["deadline_ms"].seconds() if "deadline_ms" in keys else None,
        priority=_priority(keys["priority"]) if "priority" in keys else None,
        model=keys["model"].name() if "model" in keys else None,
        timeout_s=keys["timeout_ms"].seconds() if "timeout_ms" in keys else None,
        retries=keys["retries"].count(_MAX_RETRIES, least=0) if "retries" in keys else 0,
        prompts=prompts,
        n=keys["n"].count(MAX_SEQUENCES // prompts) if "n" in keys else 1,
        structured="structured" in keys and keys["structured"].flag(),
        batch="batch" in keys and keys["batch"].flag(),
    )
    return Stream(
        source.key,
        keys["per_second"].number(_MAX_PER_SECOND),
        prompt,
        _lengths(keys["output_tokens"]),
        template,
        tenants=_tenants(keys["tenants"]) if "tenants" in keys else {DEFAULT_TENANT: 1},
        bursts=_bursts(keys["bursts"]) if "bursts" in keys else Bursts(),
        cancel_share=cancel["percent"].number(100, 0.0, key="cancel_percent") / 100 if cancel else 0,
        cancel_within_s=cancel["within_ms"].seconds() if cancel else 0,
        prefix_tokens=prefix["tokens"].count() if prefix else 0,
        prefix_variants=prefix["variants"].count(MAX_VARIANTS) if "variants" in prefix else 1,
    )


def _lengths(value: _Value) -> Lengths:
    if value.node.text is not None:
        return Lengths(value.count(), value.count())
    if value.node.entries is None:
        value.fail(f"{quote(value.key)} is a number or a mapping", "write 200, {min: 50, max: 400} or {median:, p95:}")
    skewed = "median" in value.node.entries or "p95" in value.node.entries
    keys = value.fields(("min", "median", "p95", "max"), ("median", "p95") if skewed else ("min", "max"))
    sizes = {key: keys[key].count() for key in ("min", "median", "p95", "max") if key in keys}
    if list(sizes.values()) != sorted(sizes.values()):
        value.fail(f"the sizes of {quote(value.key)} are out of order", f"they must rise: {', '.join(sizes)}")
    return Lengths(sizes.get("min", 1), sizes.get("max", MAX_TOKENS), sizes.get("median"), sizes.get("p95"))


def _tenants(value: _Value) -> dict[str, float]:
    if value.node.text is not None:
        return {value.name(): 1}
    return {name: share.number(1e9) for name, share in value.entries().items()}


def _bursts(value: _Value) -> Bursts:
    keys = value.fields(*[("every_s", "for_s", "times")] * 2)
    every_s = keys["every_s"].number(_MAX_SECONDS)
    return Bursts(every_s, keys["for_s"].number(every_s), keys["times"].number(1000, 1.0))


def _priority(value: _Value) -> Priority:
    if value.name().upper() not in Priority.__members__:
        value.fail(f"`priority` cannot be {quote(value.name())}", "write high, normal or low")
    return Priority[value.name().upper()]
