"""The baseline that admission is compared with: the same engines behind a plain load balancer.

Every request that passes the static rules goes to its backend at once. The engine serves them by priority, and within
one in order of arrival. It is told no budget, so it does not pace prefills. Nothing is refused, reduced, routed or
timed out for load, and no KV guard applies. Only a caller's own deadline ends a request early.

A request goes to the replica with the fewest open requests. A named session stays where its first turn went, so that
it finds its KV cached.

An engine's step costs time for each job in its queue, and under overload thousands wait. So each priority's queue is
kept here, and the engine is given only its head, which is more than the next steps could start.
"""

from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf
from typing import Any

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import Finish, Report
from kvgate.gateway.backends.interface import ModelServer
from kvgate.gateway.dispatcher import Client
from kvgate.lab.simulator.clock import VirtualClock
from kvgate.policies.admission import messages
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.admission.request import AdmissionRequest, RequestState
from kvgate.policies.decisions import Decision, Ruling
from kvgate.policies.request import BackendLimits, ClassifiedRequest

_HEAD_STEPS = 4  # of prompt tokens, which the head of a queue holds at least
_HEAD_JOBS = 16
_MAX_SESSIONS = 100_000  # whose replica is remembered; the least recent is forgotten
_ACCEPTED = Ruling(Decision.ACCEPT, None, None, "Every request is admitted.")


@dataclass(slots=True)
class _PriorityQueue:
    """The sequences of one priority on one replica that have no token yet."""

    head: dict[int, int] = field(default_factory=dict)  # in the engine: prompt tokens, by id
    tail: deque[AdmissionRequest] = field(default_factory=deque)


@dataclass(slots=True)
class _Target:
    """One replica, as the balancer sees it."""

    server: ModelServer[Any]
    capacity: Capacity
    open_sequences: int = 0
    queues: dict[Urgency, _PriorityQueue] = field(default_factory=dict)


class PlainBalancer:
    """A stand-in for the dispatcher that admits everything. Its requests are judged as admission's are."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._ids = count()
        self._limits: dict[str, BackendLimits] = {}
        self._targets: dict[str, dict[str, _Target]] = {}  # by backend, then replica
        self._homes: OrderedDict[tuple[str, bytes], str] = OrderedDict()  # by backend and session
        self._open: dict[int, tuple[AdmissionRequest, Client]] = {}  # sequences

    def submit(self, classified: ClassifiedRequest, arrived_s: float, client: Client) -> AdmissionRequest:
        primary = classified.primary
        request = AdmissionRequest(
            next(self._ids), classified, arrived_s, primary, [*primary.rulings], classified.batch
        )
        request.note_ruling(_ACCEPTED)
        request.start(self._choose_replica(classified), request.estimate, self._clock())
        if primary.prompts:
            request.split(self._ids, self._limits[primary.backend], [0] * len(primary.prompts))
        target = self._target_of(request)
        target.open_sequences += len(request.sequences)
        self._open.update({sequence.id: (sequence, client) for sequence in request.sequences})
        target.queues.setdefault(_urgency(request), _PriorityQueue()).tail.extend(request.sequences)
        self._feed(target)
        if request.deadline_s < inf:
            self._clock.call_at(request.deadline_s, partial(self._end_overdue, request, client))
        return request

    def release(self, request: AdmissionRequest) -> None:
        target = self._target_of(request)
        for sequence in request.sequences:
            if sequence.id in self._open:
                self._close(sequence, target)
                target.server.cancel(sequence.id)
        request.gather()
        self._feed(target)

    def limits(self) -> Mapping[str, BackendLimits]:
        return self._limits

    def backend_up(
        self,
        name: str,
        backend: ModelServer[Any],
        capacity: Capacity,
        costs: StepCosts,
        replica: str = "",
        prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET,
    ) -> None:
        self._limits[name] = BackendLimits(capacity.context_tokens, capacity.total_blocks, BLOCK_TOKENS)
        self._targets.setdefault(name, {})[replica] = _Target(backend, capacity)

    def backend_reported(self, name: str, report: Report, replica: str = "") -> None:
        now_s, target = self._clock(), self._targets[name][replica]
        for progress in report.progress:
            if entry := self._open.get(progress.job_id):
                sequence, client = entry
                new_tokens = len(progress.tokens) + progress.text_tokens
                if new_tokens and not sequence.usage.generated_tokens:
                    del target.queues[_urgency(sequence)].head[sequence.id]
                sequence.advance(progress.computed_tokens, progress.cached_tokens, progress.blocks, new_tokens, now_s)
                if progress.finish:
                    assert progress.finish is not Finish.ERROR, "the static rules refuse what an engine cannot run"
                    self._close(sequence, target)
                    client.on_progress(sequence, progress)
        self._feed(target)

    def backend_down(self, name: str, cause: str, replica: str = "") -> None:
        raise AssertionError("the baseline's replicas are never crashed")

    def _choose_replica(self, classified: ClassifiedRequest) -> str:
        targets = self._targets[backend := classified.primary.backend]
        replica = min(targets, key=lambda name: targets[name].open_sequences)
        if classified.session_is_named:
            key = backend, classified.session
            replica = self._homes[key] = self._homes.pop(key, replica)
            if len(self._homes) > _MAX_SESSIONS:
                self._homes.popitem(last=False)
        return replica

    def _target_of(self, request: AdmissionRequest) -> _Target:
        return self._targets[request.candidate.backend][request.replica]

    def _feed(self, target: _Target) -> None:
        head_tokens = _HEAD_STEPS * target.capacity.step_tokens
        for urgency, queue in target.queues.items():
            while queue.tail and (len(queue.head) < _HEAD_JOBS or sum(queue.head.values()) < head_tokens):
                if entry := self._open.get(queue.tail.popleft().id):
                    sequence, client = entry
                    queue.head[sequence.id] = sequence.prompt_tokens
                    target.server.submit(client.open(sequence, urgency))

    def _close(self, sequence: AdmissionRequest, target: _Target) -> None:
        del self._open[sequence.id]
        target.queues[_urgency(sequence)].head.pop(sequence.id, None)
        target.open_sequences -= 1
        sequence.end()
        if (parent := sequence.parent) and all(child.state is RequestState.ENDED for child in parent.children):
            parent.gather()
            parent.end()

    def _end_overdue(self, request: AdmissionRequest, client: Client) -> None:
        if request.state is not RequestState.ENDED:
            self.release(request)
            request.note_ruling(refusal := messages.deadline_passed(request))
            client.on_refusal(request, refusal)


def _urgency(request: AdmissionRequest) -> Urgency:
    return Urgency(request.classified.priority, background=request.classified.batch)
