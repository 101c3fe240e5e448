"""Work, and the load that it makes.

A request's work is the backend time that it needs, by the profile's costs: the prefill of what an ideal cache would not
hold, and its decodes. That leaves out each step's fixed cost. A replica must step once in every TPOT budget, so the
time that it has for work is `1 - step_s / (the tightest TPOT budget)` of each second. Load 1 offers exactly that much.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from math import inf

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.lab.simulator import Hardware
from kvgate.lab.traffic import Arrival
from sweep.cases import Case

_SAMPLED_REQUESTS = 30_000  # of a mix, which puts its load within about 2%


def one_cache_hits(arrivals: Iterable[Arrival], capacity_tokens: int) -> Iterator[int]:
    """Each prompt's tokens found in a least-recently-used cache that has it at once, and gives no room to replies."""
    held_parts: OrderedDict[int, int] = OrderedDict()  # tokens by part; equal parts have equal parts before them
    held = 0
    for arrival in arrivals:
        parts = []
        if prefix := arrival.prefix:
            starts = range(0, arrival.prompt_tokens, prefix.part_tokens)
            sizes = [min(prefix.part_tokens, arrival.prompt_tokens - start) for start in starts]
            parts = list(zip(prefix.parts, sizes, strict=False))
        yield sum(min(size, held_parts.get(part, 0)) for part, size in parts)
        for part, size in reversed(parts):  # a tail is evicted before its prefix
            held += size - held_parts.pop(part, 0)
            held_parts[part] = size
        while held > capacity_tokens:
            held -= held_parts.popitem(last=False)[1]


def turns_of(first: Arrival) -> Iterator[Arrival]:
    """A lone request, or a session's turns if each is answered whole and at once."""
    turn: Arrival | None = first
    while turn:
        yield turn
        turn = turn.next_turn(turn.at_s, turn.output_tokens)


def work_s(arrivals: list[Arrival], hardware: Hardware) -> list[list[float]]:
    """By arrival, then turn. An ideal cache is as large as the whole pool's, and never loses a session's history."""
    costs, pool_tokens = hardware.costs, hardware.replicas * hardware.capacity.total_blocks * BLOCK_TOKENS

    def of_turn(turn: Arrival, first_hits: int) -> float:
        cached = turn.script.replies[-1][1] if turn.script and turn.turn else first_hits
        decodes = min(turn.output_tokens, turn.max_tokens or inf) - 1
        decode_s = costs.of_decodes(decodes, decodes * (turn.prompt_tokens + decodes / 2))
        return turn.prompts * costs.of_prefill(cached, turn.prompt_tokens - cached) + turn.sequences * decode_s

    hits = one_cache_hits(arrivals, pool_tokens)
    return [[of_turn(turn, found) for turn in turns_of(first)] for first, found in zip(arrivals, hits, strict=True)]


def tightest_tpot_s(case: Case) -> float:
    return min(each.p95_tpot_ms or inf for each in case.contract.traffic_classes.values()) / 1000


def capacity(case: Case, replicas: int) -> float:
    """The seconds of work that the pool can do in a second."""
    return replicas * (1 - case.hardware(1).costs.step_s / tightest_tpot_s(case))


def arrivals_at(load: float, case: Case, replicas: int, seed: int) -> tuple[list[Arrival], float]:
    """And for how long they come. Fixed requests are spread to make that load exactly; others make it on average."""
    if not case.has_fixed_requests:
        return case.draw(replicas, seed, load * capacity(case, 1) / _offered_per_second(case))
    arrivals, drawn_s = case.draw(replicas, seed)
    seconds = sum(map(sum, work_s(arrivals, case.hardware(replicas)))) / capacity(case, replicas) / load
    return [replace(each, at_s=each.at_s * seconds / drawn_s) for each in arrivals], seconds


@cache
def _offered_per_second(case: Case) -> float:
    mix = case.traffic
    rate = _SAMPLED_REQUESTS / max(sum(1 for first in mix.arrivals() for _ in turns_of(first)), 1)
    return sum(map(sum, work_s(list(mix.arrivals(rate)), case.hardware(1)))) / mix.seconds() / rate
