"""Traffic through a contract, and the smallest fleet that keeps it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvgate.lab.results import Collector, Outcome, Sample, Summary
from kvgate.lab.simulator.backend import VirtualBackend
from kvgate.lab.simulator.hardware import Hardware
from kvgate.lab.simulator.simulation import Simulation
from kvgate.lab.simulator.visit import Visit
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.contract.model import Contract


@dataclass(frozen=True, slots=True)
class Use:
    """What the traffic asked of one backend."""

    replicas: int
    busy_percent: float  # of the time, the mean replica had a step to run
    peak_kv_percent: float  # of the fullest replica
    preemptions: int


@dataclass(frozen=True, slots=True)
class Result:
    summary: Summary
    backends: Mapping[str, Use]

    def as_json(self) -> dict[str, Any]:
        backends = {name: asdict(use) for name, use in self.backends.items()}
        return {**self.summary.as_json(), "backends": backends}


@dataclass(frozen=True, slots=True)
class Replay:
    """The same values always give the same result."""

    traffic: Traffic
    rate: float = 1.0
    seed: int = 0
    progress: Callable[[float, str], None] = lambda *_: None  # hears the share done, and of what

    def through(
        self,
        contract: Contract,
        hardware: Mapping[str, Hardware],
        on_sample: Callable[[int, Sample], None] = lambda *_: None,
    ) -> Result:
        """`on_sample` hears of each try as it ends, with the place of its request in the traffic."""
        collector = Collector(contract.traffic_classes)

        def on_end(visit: Visit) -> None:
            collector.add(sample := visit.sample())
            on_sample(visit.serial, sample)

        simulation = Simulation(contract, hardware, self.seed, on_end, hurried=True)
        simulation.play(self._arrivals())
        uses = {name: _use(replicas, simulation.clock()) for name, replicas in simulation.replicas.items()}
        return Result(collector.summary(), uses)

    def sizing(
        self, contract: Contract, hardware: Mapping[str, Hardware], backend: str, most: int
    ) -> dict[int, Result]:
        """By each number of replicas tried. It doubles until that keeps the contract or stops helping, then bisects."""
        tried: dict[int, Result] = {}

        def keeps(replicas: int) -> bool:
            fleet = {**hardware, backend: replace(hardware[backend], replicas=replicas)}
            labelled = replace(self, progress=lambda share, _: self.progress(share, f"on a fleet of {replicas}"))
            tried[replicas] = labelled.through(contract, fleet)
            return tried[replicas].summary.kept

        too_few, enough = 0, 1
        while not keeps(enough):
            if enough >= most or (too_few and not _helped(tried[too_few], tried[enough], backend)):
                return tried
            too_few, enough = enough, min(2 * enough, most)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if keeps(middle) else (middle, enough)
        return dict(sorted(tried.items()))

    def _arrivals(self) -> Iterator[Arrival]:
        seconds = self.traffic.seconds(self.rate)
        for arrival in self.traffic.arrivals(self.rate, self.seed):
            self.progress(arrival.at_s / seconds if seconds else 0.0, "")
            yield arrival


def _helped(fewer: Result, more: Result, backend: str) -> bool:
    """A swamped fleet may serve no more in time when doubled, but its new replicas are as busy as its old."""
    before, after = (result.summary.total.outcomes[Outcome.WITHIN_BUDGET] for result in (fewer, more))
    return after > 1.002 * before or more.backends[backend].busy_percent > 90


def _use(replicas: Sequence[VirtualBackend], seconds: float) -> Use:
    return Use(
        len(replicas),
        round(100 * sum(replica.busy_s for replica in replicas) / len(replicas) / seconds, 1) if seconds else 0.0,
        round(100 * max(replica.peak_blocks / replica.capacity.total_blocks for replica in replicas), 1),
        sum(replica.preemptions for replica in replicas),
    )
