"""Traffic as sizes and times: recorded traces and generated mixes."""

from kvgate.lab.traffic.arrival import Arrival, Prefix, Traffic, TrafficError
from kvgate.lab.traffic.files import open_traffic
from kvgate.lab.traffic.steady import Source, generate

__all__ = ["Arrival", "Prefix", "Source", "Traffic", "TrafficError", "generate", "open_traffic"]
