"""The time and memory that `kvgate diagnose --request` takes for a long log, made of copies of a short one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a request log of a real gateway")
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--per-second", type=float, default=20)
    args = parser.parse_args()
    samples = cycle(map(json.loads, args.log.read_text().splitlines()))
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as log:
        for index in range(args.lines):
            names = {"id": f"chatcmpl-{index:024x}", "request_id": f"request-{index}"}
            line = next(samples) | names | {"arrived_at": 1.8e9 + index / args.per_second}
            print(json.dumps(line, separators=(",", ":")), file=log)
        log.flush()
        command = [sys.executable, "-m", "kvgate.cli", "diagnose", log.name, "--request", f"request-{args.lines // 2}"]
        started_s = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds, megabytes = (
            time.perf_counter() - started_s,
            usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
        )
        print(
            f"{args.lines:,} lines, {log.tell() / 1e6:,.0f} MB: {seconds:.1f} s "
            f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:.0f} MB of memory"
        )
    sys.exit(int(status != 0))


if __name__ == "__main__":
    main()
