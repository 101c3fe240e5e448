"""An upstream server on loopback that misbehaves on cue. Left alone it speaks as vLLM does, a token a letter."""

import asyncio
import json
import socket
import threading
from collections import Counter, deque
from contextlib import ExitStack, contextmanager

from aiohttp import web

from support.gate import PATIENCE_S, until
from support.server import serving

DONE = b"data: [DONE]\n\n"
HANG = object()
DIE = object()


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def chunk(text, finish_reason=None):
    """One that reads as either route's."""
    return event({"choices": [{"text": text, "delta": {"content": text}, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens, **more):
    return event(
        {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}}
    )


def error(status, message="no", **headers):
    body = {"error": {"message": message, "code": status}}
    return web.json_response(body, status=status, headers={name.replace("_", "-"): v for name, v in headers.items()})


def vllm_metrics(running=0, waiting=0, kv_share=0.0):
    return (
        "# TYPE vllm:num_requests_running gauge\n"
        f'vllm:num_requests_running{{engine="0",model_name="m"}} {running}\n'
        f'vllm:num_requests_waiting{{engine="0",model_name="m"}} {waiting}\n'
        'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 77\n'
        f'vllm:kv_cache_usage_perc{{engine="0",model_name="m"}} {kv_share}\n'
        'vllm:cache_config_info{block_size="32",enable_prefix_caching="True",engine="0",num_gpu_blocks="500"} 1.0\n'
    )


class Upstream:
    def __init__(self, host="127.0.0.1", port=0):
        self.script = deque()  # a reply for each coming request: a Response, or a list of bytes, events, HANG and DIE
        self.otherwise = None  # in place of an honest reply, when the script is empty
        self.pages = {
            "/health": "",
            "/ready": "",
            "/metrics": vllm_metrics(),
            "/v1/models": json.dumps({"data": [{"id": "m", "max_model_len": 4096}]}),
        }
        self.requests = []  # less those of the probe
        self.probes = []
        self.asked = Counter()  # for each page
        self.open = 0
        self.host, self.port = host, port
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    @property
    def url(self):
        return f"http://{self.host}:{self.port}/v1"

    def start(self):
        listener = socket.create_server((self.host, self.port))
        self.port = listener.getsockname()[1]

        async def start():
            self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
            await self._runner.setup()
            await web.SockSite(self._runner, listener).start()

        self._run(start())

    def stop(self):
        self._run(self._runner.cleanup())

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE_S)
        self._loop.close()

    def wait_for_open(self, count):
        until(lambda: self.open == count, f"{count} open requests at the upstream")

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE_S)

    async def _handle(self, request):
        if request.method == "GET":
            self.asked[request.path] += 1
            page = self.pages.get(request.path, 404)
            if page is HANG:
                await asyncio.Event().wait()
            return web.Response(text=page) if isinstance(page, str) else error(page)
        body = json.loads(await request.content.read())  # of any size
        if "x-request-id" not in request.headers:
            self.probes.append(body)
            return await self._play(request, self.answer_probe(body))
        self.requests.append(
            {"path": request.path, "headers": {k.lower(): v for k, v in request.headers.items()}, **body}
        )
        self.open += 1
        try:
            return await self._play(request, self.script.popleft() if self.script else (self.otherwise or honest)(body))
        finally:
            self.open -= 1

    def answer_probe(self, body):
        return honest(body)

    async def _play(self, request, steps):
        if isinstance(steps, web.Response):
            return steps
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is DIE:
                request.transport.abort()
            elif step is HANG:
                await asyncio.Event().wait()
            elif isinstance(step, threading.Event):
                while not step.is_set():  # noqa: ASYNC110 (it is set from the test's thread)
                    await asyncio.sleep(0.005)
            elif isinstance(step, float):
                await asyncio.sleep(step)
            else:
                await response.write(step)
        return response


def honest(body):
    count = min(body.get("max_tokens") or body["max_completion_tokens"], 16)
    return [*[chunk("a")] * (count - 1), chunk("a", "length"), usage(len(body.get("prompt", "")), count), DONE]


def backend(*upstreams, kind="vllm", **keys):
    return {"upstream": {"kind": kind, "urls": [upstream.url for upstream in upstreams], "model": "m", **keys}}


@contextmanager
def upstreams(count):
    with ExitStack() as stack:
        started = [Upstream() for _ in range(count)]
        for upstream in started:
            stack.callback(upstream.close)
        yield started


@contextmanager
def fronting(folder, count=1, *, keys=None, **settings):
    """A gateway and its upstreams. Ends with the idle check, and with no request open at any of them."""
    with upstreams(count) as mocks:
        with serving(folder, backends={"main": backend(*mocks, **keys or {})}, **settings) as server:
            yield server, *mocks
            for mock in mocks:
                mock.otherwise = None
                assert not mock.script, "the upstream was not asked as often as the test expected"
        for mock in mocks:
            mock.wait_for_open(0)


def replica_states(server):
    return [replica["state"] for replica in server.backend()["replicas"]]


def wait_for_states(server, *states):
    until(lambda: replica_states(server) == list(states), f"the replicas to be {states}")
