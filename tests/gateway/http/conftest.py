import pytest

from support.server import serving


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("shared")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The plain test contract. Each test leaves it idle for the next."""
    yield shared_server
    shared_server.gate.open()
    shared_server.check_idle()
