"""The search for stop strings in a text that comes in pieces."""

from collections.abc import Sequence


class StopStrings:
    """A filter that ends a text before its first stop string. The result is the same however the text was split."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None  # neither it nor anything after it is returned
        self._stop = tuple(filter(None, stop))
        self._held = ""  # could be the start of a stop string

    def push(self, fresh: str, *, may_stop: bool = True) -> str:
        """A stop string that ends in `fresh` is let through unless it `may_stop`."""
        if self.found is not None:
            return ""
        if not self._stop:
            return fresh
        text = self._held + fresh
        unread = len(self._held) + 1  # where a stop string ends at the earliest, unless it came too soon
        matches = [
            (at + len(stop), at) for stop in self._stop if (at := text.find(stop, max(0, unread - len(stop)))) >= 0
        ]
        if matches and may_stop:
            # The one that ends first, as if the text had come a character at a time.
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[:start]
        certain = 0
        while certain < len(text) and not self._could_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
