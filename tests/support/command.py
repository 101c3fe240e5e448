"""`kvgate serve` in a process of its own, as an operator runs it."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.gate import PATIENCE_S, until
from support.server import Caller


class Command:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()

    def caller(self, patience_s=PATIENCE_S):
        """Waits for the line that says it is ready."""

        def port():
            assert self.process.poll() is None, self.stderr
            return re.search(r"is ready at http://\S+:(\d+)/v1", self.stderr)

        return Caller(int(until(port, "the ready line", patience_s)[1]))

    def exit_status(self):
        return self.process.wait(PATIENCE_S)


@contextmanager
def running(folder, *arguments):
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "XDG_STATE_HOME": str(folder)}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            arguments, cwd=folder, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
        )
    try:
        yield Command(process, folder)
    finally:
        process.kill()
        process.wait()


def has_exited(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
