"""The time and memory that `kvgate usage` takes for a million log lines. Exits 1 past a target.

A real gateway writes a few lines, for served and refused requests. The log is made of those, each with another id,
time, tenant, class, model, key and charge.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from harness.serving import free_port, serve, started

from kvgate.policies.contract.model import DEFAULT_MODEL
from kvgate.policies.spend import date_of, money

_MOST_S, _MOST_MB = 10, 200
_DAYS, _DAY_S = 31, 86_400
_EVERYTHING = ["--by", "tenant,class,model,key,day"]


def real_lines(folder: Path, tokenizer: str) -> list[dict[str, Any]]:
    port = free_port()
    upstream = {"kind": "openai", "urls": [f"http://127.0.0.1:{port}/v1"], "model": "instant", "tokenizer": tokenizer}
    contract = {
        "service": "usage",
        "backends": {"main": {"upstream": upstream, "price": {"input_per_million": 0.2, "output_per_million": 0.6}}},
        "traffic_classes": {"chat": {"max_prompt_tokens": 4000, "max_output_tokens": 100, "p95_ttft_ms": 5000}},
        "state": {"dir": str(folder)},
    }
    mock = [sys.executable, str(Path(__file__).parent / "harness/instant_upstream.py"), str(port)]
    with started(mock, port, "/", {}), serve(contract, folder=folder) as gateway:
        for words in range(200, 4200, 200):  # the last is too long
            body = json.dumps({"messages": [{"role": "user", "content": " tide" * words}], "max_tokens": 50}).encode()
            with suppress(urllib.error.HTTPError):
                urllib.request.urlopen(f"http://127.0.0.1:{gateway}/v1/chat/completions", body).read()
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    if not any(line["charge"] for line in lines):
        sys.exit("the gateway served no request")
    return lines


def write_log(path: Path, samples: list[dict[str, Any]], lines: int, tenants: int, seed: int) -> dict[str, Any]:
    """Returns the total that the command must report. Tenants are equally busy, which makes the most groups."""
    rng, first_s = Random(seed), samples[0]["arrived_at"] // _DAY_S * _DAY_S
    requests = tokens = picos = 0
    with path.open("w") as file:
        for index in range(lines):
            at_s = round(first_s + index * _DAYS * _DAY_S / lines, 6)
            line = rng.choice(samples) | {
                "arrived_at": at_s,
                "id": f"chatcmpl-{rng.randbytes(12).hex()}",
                "tenant": f"customer-{rng.randrange(tenants)}",
                "class": rng.choice(("chat", "agents", "documents")),
                "model": rng.choice(("meta-llama/Llama-3.3-70B-Instruct", "Qwen/Qwen3-32B")),
                "key": rng.choice(("production", "ci")),
            }
            if line["charge"]:
                prompt, generated = rng.randrange(1, 4000), rng.randrange(1, 500)
                cached = rng.randrange(prompt)
                cost = 200_000 * (prompt - cached) + 20_000 * cached + 600_000 * generated
                counts = {"prompt": prompt, "cached": cached, "generated": generated}
                line["charge"] = {"day": date_of(int(at_s // _DAY_S)), **counts, "cost": money(cost)}
                requests, tokens, picos = requests + 1, tokens + prompt + generated, picos + cost
            file.write(json.dumps(line, separators=(",", ":")) + "\n")
    return {"requests": requests, "tokens": tokens, "cost": money(picos)}


def measure(log: Path, output: Path, flags: list[str]) -> bool:
    """Start-up and output included."""
    command, started_s = [sys.executable, "-m", "kvgate.cli", "usage", log.name, *flags], time.perf_counter()
    with (
        output.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL, cwd=log.parent) as run,
    ):
        _, status, usage = os.wait4(run.pid, 0)
    seconds, megabytes = time.perf_counter() - started_s, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    with output.open() as out:
        printed = sum(1 for _ in out)
    print(
        f"{' '.join(flags):<52}{seconds:5.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:3.0f} MB, "
        f"{printed:,} lines printed",
        flush=True,
    )
    return not status and seconds < _MOST_S and megabytes < _MOST_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--log", type=Path, metavar="FILE", help="keep the log here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log, output = (args.log or folder / "month.jsonl").absolute(), folder / "output"
        expected = write_log(log, real_lines(folder, args.tokenizer), args.lines, args.tenants, args.seed)
        print(f"{args.lines:,} lines of {args.tenants:,} tenants over {_DAYS} days: {log.stat().st_size / 1e6:,.0f} MB")
        met = measure(log, output, ["--by", "tenant", "--json"])
        total = json.loads(output.read_text())["total"]
        if (found := {name: total[name] for name in expected} | {"tokens": total["tokens"]["total"]}) != expected:
            sys.exit(f"the total is {found}, and should be {expected}")
        for flags in ([], ["--csv"], ["--json"], ["--html", str(folder / "report.html")]):
            met &= measure(log, output, [*_EVERYTHING, *flags])
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
