from kvgate.engine.tracebacks import trace_of

__all__ = ["trace_of"]
