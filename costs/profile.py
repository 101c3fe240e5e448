"""A profile: the step costs and capacity of one replica, so that planning needs neither model nor hardware."""

from dataclasses import dataclass
from enum import StrEnum

from kvgate.costs.step import StepCosts

MAX_TOKENS = 10**8


class Origin(StrEnum):
    """The source of a profile's figures."""

    MEASURED = "measured"
    TABLE = "table"
    ESTIMATE = "estimate"
    LOG = "log"


_ORIGIN_WORDS = {
    Origin.MEASURED: "measured",
    Origin.TABLE: "fitted to a table of step times",
    Origin.ESTIMATE: "an ESTIMATE, not measured",
    Origin.LOG: "fitted to a request log",
}


@dataclass(frozen=True, slots=True)
class ProfileCapacity:
    """The size limits of one replica."""

    kv_tokens: int
    context_tokens: int
    step_tokens: int  # most tokens in one step
    step_sequences: int
    kv_bytes_per_token: int


@dataclass(frozen=True, slots=True)
class Profile:
    """The step costs and capacity of one model on one device."""

    model: str
    device: str
    origin: Origin
    costs: StepCosts  # `error` is the mean share by which a step's time misses the fit
    capacity: ProfileCapacity
    server: str | None = None  # on which it was measured, as request logs name it

    @property
    def label(self) -> str:
        """A description to show beside every figure that rests on this profile."""
        return f"{self.model} on {self.device}, {_ORIGIN_WORDS[self.origin]}"


class ProfileError(Exception):
    """A profile that cannot be read, made or used. The message says where and why."""
