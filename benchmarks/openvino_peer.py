"""OpenVINO GenAI's continuous batching as a peer for throughput.py. Run it in an environment of its own:

    pip install openvino-genai 'optimum-intel[openvino]'
    optimum-cli export openvino -m MODEL --task text-generation-with-past --weight-format fp16 FOLDER
    python openvino_peer.py FOLDER --port 8002

It takes only what throughput.py's standard workloads send: token ids, for a greedy stream. It does not turn a reply
into text, which favours it a little. One thread takes requests between steps, so none waits for the GIL.
"""

import argparse
import itertools
import json
import select
import socket
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import openvino
import openvino_genai as genai

_FIELDS = {"model", "prompt", "max_tokens", "temperature", "ignore_eos", "stream", "stream_options"}


@dataclass
class Stream:
    handle: genai.py_openvino_genai.GenerationHandle
    prompt_tokens: int
    output_tokens: int = 0


class Handler(BaseHTTPRequestHandler):
    server: "PipelineServer"

    def do_GET(self) -> None:
        self._begin("application/json")
        self.wfile.write(b'{"data": [{"id": "openvino"}]}')

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if asked.keys() != _FIELDS or asked["temperature"]:
            self.send_error(HTTPStatus.BAD_REQUEST, "only greedy streams are served")
            return
        self._begin("text/event-stream")
        self.server.start(self.connection, asked["prompt"], asked["max_tokens"])

    def _begin(self, content_type: str) -> None:
        self.send_response_only(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.end_headers()


class PipelineServer(HTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, pipeline: genai.ContinuousBatchingPipeline) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self._pipeline, self._ids = pipeline, itertools.count()
        self._streams: dict[socket.socket, Stream] = {}

    def start(self, connection: socket.socket, prompt: list[int], max_tokens: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        handle = self._pipeline.add_request(next(self._ids), openvino.Tensor(np.array([prompt], np.int64)), config)
        self._streams[connection] = Stream(handle, len(prompt))

    def shutdown_request(self, request: socket.socket) -> None:
        if request not in self._streams:
            super().shutdown_request(request)

    def run(self) -> None:
        while True:
            while select.select([self], [], [], 0 if self._streams else None)[0]:
                self.handle_request()
            self._pipeline.step()
            for connection, stream in list(self._streams.items()):
                self._relay(connection, stream)

    def _relay(self, connection: socket.socket, stream: Stream) -> None:
        while stream.handle.can_read():
            for output in stream.handle.read().values():
                stream.output_tokens += len(output.generated_ids)
                _send(connection, {"choices": [{"token_ids": output.generated_ids}]})
        if stream.handle.get_status() != genai.GenerationStatus.RUNNING:
            usage = {"prompt_tokens": stream.prompt_tokens, "completion_tokens": stream.output_tokens}
            _send(connection, {"usage": usage})
            del self._streams[connection]
            self.shutdown_request(connection)


def _send(connection: socket.socket, event: object) -> None:
    with suppress(ConnectionError):
        connection.sendall(f"data: {json.dumps(event)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--cache-gb", type=int, default=2)
    parser.add_argument("--step-tokens", type=int, default=1024)
    parser.add_argument("--kv-type", default="u8", help="u8, which is OpenVINO's default, bf16 or f16")
    args = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = args.cache_gb, args.step_tokens
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(args.folder, scheduler, "CPU", {"KV_CACHE_PRECISION": args.kv_type})
    PipelineServer(args.port, pipeline).run()


if __name__ == "__main__":
    main()
