"""What each caller got from one simulation, in terms that do not depend on the contract's budgets."""

from collections.abc import Mapping
from dataclasses import dataclass
from sys import intern
from typing import NamedTuple

from kvgate.lab.results import Agreement, Collector, Outcome, RequestResult, Summary
from kvgate.lab.results.agreement import LogComparer
from kvgate.lab.simulator import Hardware, Replay, SimulatedRequest, Simulation
from kvgate.policies.contract.model import ANONYMOUS, Contract

TIMED_OUT = "client_timeout"


class Experience(NamedTuple):
    """One request or turn, as its last try ended."""

    tenant: str
    traffic_class: str | None
    decision: str  # of its first try: as in X-Kvgate-Decision, then a refusal's reason in brackets
    outcome: Outcome
    reason: str | None  # why it was not served, or else why it was cut
    rule: str | None
    is_served: bool
    cut_tokens: int  # of its prompt and its reply
    ttft_s: float | None  # from its first try. Of a caller who left before a token, the time that it waited
    tpot_s: float | None
    session: int | bytes | None  # if it may be a turn of one


@dataclass(frozen=True, slots=True)
class Playback:
    """One contract's summary, and each experience by the request's place in the traffic and its turn."""

    summary: Summary
    experiences: Mapping[tuple[int, int], Experience]
    agreement: Agreement | None


def play(replay: Replay, contract: Contract, hardware: Mapping[str, Hardware], noise_seed: int) -> Playback:
    """The traffic is the replay's whatever the `noise_seed`, which draws only the noise in step times."""
    collector, comparer = Collector(contract.traffic_classes), LogComparer(contract)
    experiences: dict[tuple[int, int], Experience] = {}
    first_sent_s: dict[tuple[int, int], float] = {}  # of those that may be tried again

    def on_end(attempt: SimulatedRequest) -> None:
        collector.add(result := attempt.result())
        comparer.add(result)
        arrival, key = attempt.arrival, (attempt.serial, attempt.arrival.turn)
        sent_s = first_sent_s.setdefault(key, arrival.at_s) if arrival.retries else arrival.at_s
        experience = _experience(attempt, result, arrival.at_s - sent_s)
        experiences[key] = experience._replace(decision=experiences[key].decision) if arrival.attempt else experience
        replay.progress(min(arrival.at_s / seconds, 1.0) if seconds else 0.0, "")

    seconds = replay.traffic.seconds(replay.rate)
    simulation = Simulation(contract, hardware, noise_seed, on_end, fast_forward=True)
    simulation.play(replay.traffic.arrivals(replay.rate, replay.seed))
    is_as_logged = replay.rate == 1 and all(
        hardware[n].replicas == spec.replicas for n, spec in contract.backends.items()
    )
    summary, differs_by = collector.summary(), None if is_as_logged else "it has another rate or other replicas"
    return Playback(summary, experiences, comparer.agreement(summary, differs_by))


def _experience(attempt: SimulatedRequest, result: RequestResult, retried_s: float) -> Experience:
    arrival, admission, refusal = attempt.arrival, attempt.admission, attempt.refusal
    assert attempt.ended_s is not None
    stay_s = arrival.leaves_after_s
    has_left = attempt.cancelled and stay_s is not None and attempt.ended_s >= arrival.at_s + stay_s
    reason, rule, cut_tokens, ttft_s = result.reason, refusal.rule if refusal else None, 0, result.ttft_s
    if has_left and ttft_s is None:
        ttft_s = stay_s
    elif attempt.cancelled and not has_left:
        reason = TIMED_OUT
    is_served = reason is None
    if admission and is_served and not has_left:
        wanted = arrival.sequences * min(arrival.output_tokens, arrival.max_tokens or arrival.output_tokens)
        cuts = {each.reduction.field: each for each in admission.rulings if each.reduction}
        prompt_cut = cuts.get("prompt_tokens")
        cut_tokens = max(0, wanted - result.generated_tokens)
        if prompt_cut and prompt_cut.reduction:
            cut_tokens += prompt_cut.reduction.before - prompt_cut.reduction.after
        if cut_tokens and (cut := prompt_cut or cuts.get("max_tokens")):
            reason, rule = cut.reason, cut.rule
        elif cut_tokens:  # a request with no max_tokens gets its class's, without a ruling
            rule = intern(f"traffic_classes.{result.traffic_class}.max_output_tokens")
    decision = ",".join(result.decisions) + (f" ({result.reason})" if result.reason else "")
    return Experience(
        arrival.tenant or ANONYMOUS,
        result.traffic_class,
        intern(decision),
        result.outcome,
        reason,
        rule,
        is_served,
        cut_tokens,
        None if ttft_s is None else ttft_s + retried_s,
        result.tpot_s,
        attempt.serial if arrival.script else arrival.unnamed_session or None,
    )
