"""The sizes and times of the answered requests in a request log."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import NamedTuple

from kvgate.lab.traffic.jsonl_trace import POOLING, cached_tokens_of
from kvgate.lab.traffic.rows import JsonRecord, RowError, parse_fanout, read_lines


class LoggedRequest(NamedTuple):
    """The sizes and times of a request that got a token. Token counts are for all its sequences together."""

    backend: str
    tenant: str
    plan: str | None
    traffic_class: str
    is_pooling: bool
    arrived_s: float
    started_s: float
    first_token_s: float
    tpot_s: float | None
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prompts: int
    sequences: int

    @property
    def steps(self) -> int:
        """Those after its first token."""
        return max(ceil(self.generated_tokens / self.sequences) - 1, 0) if self.tpot_s else 0

    @property
    def last_token_s(self) -> float:
        return self.first_token_s + self.steps * (self.tpot_s or 0.0)

    @property
    def total_tokens(self) -> int:
        """The length of one sequence at its end."""
        return ceil(self.prompt_tokens / self.prompts) + self.steps + 1


def logged_requests(path: str | Path, progress: Callable[[float], None] = lambda _: None) -> Iterator[LoggedRequest]:
    """Other lines are skipped, and it is for `open_traffic` to report the faulty ones. Raises TrafficError."""
    for _, text in read_lines(path, progress):
        if '"time_to_first_token"' in text:
            with suppress(RowError):
                yield _logged_request(JsonRecord(text))


def _logged_request(record: JsonRecord) -> LoggedRequest:
    arrived_s, ttft_s = record.number("arrived_at"), record.number("time_to_first_token")
    queue_s = record.number("queue_time") if record.has("queue_time") else 0.0
    prompt, (prompts, n) = record.tokens("prompt_tokens"), parse_fanout(record.text("prompts"), record.text("n"))
    return LoggedRequest(
        record.text("backend"),
        record.text("tenant"),
        record.text("plan") or None,
        record.text("class"),
        record.text("operation") in POOLING,
        arrived_s,
        arrived_s + min(queue_s, ttft_s),
        arrived_s + ttft_s,
        record.number("time_per_output_token") if record.has("time_per_output_token") else None,
        prompt,
        min(cached_tokens_of(record), prompt - 1) if record.has("cached_tokens") else 0,
        record.tokens("generated_tokens", least=0),
        prompts,
        prompts * n,
    )
