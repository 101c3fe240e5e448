"""The gateway's metrics: one table that defines them, and the instruments that Prometheus and OTLP read.

A call into the OpenTelemetry SDK costs 10 to 20 microseconds, which is too much for every token. So the event loop only
updates plain dictionaries, and the SDK observes them when it collects, in the thread of a scrape or of the exporter.

The SDK has no observable histogram. For Prometheus alone, `ScrapedHistogram` fills that gap. With OTLP export the SDK's
own histogram is used, because only it obeys the variables that choose delta temporality or exponential buckets.
"""

import logging
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics.export import CardinalityLimits, MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.report import Report, TierEvent, TierFault, TierMove
from kvgate.gateway.backend_state import BackendState, host_blocks, is_sized
from kvgate.gateway.charge import prompt_tokens_done
from kvgate.gateway.errors import StartError
from kvgate.gateway.telemetry.export import sdk_disabled
from kvgate.gateway.telemetry.labels import prompt_size
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.sessions import SessionEvent
from kvgate.gateway.telemetry.summary import RequestSummary
from kvgate.policies.contract.model import Contract, Mode

MAX_SERIES = 20_000  # for each metric; any more are folded into one series marked as overflow
MAX_BUDGET_BOUNDS = 32  # every class has every bound, so without a limit a scrape grows with the square of the classes
_UTILIZATION_WINDOW_S = 10.0

# The bounds that the GenAI conventions advise, with more for long prompts.
_DURATION_BOUNDS_S = [0.01 * 2**doublings for doublings in range(14)]
_TTFT_BOUNDS_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60]
_TPOT_BOUNDS_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]

_log = logging.getLogger(__name__)

_Series = tuple[str | None, ...]  # a value for each of a metric's labels; None where the label does not apply
_Sample = tuple[str, float | None, _Series]  # a gauge's name, its value if it has one, and its series


class MetricSpec(NamedTuple):
    """A metric's definition, in OpenTelemetry's terms. Prometheus derives its names from these."""

    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    labels: tuple[str, ...]
    description: str

    def attributes(self, series: _Series) -> dict[str, str]:
        return {label: value for label, value in zip(self.labels, series, strict=True) if value is not None}


def _labels(names: str) -> tuple[str, ...]:
    return tuple(name if "." in name else f"kvgate.{name}" for name in names.split())


_GEN_AI = "class tenant gen_ai.operation.name gen_ai.provider.name gen_ai.request.model prompt_size lane"

# fmt: off
_TABLE: tuple[tuple[str, Literal["counter", "gauge", "histogram"], str, str, str], ...] = (
    # Name, kind, unit, labels and description. A label with no dot takes the prefix "kvgate."
    ("gen_ai.server.time_to_first_token", "histogram", "s", _GEN_AI, "TTFT: from arrival to the first token"),
    ("gen_ai.server.time_per_output_token", "histogram", "s", _GEN_AI, "TPOT: a request's mean gap between tokens"),
    ("gen_ai.server.request.duration", "histogram", "s", f"{_GEN_AI} error.type", "From arrival to the end"),
    ("kvgate.token_gap", "histogram", "s", "class", "Inter-token latency: each gap between two tokens of a reply"),
    ("kvgate.queue.time", "histogram", "s", "class", "From arrival until a backend took the request"),
    ("kvgate.requests", "counter", "{request}", "class tenant outcome", "Requests by outcome"),
    ("kvgate.decisions", "counter", "{decision}", "class tenant decision reason", "Admission decisions by reason"),
    ("kvgate.would", "counter", "{decision}", "class tenant decision reason", "Decisions that enforcing would make"),
    ("kvgate.tokens", "counter", "{token}", "class tenant backend kind", "Prompt, cached and generated tokens"),

    ("kvgate.class.attainment", "gauge", "{ratio}", "class", "Share of recently offered requests that met the SLO"),
    ("kvgate.class.error_budget_left", "gauge", "{ratio}", "class", "Share of the 5% error budget that is left"),
    ("kvgate.class.p95", "gauge", "s", "class latency", "Recent p95 of TTFT and TPOT"),
    ("kvgate.class.budget", "gauge", "s", "class latency", "The contract's p95 budgets for TTFT and TPOT"),
    ("kvgate.class.observed", "gauge", "", "class", "1 while the class has `mode: observe`"),
    ("kvgate.class.forecast_ratio", "gauge", "{ratio}", "class", "Recent median of TTFT over its forecast"),
    ("kvgate.class.forecast_within_2x", "gauge", "{ratio}", "class", "Share of recent TTFTs within 2x of the forecast"),
    ("kvgate.tenant.attainment", "gauge", "{ratio}", "tenant", "Share of recently offered requests that met the SLO"),
    ("kvgate.tenant.error_budget_left", "gauge", "{ratio}", "tenant", "Share of the 5% error budget that is left"),

    ("kvgate.session.events", "counter", "{event}", "class event", "Sessions begun, refused, interrupted and resumed"),
    ("kvgate.sessions.error_budget_left", "gauge", "{ratio}", "class", "What is left of the 5% that may break"),
    ("kvgate.sessions.live", "gauge", "{session}", "class", "Sessions that room is kept for, paused ones included"),
    ("kvgate.sessions.paused", "gauge", "{session}", "class", "Live sessions that are between turns"),
    ("kvgate.sessions.kept_tokens", "gauge", "{token}", "class", "Tokens of context that paused sessions have"),

    ("kvgate.backend.up", "gauge", "", "backend", "1 while the backend takes requests"),
    ("kvgate.backend.replicas", "gauge", "{replica}", "backend", "Replicas that take requests"),
    ("kvgate.demand.replicas", "gauge", "{replica}", "backend", "Replicas that all recent arrivals would keep busy"),
    ("kvgate.replica.up", "gauge", "", "backend replica", "1 while this replica of an engine takes requests"),
    ("kvgate.replica.requests", "gauge", "{request}", "backend replica", "Sequences in prefill, in decode or swapped"),
    ("kvgate.replica.kv.pressure", "gauge", "{ratio}", "backend replica", "KV pressure of this replica of an engine"),
    ("kvgate.queue.requests", "gauge", "{request}", "backend queue", "Requests in each queue"),
    ("kvgate.batch_lane.requests", "gauge", "{request}", "backend", "Requests waiting or running in the batch lane"),

    ("kvgate.kv.pressure", "gauge", "{ratio}", "backend", "Share of KV blocks that admitted requests claim"),
    ("kvgate.kv.blocks", "gauge", "{block}", "backend state", "KV blocks that are held, cached or free"),
    ("kvgate.kv.host.blocks", "gauge", "{block}", "backend state", "Host tier blocks that are held, cached or free"),
    ("kvgate.kv.tier.moves", "counter", "{block}", "backend move", "Blocks moved between the device and the tiers"),
    ("kvgate.kv.tier.faults", "counter", "{fault}", "backend cause", "Faults of the shared tier, by cause"),
    ("kvgate.kv.per_active_token", "gauge", "By", "backend", "Bytes of held blocks per token of a running sequence"),
    ("kvgate.kv.empty_slots", "gauge", "{slot}", "backend", "Token slots of held blocks that hold no token"),
    ("kvgate.kv.leaks", "counter", "{leak}", "backend", "Audits of the block pool that found a leak"),
    ("kvgate.prefix.hit_rate", "gauge", "{ratio}", "backend", "Share of all prompt tokens so far that were cached"),

    ("kvgate.preemptions", "counter", "{preemption}", "backend", "Sequences that had to give up their blocks"),
    ("kvgate.speculation.guessed", "counter", "{token}", "backend", "Draft tokens that a step verified"),
    ("kvgate.speculation.accepted", "counter", "{token}", "backend", "Draft tokens that were accepted"),
    ("kvgate.device.utilization", "gauge", "{ratio}", "backend", "Share of the last 10 s spent inside engine steps"),
    ("kvgate.device.busy", "counter", "s", "backend", "Time spent inside engine steps"),
    ("kvgate.cost_model.error", "gauge", "{ratio}", "backend", "Recent mean relative error of predicted step times"),
    ("kvgate.engine.restarts", "counter", "{restart}", "backend", "Restarts of an embedded engine"),

    ("kvgate.store.up", "gauge", "", "", "0 while Redis is unreachable and state.on_outage applies"),
    ("kvgate.reloads", "counter", "{reload}", "outcome", "Reloads of the contract, applied or rejected"),
    ("kvgate.unknown_routes", "counter", "{request}", "route", "Requests for a route that kvgate does not have"),
    ("kvgate.request_log.lost", "counter", "{line}", "", "Request log lines that were never written"),
)
# fmt: on
METRICS = {name: MetricSpec(kind, unit, _labels(labels), text) for name, kind, unit, labels, text in _TABLE}
_SAMPLED = [name for name, spec in METRICS.items() if spec.kind == "gauge" and spec.labels]


class ScrapedHistogram(Collector):
    """A histogram of seconds, rendered as the SDK's Prometheus exporter would. One thread records; any may collect."""

    def __init__(self, name: str, spec: MetricSpec, bounds_s: Sequence[float], max_series: int) -> None:
        self._name = f"{name.replace('.', '_')}_seconds"
        self._spec = spec
        self._bounds_s = tuple(bounds_s)
        self._max_series = max_series
        self._rows: dict[_Series | None, list[float]] = {}  # a count for each bucket, then the sum; None is overflow

    def record(self, seconds: float, series: _Series) -> None:
        if (row := self._rows.get(series)) is None:
            key = series if len(self._rows) < self._max_series else None
            row = self._rows.setdefault(key, [0] * (len(self._bounds_s) + 2))
        row[bisect_left(self._bounds_s, seconds)] += 1
        row[-1] += seconds

    def collect(self) -> Iterable[HistogramMetricFamily]:
        rows = [
            ({"otel.metric.overflow": "true"} if series is None else self._spec.attributes(series), row.copy())
            for series, row in self._rows.copy().items()
        ]
        keys = sorted({key for attributes, _ in rows for key in attributes})
        labels = [key.replace(".", "_") for key in keys]
        family = HistogramMetricFamily(self._name, self._spec.description, labels=labels)
        bounds = [*map(str, self._bounds_s), "+Inf"]
        for attributes, (*counts, total_s) in rows:
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([attributes.get(key, "") for key in keys], buckets, total_s)
        return [family] if rows else []


@dataclass(slots=True)
class _BackendActivity:
    """The history behind a backend's prefix hit rate and utilization."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    steps: deque[tuple[float, float]] = field(default_factory=deque)  # start and end

    def add_step(self, step_s: float, now_s: float) -> None:
        self.steps.append((now_s - step_s, now_s))
        while self.steps[0][1] < now_s - _UTILIZATION_WINDOW_S:
            self.steps.popleft()

    def utilization(self, now_s: float, replicas: int) -> float:
        since_s = now_s - _UTILIZATION_WINDOW_S
        busy_s = sum(end_s - max(start_s, since_s) for start_s, end_s in self.steps if end_s > since_s)
        return min(1.0, busy_s / _UTILIZATION_WINDOW_S / replicas)  # reports that arrive in a bunch seem to overlap


class Metrics:
    """An instrument for each row of the table, in a meter provider and a Prometheus registry of their own."""

    def __init__(self, contract: Contract, resource: Resource, *, export: bool) -> None:
        """Raises StartError."""
        self._registry = CollectorRegistry()
        self._scraping = threading.Lock()  # two scrapes at once would take each other's data from the reader
        kinds = sdk.ObservableCounter, sdk.Histogram, sdk.ObservableGauge
        limits: CardinalityLimits = dict.fromkeys(kinds, MAX_SERIES)
        readers: list[MetricReader] = [
            PrometheusMetricReader(scope_info_enabled=False, registry=self._registry, cardinality_limits=limits)
        ]
        if export:
            try:
                readers.append(PeriodicExportingMetricReader(OTLPMetricExporter(), cardinality_limits=limits))
            except ValueError as error:
                raise StartError(f"An OTEL_METRIC_EXPORT_* variable cannot be used: {error}") from error
        self._provider = sdk.MeterProvider(readers, resource, sdk.AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        meter = self._provider.get_meter("kvgate")

        self._activity: defaultdict[str, _BackendActivity] = defaultdict(_BackendActivity)
        self._values: dict[str, dict[_Series, float]] = {name: {} for name in METRICS}  # of counters and gauges
        for name, spec in METRICS.items():
            if spec.kind == "counter":
                meter.create_observable_counter(name, [partial(self._observe, name)], spec.unit, spec.description)
            elif spec.kind == "gauge":
                meter.create_observable_gauge(name, [partial(self._observe, name)], spec.unit, spec.description)

        def histogram(name: str, bounds_s: Sequence[float]) -> Callable[[float, _Series], None]:
            spec = METRICS[name]
            if not (export or sdk_disabled()):
                self._registry.register(scraped := ScrapedHistogram(name, spec, bounds_s, MAX_SERIES))
                return scraped.record
            instrument = meter.create_histogram(
                name, spec.unit, spec.description, explicit_bucket_boundaries_advisory=bounds_s
            )
            attributes = lru_cache(MAX_SERIES)(spec.attributes)
            return lambda seconds, series: instrument.record(seconds, attributes(series))

        self._ttft_bounds = sorted({float(bound) for bound in (*_TTFT_BOUNDS_S, *_budgets_s(contract, "p95_ttft_ms"))})
        self._tpot_bounds = sorted({float(bound) for bound in (*_TPOT_BOUNDS_S, *_budgets_s(contract, "p95_tpot_ms"))})
        self._duration = histogram("gen_ai.server.request.duration", _DURATION_BOUNDS_S)
        self._ttft = histogram("gen_ai.server.time_to_first_token", self._ttft_bounds)
        self._tpot = histogram("gen_ai.server.time_per_output_token", self._tpot_bounds)
        self._queue_time = histogram("kvgate.queue.time", self._ttft_bounds)
        self.token_gap = histogram("kvgate.token_gap", self._tpot_bounds)
        self._start_rare_counters(contract)

    def add(self, counter: str, amount: float, *series: str | None) -> None:
        """Increments a counter. The labels' values come in the table's order."""
        values = self._values[counter]
        values[series] = values.get(series, 0) + amount

    def put(self, name: str, value: float) -> None:
        """Sets a metric that has no labels."""
        self._values[name][()] = value

    def start_session_counters(self, contract: Contract) -> None:
        """At zero, since the broken sessions are the difference of two of them."""
        for name in contract.traffic_classes:
            for event in SessionEvent:
                self.add("kvgate.session.events", 0, name, event.value)

    def record_request(self, record: RequestRecord, summary: RequestSummary, tenant: str | None) -> None:
        """`tenant` is the tenant's label, which is not always its name."""
        admission, traffic_class, add = record.admission, record.traffic_class, self.add
        add("kvgate.requests", 1, traffic_class, tenant, str(summary.outcome))
        for counter, rulings in (("kvgate.decisions", record.rulings), ("kvgate.would", record.would)):
            for ruling in rulings:
                reason = ruling.reason.value if ruling.reason else None
                add(counter, 1, traffic_class, tenant, str(ruling.decision), reason)

        size = None if record.prompt_tokens is None else prompt_size(record.prompt_tokens)
        lane = "batch" if summary.in_batch_lane else None
        gen_ai = traffic_class, tenant, record.operation, "kvgate", record.model, size, lane
        self._duration(record.ended_s - record.arrived_s, (*gen_ai, summary.error_type))
        if admission is None or (backend := summary.backend) is None:
            return
        self._queue_time(summary.queue_s or 0.0, (traffic_class,))
        if summary.error_type is None and summary.ttft_s is not None:
            self._ttft(summary.ttft_s, gen_ai)
            if summary.tpot_s is not None:
                self._tpot(summary.tpot_s, gen_ai)
        prompt, cached, activity = prompt_tokens_done(admission), admission.usage.cached_tokens, self._activity[backend]
        add("kvgate.tokens", prompt, traffic_class, tenant, backend, "prompt")
        add("kvgate.tokens", cached, traffic_class, tenant, backend, "cached")
        add("kvgate.tokens", admission.usage.generated_tokens, traffic_class, tenant, backend, "generated")
        activity.prompt_tokens += max(prompt, cached)
        activity.cached_tokens += cached

    def record_step(self, backend: str, report: Report, now_s: float) -> None:
        if report.step_s > 0:
            self._activity[backend].add_step(report.step_s, now_s)
            self.add("kvgate.device.busy", report.step_s, backend)
        if report.draft_tokens:
            self.add("kvgate.speculation.guessed", report.draft_tokens, backend)
            self.add("kvgate.speculation.accepted", report.accepted_tokens, backend)
        if report.preemptions:
            self.add("kvgate.preemptions", report.preemptions, backend)
        if report.tier_events:
            self._add_tier_events(backend, report.tier_events)

    def sample(
        self, contract: Contract, states: Mapping[str, BackendState], attainment: Mapping[str, Any], now_s: float
    ) -> None:
        """Takes the gauges of backends and SLOs, which are read from the gateway's state."""
        samples = list(_slo_gauges(attainment))
        for backend in dict.fromkeys([*contract.backends, *states]):
            samples += _backend_gauges(backend, states.get(backend), self._activity[backend], now_s)
        for backend, spec in contract.backends.items():
            for replica in filter(None, spec.engine.replica_names):
                samples += _replica_gauges(backend, replica, states.get(backend))
        gauges: dict[str, dict[_Series, float]] = {name: {} for name in _SAMPLED}
        for name, value, series in samples:
            if value is not None:
                gauges[name][series] = value
        self._values |= gauges  # each is replaced whole, so that another thread never sees half of one

    def budgets_without_a_bound_s(self, contract: Contract) -> list[float]:
        """Bounds are fixed for a histogram's life, so a reload can bring budgets that are not among them."""
        ttft_budgets, tpot_budgets = _budgets_s(contract, "p95_ttft_ms"), _budgets_s(contract, "p95_tpot_ms")
        return sorted(ttft_budgets.difference(self._ttft_bounds) | tpot_budgets.difference(self._tpot_bounds))

    def prometheus(self) -> tuple[bytes, str]:
        """The text of a scrape, and its content type."""
        with self._scraping:
            return generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4

    def close(self) -> None:
        self._provider.shutdown()

    def _observe(self, name: str, _: CallbackOptions) -> Iterable[Observation]:
        """Runs in a reader's thread, so it works from a copy."""
        attributes = METRICS[name].attributes
        return [Observation(value, attributes(series)) for series, value in self._values[name].copy().items()]

    def _start_rare_counters(self, contract: Contract) -> None:
        """A counter that is born at 1 shows no increase, so an alert would miss the first event."""
        for backend, spec in contract.backends.items():
            for name in ("preemptions", "engine.restarts", "kv.leaks", "speculation.guessed", "speculation.accepted"):
                self.add(f"kvgate.{name}", 0, backend)
            if spec.engine.host_tokens:
                self._add_tier_events(backend, dict.fromkeys([*TierMove, *TierFault], 0))
        for outcome in ("applied", "rejected"):
            self.add("kvgate.reloads", 0, outcome)
        self.add("kvgate.request_log.lost", 0)
        self.start_session_counters(contract)

    def _add_tier_events(self, backend: str, events: Mapping[TierEvent, int]) -> None:
        for event, count in events.items():
            counter = "kvgate.kv.tier.moves" if isinstance(event, TierMove) else "kvgate.kv.tier.faults"
            self.add(counter, count, backend, event.value)


def _backend_gauges(
    name: str, state: BackendState | None, activity: _BackendActivity, now_s: float
) -> Iterator[_Sample]:
    yield "kvgate.backend.up", int(state is not None and state.up), (name,)
    if state is None:
        return
    yield "kvgate.backend.replicas", sum(each.up and not each.retired for each in state.replicas.values()), (name,)
    yield "kvgate.demand.replicas", state.demand_replicas, (name,)
    load = state.load
    queues = {"admission": state.admission, "prefill": load.prefill, "decode": load.decode, "swapped": load.swapped}
    for queue, length in queues.items():
        yield "kvgate.queue.requests", length, (name, queue)
    yield "kvgate.batch_lane.requests", state.batch_lane, (name,)
    yield "kvgate.kv.pressure", state.pressure_percent / 100, (name,)
    yield "kvgate.kv.blocks", load.held_blocks, (name, "held")
    yield "kvgate.kv.blocks", load.cached_blocks, (name, "cached")
    yield "kvgate.kv.blocks", load.free_blocks if is_sized(load) else None, (name, "free")
    if load.host_blocks:
        for kind, blocks in host_blocks(load).items():
            yield "kvgate.kv.host.blocks", blocks, (name, kind)
    held_bytes = load.held_blocks * BLOCK_TOKENS * state.capacity.kv_bytes_per_token
    yield "kvgate.kv.per_active_token", _ratio(held_bytes, load.active_tokens), (name,)
    yield "kvgate.kv.empty_slots", load.empty_slots, (name,)
    yield "kvgate.prefix.hit_rate", _ratio(activity.cached_tokens, activity.prompt_tokens), (name,)
    yield "kvgate.device.utilization", activity.utilization(now_s, len(state.replicas) or 1), (name,)
    yield "kvgate.cost_model.error", state.costs.error, (name,)


def _replica_gauges(backend: str, replica: str, of_backend: BackendState | None) -> Iterator[_Sample]:
    state, series = of_backend.replicas.get(replica) if of_backend else None, (backend, replica)
    yield "kvgate.replica.up", int(state is not None and state.up), series
    if state is not None:
        yield "kvgate.replica.requests", state.load.prefill + state.load.decode + state.load.swapped, series
        yield "kvgate.replica.kv.pressure", state.pressure_percent / 100, series


def _slo_gauges(attainment: Mapping[str, Any]) -> Iterator[_Sample]:
    for kind, reports in (("class", attainment["classes"]), ("tenant", attainment["tenants"])):
        for name, report in reports.items():
            for figure in ("attainment", "error_budget_left"):
                yield f"kvgate.{kind}.{figure}", report["recent"][figure], (name,)
    for name, report in attainment["classes"].items():
        yield "kvgate.class.observed", int(report["mode"] is Mode.OBSERVE), (name,)
        yield "kvgate.class.forecast_ratio", report["forecast"]["median_ratio"], (name,)
        yield "kvgate.class.forecast_within_2x", report["forecast"]["within_2x"], (name,)
        yield "kvgate.sessions.error_budget_left", report["recent"]["sessions"]["error_budget_left"], (name,)
        for figure, value in report["sessions"].items():
            yield f"kvgate.sessions.{figure}", value, (name,)
        for gauge, part in (("kvgate.class.p95", "recent"), ("kvgate.class.budget", "budget")):
            for latency in ("ttft", "tpot"):
                milliseconds = report[part][f"p95_{latency}_ms"]
                yield gauge, None if milliseconds is None else milliseconds / 1000, (name, latency)


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _budgets_s(contract: Contract, key: Literal["p95_ttft_ms", "p95_tpot_ms"]) -> set[float]:
    """The classes' budgets for one latency, as bucket bounds."""
    budgets_ms = (getattr(each, key) for each in contract.traffic_classes.values())
    budgets_s = list(dict.fromkeys(budget_ms / 1000 for budget_ms in budgets_ms if budget_ms is not None))
    if len(budgets_s) > MAX_BUDGET_BOUNDS:
        message = "the contract has %d different %s, and only the first %d are bucket bounds; attainment is still exact"
        _log.warning(message, len(budgets_s), key, MAX_BUDGET_BOUNDS)
    return set(budgets_s[:MAX_BUDGET_BOUNDS])
