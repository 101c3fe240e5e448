"""Compiles grammars in a child process, since a thread cannot be stopped, and llguidance can overflow its stack."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from kvgate.engine.text.grammar.constraint import Constraint, GrammarError

MAX_CPU_S = 2.0
MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread of the engine has, so what compiles here compiles there
_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import main; main()")


class Compiler:
    """For one thread at a time, though any may close it. The child starts when it is first needed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def compile(self, constraint: Constraint) -> str:
        """Raises GrammarError, or OSError if the fault is not the constraint's."""
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = _start()
        child = self._child
        assert child.stdin is not None
        assert child.stdout is not None
        child.stdin.write(json.dumps([constraint.kind, constraint.text]).encode() + b"\n")
        child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            grammar, complaint = json.loads(line)
            if complaint:
                raise GrammarError(complaint)
            return str(grammar)
        match -child.wait():
            case signal.SIGPROF:
                raise GrammarError(f"It takes more than {MAX_CPU_S:g} s to compile. Make it simpler.")
            case signal.SIGABRT | signal.SIGSEGV | signal.SIGBUS:
                raise GrammarError("It is too large or too deeply nested to compile. Make it simpler.")
        raise OSError(f"The grammar compiler ended with status {child.returncode}.")

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(BrokenPipeError), child:
                child.kill()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        _COMMAND,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic may quote the grammar
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def main() -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()


def _serve() -> None:
    from kvgate.engine.text.grammar.compile import compile_grammar

    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # the kernel ends the process, whatever it is doing
        try:
            outcome = [compile_grammar(Constraint(*json.loads(line))), None]
        except GrammarError as error:
            outcome = [None, str(error)]
        except (MemoryError, RecursionError):
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome), flush=True)
