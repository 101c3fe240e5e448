"""Each result is printed and saved as it comes, so that a run which is cut off loses nothing."""

import json
from argparse import ArgumentParser
from pathlib import Path


class Results:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.missed = False
        self._path = folder / f"{name}.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._path.write_text("")

    def show(self, name: str, result: str, target: str = "", met: bool = False, **figures: object) -> None:
        self.missed |= bool(target) and not met
        verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
        print(f"{name:<52}{result:<50}  {verdict}".rstrip(), flush=True)
        self.save(name, result=result, **({"target": target, "met": met} if target else {}), **figures)

    def save(self, name: str, **figures: object) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"name": name, **figures}), file=file)


def add_run_arguments(parser: ArgumentParser, seconds: float) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=seconds, help="for which requests arrive in each run; default: %(default)s")
    add("--seeds", type=int, nargs="+", default=[1], help="a run for each, and the figures are of all together")
    add("--output", type=Path, default=Path(__file__).parents[2] / "build/benchmarks", metavar="DIR")
