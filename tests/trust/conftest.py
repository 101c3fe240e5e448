import logging
import os
import threading

import pytest

from support.programs import redis_server


@pytest.fixture(autouse=True)
def _no_inherited_export(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def redis(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


@pytest.fixture
def logged(caplog, capfd):
    """Call it for what the gateway, its libraries and its child processes have logged, at any level."""
    caplog.set_level(1)
    test_thread, form = threading.get_ident(), logging.Formatter().format  # the test's own clients log their requests
    written = []

    def so_far():
        written.extend(capfd.readouterr())
        records = [record for record in caplog.records if record.thread != test_thread]
        return "\n".join([*map(form, records), *written])

    return so_far
