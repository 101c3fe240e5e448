"""Opens a trace or a mix, whatever its format."""

import csv
from datetime import datetime
from pathlib import Path

from kvgate.lab.traffic.arrival import Arrival, Traffic
from kvgate.lab.traffic.trace import Trace


def open_traffic(path: str | Path) -> Traffic:
    """Checks the whole file. Raises TrafficError."""
    with Path(path).open(newline="") as file:
        return Trace(
            Arrival(
                datetime.fromisoformat(row["TIMESTAMP"]).timestamp(),
                int(row["ContextTokens"]),
                int(row["GeneratedTokens"]),
            )
            for row in csv.DictReader(file)
        )
