"""Incremental detokenization, with stop strings, which count only in the answer."""

import codecs
from collections.abc import Container, Sequence

from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.stop_strings import StopStrings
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
        self._omitted = omitted
        self._min_tokens = min_tokens
        self._splitter = splitter
        self._token_bytes = tokenizer.token_bytes
        self._stop = StopStrings(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end inside a character, which the reply then finishes.
        self._utf8.decode(b"".join(map(self._token_bytes, prompt_tokens[-_MAX_UNFINISHED_BYTES:])))

    @property
    def stop_string(self) -> str | None:
        """The one that came. Neither it nor anything after it is returned."""
        return self._stop.found

    @property
    def stopped(self) -> bool:
        return self._stop.found is not None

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
        return self._release(fresh) + self._stop.flush()

    def _release(self, fresh: str) -> str:
        text = self._stop.push(fresh, may_stop=self.tokens > self._min_tokens)
        if self.stopped:
            self.finish = Finish.STOP
        return text
