"""The servers under comparison. One that is started here is stopped while it waits, since idle engines spin."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from urllib.error import HTTPError

import psutil
from harness.serving import get

from speed.workloads import Endpoint, NotServedError, Workload, tokens_per_second

_START_TIMEOUT_S = 900
_EXIT_TIMEOUT_S = 10
_LOG_TAIL_BYTES = 2000
_FIRST_TOKEN = Workload(requests=1, streams=1, shared_tokens=0, own_tokens=32, output_tokens=1)
_WARM_UP = _FIRST_TOKEN._replace(output_tokens=4)


@dataclass
class Server:
    name: str
    endpoint: Endpoint
    process: psutil.Process | None = None  # None if someone else started it
    first_token_s: float | None = None  # from its launch
    resident_bytes: int = 0  # the most after any run, summed over its processes

    def rate(self, workload: Workload, seed: str) -> float:
        with awake(self.process):
            try:
                tokens_per_second(self.endpoint, _WARM_UP._replace(options=workload.options), secrets.token_hex())
                rate = tokens_per_second(self.endpoint, workload, seed)
            except (NotServedError, OSError) as error:
                raise NotServedError(f"{self.name}: {error}") from None
        resident_bytes = 0
        for process in _family(self.process):
            with suppress(psutil.NoSuchProcess):
                resident_bytes += process.memory_info().rss
        self.resident_bytes = max(self.resident_bytes, resident_bytes)
        return rate


@contextmanager
def awake(process: psutil.Process | None) -> Iterator[None]:
    _signal(_family(process), signal.SIGCONT)
    try:
        yield
    finally:
        _signal(_family(process), signal.SIGSTOP)


def end(child: psutil.Popen) -> None:
    """With all its workers, stopped or not."""
    family = _family(child)
    _signal(family, signal.SIGCONT)
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        child.terminate()
        child.wait(_EXIT_TIMEOUT_S)
    _signal(family, signal.SIGKILL)
    child.wait()


def unwind_on_signals() -> None:
    """A stopped process would stay for ever if this one ended without unwinding."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def connect(name: str, host: str, port: int) -> Server:
    try:
        return Server(name, _endpoint(host, port))
    except (OSError, HTTPException, ValueError, LookupError) as error:
        raise NotServedError(f"{name} lists no model at http://{host}:{port}/v1/models: {error}") from None


@contextmanager
def launch(name: str, command: Sequence[str], port: int) -> Iterator[Server]:
    """Yields once the server has given a token, and been stopped."""
    with tempfile.TemporaryFile() as log:
        launched_s = time.monotonic()
        child = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            while not (endpoint := _first_token(port)):
                if child.poll() is not None or time.monotonic() > launched_s + _START_TIMEOUT_S:
                    log.seek(0)
                    tail = log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
                    raise NotServedError(f"{name} never gave a token on port {port}. Its output ends:\n{tail}")
                time.sleep(0.1)
            server = Server(name, endpoint, child, first_token_s=time.monotonic() - launched_s)
            _signal(_family(child), signal.SIGSTOP)
            yield server
        finally:
            end(child)


def _first_token(port: int) -> Endpoint | None:
    """None while the server is loading."""
    try:
        endpoint = _endpoint("127.0.0.1", port)
        tokens_per_second(endpoint, _FIRST_TOKEN, secrets.token_hex())
    except NotServedError as error:
        if error.status not in (None, 503):
            raise
        return None
    except OSError as error:
        if isinstance(error, HTTPError) and error.code != 503:
            raise
        return None
    return endpoint


def _endpoint(host: str, port: int) -> Endpoint:
    return Endpoint(host, port, get(port, "/v1/models", host)["data"][0]["id"])


def _family(process: psutil.Process | None) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)] if process else []
    except psutil.NoSuchProcess:
        return []


def _signal(processes: list[psutil.Process], number: int) -> None:
    """To the whole group of each: a server's workers may have groups of their own, as kvgate's engine does."""
    for process in processes:
        with suppress(ProcessLookupError):
            if process.is_running():  # and so its id has not passed to another
                os.killpg(os.getpgid(process.pid), number)
