"""Runs requests that have no connection, in the batch lane, under the same rules, quotas and telemetry."""

from dataclasses import dataclass

from kvgate.gateway.http.intake import Intake
from kvgate.gateway.http.passage import Passage, whole_of
from kvgate.gateway.http.replies import Whole
from kvgate.gateway.openai.request import Route
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry.outcome import refusal_of
from kvgate.policies.decisions import RefusedError, Ruling
from kvgate.policies.request import Caller


@dataclass(frozen=True, slots=True)
class Result:
    status: int
    request_id: str
    body: bytes  # JSON, on one line
    refusal: Ruling | None  # None for a 200 or a 500


class Lane:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._intake = Intake(gateway.limits)  # its own threads, so that no caller waits behind a batch

    async def run(self, caller: Caller, route: Route, content: bytes) -> Result:
        """Raises nothing. Cancelling it gives everything back, and charges for the work done."""
        passage = Passage(self._gateway, route, in_lane=True)
        record = passage.record
        record.tenant = caller.tenant
        try:
            whole = await self._answer(passage, caller, content)
            record.status = whole.status
        finally:
            await passage.close()
        return Result(whole.status, record.request_id, whole.body, refusal_of(record))

    async def _answer(self, passage: Passage, caller: Caller, content: bytes) -> Whole:
        try:
            self._gateway.check_open()
            with self._intake.body() as body:
                body.hold(content)
                await passage.read(body, {}, caller)
            output = await passage.admit()
            await output.wait()
        except RefusedError as error:
            return passage.refused(error)
        except Exception:
            return passage.failed()
        return whole_of(output)
