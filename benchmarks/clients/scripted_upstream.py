"""A chat server that plays a coding agent's model: it has the client read a file, and then repeats what came back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

FILE = "weather.txt"
_ARGUMENTS = {"exec_command": {"cmd": f"cat {FILE}"}, "Read": {"file_path": FILE}}  # Codex's tool, and Claude Code's


def _deltas(chat: dict[str, Any]) -> list[dict[str, Any]]:
    results = [message["content"] for message in chat["messages"] if message["role"] == "tool"]
    names = [tool["function"]["name"] for tool in chat.get("tools", ()) if tool["function"]["name"] in _ARGUMENTS]
    if results or not names:
        return [{"content": "It says: "}, *({"content": str(result)} for result in results)]
    arguments = json.dumps(_ARGUMENTS[names[0]])
    pieces = [{"id": "call_1", "type": "function", "function": {"name": names[0], "arguments": ""}}]
    pieces += [{"function": {"arguments": piece}} for piece in (arguments[:5], arguments[5:])]
    return [{"tool_calls": [{"index": 0, **piece}]} for piece in pieces]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._reply("application/json", '{"data": []}')

    def do_POST(self) -> None:
        deltas = _deltas(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        choices = [{"delta": delta} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": "tool_calls" if "tool_calls" in deltas[0] else "stop"})
        events = [json.dumps({"choices": [{"index": 0, **choice}]}) for choice in choices]
        self._reply("text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    def _reply(self, content_type: str, body: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def scripted_upstream() -> Iterator[int]:
    """Yields its port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
