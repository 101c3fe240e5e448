"""The types that every kind of traffic shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab import LabError
from kvgate.policies.admission.demand import MAX_RETRY_AFTER_S
from kvgate.policies.contract.model import Priority
from kvgate.policies.request import AdmissionParams

DEFAULT_TENANT = "default"
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 8.0  # those of OpenAI's clients


@dataclass(frozen=True, slots=True)
class Prefix:
    """A shared prompt prefix. Two prompts have the same tokens for as long as their parts are equal."""

    parts: tuple[int, ...]
    part_tokens: int  # the prompt may end inside a part, or go on past the last with tokens of its own


class Branch(NamedTuple):
    """A place where a prompt parts from all that came before it. Two prompts are alike until their branches differ."""

    start: int  # in tokens
    id: int


@dataclass(frozen=True, slots=True)
class LoggedResult:
    """What a request log says became of a request. None or empty is what its line does not tell."""

    outcome: Outcome | None
    traffic_class: str | None
    backend: str | None
    reason: str | None  # of the refusal or failure, if it ended in one
    ttft_s: float | None
    tpot_s: float | None
    generated_tokens: int  # of all its replies
    cached_tokens: int | None  # of each prompt
    prefix_hashes: str
    contract: str | None  # the short digest of the one that was in force
    was_observed: bool
    server: str | None = None
    prefix_block_tokens: float | None = None  # on average, if the hashes are of blocks of text

    @property
    def seconds(self) -> float:
        """From its arrival to its last token."""
        return (self.ttft_s or 0.0) + (self.tpot_s or 0.0) * max(0, self.generated_tokens - 1)


@dataclass(frozen=True, slots=True)
class ScriptedTurn:
    """A later turn of a session. Its prompt is the last prompt, the reply to that, and `added_tokens` more."""

    pause_s: float  # after the last reply ends
    added_tokens: int
    output_tokens: int
    max_tokens: int | None


@dataclass(frozen=True, slots=True)
class SessionScript:
    """A session's later turns, all drawn before it begins, and how far it has come."""

    turns: tuple[ScriptedTurn, ...]
    replies: tuple[tuple[int, int], ...] = ()  # where each earlier reply starts and ends in the prompt, in tokens

    @property
    def is_at_end(self) -> bool:
        return len(self.replies) == len(self.turns)


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request as sizes and times, with no text."""

    at_s: float
    prompt_tokens: int
    output_tokens: int  # where the reply ends by itself, if max_tokens lets it
    max_tokens: int | None = None
    traffic_class: str | None = None
    tenant: str | None = DEFAULT_TENANT
    deadline_ms: float | None = None
    leaves_after_s: float | None = None  # the client hangs up, for good
    prefix: Prefix | None = None
    priority: Priority | None = None
    model: str | None = None
    timeout_s: float | None = None  # the client hangs up if no token has come by then, and may retry
    retries: int = 0  # after a timeout, a 429 or a 5xx
    attempt: int = 0  # how many tries came before this one
    prompts: int = 1  # each of `prompt_tokens`
    n: int = 1  # replies to each prompt, each of `output_tokens`
    structured: bool = False
    batch: bool = False  # a line of a batch job: it is load, and is promised nothing
    session: str | None = None  # the name that the caller gives its session
    unnamed_session: bytes = b""  # the key that a request log gave its session
    script: SessionScript | None = None  # if the session's next turn waits for this one's reply
    max_tokens_is_ceiling: bool = False
    retries_rejection: bool = False  # the try before it was turned away by a quota, and not for load
    # The rest are known only from a request log.
    plan: str | None = None
    branches: tuple[Branch, ...] = ()  # by rising start; they stand in place of a `prefix`
    warm_tokens: int = 0  # of its prompt, which the cache holds though no earlier request put them there
    follows_reply: bool = False  # its session's last turn had ended, so its client may have been waiting for that
    preprocess_s: float = 0.0  # the gateway's own time before admission, to read and tokenize it
    logged: LoggedResult | None = field(default=None, compare=False)

    @property
    def turn(self) -> int:
        """How many turns of its scripted session came before it."""
        return len(self.script.replies) if self.script else 0

    @property
    def sequences(self) -> int:
        return self.prompts * self.n

    @property
    def params(self) -> AdmissionParams:
        stated = self.model, self.traffic_class, self.priority, self.max_tokens, self.deadline_ms, self.session
        return AdmissionParams(
            *stated,
            n=self.n,
            structured=self.structured,
            batch=self.batch,
            max_tokens_is_ceiling=self.max_tokens_is_ceiling,
        )

    def retry(
        self, now_s: float, retry_after_s: float | None = None, *, was_rejected: bool = False
    ) -> "Arrival | None":
        """The next try, as OpenAI's clients time it. None if there are no more, or the server asks for too long."""
        if self.attempt >= self.retries or (retry_after_s or 0) > MAX_RETRY_AFTER_S:
            return None
        wait_s = retry_after_s or min(_FIRST_BACKOFF_S * 2**self.attempt, _MAX_BACKOFF_S)
        return replace(self, at_s=now_s + wait_s, attempt=self.attempt + 1, retries_rejection=was_rejected)

    def next_turn(self, now_s: float, reply_tokens: int) -> "Arrival | None":
        """The turn that follows a reply which has just ended. None if there is no other."""
        if self.script is None or self.script.is_at_end:
            return None
        turn, end = self.script.turns[self.turn], self.prompt_tokens + reply_tokens
        return replace(
            self,
            at_s=now_s + turn.pause_s,
            prompt_tokens=end + turn.added_tokens,
            output_tokens=turn.output_tokens,
            max_tokens=turn.max_tokens,
            attempt=0,
            retries_rejection=False,
            script=SessionScript(self.script.turns, (*self.script.replies, (self.prompt_tokens, end))),
        )


class TrafficError(LabError):
    """An unusable trace or mix. The message names the file, the line and the cause."""


class Traffic(Protocol):
    """A checked trace or mix, which can be played any number of times."""

    @property
    def notes(self) -> Sequence[str]:
        """All that was assumed or left out in reading it."""

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        """In order of time, from 0. `rate` times as many a second: a trace plays faster, and a mix is denser.

        Of a scripted session it has the first turn. The client that sends it asks for the others with `next_turn`.
        """

    def seconds(self, rate: float = 1.0) -> float:
        """For how long requests arrive."""
