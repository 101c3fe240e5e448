"""The one error of this package."""


class TelemetryError(Exception):
    """An OTEL_* variable or a log's path cannot be used. The message says why and what to do."""
