"""The path from a job's line into the batch lane, under the same rules, quotas and telemetry as any request."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from kvgate.gateway.batches.objects import LineResponse
from kvgate.gateway.fields import MAX_IGNORED_FIELDS, printable_name
from kvgate.gateway.quotas.store import LaneQuotas
from kvgate.gateway.requests.api_format import ApiFormat
from kvgate.gateway.requests.body import BodyReader
from kvgate.gateway.requests.lifecycle import Bill, RequestLifecycle
from kvgate.gateway.requests.output import OutputProcessor
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import Caller


@dataclass(frozen=True, slots=True)
class LineAttempt:
    """The result of one try at a line, with what decides whether to try again."""

    response: LineResponse
    record: RequestRecord

    @property
    def may_succeed_later(self) -> bool:
        refusal = self.record.refusal
        return self.response.status in (429, 503, 529) or bool(refusal and refusal.reason is Reason.UNKNOWN_TENANT)

    @property
    def was_withdrawn(self) -> bool:
        """To make room for live requests. A line has no budget of its own to be refused for."""
        return self.record.refusal is not None and self.record.refusal.reason is Reason.BUDGET_UNREACHABLE

    @property
    def was_throttled(self) -> bool:
        """By a backend that is busy or out of credit, which says nothing against the line."""
        admission, refusal = self.record.admission, self.record.refusal
        if admission is None or admission.has_answered or (refusal and refusal.retry_is_futile):
            return False
        return (failure := admission.last_failure) is not None and (failure.is_busy or failure.is_lasting)


class _ReloadedError(Exception):
    """The contract that classified a line is no longer in force."""


class LineExecutor:
    """A caller of the gateway that needs no connection. Create it once the gateway has started."""

    def __init__(self, gateway: Gateway, apis: Mapping[str, ApiFormat]) -> None:
        self._apis = apis
        self._gateway = gateway
        self._bodies = BodyReader(gateway.limits)  # its own threads, so that no caller waits behind a batch
        self._quotas = LaneQuotas(gateway.quotas)

    async def run(
        self,
        current_caller: Callable[[], Caller],
        endpoint: str,
        content: bytes,
        on_admitted: Callable[[], None],
        on_end: Callable[[Bill], None],
    ) -> LineAttempt:
        """Tries a line once, and raises nothing. `on_end` gets its bill to close, even if it is cancelled.

        The line waits for its tenant's quotas, and `on_admitted` is called when that wait is over. After a reload
        during the wait, the line is classified again, on the terms that `current_caller` then gives.
        """
        lifecycle = RequestLifecycle(self._gateway, self._apis[endpoint], is_batch_line=True)
        record, response, usage = lifecycle.record, None, None
        try:
            output = await self._admit(lifecycle, current_caller, content)
            on_admitted()
            await output.wait()
            response, usage = lifecycle.response(output), None if output.refusal else output.usage()
        except RefusedError as error:
            response = lifecycle.refused(error)
        except Exception:
            response = lifecycle.failed()
        finally:
            record.status = response.status_code if response else None  # none if it was cancelled
            on_end(lifecycle.end())
        body, ignored = bytes(response.body), tuple(map(printable_name, lifecycle.ignored_fields[:MAX_IGNORED_FIELDS]))
        answer = LineResponse(response.status_code, record.request_id, body, record.model, usage, ignored)
        return LineAttempt(answer, record)

    async def _admit(
        self, lifecycle: RequestLifecycle, current_caller: Callable[[], Caller], content: bytes
    ) -> OutputProcessor:
        def unchanged_caller() -> Caller:
            if self._gateway.policy is not policy:
                raise _ReloadedError
            return caller

        while True:
            policy, caller = self._gateway.policy, current_caller()
            with self._bodies.body({}, content) as body:
                await lifecycle.prepare(body, caller)
            with suppress(_ReloadedError):
                return await lifecycle.admit(
                    lambda _, tokens, cost: self._quotas.reserve(unchanged_caller, tokens, cost)
                )
