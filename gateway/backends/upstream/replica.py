"""One upstream server as a backend: sends it jobs, and reports on them as an engine would."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from random import uniform

from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for
from kvgate.engine.scheduling.report import Finish, Progress, Report
from kvgate.engine.tracebacks import trace_of
from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.interface import PoolObserver
from kvgate.gateway.backends.upstream.cache_owner import CacheOwner
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.cost_estimator import CostEstimator, HostedCostEstimator
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest, pool
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.tracking import InFlightLoad, InFlightRequest, PrefixIndex
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.admission.request import FailedAttempt
from kvgate.policies.contract.model import Task
from kvgate.policies.decisions import Decision, Reason, Ruling

log = logging.getLogger(__name__)

_GUESS_EVERY_S = 0.05
_PAUSE_AFTER_A_FAILURE_S = 0.05
_MAX_JITTER = 1.25
_LACKS_THE_TASK = (403, 404, 405, 501)  # OpenAI gives the first for a model that does not embed
_NO_REUSE = (
    "may hold several tenants' prompts and cannot keep them apart, so it is told to reuse none. "
    "If they may learn each other's prompts, set kv_cache.prefix_sharing to all"
)


class UpstreamReplica:
    """A `ModelServer` over HTTP, which works out the reports that an engine would send."""

    def __init__(
        self,
        backend: str,
        name: str,
        client: UpstreamClient,
        observer: PoolObserver,
        clock: AwakeClock,
        on_outcome: Callable[[UpstreamRequest, UpstreamError | None], None],
        is_healthy: Callable[[], Awaitable[bool]],
        task: Task = Task.GENERATE,
    ) -> None:
        self.client = client
        self._task = task
        self.in_flight = InFlightLoad()
        self.prefixes = PrefixIndex(0)
        self.cache_owner = CacheOwner()
        self.estimator: CostEstimator = HostedCostEstimator()
        self.total_blocks = 0
        self.slots = sys.maxsize
        self.outside = ExternalLoad()
        self.aborted: list[tuple[float, int]] = []  # when each cancelled request will surely be gone, and its tokens
        self.last_token_s = -inf  # when its last token came, for anyone
        self._backend = backend
        self._name = name
        self._observer = observer
        self._clock = clock
        self._on_outcome = on_outcome
        self._is_healthy = is_healthy
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed_requests: dict[InFlightRequest, str | None] = {}  # with the cause, if it has failed
        self._reporting = self._guessing = False

    def submit(self, job: UpstreamRequest) -> None:
        if not self.client.dialect.takes_salt and self._task is Task.GENERATE:  # pooling has no switch for reuse
            job = self._kept_apart(job)
        now_s, prompt_tokens = self._advance(), len(job.prompt)
        cached = min(self.prefixes.held_blocks(job.block_keys) * BLOCK_TOKENS, prompt_tokens - 1)
        active = InFlightRequest(
            job, prompt_tokens, cached, prompt_tokens if self.client.dialect.is_hosted else cached, now_s
        )
        self.in_flight.add(active)
        active.task = self._spawn(self._run(active))
        self._keep_guessing()

    def cancel(self, job_id: int) -> None:
        if active := self.in_flight.requests.get(job_id):
            self._advance()
            self._finish(active, failed=False)
            self._changed_requests.pop(active, None)
            # A withdrawn line that still counted would have the next one withdrawn for the same slot.
            if (abort_s := self.client.dialect.abort_s) and not active.request.urgency.background:
                self.aborted.append((self._clock() + abort_s, active.context_tokens))

    def fail(self, active: InFlightRequest, error: UpstreamError) -> None:
        request = active.request
        if self.in_flight.requests.get(request.id) is not active:
            return
        now_s = self._advance()
        if active.tokens:
            self._count_tokens(active, now_s)
        self._finish(active, failed=True)
        if not self._clock.slept_through(error.timeout_s, active.last_token_s):
            self._on_outcome(request, error)
        if active.tokens:
            self._changed_requests[active] = error.cause
            return
        self._changed_requests.pop(active, None)
        if not (request.is_observed or request.failed_on) and self.client.drops_priorities(error):
            self._give_back(request, error, serves_others=False)
        elif error.fault is FailureKind.REQUEST:
            self._observer.job_rejected(request.id, _rejection(self._backend, error))
        elif error.fault is FailureKind.UNREACHABLE:
            self._observer.job_returned(self._backend, self._name, request.id, None)
        elif _needs_a_verdict(request, error):
            self._spawn(self._give_back_once_judged(request, error))
        else:
            self._give_back(request, error, serves_others=False)

    def report_prefills(self) -> None:
        """Reports how far the prefills have probably come."""
        self._advance()
        self._changed_requests |= dict.fromkeys(self._prefilling())
        self.report_soon()

    def report_soon(self) -> None:
        """All that arrives in one turn of the event loop goes into one report."""
        if not self._reporting:
            self._reporting = True
            self._loop.call_soon(self._report)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _give_back_once_judged(self, request: UpstreamRequest, error: UpstreamError) -> None:
        self._give_back(request, error, serves_others=await self._is_healthy())

    def _give_back(self, request: UpstreamRequest, error: UpstreamError, *, serves_others: bool) -> None:
        pause_s = (error.pause_s or _PAUSE_AFTER_A_FAILURE_S) * uniform(1, _MAX_JITTER)
        is_busy, is_lasting = error.fault is FailureKind.BUSY, error.fault is FailureKind.UNFIT
        failure = FailedAttempt(error.cause, error.detail, pause_s, is_busy, is_lasting, serves_others)
        self._observer.job_returned(self._backend, self._name, request.id, failure)

    def _kept_apart(self, request: UpstreamRequest) -> UpstreamRequest:
        owner = self.cache_owner
        was_mixed = owner.is_mixed
        owner.note(request.cache_scope, request.cache_claim)
        if not owner.is_mixed:
            return request
        if self.client.dialect.is_hosted:  # it cannot be told to reuse nothing
            request.parser.extras.hides_cache = True
            return request
        if not was_mixed and request.cache_scope is not None:
            self.prefixes.reset(0)
            log.warning("backend %s: %s %s", self._backend, self._name, _NO_REUSE)
        return replace(request, cache_scope=None, block_keys=())

    async def _pool(self, active: InFlightRequest, request: PoolingRequest) -> None:
        needs = f"The contract needs an `upstream` with `task: {request.task}`, since"
        while True:
            if self.cache_owner.is_mixed and not self.client.dialect.is_hosted:
                cause = "its cache may hold other tenants' prompts, and this route cannot turn their reuse off"
                raise UpstreamError(FailureKind.REQUEST, "it is shared", f"{needs} {cause}", 400)
            part = request.next_slice(self.estimator.costs.prefill_token_s)
            try:
                request.replies.append(await pool(self.client, request, part))
            except UpstreamError as error:
                if request.task is self._task or error.status not in _LACKS_THE_TASK:
                    raise
                raise UpstreamError(FailureKind.REQUEST, error.cause, f"{needs} {error.in_full}", 400) from None
            if part.stop == len(request.lengths):
                break
            active.last_token_s = self.last_token_s = self._advance()
            self.estimator.on_slice(active, min(sum(request.lengths[: part.stop]), active.prompt_tokens - 1))
        request.parser.finish_reason, request.parser.is_over = "stop", True
        self._on_data(active)

    async def _run(self, active: InFlightRequest) -> None:
        try:
            if isinstance(active.request, PoolingRequest):
                await self._pool(active, active.request)
            else:
                await self.client.generate(active.request, partial(self._on_data, active))
        except UpstreamError as error:
            self._on_data(active)  # what came before the failure is still the caller's
            self.fail(active, error)
        except Exception as error:
            log.error("a request to backend %s failed inside kvgate\n%s", self._backend, trace_of(error))
            self.fail(active, UpstreamError(FailureKind.GATEWAY, "kvgate could not call it"))

    def _on_data(self, active: InFlightRequest) -> None:
        """A reply's first and last tokens are counted at once, and the others with the report."""
        parser = active.request.parser
        if self.in_flight.requests.get(active.request.id) is not active:
            return
        if parser.is_over or (parser.tokens and not active.tokens):
            self._count_tokens(active, self._advance())
        if active.tokens:
            self._changed_requests[active] = None
            if not self._reporting:
                self.report_soon()
        if parser.is_over:
            active.task = None  # it is left to read the end of the reply, so that the connection can be kept
            self._finish(active, failed=False)
            self._on_outcome(active.request, None)
            if not active.request.is_observed:
                self.client.note_served()

    def _count_tokens(self, active: InFlightRequest, now_s: float) -> None:
        parser, in_flight = active.request.parser, self.in_flight
        if (new_tokens := (parser.tokens or parser.is_over) - active.tokens) > 0:  # an empty reply took a token too
            active.last_token_s = self.last_token_s = now_s
            self.estimator.on_tokens(active, new_tokens, in_flight.decoding)
            if not active.tokens:
                active.first_token_s = now_s
                self.prefixes.add(active.request.block_keys)
            in_flight.grow(active, new_tokens)

    def _finish(self, active: InFlightRequest, *, failed: bool) -> None:
        """Call `_advance` first."""
        self.estimator.end(active, failed=failed)
        self.in_flight.remove(active)
        if active.task is not None:
            active.task.cancel()
            active.task = None
        self.report_soon()

    def _advance(self) -> float:
        now_s, in_flight = self._clock(), self.in_flight
        if now_s < self._clock.caught_up_s:
            self.estimator.disregard()
        self.estimator.advance(self._prefilling(), in_flight.decoding, in_flight.decoding_context, self.outside, now_s)
        return now_s

    def _prefilling(self) -> Collection[InFlightRequest]:
        """Less those that wait in the server for a slot, as observed requests may."""
        in_flight = self.in_flight
        if len(in_flight.requests) <= self.slots:
            return in_flight.prefilling.values()
        return list(islice(in_flight.prefilling.values(), max(self.slots - in_flight.decoding, 0)))

    def _keep_guessing(self) -> None:
        if self.in_flight.prefilling and not self._guessing:
            self._guessing = True
            self._loop.call_later(_GUESS_EVERY_S, self._guess_again)

    def _guess_again(self) -> None:
        self._guessing = False
        self.report_prefills()
        self._keep_guessing()

    def _report(self) -> None:
        news, self._changed_requests, self._reporting = self._changed_requests, {}, False
        progress, running, now_s = [], self.in_flight.requests, None
        for active, failure in news.items():
            job_id, parser = active.request.id, active.request.parser
            if active.tokens and running.get(job_id) is active:
                now_s = self._advance() if now_s is None else now_s
                self._count_tokens(active, now_s)
            tokens, context = active.tokens, active.prompt_tokens + active.tokens
            new_tokens, active.reported_tokens = tokens - active.reported_tokens, tokens
            computed, blocks = context - 1 if tokens else int(active.computed_tokens), blocks_for(context)
            finish = None if not parser.is_over else Finish.LENGTH if parser.finish_reason == "length" else Finish.STOP
            progress.append(Progress(job_id, (), computed, 0, blocks, finish, None, (), (), new_tokens))
            if failure:
                progress.append(Progress(job_id, (), computed, 0, blocks, Finish.ERROR, failure))
        load = self.in_flight.load(self.total_blocks, len(self.prefixes))
        report = Report(progress, load, self.prefixes.take_changes(), 0, 0.0, self.estimator.costs)
        self._observer.backend_reported(self._backend, report, self._name)


def _needs_a_verdict(request: UpstreamRequest, error: UpstreamError) -> bool:
    """Whether what becomes of it depends on whose fault this was. A first failure is tried again either way."""
    if request.failed_on is None:
        return error.fault is FailureKind.UNFIT
    return request.urgency.background if error.fault is FailureKind.BUSY else error.fault is not FailureKind.GATEWAY


def _rejection(backend: str, error: UpstreamError) -> Ruling:
    reason = Reason.EXCEEDS_MODEL_CONTEXT if error.is_overflow else Reason.INVALID_REQUEST
    message = f"Backend `{backend}` refused the request: {error.detail or error.cause}"
    return Ruling(Decision.REFUSE, reason, f"backends.{backend}.upstream", message)
