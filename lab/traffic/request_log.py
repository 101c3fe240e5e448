"""kvgate's own request log as traffic: each request as it was asked, whatever became of it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import ceil
from random import Random

from kvgate.gateway.telemetry.json_log import FORMAT_VERSION
from kvgate.lab.traffic import cells
from kvgate.lab.traffic.arrival import Arrival, TrafficError
from kvgate.lab.traffic.lines import Line, RowError
from kvgate.lab.traffic.notes import Notes
from kvgate.lab.traffic.records import NotJsonError, Record
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import ANONYMOUS

_REPLIES_REMEMBERED = 500  # for each class
_UNKNOWN_REPLY_TOKENS = 128
_LATEST_UNIX_S = 1e11
_NEEDED = ("prompt_tokens", "generated_tokens")


class RequestLogReader:
    """A reply that was refused or cut short has an unknown length. Its arrival holds minus the tokens that it did
    get, until `complete` draws a length from the whole replies in the log."""

    def __init__(self, file: str, notes: Notes) -> None:
        self._file, self._notes = file, notes
        self._whole = defaultdict[str | None, deque[int]](lambda: deque(maxlen=_REPLIES_REMEMBERED))

    def read(self, lines: Iterable[Line]) -> Iterator[Arrival]:
        for number, text in lines:
            if not text.strip():
                continue
            try:
                if arrival := self._arrival(Record(text), number):
                    yield arrival
            except NotJsonError:
                what = "a line is not a whole record" if text.endswith("\n") else "the last line is unfinished"
                self._notes.add(number, f"{what}, and is left out")
            except RowError as error:
                raise TrafficError(f"{self._file}:{number}: {error}") from None

    def complete(self, arrival: Arrival, rng: Random) -> Arrival:
        if arrival.output_tokens > 0:
            return arrival
        got = -arrival.output_tokens
        if longer := [tokens for tokens in self._whole.get(arrival.traffic_class, ()) if tokens > got]:
            return replace(arrival, output_tokens=rng.choice(longer))
        return replace(arrival, output_tokens=max(got + 1, arrival.max_tokens or _UNKNOWN_REPLY_TOKENS))

    def _arrival(self, record: Record, line: int) -> Arrival | None:
        if record.text("version") != str(FORMAT_VERSION):
            version = quote(record.text("version") or "none")
            raise RowError(f"this release reads request logs of version {FORMAT_VERSION}, and this line has {version}")
        if absent := [key for key in _NEEDED if key not in record.fields]:
            raise RowError(f"a replay needs {' and '.join(absent)}; list both under observability.emit_per_request")
        if (at_s := record.number("arrived_at")) > _LATEST_UNIX_S:
            raise RowError(f"arrived_at is in Unix seconds, and {at_s:.0f} is too large for that")
        if not record.has("prompt_tokens") or not record.tokens("prompt_tokens", least=0):
            self._notes.add(line, "a request that ended before its prompt was counted is left out")
            return None
        asked_class = cells.label(record.text("asked_class"), "asked_class")
        max_tokens = record.tokens("max_tokens") if record.has("max_tokens") else None
        generated, tenant = record.tokens("generated_tokens", least=0), cells.label(record.text("tenant"), "tenant")
        prompts, n = cells.counts(record.text("prompts"), record.text("n"))
        generated = ceil(generated / (prompts * n))  # the log has totals
        finish = record.text("finish_reason") if "finish_reason" in record.fields else "stop"
        if is_whole := generated > 0 and (finish == "stop" or generated == max_tokens):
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
            priority=cells.priority(record.text("priority"), "priority"),
            model=cells.label(record.text("asked_model"), "asked_model"),
            prompts=prompts,
            n=n,
            structured=cells.flag(record.text("structured"), "structured"),
            batch=cells.flag(record.text("batch"), "batch"),
        )

    def _stay_s(self, record: Record, generated: int, line: int) -> float | None:
        if record.has("time_to_first_token"):
            gap_s = record.number("time_per_output_token") if record.has("time_per_output_token") else 0.0
            return record.number("time_to_first_token") + generated * gap_s
        if record.has("queue_time") and not record.has("backend"):
            return record.number("queue_time")
        self._notes.add(line, "a caller who hung up at an unknown time stays to the end")
        return None
