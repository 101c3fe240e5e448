"""Replica choice on a trace with shared prefixes, against least-loaded and against one large cache. All simulated.

Nothing is refused, so each choice serves the same requests. Exits 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from sweep.cases import LONG_CONTEXT_TOKENS, PROFILE
from sweep.work import one_cache_hits

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware, Replay
from kvgate.lab.traffic import open_traffic
from kvgate.lab.traffic.trace import Trace
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.load import parse_contract

CONTRACT = """
service: prefixes
traffic_classes:
  any: {max_prompt_tokens: 128000, max_output_tokens: 2048, max_queue_ms: 3600000}
"""
_LEAST_SHARE_OF_ONE_CACHE = 0.85


def least_loaded(admission: AdmissionRequest, members: Sequence[Replica], now_s: float) -> Sequence[Replica]:
    return [min(members, key=lambda replica: len(replica.load.running))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="such as Mooncake's conversation trace")
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--rate", type=float, default=0.5, help="at 1, Mooncake's is more than 8 of these can serve")
    parser.add_argument("--requests", type=int, help="use only this many, for a quick look")
    args = parser.parse_args()
    trace, profile = Trace(islice(open_traffic(args.trace).arrivals(), args.requests)), read_profile(PROFILE)
    profile = replace(profile, capacity=replace(profile.capacity, context_tokens=LONG_CONTEXT_TOKENS))
    hardware = Hardware.of(profile, args.replicas)
    ideal = sum(one_cache_hits(trace.arrivals(), args.replicas * hardware.capacity.total_blocks * BLOCK_TOKENS))
    offered = sum(arrival.prompt_tokens for arrival in trace.arrivals())
    print(f"simulated: {args.replicas} x {profile.label}\none cache: {ideal / offered:.1%} of prompt tokens hit")

    def play(name: str) -> tuple[float, float]:
        total = Replay(trace, args.rate).run(parse_contract(CONTRACT), {"default": hardware}).summary.total
        assert total.ttft
        print(
            f"{name}: {total.cached_tokens / offered:.1%} hit, {total.cached_tokens / ideal:.1%} of one cache's; "
            f"TTFT p50 {total.ttft.p50_ms:,.0f} ms, p95 {total.ttft.p95_ms:,.0f} ms; {total.attainment:.1%} served",
            flush=True,
        )
        return total.cached_tokens / ideal, total.ttft.p95_ms

    share, p95_ms = play("kvgate")
    with patch("kvgate.policies.admission.backend_queue.shortlist", least_loaded):
        _, baseline_ms = play("fewest requests in flight")
    sys.exit(0 if share >= _LEAST_SHARE_OF_ONE_CACHE and p95_ms < baseline_ms else 1)


if __name__ == "__main__":
    main()
