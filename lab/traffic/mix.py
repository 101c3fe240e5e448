"""Synthetic traffic: a mix of Poisson sources, described in YAML and drawn as it is needed.

A mix file is read by the contract's loader, so the same spellings work in both.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import merge
from io import StringIO
from itertools import accumulate
from math import log
from random import Random
from statistics import NormalDist
from typing import Any

from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival, Prefix, ScriptedTurn, SessionScript, TrafficError
from kvgate.lab.traffic.rows import MAX_NAME_CHARS, MAX_SEQUENCES, MAX_TOKENS, TextLine
from kvgate.policies.contract.diagnostics import Code, ContractError
from kvgate.policies.contract.document import Document, KeyPath
from kvgate.policies.contract.load import load_document
from kvgate.policies.contract.model import Priority
from kvgate.policies.contract.schema import FLAG, VERSION_1, Schema, choice, mapping, number
from kvgate.policies.contract.source import MAX_FILE_BYTES

_Z_95 = NormalDist().inv_cdf(0.95)
MAX_VARIANTS = 1_000_000

_MAX_SECONDS = 31 * 86_400
_MAX_PER_SECOND = 100_000
_MAX_RETRIES = 10
MAX_TURNS = 1000
_LEAST = 1e-6

_NAME = {"type": "string", "maxLength": MAX_NAME_CHARS}
_TOKENS = number(1, MAX_TOKENS)
_SECONDS = number(_LEAST, _MAX_SECONDS, "number")
_MILLISECONDS = number(_LEAST, 1000 * _MAX_SECONDS, "number")
_NAMED = {"type": "object", "properties": {}, "minProperties": 1}
_SIZE_KEYS = ("min", "median", "p95", "max")
_SESSION_RANGES = {"turns": (1, MAX_TURNS), "added_tokens": (0, MAX_TOKENS), "pause_ms": (0, 1000 * _MAX_SECONDS)}


def _lengths(least: int, most: int) -> Schema:
    bound, quantile = number(least, most), number(1, most)
    return bound | mapping(min=bound, median=quantile, p95=quantile, max=bound) | {"type": ["integer", "object"]}


_LENGTHS = _lengths(1, MAX_TOKENS)
SOURCE_SCHEMA = mapping(
    {
        "per_second": "The mean rate outside bursts.",
        "prompt_tokens": "A number, {min, max} or {median, p95}.",
        "output_tokens": "A number, {min, max} or {median, p95}.",
    },
    per_second=number(_LEAST, _MAX_PER_SECOND, "number"),
    prompt_tokens=_LENGTHS,
    output_tokens=_LENGTHS,
    max_tokens=_TOKENS,
    model=_NAME,
    priority=choice(priority.name.lower() for priority in Priority),
    deadline_ms=_MILLISECONDS,
    tenants=_NAME | _NAMED | {"type": ["string", "object"], "additionalProperties": number(_LEAST, 10**9, "number")},
    bursts=mapping(
        {"every_s": "The period.", "for_s": "How long a burst lasts.", "times": "By how much the rate rises."},
        every_s=_SECONDS,
        for_s=_SECONDS,
        times=number(1, 1000, "number"),
    ),
    cancel=mapping(
        {"percent": "The share of callers who hang up.", "within_ms": "How soon they do."},
        percent=number(0, 100, "number") | {"unit": "%"},
        within_ms=_MILLISECONDS,
    ),
    timeout_ms=_MILLISECONDS,
    retries=number(0, _MAX_RETRIES),
    shared_prefix=mapping({"tokens": "The prefix's length."}, tokens=_TOKENS, variants=number(1, MAX_VARIANTS)),
    sessions=mapping(
        {
            "turns": "How many requests a session has.",
            "added_tokens": "What each later prompt adds to the last prompt and its reply.",
            "pause_ms": "From the end of a reply to the next turn.",
        },
        **{key: _lengths(*bounds) for key, bounds in _SESSION_RANGES.items()},
    ),
    n=number(1, MAX_SEQUENCES),
    prompts=number(1, MAX_SEQUENCES),
    structured=FLAG,
    batch=FLAG,
    **{"class": _NAME},
)
_MIX_SCHEMA = mapping(
    {"seconds": "For how long requests arrive.", "sources": "The streams of requests, by name."},
    version=VERSION_1,
    seconds=_SECONDS,
    sources=_NAMED | {"additionalProperties": SOURCE_SCHEMA},
)


@dataclass(frozen=True, slots=True)
class Lengths:
    """A distribution of lengths: uniform from `least` to `most`, or log-normal within them if it has a median."""

    least: int
    most: int
    median: int | None = None
    p95: int | None = None

    def draw(self, rng: Random) -> int:
        if self.median is None or self.p95 is None:
            return rng.randint(self.least, self.most)
        drawn = rng.lognormvariate(log(self.median), log(self.p95 / self.median) / _Z_95)
        return min(max(round(drawn), self.least), self.most)


@dataclass(frozen=True, slots=True)
class Bursts:
    """A periodic rise in the rate: for the last `for_s` of each period, it is `times` as high."""

    every_s: float = 1.0
    for_s: float = 0.0
    times: float = 1.0

    def stretch(self, steady_s: float) -> float:
        """The time by which as many requests have come as would in `steady_s` without bursts."""
        calm_s = self.every_s - self.for_s
        periods, rest_s = divmod(steady_s, calm_s + self.times * self.for_s)
        return periods * self.every_s + min(rest_s, calm_s) + max(rest_s - calm_s, 0) / self.times


@dataclass(frozen=True, slots=True)
class SessionShape:
    """The distributions from which a source's sessions are drawn."""

    turns: Lengths
    added_tokens: Lengths
    pause_ms: Lengths

    def draw(self, rng: Random, output_tokens: Lengths, max_tokens: int | None) -> SessionScript:
        turns = []
        for _ in range(self.turns.draw(rng) - 1):
            pause_ms, added, output = (each.draw(rng) for each in (self.pause_ms, self.added_tokens, output_tokens))
            turns.append(ScriptedTurn(pause_ms / 1000, added, output, max_tokens or output))
        return SessionScript(tuple(turns))


@dataclass(frozen=True, slots=True)
class PoissonSource:
    """One source of a mix: a Poisson process of similar requests, or of the first turns of similar sessions."""

    name: str
    per_second: float
    prompt_tokens: Lengths
    output_tokens: Lengths
    template: Arrival  # what all its requests have in common
    tenants: Mapping[str, float]  # with their shares
    bursts: Bursts
    cancel_share: float
    cancel_within_s: float
    prefix_tokens: int
    prefix_variants: int
    sessions: SessionShape | None = None

    def arrivals(self, seconds: float, rate: float, seed: int, place: int) -> Iterator[Arrival]:
        """`place` is its own in the mix, and keeps its prefixes and its sessions' names apart from the others'."""
        requests = self._requests(seconds, rate, seed, place * MAX_VARIANTS)
        if self.sessions is None:
            yield from requests
            return
        rng = Random(f"sessions {seed} {self.name}")
        for index, first in enumerate(requests):
            script = self.sessions.draw(rng, self.output_tokens, self.template.max_tokens)
            prefix = first.prefix and Prefix(first.prefix.parts, min(self.prefix_tokens, first.prompt_tokens))
            yield replace(first, prefix=prefix, session=f"{place}-{index}", script=script)

    def _requests(self, seconds: float, rate: float, seed: int, first_variant: int) -> Iterator[Arrival]:
        # Seeded by name, so that adding a source leaves the others as they were.
        rng, steady_s = Random(f"{seed} {self.name}"), 0.0
        tenants, shares = list(self.tenants), list(accumulate(self.tenants.values()))
        while (at_s := self.bursts.stretch(steady_s := steady_s + rng.expovariate(self.per_second * rate))) < seconds:
            output, variant = self.output_tokens.draw(rng), first_variant + rng.randrange(self.prefix_variants)
            stay_s = rng.uniform(0, self.cancel_within_s)
            yield replace(
                self.template,
                at_s=at_s,
                prompt_tokens=self.prompt_tokens.draw(rng),
                output_tokens=output,
                max_tokens=self.template.max_tokens or output,
                tenant=rng.choices(tenants, cum_weights=shares)[0],
                leaves_after_s=stay_s if rng.random() < self.cancel_share else None,
                prefix=Prefix((variant,), self.prefix_tokens) if self.prefix_tokens else None,
            )


class TrafficMix:
    """Several Poisson sources, merged in order of time."""

    notes: Sequence[str] = ()

    def __init__(self, sources: Sequence[PoissonSource], seconds: float) -> None:
        self._sources, self._seconds = sources, seconds

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        each = [source.arrivals(self._seconds, rate, seed, place) for place, source in enumerate(self._sources)]
        return iter(merge(*each, key=lambda arrival: arrival.at_s))

    def seconds(self, rate: float = 1.0) -> float:
        return self._seconds


def read_mix(lines: Iterable[TextLine], file: str) -> TrafficMix:
    """Raises TrafficError."""
    text = StringIO()
    for line in lines:
        text.write(line.text)
        if text.tell() > MAX_FILE_BYTES:
            raise TrafficError(f"{file}:{line.number}: a mix has at most {MAX_FILE_BYTES} characters")
    try:
        return load_document(text.getvalue(), file, _MIX_SCHEMA, "mix file", _build_mix)
    except ContractError as error:
        faults = (f"{file}:{each.line}:{each.column}: {each.message}; {each.help}" for each in error.diagnostics)
        raise TrafficError("; ".join(faults)) from None


def _build_mix(document: Document) -> TrafficMix:
    sources = [_build_source(document, name, spec) for name, spec in document.data["sources"].items()]
    return TrafficMix(sources, float(document.data["seconds"]))


def _build_source(document: Document, name: str, spec: Mapping[str, Any]) -> PoissonSource:
    """Also reports the limits that one key sets on another."""
    path = "sources", name
    prompt, output = (_build_lengths(document, (*path, key), spec[key]) for key in ("prompt_tokens", "output_tokens"))
    bursts, cancel, prefix = Bursts(**spec.get("bursts", {})), spec.get("cancel", {}), spec.get("shared_prefix", {})
    tenants = spec.get("tenants", DEFAULT_TENANT)
    template = Arrival(
        at_s=0.0,
        prompt_tokens=0,
        output_tokens=0,
        max_tokens=spec.get("max_tokens"),
        traffic_class=spec.get("class"),
        deadline_ms=float(spec["deadline_ms"]) if "deadline_ms" in spec else None,
        priority=Priority[spec["priority"].upper()] if "priority" in spec else None,
        model=spec.get("model"),
        timeout_s=spec["timeout_ms"] / 1000 if "timeout_ms" in spec else None,
        **{key: spec[key] for key in ("retries", "prompts", "n", "structured", "batch") if key in spec},
    )
    if template.sequences > MAX_SEQUENCES:
        message = f"`n` and `prompts` come to {template.sequences:,} replies, and the limit is {MAX_SEQUENCES:,}"
        document.report(Code.OUT_OF_RANGE, (*path, "n"), message, "lower one of them")
    if bursts.for_s > bursts.every_s:
        message, fix = "`for_s` is out of range", "a burst lasts at most `every_s`"
        document.report(Code.OUT_OF_RANGE, (*path, "bursts", "for_s"), message, fix)
    if prefix.get("tokens", 0) > prompt.most:
        message, fix = "the prefix is longer than any prompt", "`prompt_tokens` includes it, so raise that"
        document.report(Code.CONTRADICTION, (*path, "shared_prefix", "tokens"), message, fix)
    return PoissonSource(
        name,
        spec["per_second"],
        prompt,
        output,
        template,
        tenants={tenants: 1} if isinstance(tenants, str) else tenants,
        bursts=bursts,
        cancel_share=cancel.get("percent", 0) / 100,
        cancel_within_s=cancel.get("within_ms", 0) / 1000,
        prefix_tokens=prefix.get("tokens", 0),
        prefix_variants=prefix.get("variants", 1),
        sessions=_build_sessions(document, path, spec, template) if "sessions" in spec else None,
    )


def _build_sessions(document: Document, path: KeyPath, spec: Mapping[str, Any], template: Arrival) -> SessionShape:
    conflicts = {"n": template.n > 1, "prompts": template.prompts > 1, "batch": template.batch}
    for key, is_set in (conflicts | {"cancel": "cancel" in spec}).items():
        if is_set:
            message = f"a source with `sessions` cannot have `{key}`, since each turn follows one whole reply"
            document.report(Code.CONTRADICTION, (*path, key), message, "give those requests a source of their own")
    shape = {
        key: _build_lengths(document, (*path, "sessions", key), spec["sessions"][key], most)
        for key, (_, most) in _SESSION_RANGES.items()
    }
    return SessionShape(**shape)


def _build_lengths(document: Document, path: KeyPath, spec: int | Mapping[str, int], most: int = MAX_TOKENS) -> Lengths:
    if isinstance(spec, int):
        return Lengths(spec, spec)
    needed = ("median", "p95") if "median" in spec or "p95" in spec else ("min", "max")
    if missing := [f"`{key}`" for key in needed if key not in spec]:
        message = f"{document.dotted(path)} needs {' and '.join(missing)}"
        document.report(Code.MISSING_KEY, path, message, "write a number, {min, max} or {median, p95}")
    sizes = {key: spec[key] for key in _SIZE_KEYS if key in spec}
    if list(sizes.values()) != sorted(sizes.values()):
        message = f"the sizes of {document.dotted(path)} are out of order"
        document.report(Code.CONTRADICTION, path, message, f"they must rise: {', '.join(sizes)}")
    return Lengths(spec.get("min", 1), spec.get("max", most), spec.get("median"), spec.get("p95"))


@dataclass(frozen=True, slots=True)
class SteadySource:
    """A source for benchmarks and tests. Sizes are uniform in the ranges, and every reply runs to its max_tokens."""

    traffic_class: str
    per_second: float
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    tenant: str = DEFAULT_TENANT


def generate(sources: Iterable[SteadySource], seconds: float, seed: int, rate: float = 1.0) -> list[Arrival]:
    """Poisson arrivals, given that their number is the expected one."""
    rng = Random(seed)
    arrivals = []
    for source in sources:
        for _ in range(round(source.per_second * rate * seconds)):
            prompt, output = rng.randint(*source.prompt_tokens), rng.randint(*source.output_tokens)
            at_s = rng.uniform(0, seconds)
            arrivals.append(Arrival(at_s, prompt, output, output, source.traffic_class, source.tenant))
    return sorted(arrivals, key=lambda arrival: arrival.at_s)
