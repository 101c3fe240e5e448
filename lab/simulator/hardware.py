"""What a backend runs on."""

from dataclasses import dataclass, replace
from math import pi, sqrt

from kvgate.costs.profile import Profile
from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity

VOCAB_SIZE = 1 << 62  # every request and every shared prefix has a token of its own
_SPREAD_PER_MEAN_ERROR = sqrt(pi / 2)


@dataclass(frozen=True, slots=True)
class Hardware:
    costs: StepCosts  # the truth, which the engine has to learn; `error` is the spread of a step's time
    capacity: Capacity
    replicas: int = 1

    @classmethod
    def of(cls, profile: Profile, replicas: int = 1) -> "Hardware":
        sizes = profile.capacity
        capacity = Capacity(
            total_blocks=sizes.kv_tokens // BLOCK_TOKENS,
            context_tokens=sizes.context_tokens,
            vocab_size=VOCAB_SIZE,
            step_tokens=sizes.step_tokens,
            step_sequences=sizes.step_sequences,
            kv_bytes_per_token=sizes.kv_bytes_per_token,
            weights_id=profile.model,
            device=profile.device,
        )
        return cls(replace(profile.costs, error=_SPREAD_PER_MEAN_ERROR * profile.costs.error), capacity, replicas)
