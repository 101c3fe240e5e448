"""Runs requests that have no connection, in the batch lane, under the same rules, quotas and telemetry."""

from collections.abc import Callable
from dataclasses import dataclass

from kvgate.gateway.http.intake import Intake
from kvgate.gateway.http.passage import Passage, whole_of
from kvgate.gateway.http.replies import Whole
from kvgate.gateway.openai.request import Route
from kvgate.gateway.quotas import LaneQuotas
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry.facts import backend_of
from kvgate.gateway.telemetry.outcome import refusal_of
from kvgate.policies.decisions import RefusedError, Ruling
from kvgate.policies.request import Caller


@dataclass(frozen=True, slots=True)
class Result:
    status: int
    request_id: str
    body: bytes  # JSON, on one line
    refusal: Ruling | None  # None for a 200 or a 500
    backend: str | None  # None unless one was given the request


class Lane:
    """Make it once the gateway has started."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._intake = Intake(gateway.limits)  # its own threads, so that no caller waits behind a batch
        self._quotas = LaneQuotas(gateway.quotas)

    async def run(
        self, current_caller: Callable[[], Caller], route: Route, content: bytes, on_admitted: Callable[[], None]
    ) -> Result:
        """Raises nothing. Cancelling it gives everything back, and charges for the work done.

        It may wait for its quotas through a reload, so `current_caller` gives the tenant's terms as they are now.
        `on_admitted` is called when that wait is over.
        """
        passage = Passage(self._gateway, route, in_lane=True)
        record = passage.record
        try:
            whole = await self._answer(passage, current_caller, content, on_admitted)
            record.status = whole.status
        finally:
            await passage.close()
        return Result(whole.status, record.request_id, whole.body, refusal_of(record), backend_of(record))

    async def _answer(
        self, passage: Passage, current_caller: Callable[[], Caller], content: bytes, on_admitted: Callable[[], None]
    ) -> Whole:
        try:
            caller = current_caller()
            passage.record.tenant = caller.tenant
            self._gateway.check_open()
            with self._intake.body() as body:
                body.hold(content)
                await passage.read(body, {}, caller)
            output = await passage.admit(lambda _, tokens: self._quotas.reserve(current_caller, tokens))
            on_admitted()
            await output.wait()
        except RefusedError as error:
            return passage.refused(error)
        except Exception:
            return passage.failed()
        return whole_of(output)
