"""The engine's end of its channel, for sending. A parent that is slow to read holds up no step."""

import socket
import threading
from contextlib import suppress

MAX_UNSENT_BYTES = 32 << 20


class Outbox:
    """Sends every message whole and in order, from any thread.

    While the parent keeps up, a message is one system call. What the socket cannot take is left to a thread, so that it
    goes out as soon as the parent reads, even in the middle of a long step.
    """

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._changed = threading.Condition()
        self._backlog = bytearray()
        self._unsent_bytes = 0  # the backlog, and what the thread has taken from it
        self._is_broken = False
        threading.Thread(target=self._send_backlog, name="kvgate-outbox", daemon=True).start()

    def send(self, message: bytes) -> None:
        """Waits only while MAX_UNSENT_BYTES are unsent. Raises ConnectionError once the parent has hung up."""
        with self._changed:
            self._wait_for_less_than(MAX_UNSENT_BYTES)
            sent = 0
            if not self._unsent_bytes:
                with suppress(BlockingIOError):
                    sent = self._channel.send(message, socket.MSG_DONTWAIT)
            if sent < len(message):
                self._backlog += message[sent:]
                self._unsent_bytes += len(message) - sent
                self._changed.notify_all()

    def flush(self) -> None:
        """Raises ConnectionError."""
        with self._changed:
            self._wait_for_less_than(1)

    def _wait_for_less_than(self, unsent_bytes: int) -> None:
        while self._unsent_bytes >= unsent_bytes and not self._is_broken:
            self._changed.wait()
        if self._is_broken:
            raise BrokenPipeError

    def _send_backlog(self) -> None:
        while not self._is_broken:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                taken, self._backlog = self._backlog, bytearray()
            try:
                self._channel.sendall(taken)
            except OSError:
                self._is_broken = True
            with self._changed:
                self._unsent_bytes -= len(taken)
                self._changed.notify_all()
