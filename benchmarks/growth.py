"""CPU time and memory at the usual size and at ten times it. It fails if either grows faster than the work.

Ten times is 10,000 tenants in 200 classes, 10,000 waiting requests, or a prompt of 128,000 tokens. Each case runs in a
process of its own, and its memory is the rise of that process's peak. Linux only.
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness.growth_cases import CASES, Case

_TIME_ALLOWANCE = 1.5  # for a logarithm, and for data that outgrows the processor's cache
_MEMORY_ALLOWANCE = 2.0  # for buffers that grow by doubling
_LEAST_MB = 4.0  # the allocator's own steps are about this large
_TRIES = 3  # only for a case that seems to fail, since another program can only slow it


class Cost(NamedTuple):
    cpu_ms: float
    mb: float


def _status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def _run(name: str, scale: int) -> Cost:
    with CASES[name].prepare(scale) as work:
        gc.collect()
        gc.freeze()  # or a collection of all that was prepared would fall on one size and not the other
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before_mb, before_s = _status_mb("VmRSS"), time.process_time()
        work()
        return Cost(1000 * (time.process_time() - before_s), max(0.0, _status_mb("VmHWM") - before_mb))


def _measure(name: str, scale: int) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_run, name, scale).result()


def judge(name: str, case: Case) -> bool:
    usual = large = Cost(float("inf"), float("inf"))
    for _ in range(_TRIES):
        usual, large = Cost(*map(min, usual, _measure(name, 1))), Cost(*map(min, large, _measure(name, 10)))
        time_ratio, memory_ratio = large.cpu_ms / usual.cpu_ms, max(large.mb, _LEAST_MB) / max(usual.mb, _LEAST_MB)
        if holds := max(time_ratio / _TIME_ALLOWANCE, memory_ratio / _MEMORY_ALLOWANCE) <= case.work_ratio:
            break
    times = f"{usual.cpu_ms:,.0f} | {large.cpu_ms:,.0f} | {time_ratio:.1f}"
    memory = f"{usual.mb:.1f} | {large.mb:.1f} | {memory_ratio:.1f}"
    print(f"| {name} | {case.work_ratio} | {times} | {memory} |{'' if holds else ' SUPERLINEAR'}", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    only = parser.parse_args().only
    if not (cases := {name: case for name, case in CASES.items() if only in name}):
        parser.error(f"no case's name holds {only!r}")
    print(f"| Case | Work ratio | CPU ms | At 10x | Ratio | MB | At 10x | Ratio, from {_LEAST_MB:g} MB |")
    print("| --- " * 8 + "|", flush=True)
    if failed := [name for name, case in cases.items() if not judge(name, case)]:
        raise SystemExit(f"These grow faster than their work: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
