"""One request's way through admission."""

from dataclasses import dataclass, field

from kvgate.policies.decisions import Ruling
from kvgate.policies.request import Form, Order


@dataclass(slots=True, eq=False)
class Ticket:
    id: int
    order: Order
    arrived_s: float
    form: Form  # where it runs and with which max_tokens; changes if it is routed or reduced
    rulings: list[Ruling] = field(default_factory=list)  # every decision so far, in order
    in_batch_lane: bool = False
    started_s: float | None = None  # when it left the admission queue for a backend
    first_token_s: float | None = None
    last_token_s: float | None = None
    computed_tokens: int = 0  # prompt tokens whose KV is ready, cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    peak_blocks: int = 0
