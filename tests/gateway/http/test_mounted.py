"""The gateway as an ASGI app, whose caller can do what no socket can: stop a write, or cancel the request's task."""

import asyncio
import json
import threading

import httpx2
import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount, Router

from kvgate.gateway.http.routes import build_router
from support.gate import PATIENCE_S, until
from support.server import reply_to, text_of, user


class Visit:
    """One request, handed to the app on the server's own loop."""

    def __init__(self, server, app=None, path="/v1/completions", **fields):
        self.body = b""
        self.running_at_last_byte = None
        self.reading, self.has_left = threading.Event(), threading.Event()
        self._gateway = server.gateway
        self._unsent = [{"type": "http.request", "body": json.dumps({"temperature": 0, **fields}).encode()}]
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        self.task = server.run((app or build_router(server.gateway))(scope, self._receive, self._send))

    def read_to_the_end(self):
        self.reading.set()
        self.task.result(PATIENCE_S)

    async def _receive(self):
        if self._unsent:
            return self._unsent.pop()
        await is_set(self.has_left)
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if message["type"] == "http.response.body":
            await is_set(self.reading)
            self.body += message["body"]
            if not message.get("more_body"):
                leases = (await self._gateway.quotas.usage())["anonymous"]["max_concurrent_requests"]
                self.running_at_last_byte = leases["limit"] - leases["remaining"]


async def is_set(event):
    while not event.is_set():  # noqa: ASYNC110 (it is set from the test's thread)
        await asyncio.sleep(0.005)


def start_one_step(server, **settings):
    server.gate.shut()
    server.gate.allow()
    visit = Visit(server, **settings)
    until(lambda: server.backend()["kv"]["held_blocks"], "the request to start")
    return visit


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "source"), [("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", {"messages": user("Hi")})]
)
def test_middleware_does_not_hide_a_hang_up(server, request, stream, path, source):
    app = BaseHTTPMiddleware(build_router(server.gateway), lambda request, call_next: call_next(request))
    label = request.node.name
    visit = start_one_step(server, app=app, path=path, stream=stream, request_id=label, **source)
    visit.reading.set()
    visit.has_left.set()
    assert server.record(label)["finish_reason"] == "cancelled"
    server.gate.allow()
    server.wait_for_free_blocks()


def test_a_body_that_the_asgi_server_drops_for_an_upgrade_is_named_as_the_cause(server):
    request = httpx2.Request("POST", "http://localhost/v1/completions", headers={"Upgrade": "h2c"})
    reply = server.run(httpx2.ASGITransport(build_router(server.gateway)).handle_async_request(request))
    reply = reply.result(PATIENCE_S)
    assert reply.status_code == 400
    assert b"dropped the body" in server.run(reply.aread()).result(PATIENCE_S)


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_pages_address_without_its_last_slash_redirects(server, prefix):
    app = Router([Mount(prefix, build_router(server.gateway))])
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost", follow_redirects=True)
    reply = server.run(client.get(f"{prefix}/kvgate", headers={"accept": "text/html"})).result(PATIENCE_S)
    assert (reply.url.path, reply.headers["content-type"]) == (f"{prefix}/kvgate/", "text/html; charset=utf-8")


def test_a_cancelled_task_gives_everything_back(server):
    start_one_step(server, prompt="Hello", request_id="cancelled").task.cancel()
    assert server.record("cancelled")["finish_reason"] == "cancelled"
    server.gate.allow()
    server.wait_for_free_blocks()


@pytest.mark.parametrize("stream", [False, True])
def test_a_lease_is_free_before_the_last_byte_is_sent(server, stream):
    visit = Visit(server, prompt="Hello", stream=stream, max_tokens=2)
    visit.read_to_the_end()
    assert visit.running_at_last_byte == 0


def test_a_caller_that_falls_behind_holds_no_block_and_gets_every_token(server):
    visit = start_one_step(server, prompt="Hello", stream=True, max_tokens=50)
    server.gate.open()
    server.wait_for_free_blocks()
    visit.read_to_the_end()
    *events, _done = visit.body.decode().split("\n\n")[:-1]
    assert text_of([json.loads(event.removeprefix("data: ")) for event in events]) == reply_to("Hello", 50)
