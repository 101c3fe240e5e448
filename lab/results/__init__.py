"""The results of a run, simulated or measured."""

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab.results.agreement import Agreement
from kvgate.lab.results.summary import Collector, Group, Latency, RequestResult, SessionOutcomes, Slot, Summary

__all__ = [
    "Agreement",
    "Collector",
    "Group",
    "Latency",
    "Outcome",
    "RequestResult",
    "SessionOutcomes",
    "Slot",
    "Summary",
]
