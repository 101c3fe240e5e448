"""Metrics, spans and the request log."""
