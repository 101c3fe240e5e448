"""JSON Lines traces: kvgate's own request log, and the published traces of Mooncake and Qwen-Bailian."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from math import ceil
from random import Random
from statistics import median

from kvgate.gateway.telemetry.logs import FORMAT_VERSION
from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.gateway.telemetry.replay import HASH_CHARS, RUNGS
from kvgate.lab.traffic.arrival import Arrival, LoggedResult, Prefix, TrafficError
from kvgate.lab.traffic.prefixes import PrefixLinker
from kvgate.lab.traffic.rows import (
    JsonRecord,
    NotJsonError,
    RowError,
    TextLine,
    parse_fanout,
    parse_flag,
    parse_name,
    parse_priority,
)
from kvgate.lab.traffic.trace import EMPTY_PROMPT, EMPTY_REPLY, Notes
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import ANONYMOUS

_REPLIES_REMEMBERED = 500  # for each class
_UNKNOWN_REPLY_TOKENS = 128
_LATEST_UNIX_S = 1e11
POOLING = ("embeddings", "rerank")
_NEEDED = ("prompt_tokens", "generated_tokens")
_PREFIX_HASHES = re.compile(rf"(?:[\w-]{{{HASH_CHARS}}}){{0,{len(RUNGS)}}}", re.ASCII)
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_PREPROCESS_TIMES_REMEMBERED = 15
_LACKS_PREFIXES = "an earlier release wrote this line, so it tells of no shared prefix, cached tokens or plan"

_MOONCAKE_TICK_S = 3.0
_MAX_PART_ID = 1 << 60


class RequestLogReader:
    """A reader of the request log, which replays each request as it was sent, whatever became of it.

    A reply that was refused or cut short has an unknown length. Its arrival holds the negative of the tokens that it
    did get, until `complete` draws a length from the whole replies in the log.
    """

    def __init__(self, file: str, notes: Notes) -> None:
        self._file, self._notes = file, notes
        self._whole = defaultdict[str | None, deque[int]](lambda: deque(maxlen=_REPLIES_REMEMBERED))
        self._preprocess_times_s: deque[float] = deque(maxlen=_PREPROCESS_TIMES_REMEMBERED)

    def read(self, lines: Iterable[TextLine]) -> Iterator[Arrival]:
        for number, text in lines:
            if not text.strip():
                continue
            try:
                if arrival := self._arrival(JsonRecord(text), number):
                    yield arrival
            except NotJsonError:
                what = "a line is not a whole record" if text.endswith("\n") else "the last line is unfinished"
                self._notes.add(number, f"{what}, and is left out")
            except RowError as error:
                raise TrafficError(f"{self._file}:{number}: {error}") from None

    def complete(self, arrivals: Iterator[Arrival], rng: Random) -> Iterator[Arrival]:
        linker = PrefixLinker()
        return (linker.link(self._with_whole_reply(arrival, rng)) for arrival in arrivals)

    def _with_whole_reply(self, arrival: Arrival, rng: Random) -> Arrival:
        if arrival.output_tokens > 0:
            return arrival
        got = -arrival.output_tokens
        if longer := [tokens for tokens in self._whole.get(arrival.traffic_class, ()) if tokens > got]:
            return replace(arrival, output_tokens=rng.choice(longer))
        return replace(arrival, output_tokens=max(got + 1, arrival.max_tokens or _UNKNOWN_REPLY_TOKENS))

    def _arrival(self, record: JsonRecord, line: int) -> Arrival | None:
        if record.text("version") != str(FORMAT_VERSION):
            version = quote(record.text("version") or "none")
            raise RowError(f"this release reads request logs of version {FORMAT_VERSION}, and this line has {version}")
        if absent := [key for key in _NEEDED if key not in record.fields]:
            raise RowError(f"a replay needs {' and '.join(absent)}; list both under observability.emit_per_request")
        if (at_s := record.number("arrived_at")) > _LATEST_UNIX_S:
            raise RowError(f"arrived_at is in Unix seconds, and {at_s:.0f} is too large for that")
        if record.text("operation") in POOLING:
            self._notes.add(line, "a request to embed or rank is left out, since only generation is replayed")
            return None
        if not record.has("prompt_tokens") or not record.tokens("prompt_tokens", least=0):
            self._notes.add(line, "a request that ended before its prompt was counted is left out")
            return None
        asked_class = parse_name(record.text("asked_class"), "asked_class")
        max_tokens = record.tokens("max_tokens") if record.has("max_tokens") else None
        generated, tenant = record.tokens("generated_tokens", least=0), parse_name(record.text("tenant"), "tenant")
        prompts, n = parse_fanout(record.text("prompts"), record.text("n"))
        generated = ceil(generated / (prompts * n))  # the log has totals
        finish = record.text("finish_reason") if "finish_reason" in record.fields else "stop"
        session = parse_name(record.text("session"), "session") or ""
        logged = _logged_result(record, prompts)
        if logged.cached_tokens is None:
            self._notes.add(line, _LACKS_PREFIXES)
        if is_whole := generated > 0 and (finish == "stop" or _ran_to_its_own_limit(record, generated, max_tokens)):
            self._whole[asked_class].append(generated)
        else:
            self._notes.add(line, "a reply that was refused or cut short is given the length of a whole one")
        return Arrival(
            at_s,
            ceil(record.tokens("prompt_tokens") / prompts),
            generated if is_whole else -generated,
            max_tokens,
            asked_class,
            tenant=None if tenant == ANONYMOUS else tenant,
            deadline_ms=record.number("deadline_ms") if record.has("deadline_ms") else None,
            leaves_after_s=self._stay_s(record, generated, line) if finish == "cancelled" else None,
            priority=parse_priority(record.text("priority"), "priority"),
            model=parse_name(record.text("asked_model"), "asked_model"),
            prompts=prompts,
            n=n,
            structured=parse_flag(record.text("structured"), "structured"),
            batch=parse_flag(record.text("batch"), "batch"),
            max_tokens_is_ceiling=parse_flag(record.text("max_tokens_is_ceiling"), "max_tokens_is_ceiling"),
            session=session if session and parse_flag(record.text("session_is_named"), "session_is_named") else None,
            unnamed_session=session.encode(errors="surrogatepass"),
            plan=parse_name(record.text("plan"), "plan"),
            preprocess_s=self._preprocess_s(record),
            logged=logged,
        )

    def _preprocess_s(self, record: JsonRecord) -> float:
        """All the queue time of a request that was started at once. Any other is given the median of recent ones."""
        if not record.has("queue_time") or record.has("batch"):
            return 0.0
        queue_s, recent_s = record.number("queue_time"), self._preprocess_times_s
        if record.has("backend") and record.text("decision") in ("accept", "reduce"):
            recent_s.append(queue_s)
            return queue_s
        return min(queue_s, median(recent_s or [0.0]))

    def _stay_s(self, record: JsonRecord, generated: int, line: int) -> float | None:
        if record.has("time_to_first_token"):
            gap_s = record.number("time_per_output_token") if record.has("time_per_output_token") else 0.0
            return record.number("time_to_first_token") + generated * gap_s
        if record.has("queue_time") and not record.has("backend"):
            return record.number("queue_time")
        self._notes.add(line, "a caller who hung up at an unknown time stays to the end")
        return None


def _ran_to_its_own_limit(record: JsonRecord, generated: int, max_tokens: int | None) -> bool:
    """Whether the caller's limit or the server's ended it. Only one that the gateway set could be lifted."""
    if record.text("finish_reason") != "length" or not record.has("length_limit"):
        return generated == max_tokens
    return (limit := record.tokens("length_limit")) == max_tokens or generated < limit


def _logged_result(record: JsonRecord, prompts: int) -> LoggedResult:
    if not _PREFIX_HASHES.fullmatch(hashes := record.text("prefix_hashes")):
        raise RowError(f"prefix_hashes must be as kvgate wrote it, not {quote(hashes)}")
    ttft_s, tpot_s = (
        record.number(key) if record.has(key) else None for key in ("time_to_first_token", "time_per_output_token")
    )
    return LoggedResult(
        _OUTCOMES.get(record.text("outcome")),
        parse_name(record.text("class"), "class"),
        parse_name(record.text("backend"), "backend"),
        parse_name(record.text("rejection_reason"), "rejection_reason"),
        ttft_s,
        tpot_s,
        record.tokens("generated_tokens", least=0),
        cached_tokens_of(record) // prompts if record.has("cached_tokens") else None,
        hashes,
        parse_name(record.text("contract"), "contract"),
        was_observed=record.has("would_decide"),
        server=parse_name(record.text("server"), "server"),
        prefix_block_tokens=record.number("prefix_block_tokens") if record.has("prefix_block_tokens") else None,
    )


def cached_tokens_of(record: JsonRecord) -> int:
    """In the gateway's count of the prompt. Where a server counts otherwise, what it computed is kept the same."""
    cached, charge = record.tokens("cached_tokens", least=0), record.fields.get("charge")
    counted = charge.get("prompt") if isinstance(charge, dict) else None
    if not (type(counted) is int and 0 < cached <= counted and record.has("time_to_first_token")):
        return cached
    was_cut = "reduce" in record.text("decision") and not record.has("prefix_hashes")
    return cached if was_cut else max(0, record.tokens("prompt_tokens") - (counted - cached))


def read_bailian(lines: Iterable[TextLine], file: str, notes: Notes) -> Iterator[Arrival]:
    return (arrival for _, arrival in _rows(lines, file, notes, is_bailian=True))


def read_mooncake(lines: Iterable[TextLine], file: str, notes: Notes) -> Iterator[Arrival]:
    """Mooncake's clock ticks about every three seconds, so the requests of one tick are spread until the next."""
    held: list[tuple[int, Arrival]] = []
    for at_s, rows in groupby(_rows(lines, file, notes, is_bailian=False), key=lambda row: row[1].at_s):
        yield from _spread(held, at_s, notes)
        held = list(rows)
    yield from _spread(held, float("inf"), notes)


def _spread(rows: list[tuple[int, Arrival]], next_s: float, notes: Notes) -> Iterator[Arrival]:
    for index, (line, arrival) in enumerate(rows):
        width_s = min(next_s - arrival.at_s, _MOONCAKE_TICK_S) if next_s > arrival.at_s else _MOONCAKE_TICK_S
        if index:
            notes.add(line, f"requests with one timestamp are spread evenly over up to {_MOONCAKE_TICK_S:g} s")
        yield replace(arrival, at_s=arrival.at_s + width_s * index / len(rows))


def _rows(lines: Iterable[TextLine], file: str, notes: Notes, is_bailian: bool) -> Iterator[tuple[int, Arrival]]:
    """The two formats have the same keys in other units, and only Bailian's `chat_id` tells them apart."""
    ticks_per_second, block_tokens = (1, 16) if is_bailian else (1000, 512)
    for number, text in lines:
        if not text.strip():
            continue
        try:
            record = JsonRecord(text)
            _check_format(record, is_bailian)
            at_s = record.number("timestamp") / ticks_per_second
            if not (prompt := record.tokens("input_length", least=0)):
                notes.add(number, EMPTY_PROMPT)
                continue
            if not (output := record.tokens("output_length", least=0)):
                notes.add(number, EMPTY_REPLY)
            yield number, Arrival(at_s, prompt, max(output, 1), prefix=_prefix(record, prompt, block_tokens))
        except RowError as error:
            raise TrafficError(f"{file}:{number}: {error}") from None


def _check_format(record: JsonRecord, is_bailian: bool) -> None:
    if not (record.has("timestamp") or record.has("input_length")):
        raise RowError(
            "this is neither a line of kvgate's request log nor one of a Mooncake trace, "
            "which has timestamp, input_length and output_length"
        )
    if ("chat_id" in record.fields) != is_bailian:
        raise RowError("either every line has chat_id and a time in seconds, or none has and times are in milliseconds")


def _prefix(record: JsonRecord, prompt_tokens: int, block_tokens: int) -> Prefix | None:
    parts = record.fields.get("hash_ids")
    if parts is None or parts == []:
        return None
    if not (isinstance(parts, list) and all(type(part) is int and 0 <= part < _MAX_PART_ID for part in parts)):
        raise RowError("hash_ids must be a list of whole numbers, each from 0 and below 2^60")
    if (len(parts) - 1) * block_tokens > prompt_tokens:
        raise RowError(f"{len(parts)} hash_ids of {block_tokens} tokens each do not fit in {prompt_tokens}")
    return Prefix(tuple(parts), block_tokens)
