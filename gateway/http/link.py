"""One request's link to its caller: the ASGI calls, and the things that they make costly.

ASGI needs a timer around each wait for a body, a task to notice a disconnect, another's turn of the event loop for each
token, and two messages for a whole reply. Any ASGI server gets all that from `CallerLink`. The connections of
`kvgate serve` need none of it, so they put a link of their own in each scope.
"""

import asyncio
from collections.abc import Callable, Mapping
from math import inf

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

EXTENSION = "kvgate.link"


class CallerLink:
    """The link under any ASGI server."""

    written_s = -inf  # when `write_now` last sent anything, by the event loop's clock
    _watcher: asyncio.Task[None] | None = None

    @property
    def may_block(self) -> bool:
        """Whether the next `send` may wait for the caller to read."""
        return True

    def take_whole_body(self) -> bytes | None:
        """The body in place of any `receive`, if all of it has come."""
        return None

    def write_now(self, data: bytes) -> bool:
        """Sends the next piece of a stream that has begun. False if it must go through `send` instead."""
        return False

    def respond_now(self, send: Send, response: Response, headers: Mapping[str, str]) -> bool:
        """Sends a whole response, with these headers added. False if it must go through `send` instead."""
        return False

    def watch(self, receive: Receive, on_disconnect: Callable[[], None]) -> None:
        """Call it once the body has been read."""

        async def wait() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            on_disconnect()

        self._watcher = asyncio.create_task(wait())

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None  # its traceback will hold the handler


def link_of(scope: Scope) -> CallerLink:
    link: CallerLink | None = (scope.get("extensions") or {}).get(EXTENSION)
    return link or CallerLink()
