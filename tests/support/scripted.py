"""A server of another make on loopback, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def token(text="a", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


def whole(body, tokens=None, prompt_tokens=None, finish_reason="length"):
    tokens = tokens or body["max_tokens"]
    usage = {"prompt_tokens": prompt_tokens or len(body["prompt"]), "completion_tokens": tokens}
    return [*[token()] * tokens, token("", finish_reason), event(choices=[], usage=usage), b"data: [DONE]\n\n"]


class Scripted(ThreadingHTTPServer):
    """`answer(body)` gives a status and the pieces of a body, and may add headers. `first` answers the probe."""

    request_queue_size = 128

    def __init__(self, answer, metrics, first):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.metrics, self.first = answer, metrics, first
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = {"id": "their-model"}
        self.requests = []  # headers and body
        self.over = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self._send(200, [json.dumps({"data": [self.server.model]}).encode()])
        else:
            self._send(200, [self.server.metrics().encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.headers, body))
        self._send(*(self.server.answer if len(self.server.requests) > 1 else self.server.first)(body))

    def _send(self, status, pieces, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


def _served(body):
    return 200, whole(body)


@contextmanager
def scripted(answer=_served, metrics=lambda: "", first=_served):
    with Scripted(answer, metrics, first) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()
