"""What one request of a log waited behind.

A line tells when its request arrived, started and got its first and last token, and so who else was on the backend at
any time. It does not tell what each step computed, so the time in question is shared out by estimate:

- A wait for KV goes to the others by the blocks that they held, times how long.
- Any other wait goes first to prefill. Each prompt is charged what it would take at the best speed that the log shows
  of that backend, since an overloaded upstream queues requests inside and the wait for a first token is not work.
  What time is left goes to the replies that were running, by how long each ran. The rest is unexplained.

The log is read twice, once for the request and once for those around it, and only those are kept.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

import msgspec

from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.lab import LabError
from kvgate.lab.diagnosis.log_entry import LogEntry, read_entry
from kvgate.lab.traffic.rows import RowError, read_lines
from kvgate.policies.contract.diagnostics import printable, quote
from kvgate.policies.decisions import Reason

MAX_NEIGHBOURS = 50_000  # requests that overlap the one in question; past it, the longest overlaps are kept
_LISTED_REPEATS = 10
_INSTANT_S = 1e-3


class Phases(NamedTuple):
    """When a request arrived, left the gateway's queue, got its first token and ended, in Unix seconds."""

    arrived: float
    started: float
    first_token: float
    ended: float


@dataclass(frozen=True, slots=True)
class Blocker:
    """Another request, what it held meanwhile, and its share of the time in question."""

    entry: LogEntry
    share: float
    prefill_tokens: float
    decode_s: float
    kv_blocks: float


@dataclass(frozen=True, slots=True)
class Timeline:
    """One request, and those that held its backend meanwhile."""

    entry: LogEntry
    phases: Phases
    is_kv_wait: bool
    own_share: float  # of the time in question
    blockers: Sequence[Blocker]  # the most significant first
    queued_ahead: int  # at the gateway, as it arrived
    notes: Sequence[str]

    @property
    def unexplained_share(self) -> float:
        """The time that no request of the log accounts for."""
        return max(0.0, round(1 - self.own_share - sum(each.share for each in self.blockers), 9))  # never -0.0


class _Timing(msgspec.Struct):
    """The little that is read of every line."""

    arrived_at: float
    backend: str | None = None
    traffic_class: str | None = msgspec.field(default=None, name="class")
    queue_s: float | None = msgspec.field(default=None, name="queue_time")
    ttft_s: float | None = msgspec.field(default=None, name="time_to_first_token")
    tpot_s: float | None = msgspec.field(default=None, name="time_per_output_token")
    prompt_tokens: float | None = None
    cached_tokens: float | None = None
    generated_tokens: float | None = None


def read_request_timeline(file: str, request_id: str, progress: Callable[[float], None]) -> Timeline:
    """Raises LabError."""
    with ExitStack() as stack:
        lines: Iterable[str] = (text for _, text in read_lines(file, lambda share: progress(share / 2)))
        again = file
        if not Path(file).is_file():  # a pipe can be read only once
            copy = stack.enter_context(NamedTemporaryFile("w", encoding="utf-8"))
            lines, again = _copied(lines, copy), copy.name
        entry = _find(lines, file, request_id)
        return _timeline(entry, (text for _, text in read_lines(again, lambda share: progress((1 + share) / 2))))


def _copied(lines: Iterable[str], copy: IO[str]) -> Iterator[str]:
    for text in lines:
        copy.write(text)
        yield text
    copy.flush()


def _find(lines: Iterable[str], file: str, wanted: str) -> LogEntry:
    """An `id` is unique, so it wins over a `request_id`, which a caller chooses and may use again."""
    spellings = {json.dumps(wanted), json.dumps(wanted, ensure_ascii=False)}
    is_plain = wanted.isascii() and spellings == {f'"{wanted}"'} and "/" not in wanted  # JSON has one way to write it
    labelled: dict[LogEntry, None] = {}
    exact, repeats, fault = None, 0, None
    for number, text in enumerate(lines, 1):
        if wanted in text or not is_plain:
            try:
                entry = read_entry(text)
            except RowError as error:
                fault = fault or (f"{file}:{number}: {error}" if any(each in text for each in spellings) else None)
                continue
            if entry.id == wanted:
                exact = entry
            elif entry.request_id == wanted and entry not in labelled:
                repeats += 1
                labelled |= {entry: None} if repeats <= _LISTED_REPEATS else {}
    if found := exact or (next(iter(labelled)) if repeats == 1 else None):
        return found
    if repeats:
        rows = (f"  {each.id}  {utc(each.arrived_at)}  {each.tenant or '-'}  {each.outcome}" for each in labelled)
        more = [f"  and {repeats - len(labelled):,} more"] * (repeats > len(labelled))
        head = f"{repeats:,} requests in {file} have the request_id {quote(wanted)}. Give the id of one:"
        raise LabError("\n".join(map(printable, [head, *rows, *more])))
    raise LabError(
        fault
        or f"no request in {file} has the id or request_id {quote(wanted)}. A line is written when its request ends, "
        "and may be in a rotated file or in another gateway's"
    )


def utc(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"


def _phases(line: LogEntry | _Timing, sequences: float = 1) -> Phases:
    started = line.arrived_at + (line.queue_s or 0.0)
    first_token = started if line.ttft_s is None else max(line.arrived_at + line.ttft_s, started)
    steps = max((line.generated_tokens or 0) / sequences - 1, 0)
    return Phases(line.arrived_at, started, first_token, first_token + steps * (line.tpot_s or 0.0))


def _timeline(entry: LogEntry, lines: Iterable[str]) -> Timeline:
    own = _phases(entry, entry.sequences)
    until = own.ended if entry.missed_in is Stage.DECODE else own.first_token
    neighbours, tokens_per_s, backends = _scan(entry, own.arrived, until, lines)
    others = [(each, _phases(each, each.sequences)) for each in neighbours if each.backend in backends]
    others = [(each, phases) for each, phases in others if phases.ended > own.arrived]
    queued_ahead = sum(phases.arrived < own.arrived < phases.started for _, phases in others)
    if entry.ttft_s is None:  # it was turned away for the work ahead of it, which went on after that
        first_end = min((phases.ended for _, phases in others if entry.missed_in is not Stage.PREFILL), default=0)
        until = max([until + _INSTANT_S, first_end, *(phases.first_token for _, phases in others)])
    is_kv_wait = entry.missed_in is Stage.KV or Reason.KV_PRESSURE in f"{entry.reasons},{entry.refusal}"

    def overlap_s(start: float, end: float) -> float:
        return max(min(end, until) - max(start, own.arrived), 0.0)

    def prefill_tokens(other: LogEntry, phases: Phases) -> float:
        was_behind = phases.started > own.started and phases.first_token > until and entry.ttft_s is not None
        span_s = phases.first_token - phases.started
        return 0 if was_behind or not span_s else other.prefill_tokens * overlap_s(*phases[1:3]) / span_s

    prefills = [prefill_tokens(*each) for each in others]
    decodes_s = [overlap_s(phases.first_token, phases.ended) for _, phases in others]
    blocks = [(each.kv_blocks or 0) * (overlap_s(phases.started, phases.ended) > 0) for each, phases in others]
    if is_kv_wait and any(blocks):
        own_weight = whole = 0.0
        weights = [held * overlap_s(p.started, p.ended) for held, (_, p) in zip(blocks, others, strict=True)]
    else:
        own_weight = entry.prefill_tokens / min((tokens_per_s[name] for name in backends), default=inf)
        weights = [tokens / tokens_per_s[each.backend] for tokens, (each, _) in zip(prefills, others, strict=True)]
        whole = until - own.arrived + own_weight * (entry.ttft_s is None)
        left_s = max(whole - own_weight - sum(weights), 0.0)
        own_decode_s = overlap_s(own.first_token, own.ended)
        part = min(left_s / (own_decode_s + sum(decodes_s) or inf), 1.0)
        weights = [weight + part * seconds for weight, seconds in zip(weights, decodes_s, strict=True)]
        own_weight += part * own_decode_s
    total = max(own_weight + sum(weights), whole) or 1.0
    blockers = [
        Blocker(each, weight / total, *held)
        for (each, _), weight, *held in zip(others, weights, prefills, decodes_s, blocks, strict=True)
        if weight
    ]
    notes = [f"Only the {MAX_NEIGHBOURS:,} longest overlaps are counted."] * (len(neighbours) == MAX_NEIGHBOURS)
    if entry.queue_s is None and entry.backend:
        notes.append("The line has no queue_time, so a wait at the gateway is counted as prefill.")
    blockers.sort(key=lambda each: -each.share)
    return Timeline(entry, own, is_kv_wait, own_weight / total, blockers, queued_ahead, notes)


def _scan(
    entry: LogEntry, since: float, until: float, lines: Iterable[str]
) -> tuple[list[LogEntry], dict[str | None, float], set[str | None]]:
    """The served requests that overlap, each backend's best prefill speed, and the backends that could have had it."""
    decode = msgspec.json.Decoder(_Timing).decode
    longest: list[tuple[float, int, LogEntry]] = []
    tokens_per_s = defaultdict[str | None, float](lambda: inf)
    of_class: set[str | None] = set()
    for number, text in enumerate(lines):
        with suppress(msgspec.DecodeError, RowError, RecursionError):
            line = decode(text)
            if not line.backend:
                continue
            phases = _phases(line)
            if line.traffic_class == entry.traffic_class:
                of_class.add(line.backend)
            tokens, prefill_s = (line.prompt_tokens or 0) - (line.cached_tokens or 0), phases[2] - phases[1]
            if tokens > 0 and prefill_s >= _INSTANT_S:
                tokens_per_s[line.backend] = max(tokens_per_s.get(line.backend, 0.0), tokens / prefill_s)
            if phases.arrived <= until and phases.ended > since and (other := read_entry(text)) != entry:
                keep = heapq.heappush if len(longest) < MAX_NEIGHBOURS else heapq.heappushpop
                keep(longest, (min(phases.ended, until) - max(phases.arrived, since), number, other))
    neighbours = list(dict.fromkeys(each for _, _, each in longest))
    if entry.outcome is Outcome.REJECTED and not entry.backend:
        return [], tokens_per_s, set()  # by a rule, whatever the load
    return neighbours, tokens_per_s, {entry.backend} if entry.backend else of_class or {n.backend for n in neighbours}
