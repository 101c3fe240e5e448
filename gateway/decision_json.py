"""The JSON form of a decision, as /kvgate/decide and `kvgate explain` both give it."""

from collections.abc import Sequence
from dataclasses import asdict
from math import ceil, isfinite
from typing import Any

from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import BATCH_LANE
from kvgate.policies.decisions import Decision, Ruling


def destination_of(admission: AdmissionRequest) -> str:
    return BATCH_LANE if admission.in_batch_lane else admission.candidate.backend


def decision_json(
    rulings: Sequence[Ruling], traffic_class: str | None, admission: AdmissionRequest | None
) -> dict[str, Any]:
    """The rulings, headed by the last that did more than accept."""
    deciding = next((r for r in reversed(rulings) if r.decision is not Decision.ACCEPT), None) or rulings[0]
    forecast = next((r.forecast for r in reversed(rulings) if r.forecast), None)
    runs = admission if deciding.decision is not Decision.REFUSE else None
    return {
        **_grounds(deciding),
        "traffic_class": traffic_class,
        "backend": runs and destination_of(runs),
        "prompt_tokens": runs and runs.candidate.prompt_tokens,
        "max_tokens": runs and runs.candidate.max_tokens,
        "retry_after_ms": None if deciding.retry_after_s is None else ceil(deciding.retry_after_s * 1000),
        "forecast": forecast and {key: round(v, 1) if isfinite(v) else None for key, v in asdict(forecast).items()},
        "rulings": [_grounds(ruling) for ruling in rulings],
        **({"would": [_grounds(ruling) for ruling in admission.would]} if admission and admission.would else {}),
    }


def _grounds(ruling: Ruling) -> dict[str, Any]:
    return {"decision": ruling.decision, "reason": ruling.reason, "rule": ruling.rule, "message": ruling.message}
