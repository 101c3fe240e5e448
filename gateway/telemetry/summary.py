"""What follows from an ended request's record. Its metrics, its SLO counts and its log line all need it."""

from kvgate.gateway.telemetry.outcome import Outcome, Stage, missed_in, outcome_of
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.attainment import tpot_s, ttft_s
from kvgate.policies.data_struct import DataStruct


class RequestSummary(DataStruct, frozen=True):
    """How a request fared. A time is None if it never came to have one."""

    outcome: Outcome
    missed_in: Stage | None
    error_type: str | None
    backend: str | None = None  # that was given it, if one was
    in_batch_lane: bool = False
    queue_s: float | None = None  # from its arrival until a backend took it, or until its end if none did
    ttft_s: float | None = None
    tpot_s: float | None = None
    forecast_ttft_s: float | None = None  # the last; an observed request's is for starting at once, as it did


def summary_of(record: RequestRecord) -> RequestSummary:
    outcome = outcome_of(record)
    stage, forecast_s = missed_in(record, outcome), None
    for ruling in record.rulings:
        if ruling.forecast:
            forecast_s = ruling.forecast.ttft_ms / 1000
    if (admission := record.admission) is None:
        return RequestSummary(outcome, stage, record.error_type, forecast_ttft_s=forecast_s)
    return RequestSummary(
        outcome,
        stage,
        record.error_type,
        record.backend,
        admission.in_batch_lane,
        (record.ended_s if admission.started_s is None else admission.started_s) - record.arrived_s,
        ttft_s(admission),
        tpot_s(admission),
        forecast_s,
    )
