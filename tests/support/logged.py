"""Request logs with no noise in them: the server's own lines, for requests that were served in virtual time."""

import json

from kvgate.gateway.telemetry.logs import FORMAT_VERSION, request_fields
from kvgate.gateway.telemetry.replay import replay_fields
from kvgate.gateway.telemetry.summary import summary_of
from kvgate.lab.simulator import Simulation


def logged_lines(contract, hardware, arrivals):
    """In the order in which they ended."""
    lines = []

    def on_end(attempt):
        record = attempt.record()
        if attempt.admission:
            record.classified = attempt.admission.classified
            record.session = record.classified.session
            record.attribute_to(record.classified.caller)
        fields = request_fields(record, summary_of(record), contract.observability.emit_per_request)
        arrived = {"version": FORMAT_VERSION, "arrived_at": 1.8e9 + record.arrived_s}
        lines.append(arrived | fields | replay_fields(record, contract))

    Simulation(contract, dict.fromkeys(contract.backends, hardware), on_end=on_end).play(arrivals)
    return lines


def write_log(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path
