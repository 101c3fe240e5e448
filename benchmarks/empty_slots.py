"""The share of held KV slots that are empty, on a trace's lengths. It runs the real scheduler, and no model."""

import argparse
from itertools import islice

from kvgate.engine.core import EngineCore
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled, blocks_for
from kvgate.lab.traffic.arrival import TrafficError
from kvgate.lab.traffic.files import open_traffic

TARGET = 0.04
STREAMS = 16
STEP_TOKENS = 512


class NoModel:
    def __init__(self, longest_tokens: int) -> None:
        total_blocks = STREAMS * blocks_for(longest_tokens)
        self.capacity = Capacity(total_blocks, longest_tokens, 1, STEP_TOKENS, STREAMS, 0, weights_id="", device="none")

    def run(self, plan: Plan) -> list[Sampled]:
        return [(0,) if chunk.sampling else () for chunk in plan]


def empty_share(lengths: list[tuple[int, int]]) -> float:
    """Over all steps, for (prompt, output) lengths. A slot is full once its token is known, computed or not."""
    core = EngineCore(NoModel(max(map(sum, lengths))))
    jobs = (Job(number, [0] * prompt, output) for number, (prompt, output) in enumerate(lengths))
    empty_slots = held_slots = 0
    wanted = STREAMS
    while True:
        for job in islice(jobs, wanted):
            core.submit(job)
        if not core.busy:
            return empty_slots / max(1, held_slots)
        report = core.step()
        wanted = sum(progress.finish is not None for progress in report.progress)
        empty_slots += report.load.empty_slots
        held_slots += report.load.held_blocks * BLOCK_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="in any format that `kvgate simulate` reads")
    parser.add_argument("--requests", type=int, help="use only this many, from the start")
    args = parser.parse_args()
    if args.requests is not None and args.requests < 1:
        parser.error("--requests must be at least 1")
    try:
        arrivals = islice(open_traffic(args.trace).arrivals(), args.requests)
    except TrafficError as error:
        raise SystemExit(f"error: {error}") from None
    lengths = [(arrival.prompt_tokens, arrival.output_tokens) for arrival in arrivals]
    share = empty_share(lengths)
    print(f"{len(lengths):,} requests, {STREAMS} at a time: {share:.2%} of held slots empty (limit {TARGET:.0%})")
    raise SystemExit(share >= TARGET)


if __name__ == "__main__":
    main()
