"""The results as Markdown. Shares and ratios pair the figures of one run, since a machine's speed drifts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from speed.limits import Machine
from speed.servers import Server

OURS = "kvgate"
ALLOWED_EXTRA_BYTES = 600e6


class Run(NamedTuple):
    """One workload, once on each server."""

    machine: Machine
    limit: float
    rates: Mapping[str, float]  # tokens a second, by server


def speed_table(results: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    yield from _head("Workload", "Server", "Tokens a second", "Share of the limit, %", "Times the fastest peer")
    for workload, runs in results.items():
        medians = {name: median(run.rates[name] for run in runs) for name in runs[0].rates}
        fastest = max(medians.keys() - {OURS}, key=medians.__getitem__, default=None)
        for name in medians:
            rates = _spread((run.rates[name] for run in runs), 1)
            shares = _spread((100 * run.rates[name] / run.limit for run in runs), 0)
            ratios = _spread((run.rates[OURS] / run.rates[fastest] for run in runs), 2) if fastest else ""
            yield _row(workload, name, rates, shares, ratios if name == OURS else "")
    machines = [run.machine for runs in results.values() for run in runs]
    gigaflops = _spread((machine.flops_per_s / 1e9 for machine in machines), 0)
    gigabytes = _spread((machine.read_bytes_per_s / 1e9 for machine in machines), 1)
    yield f"\nMedians, with the least and the most. The limits come from {gigaflops} GFLOP/s and {gigabytes} GB/s."


def footprint_table(servers: Iterable[Server]) -> Iterator[str]:
    yield from _head("Server", "Start to first token, s", "Resident in all processes, MB")
    for server in servers:
        if server.first_token_s is not None:
            yield _row(server.name, f"{server.first_token_s:.1f}", f"{server.resident_bytes / 1e6:.0f}")


def memory_verdict(resident_bytes: int, weight_bytes: int, pool_bytes: int) -> str:
    extra_bytes = resident_bytes - weight_bytes - pool_bytes
    return (
        f"{OURS} holds {weight_bytes / 1e6:.0f} MB of weights, {pool_bytes / 1e6:.0f} MB of held or cached KV, "
        f"and {extra_bytes / 1e6:.0f} MB more: {'within' if extra_bytes <= ALLOWED_EXTRA_BYTES else 'over'} "
        f"the target of {ALLOWED_EXTRA_BYTES / 1e6:.0f} MB."
    )


def _spread(values: Iterable[float], places: int) -> str:
    ordered = sorted(values)
    middle = f"{median(ordered):.{places}f}"
    return middle if len(ordered) == 1 else f"{middle} ({ordered[0]:.{places}f} to {ordered[-1]:.{places}f})"


def _head(*titles: str) -> list[str]:
    return [_row(*titles), _row(*("---" for _ in titles))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
