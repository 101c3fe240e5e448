"""`kvgate serve` on the dense shape, under one contract after another, with its steps logged."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from harness.attainment import Classes
from harness.results import Results
from harness.serving import get, serve, write_contract

from gpu_check.sizes import Sizes
from kvgate.lab.traffic import SteadySource

TOP_P = {"temperature": 1.0, "top_p": 0.9}
CHAT = {"max_prompt_tokens": 1024, "max_output_tokens": 256, "priority": "high", "p95_ttft_ms": 300, "p95_tpot_ms": 25}


def scaled(source: SteadySource, sizes: Sizes) -> SteadySource:
    def lengths(bounds: tuple[int, int]) -> tuple[int, int]:
        return ceil(bounds[0] * sizes.length_share), ceil(bounds[1] * sizes.length_share)

    return SteadySource(
        source.traffic_class, source.per_second, lengths(source.prompt_tokens), lengths(source.output_tokens)
    )


@dataclass
class Server:
    port: int
    _folder: Path
    _contract: dict[str, Any]
    _step_log: Path

    def enforce(self, classes: Classes) -> None:
        """Reloads, once the engine has nothing left to do."""
        while (status := get(self.port, "/kvgate/status"))["requests_in_flight"]:
            time.sleep(0.1)
        if classes == self._contract["traffic_classes"]:
            return
        self._contract["traffic_classes"] = classes
        write_contract(self._contract, self._folder)
        while get(self.port, "/kvgate/status")["contract"]["digest"] == status["contract"]["digest"]:
            time.sleep(0.1)

    def steps(self, since_s: float, until_s: float) -> list[dict[str, Any]]:
        """Between two Unix times."""
        whole_lines = self._step_log.read_text().split("\n")[:-1]
        return [step for step in map(json.loads, whole_lines) if since_s <= step["ended_at"] < until_s]

    def show_forecasts(self, results: Results) -> None:
        steps = self.steps(0, time.time())
        for kind, has_prefill in (("decodes alone", False), ("with a chunk", True)):
            if not (of_kind := [step for step in steps if bool(step["prefill_tokens"]) == has_prefill]):
                continue
            miss = mean(abs(step["forecast_s"] / step["measured_s"] - 1) for step in of_kind)
            results.show(f"{len(of_kind):,} steps, {kind}", f"forecast off by {miss:.1%}", "15%", miss < 0.15)


@contextmanager
def serving(sizes: Sizes, results: Results, stage: str, classes: Classes) -> Iterator[Server]:
    engine = {"model": sizes.dense.write(results.folder), "weights": "random", "device": sizes.device}
    contract = {"service": stage, "backends": {"main": {"engine": engine}}, "traffic_classes": classes}
    step_log = results.folder / f"{stage}-steps.jsonl"
    step_log.unlink(missing_ok=True)
    request_log = results.folder / f"{stage}-requests.jsonl"
    request_log.unlink(missing_ok=True)
    flags = "--step-log", str(step_log), "--request-log", str(request_log)
    with TemporaryDirectory() as folder, serve(contract, *flags, folder=Path(folder)) as port:
        yield Server(port, Path(folder), contract, step_log)
