"""What the gateway tells its operators: metrics, spans, the request log and attainment."""

from kvgate.gateway.telemetry.errors import TelemetryError
from kvgate.gateway.telemetry.hub import Telemetry
from kvgate.gateway.telemetry.record import Record

__all__ = ["Record", "Telemetry", "TelemetryError"]
