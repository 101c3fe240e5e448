"""How a command gives up."""

import sys

from kvgate.policies.contract.diagnostics import printable


def fail(command: str, error: Exception | str) -> int:
    """Says why the command could not do its work, and returns the status for wrong usage or an unreadable file."""
    if isinstance(error, OSError) and error.filename:
        error = f"cannot read {error.filename}: {error.strerror}"
    print(printable(f"kvgate {command}: {error}"), file=sys.stderr)
    return 2
