"""What became of some traffic, whether simulated or measured."""

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab.results.collector import Collector
from kvgate.lab.results.summary import Group, Latency, Sample, Slot, Summary

__all__ = ["Collector", "Group", "Latency", "Outcome", "Sample", "Slot", "Summary"]
