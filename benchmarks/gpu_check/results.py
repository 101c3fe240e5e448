"""Each result is printed and saved as it comes, so that a stage which is cut off loses nothing."""

import json
from pathlib import Path


class Results:
    def __init__(self, folder: Path, stage: str) -> None:
        self.folder = folder
        self._path = folder / f"{stage}.jsonl"
        self._path.write_text("")

    def show(self, name: str, result: str, target: str = "", met: bool = False, **figures: object) -> None:
        verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
        print(f"{name:<52}{result:<50}  {verdict}".rstrip(), flush=True)
        self.save(name, result=result, **({"target": target, "met": met} if target else {}), **figures)

    def save(self, name: str, **figures: object) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"name": name, **figures}), file=file)
