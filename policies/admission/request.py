"""A request under admission control, and its state machine.

A request is in exactly one of four states, which says who holds it:

    PLACING   The controller is deciding on it. This lasts for one call, and nothing is held for it meanwhile.
    WAITING   It is in one backend's wait queue.
    RUNNING   It is counted in one replica's load, and the gateway has been told to send it there.
    ENDED     It has finished, been refused or been cancelled. Nothing is held for it, and it never changes state again.

Every request begins as PLACING, and can return there in two ways. A waiter that can no longer meet its budget is
evicted, and a running request is taken back if its replica fails it before the first token. Either may then be routed,
reduced, queued again or refused. `TRANSITIONS` lists every legal change, and any other is a bug, so it asserts.

Only the methods here write a request's fields. Code that asks what would happen to a request gets an `Estimate` back,
and code that asks what would happen on other terms asks about a copy.

A request with several sequences waits and is charged as one. When it starts, it splits into children of one sequence
each, which begin as RUNNING. A replica's load and its forecast see only those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from math import inf

from msgspec import field

from kvgate.costs.pacing import NO_OVERDRAFT, Overdraft
from kvgate.policies.admission.constraints import WaitReason
from kvgate.policies.contract.model import Priority
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Ruling
from kvgate.policies.request import BackendCandidate, BackendLimits, ClassifiedRequest

DEFAULT_MAX_WAIT_S = 60.0
_GRACE = 2.0  # times its TTFT budget
LANE_MAX_WAIT_S = 600.0  # OpenAI's clients give up then anyway


class RequestState(IntEnum):  # which hashes in C, unlike a plain Enum
    PLACING = auto()
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


class RequestEvent(IntEnum):
    ENQUEUE = auto()
    START = auto()
    EVICT = auto()
    TAKE_BACK = auto()
    END = auto()


TRANSITIONS = {
    (RequestState.PLACING, RequestEvent.ENQUEUE): RequestState.WAITING,
    (RequestState.PLACING, RequestEvent.START): RequestState.RUNNING,
    (RequestState.PLACING, RequestEvent.END): RequestState.ENDED,
    (RequestState.WAITING, RequestEvent.START): RequestState.RUNNING,
    (RequestState.WAITING, RequestEvent.EVICT): RequestState.PLACING,
    (RequestState.WAITING, RequestEvent.END): RequestState.ENDED,
    (RequestState.RUNNING, RequestEvent.TAKE_BACK): RequestState.PLACING,
    (RequestState.RUNNING, RequestEvent.END): RequestState.ENDED,
}


class Estimate(DataStruct, frozen=True):
    """A request's expected cost on one replica, and the targets by which it would be scheduled there."""

    cached_tokens: int = 0  # of its prompts
    prefill_s: float = 0.0
    reply_tokens: float = 0.0  # of each sequence
    total_tokens: float = 0.0  # prompts and replies
    decode_s: float = 0.0  # its part of each step, on average over its reply
    due_s: float = inf  # within a priority, the earliest goes first
    tpot_target_s: float = inf
    max_prefill_s: float = inf  # in one step
    least_tokens: int = 0  # that its reply is trusted to reach
    overdraft: Overdraft = NO_OVERDRAFT  # granted as it starts

    @property
    def work_s(self) -> float:
        return self.prefill_s + self.reply_tokens * self.decode_s


@dataclass(frozen=True, slots=True)
class Standing:
    """The exceptions that admission has made to a request's usual place in the order of service."""

    promoted: bool = False  # its class is being starved, so it runs at the top priority
    expedited: bool = False  # its tenant is under its share, so it passes the prefills of tenants far over theirs
    demoted: bool = False  # it will miss its TTFT budget, so it yields to requests that will not
    routes_tried: int = 0
    observed: bool = False  # it is passed on at once, and no budget or deadline bears on how it runs


class Turn(DataStruct, frozen=True):
    """A request's place in its session, as of its arrival."""

    number: int = 0  # from 1; a side call and a line of a batch job have none
    is_protected: bool = False  # it runs late rather than be refused for load
    earlier_tokens: int = 0  # in the last turn's prompt
    backend: str = ""  # where the last turn ran
    replicas: tuple[str, ...] = ()  # where its session is, or may begin; empty if that does not matter
    overlaps: bool = False  # another request is its session's turn

    @property
    def is_side_call(self) -> bool:
        return self.overlaps and not self.number

    @property
    def needs_room(self) -> bool:
        """Whether it must be admitted as a new session is."""
        return self.number > 0 and not self.is_protected


class RequestUsage(DataStruct):
    """The work that a backend has done for a request so far."""

    kv_tokens: int = 0  # positions that need no prefill: cached, or computed and not since preempted
    computed_tokens: int = 0  # prompt tokens whose KV has been ready, cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    hidden_tokens: int = 0  # among those: reasoning that an upstream counted and did not stream
    billed_prompt_tokens: int | None = None  # the backend's own count, where it has one
    peak_blocks: int = 0
    first_token_s: float | None = None
    last_token_s: float | None = None
    stopped: bool = False  # it ended at an end token or a stop string, rather than by a limit or a cancel


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """A replica's failure of a request before its first token."""

    cause: str  # any caller may read it
    detail: str = ""  # the server's own words, for the caller whose request is at fault
    pause_s: float = 0.0  # before this request goes to that replica again
    is_busy: bool = False  # the server asked for the pause
    is_lasting: bool = False  # until an operator acts, so nobody should wait for that replica
    serves_others: bool = False  # the replica has just been seen to, so the fault may be the request's own


USUAL_STANDING = Standing()
OBSERVED = Standing(observed=True)
_NO_ESTIMATE = Estimate()
_NO_TURN = Turn()


class AdmissionRequest(DataStruct, eq=False):
    """A classified request, with all that admission has decided and learned about it."""

    id: int
    classified: ClassifiedRequest
    arrived_s: float
    candidate: BackendCandidate  # where it runs and with which max_tokens; changes if it is routed or reduced
    rulings: list[Ruling] = field(default_factory=list)  # every decision so far, in order
    in_batch_lane: bool = False
    state: RequestState = RequestState.PLACING
    standing: Standing = USUAL_STANDING
    estimate: Estimate = _NO_ESTIMATE  # under which it is queued or was started
    usage: RequestUsage = field(default_factory=RequestUsage)
    would: Sequence[Ruling] = ()  # if it is observed: the rulings that enforcing would have made

    is_preview: bool = False  # it only asks what would be decided
    is_under_share: bool = False  # its tenant was, when it arrived
    turn: Turn = _NO_TURN
    keep_kv_s: float = 0.0  # for its session's next turn

    has_waited: bool = False
    wait_reason: WaitReason | None = None  # the latest
    started_s: float | None = None  # None unless it is running or ended while it ran
    replica: str = ""  # where it last started
    claims: int = 0  # choices of a replica that other gateways have had the chance to contest

    last_failure: FailedAttempt | None = None
    failed_on: str | None = None  # the replica that it was taken back from, for its one retry
    retry_at_s: float = -inf  # on that replica

    children: Sequence["AdmissionRequest"] = ()  # prompt by prompt
    parent: "AdmissionRequest | None" = None
    index: int = 0  # among its parent's children
    shared_blocks: int = 0  # of its prompt, which an earlier child computes and is counted for

    def enqueue(self) -> None:
        self._transition(RequestEvent.ENQUEUE)
        self.has_waited = True

    def start(self, replica: str, estimate: Estimate, now_s: float) -> None:
        self._transition(RequestEvent.START)
        self.revise(estimate)
        self.replica, self.started_s, self.usage.kv_tokens = replica, now_s, estimate.cached_tokens

    def evict(self) -> None:
        self._transition(RequestEvent.EVICT)
        self.standing = replace(self.standing, promoted=False, expedited=False)

    def take_back(self) -> None:
        self._transition(RequestEvent.TAKE_BACK)
        self._end_children()
        self.standing = replace(self.standing, promoted=False, expedited=False)
        self.has_waited, self.started_s, self.children, self.usage.computed_tokens = True, None, (), 0

    def end(self) -> None:
        self._transition(RequestEvent.END)
        self._end_children()

    def _transition(self, event: RequestEvent) -> None:
        state = TRANSITIONS.get((self.state, event))
        assert state, f"request {self.id} cannot {event.name} while {self.state.name}"
        self.state = state

    def _end_children(self) -> None:
        for child in self.children:
            if child.state is RequestState.RUNNING:
                child.end()

    def adopt(self, trial: "AdmissionRequest") -> None:
        """Takes on the terms under which a copy of it was placed."""
        self.candidate, self.in_batch_lane = trial.candidate, trial.in_batch_lane
        self.standing, self.rulings = trial.standing, trial.rulings

    def revise(self, estimate: Estimate, wait_reason: WaitReason | None = None) -> None:
        """Keeps the estimate that it was placed, reviewed or started under, and anything found in its way."""
        self.estimate, self.wait_reason = estimate, wait_reason or self.wait_reason

    def note_would(self, rulings: Sequence[Ruling]) -> None:
        self.would = rulings

    def note_preview(self) -> None:
        self.is_preview = True

    def note_share(self, *, is_under: bool) -> None:
        self.is_under_share = is_under

    def take_turn(self, turn: Turn) -> None:
        self.turn = turn

    def keep_kv(self, for_s: float) -> None:
        self.keep_kv_s = for_s

    def set_promoted(self, promoted: bool) -> None:
        self.standing = replace(self.standing, promoted=promoted)

    def demote(self) -> None:
        self.standing = replace(self.standing, demoted=True)

    def note_ruling(self, ruling: Ruling) -> None:
        """Starting is no decision of its own after a reduction, a route or a delay, and a wait is recorded once."""
        if not self.rulings or ruling.decision is Decision.REFUSE:
            self.rulings.append(ruling)
            return
        so_far = [earlier.decision for earlier in self.rulings]
        was_delayed = Decision.DELAY in so_far or self.in_batch_lane
        if so_far == [Decision.ACCEPT] and self.rulings[0].reason is None:  # it is being placed again
            self.rulings[0] = ruling
        elif ruling.decision is Decision.ACCEPT:
            self.rulings[-1] = replace(self.rulings[-1], forecast=self.rulings[-1].forecast or ruling.forecast)
        elif not was_delayed:
            self.rulings.append(ruling)

    def note_claim(self) -> None:
        self.claims += 1

    def note_failure(self, failure: FailedAttempt, now_s: float, *, retries: bool) -> None:
        self.last_failure, self.retry_at_s = failure, now_s + failure.pause_s
        if retries:
            self.failed_on = self.replica

    def advance(self, kv_tokens: int, cached_tokens: int, blocks: int, new_tokens: int, now_s: float) -> None:
        """Takes in a backend's report of one step. This runs for every token."""
        usage = self.usage
        usage.kv_tokens = kv_tokens
        if blocks > usage.peak_blocks:
            usage.peak_blocks = blocks
        if usage.first_token_s is None:
            usage.cached_tokens = cached_tokens
            usage.computed_tokens = max(usage.computed_tokens, min(kv_tokens, self.prompt_tokens))
            usage.first_token_s = now_s if new_tokens else None
        if new_tokens:
            usage.generated_tokens += new_tokens
            usage.last_token_s = now_s

    def note_stop(self) -> None:
        self.usage.stopped = True

    def settle(
        self,
        *,
        generated_tokens: int,
        hidden_tokens: int = 0,
        cached_tokens: int | None = None,
        computed_tokens: int | None = None,
        billed_prompt_tokens: int | None = None,
    ) -> None:
        """Replaces the running counts of a sequence that has left with the final ones. None keeps a count."""
        usage = self.usage
        usage.generated_tokens, usage.hidden_tokens = generated_tokens, hidden_tokens
        usage.cached_tokens = usage.cached_tokens if cached_tokens is None else cached_tokens
        usage.computed_tokens = usage.computed_tokens if computed_tokens is None else computed_tokens
        usage.billed_prompt_tokens = billed_prompt_tokens

    def split(self, ids: Iterator[int], limits: BackendLimits, cached_tokens: Sequence[int]) -> None:
        """Makes a child for each sequence. `cached_tokens` has the replica's cache hit for each prompt."""
        whole = self.candidate
        children: list[AdmissionRequest] = []
        for prompt, cached in zip(whole.prompts, cached_tokens, strict=True):
            single = BackendCandidate(whole.backend, prompt, whole.max_tokens, adapter=whole.adapter)
            for choice in range(whole.n):
                shared = limits.shared_blocks(len(prompt.tokens)) if choice else 0
                usage = replace(self.usage, kv_tokens=shared * limits.block_tokens or cached)
                child = replace(self, id=next(ids), candidate=single, usage=usage, parent=self, shared_blocks=shared)
                child.index = len(children)
                children.append(child)
        self.children = children

    def gather(self) -> None:
        """Brings its usage up to date with its children's. A prompt counts once, by its first reply."""
        if not self.children:
            return
        total, each = self.usage, [child.usage for child in self.children]
        total.computed_tokens = sum(usage.computed_tokens for usage in each[:: self.candidate.n])
        total.cached_tokens = sum(usage.cached_tokens for usage in each[:: self.candidate.n])
        total.generated_tokens = sum(usage.generated_tokens for usage in each)
        total.peak_blocks = sum(max(0, child.usage.peak_blocks - child.shared_blocks) for child in self.children)
        total.first_token_s = min((u.first_token_s for u in each if u.first_token_s is not None), default=None)
        total.last_token_s = max((u.last_token_s for u in each if u.last_token_s is not None), default=None)

    def detach_children(self) -> None:
        """Breaks the reference cycle once it has ended, so that its prompts do not wait for the garbage collector."""
        for child in self.children:
            child.parent = None

    @property
    def root(self) -> "AdmissionRequest":
        return self.parent or self

    @property
    def sequences(self) -> Sequence["AdmissionRequest"]:
        """The requests that a replica runs for it, once it has started."""
        return self.children or (self,)

    @property
    def has_answered(self) -> bool:
        """Whether any sequence of the whole request has a token."""
        return any(each.usage.first_token_s is not None for each in self.root.sequences)

    @property
    def continues_session(self) -> bool:
        return self.turn.number > 1

    @property
    def tenant(self) -> str:
        return self.classified.caller.tenant

    @property
    def rank(self) -> Priority:
        """The priority at which it is scheduled."""
        if self.standing.observed:
            return Priority.NORMAL
        return Priority.HIGH if self.standing.promoted else self.classified.priority

    @property
    def prompt_tokens(self) -> int:
        return self.candidate.prompt_tokens

    @property
    def context_tokens(self) -> int:
        return len(self.candidate.prompt.tokens) + self.usage.generated_tokens

    @property
    def prefilling(self) -> bool:
        generated = self.usage.generated_tokens
        return not generated or len(self.candidate.prompt.tokens) + generated - self.usage.kv_tokens > 1

    @property
    def deadline_s(self) -> float:
        """When its caller wants the whole reply."""
        return inf if self.standing.observed else _after(self.arrived_s, self.classified.deadline_ms)

    @property
    def ttft_deadline_s(self) -> float:
        """When its first token is due under the contract."""
        if self.standing.demoted or self.standing.observed or self.in_batch_lane:
            return inf
        return _after(self.arrived_s, self.classified.traffic_class.p95_ttft_ms)

    @property
    def give_up_s(self) -> float:
        """When a first token would be too late to keep it for, once it has been admitted."""
        return self.arrived_s + self._grace * (self.ttft_deadline_s - self.arrived_s)

    @property
    def _grace(self) -> float:
        """A little late beats a refusal that comes late, unless it can be routed or has terms for running late."""
        classified = self.classified
        has_fallback = classified.routes or classified.traffic_class.max_queue_ms is not None or self.turn.is_protected
        return 1.0 if has_fallback else _GRACE

    @property
    def is_patient(self) -> bool:
        """Whether it has no limit on its wait and no route left, so it times out only if its queue stands still."""
        has_routes_left = self.standing.routes_tried < len(self.classified.routes)
        return self._class_has_no_wait_limit and not (has_routes_left or self.in_batch_lane)

    @property
    def _class_has_no_wait_limit(self) -> bool:
        traffic_class = self.classified.traffic_class
        return traffic_class.p95_ttft_ms is None and traffic_class.max_queue_ms is None

    @property
    def has_ttft_deadline(self) -> bool:
        return self.ttft_deadline_s < inf

    @property
    def max_wait_s(self) -> float:
        if self.in_batch_lane:
            return inf if self.classified.batch else LANE_MAX_WAIT_S
        traffic_class = self.classified.traffic_class
        if self.turn.is_protected and traffic_class.max_queue_ms is None:
            return max(DEFAULT_MAX_WAIT_S, (traffic_class.p95_ttft_ms or 0.0) / 1000)
        if traffic_class.max_queue_ms is not None:
            return traffic_class.max_queue_ms / 1000
        budget_ms = traffic_class.p95_ttft_ms
        return DEFAULT_MAX_WAIT_S if budget_ms is None else self._grace * budget_ms / 1000

    @property
    def queue_deadline_s(self) -> float:
        """When it times out in the queue."""
        return self.arrived_s + self.max_wait_s

    @property
    def due_s(self) -> float:
        """The time by which it is ordered within its priority. A caller's own deadline buys no earlier place."""
        if self.standing.expedited or self.standing.observed:
            return self.arrived_s
        if (deadline_s := self.ttft_deadline_s) < inf:
            return deadline_s
        if self.turn.is_protected and not self.in_batch_lane:  # late, but it must start before anyone gives up on it
            budget_ms = self.classified.traffic_class.p95_ttft_ms
            return min(self.arrived_s + self.max_wait_s / 2, _after(self.arrived_s, budget_ms and _GRACE * budget_ms))
        if self.in_batch_lane or self._class_has_no_wait_limit:
            return self.arrived_s + LANE_MAX_WAIT_S
        return self.arrived_s + max(DEFAULT_MAX_WAIT_S, self.max_wait_s)


def _after(start_s: float, milliseconds: float | None) -> float:
    return inf if milliseconds is None else start_s + milliseconds / 1000
