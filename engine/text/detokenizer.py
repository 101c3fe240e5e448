"""Incremental detokenization, with stop strings, which count only in the answer."""

import codecs
from collections.abc import Container, Sequence

from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.thinking import ThinkingSplitter

_MAX_UNFINISHED_BYTES = 3  # of one UTF-8 character


class Detokenizer:
    """One reply's text and finish reason. The text is the same however it was split into tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tokens: Sequence[int],
        stop: Sequence[str],
        omitted: Container[int] = (),
        *,
        min_tokens: int = 0,
        splitter: ThinkingSplitter | None = None,
    ) -> None:
        """The `omitted` tokens are counted, and add no text. A stop string that ends within `min_tokens` is text.

        The `splitter` keeps the thinking, so that only the answer is returned.
        """
        self.tokens = 0  # up to the one that completed a stop string; a speculative step may run on past it
        self.finish: Finish | None = None
        self.stop_string: str | None = None  # the one that came; neither it nor anything after it is returned
        self._omitted = omitted
        self._min_tokens = min_tokens
        self._splitter = splitter
        self._token_bytes = tokenizer.token_bytes
        self._stop = tuple(filter(None, stop))
        self._held = ""  # could be the start of a stop string
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end inside a character, which the reply then finishes.
        self._utf8.decode(b"".join(map(self._token_bytes, prompt_tokens[-_MAX_UNFINISHED_BYTES:])))

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def update(self, tokens: Sequence[int], finish: Finish | None = None) -> str:
        """Take a step's tokens, and return the text that is certain. After a stop string, cancel the job."""
        text = ""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            if token not in self._omitted:
                fresh = self._utf8.decode(self._token_bytes(token))
                text += self._release(self._splitter.push(fresh, self.tokens) if self._splitter else fresh)
        self.finish = self.finish or finish
        return text

    def flush(self) -> str:
        """What was held back. Call it once the reply has ended, for whatever reason."""
        fresh = self._utf8.decode(b"", final=True)
        if self._splitter:
            fresh = self._splitter.push(fresh, self.tokens) + self._splitter.flush()
        text = self._release(fresh) + self._held
        self._held = ""
        return text

    def _release(self, fresh: str) -> str:
        if self.stopped:
            return ""
        if not self._stop:
            return fresh
        text = self._held + fresh
        unread = len(self._held) + 1  # where a stop string ends at the earliest, unless it came too soon
        matches = [
            (at + len(stop), at) for stop in self._stop if (at := text.find(stop, max(0, unread - len(stop)))) >= 0
        ]
        if matches and self.tokens > self._min_tokens:
            # The one that ends first, as if the text had come a character at a time.
            end, start = min(matches)
            self.stop_string, self.finish, self._held = text[start:end], Finish.STOP, ""
            return text[:start]
        certain = 0
        while certain < len(text) and not self._could_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def _could_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
