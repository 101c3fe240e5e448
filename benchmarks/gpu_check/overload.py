"""Chats beside long summaries over HTTP, below and above capacity: under a contract, and with everything admitted."""

import time

from harness.attainment import admitting_all, attainments, play, seconds_to_clear
from harness.results import Results

from gpu_check.server import CHAT, TOP_P, Server, scaled, serving
from gpu_check.sizes import Sizes
from kvgate.lab.traffic import Arrival, SteadySource, generate

CLASSES = {
    "chat": CHAT,
    "summary": {"max_prompt_tokens": 8192, "max_output_tokens": 256, "p95_ttft_ms": 5000, "p95_tpot_ms": 60},
}
# One request a second in all. The chats are about a third of the work, so at twice capacity they alone still fit.
MIX = (SteadySource("chat", 0.8, (100, 460), (64, 192)), SteadySource("summary", 0.2, (2000, 6000), (64, 192)))
LOADS = (0.7, 1, 2)


def run(sizes: Sizes, results: Results) -> None:
    mix = [scaled(source, sizes) for source in MIX]
    with serving(sizes, results, "overload", admitting_all(CLASSES)) as server:
        burst = generate(mix, sizes.capacity_requests, seed=0)
        capacity = len(burst) / seconds_to_clear(server.port, burst, TOP_P)
        results.show("capacity, from one burst with no budgets", f"{capacity:.1f} requests/s", per_second=capacity)
        for name, classes in (("contract", CLASSES), ("admit all", admitting_all(CLASSES))):
            for seed, load in enumerate(LOADS, 1):
                server.enforce(classes)
                arrivals = generate(mix, sizes.seconds, seed, min(load * capacity, sizes.most_per_second))
                _offer(server, results, f"{name}, {load} x capacity", arrivals, name == "contract")
        server.show_forecasts(results)


def _offer(server: Server, results: Results, name: str, arrivals: list[Arrival], has_target: bool) -> None:
    started_s = time.time()
    for traffic_class, got in attainments(play(server.port, arrivals, TOP_P), CLASSES).items():
        if got.outcomes["failed"]:
            raise SystemExit(f"{name}: {got.outcomes['failed']} requests failed")
        title = f"{name}, {got.offered:,} of {traffic_class}"
        target = "95%" if has_target and traffic_class == "chat" else ""
        results.show(title, str(got), target, got.share >= 0.95, started_at=started_s, **vars(got))
        if has_target:
            results.show(title, got.refusals())
