"""Evidence from a request log."""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from math import inf
from statistics import median

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.gateway.telemetry.sessions import EndedTurn, SessionEvent, SessionTotals, SessionTracker
from kvgate.gateway.telemetry.slo import WINDOW_S
from kvgate.gateway.telemetry.work_share import TenantWork, dominant_tenant, shares_of
from kvgate.lab import LabError
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, ForecastAccuracy, RequestStats
from kvgate.lab.diagnosis.log_entry import LogEntry, read_entry
from kvgate.lab.traffic.rows import RowError, read_lines
from kvgate.policies.attainment import p95_ms
from kvgate.policies.decisions import Reason

LEAST_FAILURES = 3  # in a row at the end of a log, which show a backend to be down
_MOST_RATIO = 1e15  # JSON has no infinity
_IN_LANE = (Outcome.BATCH_LANE, Outcome.BATCH_JOB)


def read_log(file: str, last_minutes: float | None, progress: Callable[[float], None]) -> Evidence:
    """Raises LabError."""
    notes: list[str] = []
    rows: Iterable[LogEntry] = _rows(file, notes, progress)
    return replace(_evidence(rows if last_minutes is None else _latest(rows, 60 * last_minutes)), notes=notes)


def _rows(file: str, notes: list[str], progress: Callable[[float], None]) -> Iterator[LogEntry]:
    """Skips what is not a record, such as the server's own messages or an unfinished last line."""
    good = bad = 0
    first_fault = f"{file}:1: the file is empty"
    for number, text in read_lines(file, progress):
        if not text.strip():
            continue
        try:
            yield read_entry(text)
            good += 1
        except RowError as error:
            first_fault = first_fault if bad else f"{file}:{number}: {error}"
            bad += 1
    if not good:
        raise LabError(f"{first_fault}, and no line is a record from `kvgate serve --request-log`")
    if bad:
        notes.append(f"{bad:,} of {good + bad:,} lines were left out. The first is {first_fault}.")


def _latest(rows: Iterable[LogEntry], seconds: float) -> list[LogEntry]:
    """Lines are in the order of ending, so only roughly in that of arrival."""
    kept: deque[LogEntry] = deque()
    since = -inf
    for row in rows:
        kept.append(row)
        since = max(since, row.arrived_at - seconds)
        while kept[0].arrived_at < since:
            kept.popleft()
    return [row for row in kept if row.arrived_at >= since]


def _evidence(rows: Iterable[LogEntry]) -> Evidence:
    classes, tenants = defaultdict[str, RequestStats](RequestStats), defaultdict[str, RequestStats](RequestStats)
    latencies = defaultdict[str, tuple["array[float]", ...]](lambda: (array("d"), array("d")))
    backends = Counter[str]()
    sessions, events = SessionTracker(WINDOW_S), defaultdict[str, Counter[SessionEvent]](Counter)
    ratios = defaultdict[str, "array[float]"](lambda: array("d"))
    work, outage = _Work(), _Outage()
    first, last = inf, -inf
    for row in rows:
        first, last = min(first, row.arrived_at), max(last, row.arrived_at)
        name = row.traffic_class or NO_CLASS
        _count(classes[name], row)
        if row.session and row.turn:
            turn = EndedTurn(name, row.session, row.turn, row.outcome, row.refusal, row.ttft_s)
            events[name].update(sessions.add(turn, row.arrived_at))
        if row.tenant:
            _count(tenants[row.tenant], row)
        if row.would:
            classes[name].would[row.would.rpartition(",")[2]] += 1
        if row.forecast_ttft_s and row.ttft_s and row.outcome not in _IN_LANE:
            ratios[name].append(row.ttft_s / row.forecast_ttft_s)
        work.add(row)
        outage.add(row)
        if row.backend:
            backends[row.backend] += 1
        for samples, seconds in zip(latencies[name], (row.ttft_s, row.tpot_s), strict=True):
            if seconds is not None and row.outcome not in _IN_LANE:
                samples.append(seconds)
    for name, stats in classes.items():
        stats.p95_ttft_ms, stats.p95_tpot_ms = map(p95_ms, latencies[name])
        stats.sessions = SessionTotals.of(events[name])
        if each := ratios[name]:
            within_2x = sum(0.5 <= ratio <= 2 for ratio in each) / len(each)
            stats.forecast = ForecastAccuracy(len(each), round(min(median(each), _MOST_RATIO), 3), within_2x)
    shares = shares_of(work.by_tenant())
    for name, share in shares.items():
        tenants[name].work_share = share.work_share
    window = " to ".join(f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S}" for at in (first, last)) + " UTC"
    busiest = [name for name, _ in backends.most_common()]
    dominant = dominant_tenant(shares)
    return Evidence(window, dict(classes), dict(tenants), busiest, down=outage.backends(), dominant_tenant=dominant)


class _Work:
    """The work that each tenant asked for. A log has no step costs, so it is counted in tokens to compute."""

    def __init__(self) -> None:
        self._tokens = defaultdict[str, float](float)
        self._unanswered = Counter[tuple[str, str | None]]()  # by tenant and class
        self._replies = Counter[str | None]()  # these two by class
        self._reply_tokens = defaultdict[str | None, float](float)

    def add(self, row: LogEntry) -> None:
        if not row.tenant or row.outcome in (Outcome.REJECTED, Outcome.BATCH_JOB):
            return
        self._tokens[row.tenant] += max(row.prefill_tokens + (row.generated_tokens or 0), 1)
        if row.generated_tokens:
            self._replies[row.traffic_class] += 1
            self._reply_tokens[row.traffic_class] += row.generated_tokens
        else:
            self._unanswered[row.tenant, row.traffic_class] += 1

    def by_tenant(self) -> dict[str, TenantWork]:
        """A request with no reply is taken to have asked for its class's usual one."""
        tokens = self._tokens.copy()
        for (tenant, name), count in self._unanswered.items():
            tokens[tenant] += count * self._reply_tokens[name] / max(self._replies[name], 1)
        return {tenant: TenantWork(amount) for tenant, amount in tokens.items()}


class _Outage:
    """The backends that are down as the log ends, however small a part of it that is."""

    def __init__(self) -> None:
        self._failures = Counter[str | None]()  # by class, since a backend last answered one of its requests
        self._backend_of: dict[str | None, str] = {}  # the latest; a refused request's line names none

    def add(self, row: LogEntry) -> None:
        if row.backend:
            self._backend_of[row.traffic_class] = row.backend
        has_reply = row.generated_tokens or row.ttft_s is not None  # an embedding has no tokens
        if row.missed_in is Stage.BACKEND and row.refusal != Reason.SHUTTING_DOWN:
            self._failures[row.traffic_class] += 1
        elif has_reply and self._failures:
            for name in [name for name in self._failures if self._backend_of.get(name, row.backend) == row.backend]:
                del self._failures[name]

    def backends(self) -> dict[str, str]:
        failures = Counter[str]()
        for name, count in self._failures.items():
            failures[self._backend_of.get(name, "NAME")] += count
        state = "down or failing, or else Redis is: the last {:,} requests for it were refused or failed"
        return {backend: state.format(count) for backend, count in failures.items() if count >= LEAST_FAILURES}


def _count(stats: RequestStats, row: LogEntry) -> None:
    stats.outcomes[row.outcome] += 1
    if row.outcome is Outcome.REJECTED and row.refusal:
        stats.rejected_for[row.refusal] += 1
    if row.missed_in:
        stats.missed_in[row.missed_in] += 1
    if row.outcome not in NOT_OFFERED:
        stats.prompt_tokens += int(row.prompt_tokens or 0)
        stats.generated_tokens += int(row.generated_tokens or 0)
