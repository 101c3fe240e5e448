"""The engine's output: one report for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from kvgate.costs.step import StepCosts, StepWork
from kvgate.costs.tiers import TierCosts

STALE_ADAPTER = "the adapter's files have changed or gone since they were checked"  # a job's error that no retry mends


class Finish(StrEnum):
    """A job's finish reason."""

    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


class TierMove(StrEnum):
    """A movement of KV between tiers, counted in blocks."""

    SAVED = "saved"  # from the device to the host
    RESTORED = "restored"
    SENT = "sent"  # from the host to the shared tier
    FETCHED = "fetched"
    DROPPED = "dropped"  # due to be sent, and not sent


class TierFault(StrEnum):
    """A failure of the shared tier, counted in transfers or waits."""

    UNREACHABLE = "unreachable"
    SLOW = "slow"
    CORRUPT = "corrupt"
    REFUSED = "refused"


TierEvent = TierMove | TierFault


@dataclass(frozen=True, slots=True)
class Logprob:
    """The logprobs at one position: the model's own, before any temperature, penalty, bias or grammar."""

    logprob: float  # of the token that stands at this position
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens there, likeliest first

    def __reduce__(self) -> tuple[type["Logprob"], tuple[object, ...]]:
        return Logprob, (self.logprob, self.top)  # a frozen dataclass is slow to pickle


@dataclass(slots=True)
class Progress:
    """One job's update from one step."""

    job_id: int
    tokens: Sequence[int]  # new in this step, a stop token included
    computed_tokens: int  # positions whose KV is ready; falls back when the job is preempted
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    blocks: int
    finish: Finish | None = None
    error: str | None = None
    logprobs: Sequence[Logprob] = ()  # one for each of `tokens`, if the job asks for logprobs
    prompt_logprobs: Sequence[Logprob] = ()  # with the first token: one for each of the prompt's but its first
    text_tokens: int = 0  # new ones that came as text, from a server that gives no ids


@dataclass(slots=True)  # made at every step, and a frozen one is several times as slow to make
class Load:
    """A snapshot of the engine after a step. Held, cached and free blocks add up to the pool."""

    total_blocks: int
    held_blocks: int
    cached_blocks: int  # unreferenced, so evictable
    free_blocks: int
    claimed_blocks: int  # held by, or promised to the prompts of, jobs outside the background
    active_tokens: int  # tokens of the sequences that hold blocks; a shared prefix counts for each
    empty_slots: int  # slots of held blocks that have no token yet
    prefill: int
    decode: int
    last_job_id: int  # the job submitted last of those that these figures include
    swapped: int = 0  # preempted jobs whose KV waits in the host tier; they are not in `prefill`
    host_blocks: int = 0
    host_held_blocks: int = 0  # by swapped jobs, and by transfers of the shared tier
    host_cached_blocks: int = 0

    @classmethod
    def empty(cls, total_blocks: int) -> "Load":
        return cls(total_blocks, 0, 0, total_blocks, 0, 0, 0, 0, 0, last_job_id=-1)


class StepTiming(NamedTuple):
    """A step as the cost model saw it."""

    work: StepWork
    forecast_s: float  # before it learned from this step
    measured_s: float


class TierChanges(NamedTuple):
    """What admission needs to know of an engine's tiers, since the last report."""

    costs: TierCosts
    host: Mapping[bytes, bool]  # block keys that entered (True) or left the host tier
    shared: Mapping[bytes, bool]  # those that the shared tier was seen to hold (True) or to lack
    shared_lifetime_s: float | None  # None: there is no shared tier
    is_shared_down: bool = False


@dataclass(slots=True)
class Report:
    """The outcome of one step: the jobs' updates, the engine's load, and its statistics."""

    progress: Sequence[Progress]
    load: Load
    cache_changes: Mapping[bytes, bool]  # block keys that entered (True) or left the prefix cache
    preemptions: int
    step_s: float  # 0 when only submissions or cancels were applied
    costs: StepCosts
    draft_tokens: int = 0  # those that speculation put into the step
    accepted_tokens: int = 0  # the draft tokens that became part of a reply
    tier_events: Mapping[TierEvent, int] | None = None  # None: the engine has no tier
    timing: StepTiming | None = None  # None: no step, or one whose time says little about its work
    tier_changes: TierChanges | None = None
