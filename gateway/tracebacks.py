"""Tracebacks for the log. An exception's message may quote a prompt or a key, so only kinds and places are shown."""

from traceback import format_tb


def trace_of(error: BaseException) -> str:
    """Then those of its causes, and of a group's members."""
    parts, seen, pending = [], set(), [error]
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        parts.append(f"Traceback (most recent call last):\n{''.join(format_tb(each.__traceback__))}{kind_of(each)}")
        if (cause := each.__cause__ or (None if each.__suppress_context__ else each.__context__)) is not None:
            pending.append(cause)
        if isinstance(each, BaseExceptionGroup):
            pending += reversed(each.exceptions)
    return "\nwhich came from:\n".join(parts)


def kind_of(error: BaseException) -> str:
    name = type(error).__name__
    return f"{name} (errno {error.errno})" if isinstance(error, OSError) and isinstance(error.errno, int) else name
