import secrets

import pytest

from support.batches import QUICK, as_tenant
from support.server import CHAT, serving

SMALL = {"file_bytes": 1 << 20, "body_bytes": 4096, "batch_lines": 1200}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    classes = {"chat": CHAT, "brief": CHAT | {"max_output_tokens": 2}}
    with serving(tmp_path_factory.mktemp("batches"), limits=QUICK | SMALL, traffic_classes=classes) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.gate.open()
    shared_server.check_idle()


@pytest.fixture
def tenant():
    return f"tenant-{secrets.token_hex(4)}"


@pytest.fixture
def client(server, tenant):
    """A tenant of its own, so it starts with no files."""
    return as_tenant(server, tenant)
