"""A whole reply that is too large to copy in one turn of the event loop."""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_WRITE_BYTES = 512 << 10


class PiecewiseResponse(Response):
    """JSON that is kept in its pieces, and written a few at a time as its caller reads."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self.status_code = 200
        self.raw_headers = [(b"content-length", b"%d" % sum(map(len, pieces))), (b"content-type", b"application/json")]

    @property
    def body(self) -> bytes:  # type: ignore[override]
        return b"".join(self._pieces)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        start = size = 0
        for end, piece in enumerate(self._pieces, 1):
            if (size := size + len(piece)) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": b"".join(self._pieces[start:end]), "more_body": True})
                await asyncio.sleep(0)
                start, size = end, 0
        await send({"type": "http.response.body", "body": b"".join(self._pieces[start:])})
