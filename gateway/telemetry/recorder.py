"""The gateway's one entry to telemetry, which passes each event on to the metrics, traces, logs and SLO tracker."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvgate.engine.scheduling.report import Report
from kvgate.gateway.backend_state import BackendState
from kvgate.gateway.telemetry.export import exports, resource_for
from kvgate.gateway.telemetry.labels import OTHER, TenantLabels
from kvgate.gateway.telemetry.logs import JsonLog, RecentDecision, request_fields
from kvgate.gateway.telemetry.metrics import Metrics
from kvgate.gateway.telemetry.observation import ObservationTracker
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.replay import replay_fields
from kvgate.gateway.telemetry.slo import SloTracker
from kvgate.gateway.telemetry.summary import summary_of
from kvgate.gateway.telemetry.tracing import RequestTracer
from kvgate.policies.contract.model import Contract

CLOSE_WAIT_S = 5.0
RECENT_DECISIONS = 50
_GAUGE_REFRESH_S = 1.0
_HELD_KEYS = ("live", "paused", "kept_tokens")

_log = logging.getLogger(__name__)


class Telemetry:
    """The recorder of all that the gateway reports. Use it only on the event loop, where it also calls `states`."""

    def __init__(
        self,
        contract: Contract,
        states: Callable[[], Mapping[str, BackendState]],
        request_log: Path | None,
        clock: Callable[[], float] = time.monotonic,
        step_log: Path | None = None,
    ) -> None:
        """Raises StartError for an OTEL_* variable or a log's path that cannot be used."""
        exports_spans, self._exports_metrics = exports("TRACES"), exports("METRICS")
        self._contract = self._first_contract = contract
        self._states = states
        self._clock = clock
        self._tenant_labels = TenantLabels(contract)
        self._slo = SloTracker()
        self._observations = ObservationTracker()
        self._recent: deque[RecentDecision] = deque(maxlen=RECENT_DECISIONS)  # newest first
        self.store_is_up: Callable[[], bool] = lambda: True  # only Redis can be down
        self._closed = False
        self._request_log = JsonLog(request_log, "request log")
        resource = resource_for(contract)
        with ExitStack() as undo:
            undo.callback(self._request_log.close, CLOSE_WAIT_S)
            self._step_log = None if step_log is None else JsonLog(step_log, "step log")
            if self._step_log:
                undo.callback(self._step_log.close, CLOSE_WAIT_S)
            self._tracer = RequestTracer(resource) if exports_spans else None
            if self._tracer:
                undo.callback(self._tracer.close)
            self.metrics = Metrics(contract, resource, export=self._exports_metrics)
            undo.pop_all()

    @property
    def recent_decisions(self) -> list[dict[str, Any]]:
        return [decision.row() for decision in self._recent]

    async def keep_gauges_fresh(self) -> None:
        """The exporter's thread must not touch the gateway's state, so the loop leaves it a copy every second."""
        while self._exports_metrics:
            await asyncio.sleep(_GAUGE_REFRESH_S)
            asyncio.get_running_loop().call_soon(self._sample_gauges)  # so a fault is logged, and fails nothing

    def record(self, record: RequestRecord) -> None:
        """Call once for each request, when it has ended, however it ended."""
        summary, now_s = summary_of(record), self._clock()
        tenant = None if record.tenant is None else self._tenant_labels.label(record.tenant)
        self.metrics.record_request(record, summary, tenant)
        for event in self._slo.add(record, summary, tenant, now_s):
            self.metrics.add("kvgate.session.events", 1, record.traffic_class, event.value)
        self._observations.add(record, summary, now_s)

        emitted, arrived_ns = self._contract.observability.emit_per_request, record.arrived_unix_ns
        fields = request_fields(record, summary, emitted)
        if not record.params.batch:  # a job's lines would crowd out every caller
            recent = RecentDecision(arrived_ns, fields, record.prompt_tokens, record.rulings, record.would, summary)
            self._recent.appendleft(recent)
        trace_id = self._tracer.emit(record, summary.outcome, fields, emitted) if self._tracer else None
        for_replay = replay_fields(record, self._contract)
        self._request_log.append({"arrived_at": arrived_ns // 1000 / 1e6}, fields, for_replay, {"trace_id": trace_id})

    def observe_report(self, backend: str, report: Report, replica: str = "") -> None:
        """Records an engine's step."""
        if self._step_log and (timing := report.timing):
            where = {"ended_at": round(time.time(), 6), "backend": backend, "replica": replica or None}
            times = {"forecast_s": round(timing.forecast_s, 6), "measured_s": round(timing.measured_s, 6)}
            work = {name: amount for name, amount in timing.work._asdict().items() if name != "steps"}
            self._step_log.append(where, work, times)
        self.metrics.record_step(backend, report, self._clock())

    def reload(self, contract: Contract) -> str | None:
        """Follows the new contract. Returns a sentence if some of it shows in telemetry only after a restart."""
        self._contract = contract
        self._tenant_labels.reload(contract)
        self.metrics.start_session_counters(contract)
        self._slo.keep_tenants([OTHER, *self._tenant_labels.named])
        stale = [
            f"the new `{key}` as a label"
            for key in ("service", "model_class")
            if getattr(contract, key) != getattr(self._first_contract, key)
        ]
        if budgets_s := self.metrics.budgets_without_a_bound_s(contract):
            stale.append(f"histogram bucket bounds at {', '.join(f'{1000 * s:g}' for s in budgets_s)} ms")
        if not stale:
            return None
        return f"Telemetry needs a restart for {' and '.join(stale)}; attainment already follows the new contract."

    async def scrape(self) -> tuple[bytes, str]:
        """The body of /metrics and its content type, rendered in a thread: many series would stall every stream."""
        self._sample_gauges()
        return await asyncio.to_thread(self.metrics.prometheus)

    def attainment(self) -> dict[str, Any]:
        """The `classes` and `tenants` parts of /kvgate/status."""
        report, states = self._slo.report(self._contract.traffic_classes.values(), self._clock()), self._states()
        for name, of_class in report["classes"].items():
            held = [state.sessions[name] for state in states.values() if name in state.sessions]
            of_class["sessions"] = {key: sum(getattr(each, key) for each in held) for key in _HELD_KEYS}
            of_class |= self._observations.report(self._contract.traffic_classes[name], self._clock())
        return report

    def close(self) -> None:
        """Sends and writes what is waiting, waiting at most CLOSE_WAIT_S. Safe to repeat."""
        if self._closed:
            return
        self._closed = True
        if self._exports_metrics:
            self._sample_gauges()
        # In threads, because the SDK would wait out each of its timeouts in turn for a collector that hangs.
        closes = [self.metrics.close] if self._tracer is None else [self.metrics.close, self._tracer.close]
        closers = [threading.Thread(target=close, name="kvgate-export-close", daemon=True) for close in closes]
        deadline_s = time.monotonic() + CLOSE_WAIT_S
        for closer in closers:
            closer.start()
        for log in filter(None, (self._request_log, self._step_log)):
            log.close(max(0.0, deadline_s - time.monotonic()))
        for closer in closers:
            closer.join(max(0.0, deadline_s - time.monotonic()))
        if any(closer.is_alive() for closer in closers):
            _log.warning("The collector did not answer in %g s, so the last spans or metrics are lost.", CLOSE_WAIT_S)

    def _sample_gauges(self) -> None:
        self.metrics.sample(self._contract, self._states(), self.attainment(), self._clock())
        self.metrics.put("kvgate.store.up", int(self.store_is_up()))
        self.metrics.put("kvgate.request_log.lost", self._request_log.lost_lines)
