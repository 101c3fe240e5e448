"""One form of log line for the gateway's process and its engines', which share a standard error."""

import logging


def log_to_stderr(source: str = "") -> None:
    """`source`, if there is one, comes before every message."""
    prefix = f"{source.replace('%', '%%')}: " if source else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}%(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("kvgate").setLevel(logging.INFO)
