"""The dispatcher: it gives the admission controller the backends' events, and carries out the controller's actions.

It has no I/O of its own, so the server and the simulator share it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import STALE_ADAPTER, Finish, Load, Progress, Report, TierChanges, TierFault
from kvgate.gateway.backend_state import BackendState, state_of
from kvgate.gateway.backends.interface import ModelServer
from kvgate.policies.admission import messages
from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.controller import AdmissionController
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.replica_load import ExternalLoad, PrefillOrder, ReplicaLoad, ReplicaSpec
from kvgate.policies.admission.request import AdmissionRequest, FailedAttempt
from kvgate.policies.admission.tier_mirror import SharedTierMirror
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Ruling
from kvgate.policies.request import BackendLimits, ClassifiedRequest

TICK_S = 0.05


class Client(Protocol):
    """One request's owner. After a finish or a refusal it hears nothing more. It may release from any call.

    If the request has several sequences, every call but `on_refusal` is about one of its `children`.
    """

    def open(self, sequence: AdmissionRequest, urgency: Urgency) -> Job:
        """The job for a sequence that admission has started, with the sequence's id."""

    def on_progress(self, sequence: AdmissionRequest, progress: Progress) -> None:
        """The sequence has new tokens, or has finished. The finish is never ERROR."""

    def on_refusal(self, request: AdmissionRequest, ruling: Ruling) -> None:
        """Also how a started request ends when its deadline passes or its backend fails it."""


class Peers(Protocol):
    """The other gateways that send work to the same replicas."""

    def claim(self, request: AdmissionRequest, load: ReplicaLoad) -> bool:
        """True if the request must not be sent before `claim_answered`."""


@dataclass(slots=True)
class _Attached:
    """The server behind one replica, and what was last heard of it."""

    backend: ModelServer[Any]
    capacity: Capacity
    load: Load
    # Two views of the same external work. The replica's own is late, and the gateways' misses other clients.
    external_by_replica: ExternalLoad = field(default_factory=ExternalLoad)
    external_by_peers: ExternalLoad = field(default_factory=ExternalLoad)


class Dispatcher:
    """The bridge between requests' clients, the admission controller and the model servers."""

    def __init__(self, contract: Contract, clock: Callable[[], float]) -> None:
        self.peers: Peers | None = None
        self._controller = AdmissionController(contract)
        self.clock = clock
        self._upstreams = {name for name, spec in contract.backends.items() if spec.upstream}  # no reload changes them
        self._attached: dict[str, dict[str, _Attached]] = {}  # by backend, then replica
        self._shared_tiers: dict[str, SharedTierMirror] = {}  # by backend, so that they outlive a replica
        self._open: dict[int, tuple[AdmissionRequest, Client]] = {}  # requests, and children that have been sent

    def submit(self, classified: ClassifiedRequest, arrived_s: float, client: Client) -> AdmissionRequest:
        """Starts, queues or refuses a request. The client may be called before this returns."""
        request = self._controller.new_request(classified, arrived_s)
        self._open[request.id] = request, client
        self._controller.arrive(request, self.clock())
        self._act()
        return request

    def preview(self, classified: ClassifiedRequest) -> AdmissionRequest:
        """The request that `submit` would return now, with nothing run, queued or remembered."""
        return self._controller.preview(classified, self.clock())

    def release(self, request: AdmissionRequest, *, stopped: bool = False) -> None:
        """Gives back its queue slot and its blocks. Safe at any time, and safe to repeat.

        A child's siblings go on. `stopped` says that the reply came to its own end, such as a stop string.
        """
        if stopped:
            request.note_stop()
        if request.id in self._open:
            self._close(request)
            self._cancel(request)
        request.gather()

    def reject(self, request: AdmissionRequest, refusal: Ruling, client: Client) -> None:
        """Ends a started request for a fault in it or in its reply, even if its jobs have finished."""
        self.release(request)
        request.note_ruling(refusal)
        client.on_refusal(request, refusal)

    def tick(self) -> None:
        """Call every TICK_S: deadlines pass even while no backend reports."""
        for shared in self._shared_tiers.values():
            shared.expire(self.clock())
        self._controller.tick(self.clock())
        self._act()

    def reload(self, contract: Contract) -> None:
        """Requests already here keep the class and terms that they arrived under."""
        self._controller.reload(contract)

    def shut_down(self) -> None:
        """Ends every waiting and running request with `shutting_down`."""
        self._controller.shut_down(self.clock())
        self._act()

    def limits(self) -> Mapping[str, BackendLimits]:
        """A snapshot, for each backend that has ever been up."""
        return {name: queue.pool.limits for name, queue in self._controller.queues.items()}

    def states(self) -> Mapping[str, BackendState]:
        """For each backend that has ever been up."""
        states = {}
        for name, queue in self._controller.queues.items():
            attached = self._attached[name]
            loads = {replica: server.load for replica, server in attached.items()}
            states[name] = state_of(queue, attached[queue.pool.members[0].name].capacity, loads, self.clock())
        return states

    def backend_up(
        self,
        name: str,
        backend: ModelServer[Any],
        capacity: Capacity,
        costs: StepCosts,
        replica: str = "",
        prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET,
    ) -> None:
        limits = BackendLimits(capacity.context_tokens, capacity.total_blocks, BLOCK_TOKENS)
        spec = ReplicaSpec(limits, capacity.step_tokens, capacity.step_sequences, prefill_order)
        self._controller.replica_up(name, replica, spec, costs, self.clock())
        members = self._controller.queues[name].pool.replicas
        self._attached[name] = {other: kept for other, kept in self._attached.get(name, {}).items() if other in members}
        self._attached[name][replica] = _Attached(backend, capacity, Load.empty(capacity.total_blocks))
        self._act()

    def backend_reported(self, name: str, report: Report, replica: str = "") -> None:
        if (known := self._replica(name, replica)) is None:
            return
        now_s, load, opened = self.clock(), report.load, self._open
        self._attached[name][replica].load = load
        finished = []  # their clients are told together, which is a stage of its own: see `burst`
        for progress in report.progress:
            if (entry := opened.get(progress.job_id)) and (request := entry[0]).started_s is not None:
                new_tokens, finish = len(progress.tokens) + progress.text_tokens, progress.finish
                if finish is Finish.ERROR:
                    self._controller.fail(request, _engine_failure(name, request, progress.error), now_s)
                    continue
                request.advance(progress.computed_tokens, progress.cached_tokens, progress.blocks, new_tokens, now_s)
                if finish:
                    if finish is Finish.STOP:
                        request.note_stop()
                    known.note_reply(request, now_s)
                    self._close(request)
                if finish and not request.parent:
                    finished.append((*entry, progress))
                elif new_tokens or finish:
                    entry[1].on_progress(request, progress)
        for request, client, progress in finished:
            client.on_progress(request, progress)
        known.load.apply_report(report.costs, load.claimed_blocks, load.held_blocks, load.last_job_id)
        known.load.mirror_cache(report.cache_changes)
        if report.tier_changes:
            self._mirror_tiers(name, known.load, report.tier_changes, report)
        self._controller.advance(name, now_s)
        self._act()

    def backend_down(self, name: str, cause: str, replica: str = "") -> None:
        if known := self._replica(name, replica):
            attached = self._attached[name][replica]
            attached.load = Load.empty(attached.capacity.total_blocks)
            for request in known.load.requests():
                for child in request.children:
                    self._open.pop(child.id, None)
            self._controller.replica_down(name, known, cause, self.clock())
            self._act()

    def replica_retired(self, name: str, replica: str, cause: str | None = None, *, fails_calls: bool = False) -> None:
        if queue := self._controller.queues.get(name):
            queue.outage = cause or queue.outage
            if known := queue.pool.replicas.get(replica):
                self._controller.replica_retired(name, known, self.clock(), fails_calls=fails_calls)
                self._act()

    def job_returned(self, name: str, replica: str, job_id: int, failure: FailedAttempt | None) -> None:
        now_s, entry, known = self.clock(), self._open.get(job_id), self._replica(name, replica)
        if known and entry and known.load.holds(entry[0].sequences[0]):
            request = entry[0].root
            self._cancel_children(request)
            if failure is None and not request.has_answered:
                self._controller.place_again(request, now_s)
            else:
                failure = failure or FailedAttempt("it took only some of the request's sequences")
                self._controller.take_back(request, failure, now_s)
            self._act()

    def job_rejected(self, job_id: int, refusal: Ruling) -> None:
        if entry := self._open.get(job_id):
            self.reject(entry[0].root, refusal, entry[1])

    def backend_shared(self, name: str, replica: str, external: ExternalLoad) -> None:
        if known := self._replica(name, replica):
            self._attached[name][replica].external_by_replica = external
            self._share(name, known)

    def upstream_queues(self) -> dict[str, BackendQueue]:
        """The queues that other gateways may share. An embedded engine is this gateway's alone."""
        return {name: queue for name, queue in self._controller.queues.items() if name in self._upstreams}

    def peers_reported(self, name: str, replica: str, external: ExternalLoad) -> None:
        if (known := self._replica(name, replica)) and self._attached[name][replica].external_by_peers != external:
            self._attached[name][replica].external_by_peers = external
            self._share(name, known)

    def claim_answered(self, request: AdmissionRequest, *, stands: bool) -> None:
        if request.id in self._open and request.started_s is not None:
            if stands:
                self._send(request)
            else:
                self.job_returned(request.candidate.backend, request.replica, request.id, None)

    def _replica(self, name: str, replica: str) -> Replica | None:
        """None if it has never been up, or has retired and emptied."""
        queue = self._controller.queues.get(name)
        return queue.pool.replicas.get(replica) if queue else None

    def _mirror_tiers(self, name: str, load: ReplicaLoad, changes: TierChanges, report: Report) -> None:
        if changes.shared_lifetime_s is not None and name not in self._shared_tiers:
            self._shared_tiers[name] = SharedTierMirror(changes.shared_lifetime_s)
        if shared := self._shared_tiers.get(name):
            shared.apply(changes.shared, self.clock())
            if changes.is_shared_down or TierFault.UNREACHABLE in (report.tier_events or ()):  # it may come back empty
                shared.forget_until(self.clock())
        load.mirror_tiers(changes.costs, report.load.host_blocks, changes.host, shared)

    def _share(self, name: str, replica: Replica) -> None:
        attached = self._attached[name][replica.name]
        replica.load.set_external(ExternalLoad(*map(max, attached.external_by_replica, attached.external_by_peers)))
        self._controller.advance(name, self.clock())
        self._act()

    def _act(self) -> None:
        for request, refusal in self._controller.take_actions():
            if request.id not in self._open:  # an earlier callback has released it
                continue
            if refusal:
                _, client = self._open.pop(request.id)
                self._cancel(request)
                client.on_refusal(request, refusal)
            elif not self._awaits_claim(request):
                self._send(request)

    def _awaits_claim(self, request: AdmissionRequest) -> bool:
        """Claims the request's replica, if other gateways share it."""
        if self.peers is None or request.standing.observed or request.candidate.backend not in self._upstreams:
            return False
        replica = self._replica(request.candidate.backend, request.replica)
        return replica is not None and self.peers.claim(request, replica.load)

    def _send(self, request: AdmissionRequest) -> None:
        estimate = request.estimate
        urgency = Urgency(
            request.rank,
            estimate.due_s,
            estimate.tpot_target_s,
            estimate.max_prefill_s,
            request.in_batch_lane,
            estimate.least_tokens,
            estimate.overdraft,
            keep_kv_s=request.keep_kv_s,
        )
        backend, client = self._backend_of(request), self._open[request.id][1]
        for child in request.children:
            self._open[child.id] = child, client
        for each in request.sequences:
            backend.submit(client.open(each, urgency))

    def _close(self, request: AdmissionRequest) -> None:
        del self._open[request.id]
        self._controller.leave(request, self.clock())
        if (parent := request.parent) and not any(child.id in self._open for child in reversed(parent.children)):
            del self._open[parent.id]

    def _cancel_children(self, request: AdmissionRequest) -> None:
        for child in request.children:
            if self._open.pop(child.id, None):
                self._cancel(child)

    def _cancel(self, request: AdmissionRequest) -> None:
        if request.children:
            self._cancel_children(request)
        elif request.started_s is not None:
            known = self._replica(request.candidate.backend, request.replica)
            if known is None or known.up:
                self._backend_of(request).cancel(request.id)

    def _backend_of(self, request: AdmissionRequest) -> ModelServer[Any]:
        return self._attached[request.candidate.backend][request.replica].backend


def _engine_failure(backend: str, request: AdmissionRequest, cause: str | None) -> Ruling:
    if cause == STALE_ADAPTER:
        return messages.stale_adapter(backend, request.candidate.adapter)
    return messages.backend_failed(backend, cause)
