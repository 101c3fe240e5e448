"""The charge and the finish reason of a request that reached admission. The server and the simulator share them."""

from typing import Literal

from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.decisions import Reason, Ruling
from kvgate.policies.spend import Backends, Charge, cost_of

_TURNED_AWAY_ONCE_STARTED = (Reason.BUDGET_UNREACHABLE, Reason.INVALID_REQUEST, Reason.EXCEEDS_MODEL_CONTEXT)


def finish_reason_of(request: AdmissionRequest, refusal: Ruling) -> Literal["deadline", "error"] | None:
    """None if the refusal turned it away, rather than cut it short."""
    if _turned_away(request, refusal):
        return None
    return "deadline" if refusal.reason is Reason.DEADLINE_UNREACHABLE else "error"


def charge(request: AdmissionRequest, refusal: Ruling | None) -> int | None:
    """The tokens that an ended request costs. None for a refusal, which does not count as a request either."""
    has_a_reply = request.usage.generated_tokens and not request.classified.batch  # a withdrawn line's is dropped
    if not has_a_reply and refusal is not None and _turned_away(request, refusal):
        return None
    return prompt_tokens_done(request, as_billed=True) + request.usage.generated_tokens or (None if refusal else 0)


def itemized(
    request: AdmissionRequest, refusal: Ruling | None, backends: Backends, shown_cached: int | None = None
) -> Charge | None:
    """The parts of `charge`, and their cost on the backend that had the request last.

    `shown_cached` is the count in its reply, if that began. A hit that the reply hides must not show in the charge.
    """
    if (tokens := charge(request, refusal)) is None:
        return None
    generated, price = request.usage.generated_tokens, backends[request.candidate.backend].price
    prompt = tokens - generated
    cached = min(request.usage.cached_tokens if shown_cached is None else shown_cached, prompt)
    return Charge(prompt, cached, generated, cost_of(price, prompt, cached, generated) if price else None)


def prompt_tokens_done(request: AdmissionRequest, *, as_billed: bool = False) -> int:
    """Each prompt counts once: whole if one of its replies has begun, and otherwise as far as it was computed."""
    if not request.children:
        return _done_by(request, as_billed)
    done, n = [_done_by(child, as_billed) for child in request.children], request.candidate.n
    return sum([max(done[first : first + n]) for first in range(0, len(done), n)])


def _done_by(sequence: AdmissionRequest, as_billed: bool) -> int:
    usage = sequence.usage
    billed = usage.billed_prompt_tokens if as_billed or sequence.candidate.prompt.is_estimate else None
    return (billed or sequence.prompt_tokens) if usage.generated_tokens else usage.computed_tokens


def _turned_away(request: AdmissionRequest, refusal: Ruling) -> bool:
    """Refused by admission, which may withdraw even a started prefill, or by an upstream."""
    return request.started_s is None or refusal.reason in _TURNED_AWAY_ONCE_STARTED
