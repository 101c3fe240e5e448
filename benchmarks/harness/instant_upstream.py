"""An OpenAI-compatible server that answers at once, so that what a gateway adds can be seen. It also takes OTLP.

A request that mentions SLOWLY gets a token a second for as long as its caller stays.
"""

import asyncio
import base64
import json
import sys
from collections import Counter

import httptools
import uvloop

TEXT = "The tide turns twice a day."
SLOWLY = "one word a second"

_COMMON = {"id": "chatcmpl-1", "created": 1, "model": "instant"}
_WORDS = [f" {word}" if index else word for index, word in enumerate(TEXT.split())]
_VECTOR = base64.b64encode(bytes(4 * 768)).decode()  # as the official client asks for it
_INPUT_USAGE = {"prompt_tokens": 50, "total_tokens": 50}
_USAGE = {"prompt_tokens": 50, "completion_tokens": len(_WORDS), "total_tokens": 50 + len(_WORDS)}


def _whole(value: object) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def _framed(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _chunk(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return _framed(json.dumps(_COMMON | {"object": "chat.completion.chunk", "choices": choices}))


_CHOICE = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
_COMPLETION = _whole(_COMMON | {"object": "chat.completion", "choices": [_CHOICE], "usage": _USAGE})
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_STREAM = b"".join(
    [
        _STREAM_HEAD,
        *(_chunk({"role": "assistant", "content": word}) for word in _WORDS),
        _chunk({}, "stop"),
        _framed(json.dumps(_COMMON | {"object": "chat.completion.chunk", "choices": [], "usage": _USAGE})),
        _framed("[DONE]"),
        b"0\r\n\r\n",
    ]
)
_DRIP = _chunk({"role": "assistant", "content": " drip"})
_seen: Counter[str] = Counter()


def _vectors(texts: str | list[str]) -> bytes:
    count = 1 if isinstance(texts, str) else len(texts)
    data = [{"object": "embedding", "index": index, "embedding": _VECTOR} for index in range(count)]
    return _whole({"object": "list", "model": "instant", "data": data, "usage": _INPUT_USAGE})


def _scores(documents: list[str]) -> bytes:
    results = [{"index": index, "relevance_score": 1 / (1 + index)} for index in range(len(documents))]
    return _whole({"model": "instant", "results": results, "usage": _INPUT_USAGE})


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, path: bytes) -> None:
        self._path += path

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        path, body, self._path, self._body = self._path.decode(), self._body, b"", b""
        _seen[path] += 1
        if path.endswith("/embeddings"):
            self._transport.write(_vectors(json.loads(body)["input"]))
        elif path.endswith("/rerank"):
            self._transport.write(_scores(json.loads(body)["documents"]))
        elif not path.endswith("/chat/completions"):
            self._transport.write(_whole({"data": [], "seen": _seen}))
        elif SLOWLY.encode() in body:
            self._transport.write(_STREAM_HEAD)
            self._drip()
        else:
            self._transport.write(_STREAM if json.loads(body).get("stream") else _COMPLETION)

    def _drip(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(_DRIP)
            asyncio.get_running_loop().call_later(1, self._drip)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
