"""The guards listed in tests/guards: each is a piece of the source, and a test that must fail without it."""

import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Guard(NamedTuple):
    name: str
    file: str
    text: str
    becomes: str
    test: str

    def without(self, source):
        return source.replace(self.text, self.becomes)

    def complaint(self, tree):
        """Why it cannot be taken out of this tree, if it cannot."""
        source = (tree / self.file).read_text()
        if (count := source.count(self.text)) != 1:
            return f"{self.file} has {self.text!r} {count} times, not once"
        test_file, _, function = self.test.partition("[")[0].partition("::")
        if f"def {function}(" not in (tree / test_file).read_text():
            return f"{test_file} has no {function}"
        return None


def listed_guards():
    return [
        Guard(f"{path.stem}: {name}", **entry)
        for path in sorted((ROOT / "tests/guards").glob("*.toml"))
        for name, entry in tomllib.loads(path.read_text()).items()
    ]
