"""An OTLP collector on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.metrics, self.resources, self.tokens = [], {}, [], set()
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answering.wait()
        self.server.tokens.add(self.headers["X-Token"])
        if self.path == "/v1/traces":
            (batch,) = ExportTraceServiceRequest.FromString(body).resource_spans
            self.server.spans += batch.scope_spans[0].spans
        else:
            (batch,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.server.metrics = {metric.name: metric for metric in batch.scope_metrics[0].metrics}
        self.server.resources.append(attributes(batch.resource))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


@contextmanager
def collector():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
