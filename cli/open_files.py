"""The limit on open files, for the commands that hold many connections."""

import sys
from contextlib import suppress

_OPEN_FILES = 65_536


def allow_many_connections() -> None:
    """Every waiting request holds a connection, and the usual soft limit is 1,024 files or fewer."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a ceiling of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
