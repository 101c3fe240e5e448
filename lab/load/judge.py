"""The outcome of a reply, judged on the client's side by the rules that a gateway applies on its own."""

import re
from contextlib import suppress

from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.lab.load.client import ObservedReply
from kvgate.lab.results import Outcome, RequestResult
from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.model import ANONYMOUS, BATCH_LANE, OTHER_TENANTS, Contract, Terms, TrafficClass
from kvgate.policies.decisions import Decision, Reason, RefusedError
from kvgate.policies.request import AdmissionParams, Caller
from kvgate.policies.rules.classify import Rules

_BUSY_STATUSES = (429, 503)
_STATUS_OF_ERROR: dict[str | None, int] = {reason.value: status for reason, status in STATUS_OF_REASON.items()}
_WHOLE_MS = re.compile(r"[0-9]{1,12}")
_WHOLE_PROMPT = 0.9  # of the tokens meant; a prompt of words never has quite that many


class Classifier:
    """The class that a gateway would give each arrival, for servers that do not report one."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self._rules = Rules(contract)

    def class_of(self, arrival: Arrival) -> TrafficClass:
        """Unlike the gateway it never refuses, since another server may answer what the contract forbids."""
        if named := self.contract.traffic_classes.get(arrival.traffic_class or arrival.model or ""):
            return named
        tenant = self.contract.tenants.get(arrival.tenant or "") or self.contract.tenants.get(OTHER_TENANTS)
        model = arrival.model if self._rules.catalog.knows(arrival.model) else None
        params = AdmissionParams(model, structured=arrival.structured)
        if tenant:
            with suppress(RefusedError):
                return self._rules.class_by_size(Caller(tenant.name, tenant.terms), params, arrival.prompt_tokens)
        return self._rules.class_by_size(Caller(ANONYMOUS, Terms()), params, arrival.prompt_tokens)


def max_tokens_of(arrival: Arrival, traffic_class: TrafficClass) -> int:
    """No model can be made to stop by itself at a given length, so the length is sent as the limit."""
    limit = min(arrival.max_tokens or arrival.output_tokens, traffic_class.max_output_tokens)
    return max(1, min(arrival.output_tokens, limit))


def judge(classifier: Classifier, arrival: Arrival, reply: ObservedReply) -> tuple[RequestResult, str | None]:
    """The result, and the cause if it is a miss."""
    expected = classifier.class_of(arrival)
    given = classifier.contract.traffic_classes.get(reply.headers.get("x-kvgate-class", ""))
    outcome, cause = _outcome(given or expected, arrival, reply, max_tokens_of(arrival, expected))
    is_classless = outcome is Outcome.REJECTED and reply.decisions and not given
    return RequestResult(
        arrival,
        outcome,
        None if is_classless else (given or expected).name,
        reply.decisions,
        reply.error,
        reply.first_s,
        reply.tpot_s,
        reply.tokens,
        reply.cached_tokens,
        reply.headers.get("x-kvgate-backend"),
    ), cause


def _outcome(
    traffic_class: TrafficClass, arrival: Arrival, reply: ObservedReply, max_tokens: int
) -> tuple[Outcome, str | None]:
    if reply.error:
        outcome = _of_error(traffic_class, arrival, reply)
        return outcome, None if outcome is Outcome.REJECTED else reply.error
    if reply.headers.get("x-kvgate-backend") == BATCH_LANE:
        return (Outcome.CANCELLED, None) if reply.hung_up else (Outcome.BATCH_LANE, "batch_lane")
    # A client that leaves after a budget has run out is a miss too, or timeouts would hide what caused them.
    for cause, seconds, budget_ms in (
        ("ttft", reply.ended_s if reply.first_s is None else reply.first_s, traffic_class.p95_ttft_ms),
        ("tpot", reply.tpot_s, traffic_class.p95_tpot_ms),
        ("deadline", reply.last_s or reply.ended_s, arrival.deadline_ms),
    ):
        if seconds is not None and budget_ms is not None and 1000 * seconds > budget_ms:
            return Outcome.LATE, cause
    if reply.hung_up:
        return Outcome.CANCELLED, None
    was_cut = was_prompt_cut(arrival, reply) or _was_reply_cut(reply, max_tokens)
    return (Outcome.REDUCED, "reduced") if was_cut else (Outcome.WITHIN_BUDGET, None)


def _of_error(traffic_class: TrafficClass, arrival: Arrival, reply: ObservedReply) -> Outcome:
    # kvgate gives a stream that waits long a 200, and may refuse it afterwards.
    status = _STATUS_OF_ERROR.get(reply.error, reply.status) if reply.first_s is None else reply.status
    is_client_error = 400 <= (status or 0) < 500
    if not reply.decisions:
        # Another server knows none of the contract's quotas, so its 429 is load.
        if reply.status in _BUSY_STATUSES:
            return Outcome.REFUSED
        is_too_long = arrival.prompt_tokens > traffic_class.max_prompt_tokens
        return Outcome.REJECTED if is_client_error and is_too_long else Outcome.FAILED
    if is_client_error:
        return Outcome.REJECTED
    if reply.error == Reason.DEADLINE_UNREACHABLE:
        if status == 200 or _passed_in_prefill(arrival, reply):
            return Outcome.LATE
        if reply.headers.get("x-should-retry") == "false" and Decision.DELAY not in reply.decisions:
            return Outcome.REJECTED
    return Outcome.REFUSED if status == 503 else Outcome.FAILED


def _passed_in_prefill(arrival: Arrival, reply: ObservedReply) -> bool:
    """Only its message tells a deadline that has passed from one that was refused on arrival."""
    queue_ms = reply.headers.get("x-kvgate-queue-ms", "")
    has_left_queue = _WHOLE_MS.fullmatch(queue_ms) and int(queue_ms) < round(arrival.deadline_ms or 0)
    return bool(has_left_queue) and "passed after" in reply.message


def was_prompt_cut(arrival: Arrival, reply: ObservedReply) -> bool:
    """By kvgate's header, or by any server's own counts."""
    if "prompt_tokens=" in reply.headers.get("x-kvgate-reduced", ""):
        return True
    # A session's last reply may be shorter as history, which has none of its reasoning or control tokens.
    start, end = arrival.script.replies[-1] if arrival.script and arrival.turn else (0, 0)
    least = _WHOLE_PROMPT * (arrival.prompt_tokens - (end - start))
    return reply.prompt_tokens is not None and reply.prompt_tokens + 8 < least


def _was_reply_cut(reply: ObservedReply, max_tokens: int) -> bool:
    most = reply.sequences * max_tokens
    return reply.finish_reason == "length" and (reply.completion_tokens or most) < most
