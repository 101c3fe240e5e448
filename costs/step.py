"""Step time as a linear function of the work in the step."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepCosts:
    """Seconds for each unit of work."""

    step_s: float  # any step: reading the weights once
    prefill_token_s: float
    prefill_pair_s: float  # a prompt token attending to one earlier token
    decode_s: float  # a decoding sequence
    decode_context_s: float  # a token in the context of a decoding sequence
    error: float = 0.0  # recent mean of |measured - predicted| / predicted
