import pytest

from support.programs import redis_server
from support.quotas import DAILY, Clock, embedded_store, shared_store


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def opened(request, tmp_path):
    if request.param == "embedded":
        return lambda of=DAILY, clock=None, **limits: embedded_store(tmp_path, of, clock or Clock(), **limits)
    server = request.getfixturevalue("redis")
    server.client.flushall()
    return lambda of=DAILY, clock=None, **limits: shared_store(server.url, of, clock, **limits)
