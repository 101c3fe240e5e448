"""The pace at which a server ran while it wrote a request log, as a multiple of the time that its profile allows.

A machine's speed drifts by a tenth or more within a minute, as neighbours and the gateway itself take their share. Near
capacity that doubles a p95, so no fixed profile can repeat a log. But the log shows the speed. For a few requests at a
time, the server was busy for as long as any of them was open, and the work is known: their prompts, and a step for each
token of a reply. The pace is that time over the profile's time for that work. Waiting adds to neither.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from heapq import heappop, heappush
from itertools import takewhile
from math import ceil
from typing import NamedTuple

from kvgate.costs.profile import Origin, Profile
from kvgate.costs.step import StepCosts, StepWork
from kvgate.lab.simulator.llama import llama_work
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.contract.model import BackendSpec, UpstreamKind

_MOST_DRIFT = 1.35  # between a profile and a log of one server; any more is taken for other hardware or settings
# At least, or the guess at when each step ran would pass for a change of pace.
_PROMPTS_IN_A_SPELL, _BUSY_S_IN_A_SPELL = 6, 1.0


class Spell(NamedTuple):
    """A stretch of a log with one pace."""

    from_s: float
    busy_s: float
    profiled_s: float

    @property
    def pace(self) -> float:
        return self.busy_s / self.profiled_s


class _Moment(IntEnum):
    STARTS = 0
    DECODES = 1
    ENDS = 2


class _Event(NamedTuple):
    at_s: float
    moment: _Moment
    serial: int
    arrival: Arrival
    steps: int  # after its first token
    gap_s: float


def mean_pace(spells: Sequence[Spell]) -> float:
    return sum(each.busy_s for each in spells) / sum(each.profiled_s for each in spells)


def logged_spells(traffic: Traffic, backend: BackendSpec, profile: Profile) -> list[Spell]:
    """Empty unless the traffic is a request log of a lone server, and the profile is of that very server."""
    kind, is_fitted = backend.upstream and backend.upstream.kind, profile.origin is Origin.LOG
    if backend.replicas > 1 or backend.is_discovered or kind is UpstreamKind.OPENAI:
        return []

    def was_served_there(arrival: Arrival) -> bool:
        logged = arrival.logged
        if logged is None or logged.backend != backend.name or logged.server is None:
            return False
        return is_fitted or logged.server == profile.server

    served = filter(was_served_there, takewhile(lambda arrival: arrival.logged, traffic.arrivals()))
    spells = list(_spells(served, profile.costs, llama_work if kind is UpstreamKind.LLAMA_CPP else StepWork.of))
    return spells if spells and (is_fitted or 1 / _MOST_DRIFT <= mean_pace(spells) <= _MOST_DRIFT) else []


def _spells(
    arrivals: Iterable[Arrival], costs: StepCosts, work_of: Callable[[list[tuple[int, int]]], StepWork]
) -> Iterator[Spell]:
    """`arrivals` are one server's, in order. `work_of` takes a step's chunks."""
    open_requests = replies = rows = context = prompts = 0
    steps_per_s = busy_s = profiled_s = from_s = last_s = 0.0  # the first is summed over the replies
    for at_s, moment, _, arrival, steps, gap_s in _events(arrivals):
        decode_s = costs.of_step(costs.decoding(rows, context)) if replies else 0.0
        busy_s += (at_s - last_s) * bool(open_requests)
        profiled_s += (at_s - last_s) * decode_s * steps_per_s / max(replies, 1)
        last_s, open_requests = at_s, open_requests + (moment is _Moment.STARTS) - (moment is _Moment.ENDS)
        if moment is _Moment.DECODES:
            assert arrival.logged is not None
            cached = min(arrival.logged.cached_tokens or 0, arrival.prompt_tokens - 1)
            chunks = work_of([(cached, arrival.prompt_tokens - cached)] * arrival.prompts)
            profiled_s += costs.of_step(costs.decoding(rows, context, chunks)) - decode_s
            prompts += 1
        if steps and moment is not _Moment.STARTS:
            sign = 1 if moment is _Moment.DECODES else -1
            replies, steps_per_s, rows = replies + sign, steps_per_s + sign / gap_s, rows + sign * arrival.sequences
            context += sign * arrival.sequences * (arrival.prompt_tokens + steps // 2)
        # It is cut where no prompt is half done, unless that moment is long in coming.
        fullness = min(prompts / _PROMPTS_IN_A_SPELL, busy_s / _BUSY_S_IN_A_SPELL)
        if (fullness >= 1 and open_requests == replies) or (fullness >= 2 and moment is _Moment.DECODES):
            yield Spell(from_s, busy_s, profiled_s)
            from_s, busy_s, profiled_s, prompts = at_s, 0.0, 0.0, 0
    if prompts and min(busy_s, profiled_s) > 0:
        yield Spell(from_s, busy_s, profiled_s)


def _events(arrivals: Iterable[Arrival]) -> Iterator[_Event]:
    """In order of time."""
    coming: list[_Event] = []
    for serial, arrival in enumerate(arrivals):
        while coming and coming[0].at_s < arrival.at_s:
            yield heappop(coming)
        if (logged := arrival.logged) and logged.ttft_s is not None:
            gap_s, first_s = logged.tpot_s or 0.0, arrival.at_s + logged.ttft_s
            steps = max(ceil(logged.generated_tokens / arrival.sequences) - 1, 0) if gap_s else 0
            times_s = min(arrival.at_s + arrival.preprocess_s, first_s), first_s, first_s + steps * gap_s
            for moment, at_s in zip(_Moment, times_s, strict=True):
                heappush(coming, _Event(at_s, moment, serial, arrival, steps, gap_s))
    yield from sorted(coming)
