"""Takes each guard out of a copy of the tree, and requires its test to fail.

    python tests/guards/prove.py [WORDS ...]

With WORDS, only the guards whose name holds one of them. The exit status is 1 unless every one is proven.
"""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.guards import ROOT, Guard, listed_guards

TIMEOUT_S = 240
# Many a guard is missed only by waiting for what never comes. Unchanged tests must pass with this patience too.
IMPATIENCE = Guard("", "tests/support/gate.py", "PATIENCE_S = 60", "PATIENCE_S = 15", "")
# Imported once, before the forks. Nothing of kvgate may be, or a test would not see the change to it.
LIBRARIES = (
    *("aiohttp.web", "hypothesis.strategies", "jinja2.sandbox", "jsonschema", "openai.resources", "redis.asyncio"),
    *("opentelemetry.exporter.prometheus", "opentelemetry.sdk.trace", "starlette.testclient", "uvicorn", "yaml"),
)


def main(words):
    guards = [guard for guard in listed_guards() if not words or any(word in guard.name for word in words)]
    if not guards:
        sys.exit(f"no guard's name holds any of {words}")
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    intact, proven = {}, 0
    with tempfile.TemporaryDirectory(prefix="kvgate-guards-") as folder:
        tree = copy_tree(Path(folder) / "tree")
        with taken_out(IMPATIENCE, tree):
            for guard in guards:
                if guard.test not in intact:
                    intact[guard.test] = run_test(guard.test, tree)
                verdict, detail = judge(guard, tree, intact[guard.test])
                proven += verdict == "proven"
                print(f"{verdict:9}{guard.name}\n{'':9}{detail}", flush=True)
    print(f"{proven} of {len(guards)} guards are proven")
    return proven != len(guards)


def judge(guard, tree, intact):
    if intact[0] != "passed":
        return "UNSOUND", "with the guard in place its test {}: {}".format(*intact)
    if complaint := guard.complaint(tree):
        return "UNSOUND", complaint
    with taken_out(guard, tree):
        outcome, detail = run_test(guard.test, tree)
    if outcome == "failed":
        return "proven", detail
    return ("SURVIVED", guard.test) if outcome == "passed" else ("UNSOUND", f"its test {outcome}: {detail}")


def copy_tree(tree):
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists() and name != ".venv":
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, tree / name, follow_symlinks=False)
    return tree


@contextmanager
def taken_out(guard, tree):
    path = tree / guard.file
    source = path.read_text()
    rewrite(path, guard.without(source))
    yield
    rewrite(path, source)


def rewrite(path, source):
    """Python trusts its bytecode while a file has the same size and second."""
    path.write_text(source)
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):
        stale.unlink()


def run_test(test, tree):
    """How it ended, and the first line of its complaint."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run_pytest, args=(test, tree, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIMEOUT_S) else ("hung", f"no result in {TIMEOUT_S} s")
    except EOFError:
        return "crashed", "its process ended with no result"
    finally:  # a failed test may take long to tidy up, so all that it started is killed
        for process in [*psutil.Process(child.pid).children(recursive=True), child]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.join()


def run_pytest(test, tree, results):
    os.chdir(tree)
    os.environ.update(PYTHONPATH=str(tree / ".src"), OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.path[0], sys.dont_write_bytecode = str(tree / ".src"), False
    del sys.modules["support"], sys.modules["support.guards"]
    with (tree.parent / "pytest.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    assert Path(import_module("kvgate.policies").__file__).is_relative_to(tree)
    status = pytest.main([test, "-p", "anyio", "--tb=no", f"--basetemp={tree.parent / 'tmp'}"], [FirstFault(results)])
    results.send(("passed", "") if status == pytest.ExitCode.OK else ("could not be run", repr(status)))


class FirstFault:
    """A pytest plugin. A fixture's idle check counts as part of the test, and its setting up does not."""

    def __init__(self, results):
        self._results = results

    def pytest_runtest_makereport(self, call):
        if call.excinfo:
            is_failure = call.when != "setup" and not call.excinfo.errisinstance(pytest.skip.Exception)
            complaint = call.excinfo.exconly().splitlines()[0][:110]
            self._results.send(("failed" if is_failure else "could not be run", complaint))
            time.sleep(TIMEOUT_S)  # until it is killed, with its children still its own


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
