"""The results as Markdown. A ratio pairs the figures of one run, since a machine's speed drifts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from speed.limits import Model, limit
from speed.machine import Machine
from speed.servers import Server
from speed.workloads import WORKLOADS

OURS = "kvgate"
YARDSTICK = "vllm"  # the peer that the targets are ratios to
ALLOWED_EXTRA_BYTES = 600e6

# By model and quantization, on a CPU with bf16 instructions.
TARGETS: Mapping[tuple[str, str], Mapping[str, float]] = {
    ("SmolLM2-135M", "none"): {"single": 1.25, "batch": 1.5, "prefill": 1, "prefix": 1.5, "long": 1.3},
    ("SmolLM2-1.7B", "none"): {"single": 1.1, "batch": 1.3, "prefill": 1, "prefix": 1.3, "long": 1.1},
    ("SmolLM2-135M", "int8"): {"batch": 2, "prefill": 1.6},
    ("SmolLM2-1.7B", "int8"): {"batch": 2, "prefill": 1.8},
}

Rates = Mapping[str, float]  # tokens a second in one run of one workload, by server


def speed_table(
    results: Mapping[str, Sequence[Rates]],
    machine: Machine,
    models: Mapping[str, Model],
    targets: Mapping[str, Mapping[str, float]],
) -> Iterator[str]:
    """`models` has every server. `targets` has those that are kvgate, each with its targets by workload."""
    peers = [name for name in models if name not in targets]
    titles = [title for peer in peers for title in (f"Times {peer}", "Target")[: 1 + (peer == YARDSTICK)]]
    yield from _head("Workload", "Server", "Tokens a second", "Share of the limit, %", *titles)
    for workload, runs in results.items():
        for name in (name for name in models if name in runs[0]):
            most, cells = limit(WORKLOADS[workload], models[name], machine), []
            for peer in peers:
                ratios = [run[name] / run[peer] for run in runs if name in targets and peer in run]
                cells.append(_spread(ratios, 2) if ratios else "")
                if peer == YARDSTICK:
                    target = targets[name].get(workload) if ratios else None
                    cells.append(f"{target:g}: {'met' if median(ratios) >= target else 'MISSED'}" if target else "")
            rates = [run[name] for run in runs]
            yield _row(workload, name, _spread(rates, 1), _spread((100 * rate / most for rate in rates), 0), *cells)
    peaks = ", ".join(f"{peak / 1e9:.0f} in {kind}" for kind, peak in machine.peaks.items())
    yield "\nMedians, with the least and the most. The limits come from the best that the machine did between the runs:"
    yield f"billions of operations a second, {peaks}; reading, {machine.read_bytes_per_s / 1e9:.1f} GB/s"
    yield f"past {machine.cache_bytes / 1e6:.0f} MB of caches. A peer's limit is that of the unquantized model."


def footprint_table(servers: Iterable[Server]) -> Iterator[str]:
    yield from _head("Server", "Start to first token, s", "Resident in all processes, MB")
    for server in servers:
        if server.first_token_s is not None:
            yield _row(server.name, f"{server.first_token_s:.1f}", f"{server.resident_bytes / 1e6:.0f}")


def memory_verdict(name: str, resident_bytes: int, weight_bytes: int, pool_bytes: int) -> str:
    extra_bytes = resident_bytes - weight_bytes - pool_bytes
    return (
        f"{name} holds {weight_bytes / 1e6:.0f} MB of weights, {pool_bytes / 1e6:.0f} MB of KV pool, "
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
