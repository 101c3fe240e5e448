"""Replays traffic against a contract, and searches for the smallest fleet that keeps it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvgate.lab.results import Agreement, Collector, Outcome, RequestResult, Summary
from kvgate.lab.results.agreement import LogComparer
from kvgate.lab.simulator.backend import Hardware, VirtualReplica
from kvgate.lab.simulator.request import SimulatedRequest
from kvgate.lab.simulator.simulation import Simulation
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.contract.model import Contract


@dataclass(frozen=True, slots=True)
class BackendUsage:
    """The utilization of one backend during a simulation."""

    replicas: int
    busy_percent: float  # of the time, the mean replica had a step to run
    peak_kv_percent: float  # of the fullest replica
    preemptions: int


@dataclass(frozen=True, slots=True)
class SimulationResult:
    """The summary of a simulation, and the utilization of each backend."""

    summary: Summary
    backends: Mapping[str, BackendUsage]
    agreement: Agreement | None = None  # if the traffic was a request log

    def as_json(self) -> dict[str, Any]:
        backends = {name: asdict(use) for name, use in self.backends.items()}
        return {
            **self.summary.as_json(),
            "backends": backends,
            "agreement": self.agreement and self.agreement.as_json(),
        }


@dataclass(frozen=True, slots=True)
class Replay:
    """Traffic at one rate and seed. The same values always give the same result."""

    traffic: Traffic
    rate: float = 1.0
    seed: int = 0
    progress: Callable[[float, str], None] = lambda *_: None  # called with the share done and a label
    without_admission: bool = False

    def run(
        self,
        contract: Contract,
        hardware: Mapping[str, Hardware],
        on_result: Callable[[int, RequestResult], None] = lambda *_: None,
    ) -> SimulationResult:
        """`on_result` is called as each attempt ends, with the index of its request in the traffic."""
        collector, comparer = Collector(contract.traffic_classes), LogComparer(contract)

        def on_end(attempt: SimulatedRequest) -> None:
            collector.add(result := attempt.result())
            comparer.add(result)
            on_result(attempt.serial, result)

        simulation = Simulation(
            contract, hardware, self.seed, on_end, fast_forward=True, without_admission=self.without_admission
        )
        simulation.play(self._arrivals())
        usage = {name: _usage(replicas, simulation.clock()) for name, replicas in simulation.replicas.items()}
        summary = collector.summary()
        return SimulationResult(summary, usage, comparer.agreement(summary, self._differs_by(contract, hardware)))

    def size_fleet(
        self, contract: Contract, hardware: Mapping[str, Hardware], backend: str, most: int
    ) -> dict[int, SimulationResult]:
        """The result for each number of replicas tried. Doubles while that helps, until one is enough, then bisects."""
        tried: dict[int, SimulationResult] = {}

        def keeps(replicas: int) -> bool:
            fleet = {**hardware, backend: replace(hardware[backend], replicas=replicas)}
            labelled = replace(self, progress=lambda share, _: self.progress(share, f"on a fleet of {replicas}"))
            tried[replicas] = labelled.run(contract, fleet)
            return tried[replicas].summary.has_capacity

        too_few, enough = 0, 1
        while not keeps(enough):
            if enough >= most or (too_few and not _helped(tried[too_few], tried[enough], backend)):
                return tried
            too_few, enough = enough, min(2 * enough, most)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if keeps(middle) else (middle, enough)
        return dict(sorted(tried.items()))

    def _differs_by(self, contract: Contract, hardware: Mapping[str, Hardware]) -> str | None:
        """How it is known to differ from the server that wrote a log."""
        if self.rate != 1:
            return f"its rate is {self.rate:g} times the log's"
        if self.without_admission:
            return "it has no admission control"
        for name, spec in contract.backends.items():
            if hardware[name].replicas != spec.replicas:
                return f"the contract gives backend {name} another number of replicas"
        return None

    def _arrivals(self) -> Iterator[Arrival]:
        seconds = self.traffic.seconds(self.rate)
        for arrival in self.traffic.arrivals(self.rate, self.seed):
            self.progress(arrival.at_s / seconds if seconds else 0.0, "")
            yield arrival


def _helped(fewer: SimulationResult, more: SimulationResult, backend: str) -> bool:
    """Whether doubling helped. An overloaded fleet may gain no goodput, but its new replicas are as busy."""
    before, after = (result.summary.total.outcomes[Outcome.WITHIN_BUDGET] for result in (fewer, more))
    return after > 1.002 * before or more.backends[backend].busy_percent > 90


def _usage(replicas: Sequence[VirtualReplica], seconds: float) -> BackendUsage:
    return BackendUsage(
        len(replicas),
        round(100 * sum(replica.busy_s for replica in replicas) / len(replicas) / seconds, 1) if seconds else 0.0,
        round(100 * max(replica.peak_blocks / replica.capacity.total_blocks for replica in replicas), 1),
        sum(replica.preemptions for replica in replicas),
    )
