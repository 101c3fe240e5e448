"""The --html option, which means the same to every command."""

import argparse
import os
import sys
from pathlib import Path

from kvgate.cli.failure import fail


def add_html_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report, as one self-contained page")


def check_html_path(path: Path | None, *inputs: Path | str | None) -> None:
    """Raises OSError now, rather than after minutes of work."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"cannot write {path}: give --html a file in a folder that exists and may be written")
    for source in filter(None, inputs):
        if path.exists() and Path(source).exists() and path.samefile(source):
            raise OSError(f"--html would replace {source}; name another file")


def write_html(command: str, path: Path, page: str) -> bool:
    """Says whether it could, on stderr too."""
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        fail(command, f"cannot write {path}: {error.strerror}")
        return False
    print(f"Wrote {path}.", file=sys.stderr)
    return True
