"""Other people's servers and tools, found on PATH."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest
import redis

from support.gate import until


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def output_of(name, *arguments, **options):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """It keeps nothing on disk, so it comes back from a kill empty."""

    def __init__(self, folder):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.url, decode_responses=True, retry=None)
        self._command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        self._folder = folder
        self.start()

    def start(self, *options):
        def answers():
            with suppress(redis.ConnectionError):
                return self.client.ping()

        self.process = subprocess.Popen([*self._command, *options], cwd=self._folder, stdout=subprocess.DEVNULL)
        until(answers, "Redis to answer")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def failed_over(self, *, stale=False):
        """A new primary takes the address. The old one keeps its connections, as a replica.

        A `stale` one cannot join the new primary, and refuses reads too.
        """
        old = self.process
        with redis.Redis.from_url(self.url) as demoted:
            address = demoted.config_get("port")["port"]
            demoted.config_set("port", free_port())
            if stale:
                demoted.config_set("replica-serve-stale-data", "no")
                demoted.config_set("masterauth", "wrong")
            demoted.replicaof("127.0.0.1", address)
        self.client.connection_pool.disconnect()
        try:
            self.start()
            yield
        finally:
            old.kill()
            old.wait()


@contextmanager
def redis_server(folder):
    server = RedisServer(folder)
    try:
        yield server
    finally:
        server.client.close()
        server.kill()
