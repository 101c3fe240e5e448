"""An OpenAI-compatible server that answers at once, so that what a gateway adds can be seen. It also takes OTLP.

A request with the words of `paced` gets its first tokens at once. After a GET of /go, it gets more at that pace for as
long as its caller stays. So a thousand streams can be opened before any of them takes up the gateway's time.
"""

import asyncio
import base64
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

import httptools
import uvloop

TEXT = "The tide turns twice a day."
DRIP = " drip"

_PACE = re.compile(rb"(\d+) words every (\d+) ms")
_STREAMS = re.compile(rb'"stream": ?true')
_EDGE_BYTES = 1024  # only a body's two ends are searched, so that a long one costs little
_COMMON = {"id": "chatcmpl-1", "created": 1, "model": "instant"}
_WORDS = [f" {word}" if index else word for index, word in enumerate(TEXT.split())]
_VECTOR = base64.b64encode(bytes(4 * 768)).decode()  # as the official client asks for it
_INPUT_USAGE = {"prompt_tokens": 50, "total_tokens": 50}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_seen: Counter[str] = Counter()
_waiting: list[tuple[float, Callable[[float], None]]] = []  # paced streams: the time between writes, and how to begin


def paced(words: int, every_ms: int) -> str:
    """Each word is an event, and the words of one burst share a write."""
    return f"{words} words every {every_ms} ms"


def _whole(value: object) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def _framed(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _chunk(text: str, is_chat: bool, finish_reason: str | None = None, **more: object) -> bytes:
    written = {"delta": {"content": text} if text else {}} if is_chat else {"text": text}
    choices = [{"index": 0, **written, "logprobs": None, "finish_reason": finish_reason}]
    return _framed(json.dumps(_COMMON | {"object": "chat.completion.chunk", "choices": choices} | more))


@lru_cache(4096)
def _reply(prompt_tokens: int, is_chat: bool, streams: bool) -> bytes:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(_WORDS)}
    usage["total_tokens"] = sum(usage.values())
    if not streams:
        written = {"message": {"role": "assistant", "content": TEXT}} if is_chat else {"text": TEXT}
        choices = [{"index": 0, **written, "finish_reason": "stop"}]
        return _whole(_COMMON | {"object": "chat.completion", "choices": choices, "usage": usage})
    counts = _framed(json.dumps(_COMMON | {"object": "chat.completion.chunk", "choices": [], "usage": usage}))
    words = [_chunk(word, is_chat) for word in _WORDS]
    return b"".join([_STREAM_HEAD, *words, _chunk("", is_chat, "stop"), counts, _framed("[DONE]"), b"0\r\n\r\n"])


@lru_cache(1 << 16)
def _burst(words: int, is_chat: bool, earlier: int | None) -> bytes:
    """Given the `earlier` tokens, each chunk has the usage so far, as kvgate asks of vLLM."""
    if earlier is None:
        return _chunk(DRIP, is_chat) * words
    counts = range(earlier + 1, earlier + words + 1)
    return b"".join(_chunk(DRIP, is_chat, usage=_INPUT_USAGE | {"completion_tokens": count}) for count in counts)


def _go() -> None:
    loop = asyncio.get_running_loop()
    for index, (every_s, begin) in enumerate(_waiting):
        due_s = loop.time() + every_s * index / len(_waiting)
        loop.call_at(due_s, begin, due_s)
    _waiting.clear()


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
        elif not path.endswith("/completions"):
            if path == "/go":
                _go()
            self._transport.write(_whole({"data": [], "seen": _seen}))
        else:
            self._generate(body, is_chat=path.endswith("/chat/completions"))

    def _generate(self, body: bytes, is_chat: bool) -> None:
        edges = body if len(body) <= 2 * _EDGE_BYTES else body[:_EDGE_BYTES] + body[-_EDGE_BYTES:]
        if b" words every " in edges and (pace := _PACE.search(edges)):
            words, every_s, counts = int(pace[1]), int(pace[2]) / 1000, b"continuous_usage_stats" in edges
            self._transport.write(_STREAM_HEAD + _burst(words, is_chat, 0 if counts else None))
            _waiting.append((every_s, partial(self._drip, words, every_s, is_chat, words if counts else None)))
        else:
            prompt_tokens = 50 * max(1, len(body) // 250)  # five bytes a token, as in English
            self._transport.write(_reply(prompt_tokens, is_chat, bool(_STREAMS.search(edges))))

    def _drip(self, words: int, every_s: float, is_chat: bool, sent: int | None, due_s: float) -> None:
        """On a fixed schedule, so that a late write does not lower the rate."""
        if not self._transport.is_closing():
            self._transport.write(_burst(words, is_chat, sent))
            sent, due_s = None if sent is None else sent + words, due_s + every_s
            asyncio.get_running_loop().call_at(due_s, self._drip, words, every_s, is_chat, sent, due_s)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
