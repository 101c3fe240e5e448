"""The split of a reply into thinking and an answer.

Thinking comes first or not at all. The prompt may have opened the block, or else the reply may begin with the opening
tag. The first closing tag ends it, and any tag after that is text. Up to two new lines before the block, and two after
it, belong to neither part.

The gateway splits the text by these rules, and the engine follows the same ones to know where a grammar starts. They
read text and not token ids, since in some vocabularies a tag is several tokens, which may also hold the text beside it.
"""

from enum import Enum, auto
from typing import NamedTuple

_MAX_NEW_LINES = 2


class ThinkingTags(NamedTuple):
    """The tags between which a family of models thinks."""

    opening: str
    closing: str


class Part(Enum):
    """A part of a reply."""

    START = auto()  # it could still open a block
    THINKING = auto()
    GAP = auto()
    ANSWER = auto()


class ThinkingState(NamedTuple):
    """How far a reply has come. There are only a few dozen for one pair of tags."""

    tags: ThinkingTags
    part: Part = Part.START
    held: str = ""  # the new lines, or the start of a tag, that it has just read

    def read(self, fresh: str) -> tuple["ThinkingState", str, str]:
        """The state after more text, with the thinking and the answer that have become certain."""
        tags, part, text, thought = self.tags, self.part, self.held + fresh, ""
        if part is Part.START:
            rest = _after_new_lines(text)
            if rest.startswith(tags.opening):
                part, text = Part.THINKING, rest.removeprefix(tags.opening)
            elif tags.opening.startswith(rest):
                return ThinkingState(tags, part, text), "", ""
        if part is Part.THINKING:
            thought, closed, text = text.partition(tags.closing)
            if not closed:
                start = thought.rfind(tags.closing[0])  # no tag has its first character twice
                if start < 0 or not tags.closing.startswith(thought[start:]):
                    start = len(thought)
                return ThinkingState(tags, part, thought[start:]), thought[:start], ""
            part = Part.GAP
        if part is Part.GAP:
            if not (rest := _after_new_lines(text)) and len(text) < _MAX_NEW_LINES:
                return ThinkingState(tags, part, text), thought, ""
            text = rest
        return ThinkingState(tags, Part.ANSWER), thought, text


class ThinkingSplitter:
    """A filter that keeps one reply's thinking and passes its answer on. Both are the same however the text is cut."""

    def __init__(self, state: ThinkingState) -> None:
        self.tokens = 0  # of the thinking, with its tags
        self._state = state
        self._thought = ""
        self._has_thought = False
        self._skipped_chars = 0

    def push(self, text: str, tokens: int) -> str:
        """Returns the answer's part of a token's text. `tokens` counts the reply's, up to this one."""
        before = self._state
        if before.part is Part.ANSWER:
            return text
        self._state, thought, answer = before.read(text)
        self._thought += thought
        self._skipped_chars += len(before.held) + len(text) - len(self._state.held) - len(answer)
        if thought or Part.THINKING in (before.part, self._state.part):
            self.tokens = tokens
        return answer

    def flush(self) -> str:
        """What had only looked like the start of a tag is text after all. Returns the answer's part of it."""
        tags, part, held = self._state
        self._state = ThinkingState(tags, Part.ANSWER)
        if part is Part.START:
            return held
        self._skipped_chars += len(held)
        if part is Part.THINKING:
            self._thought += held
        return ""

    def take(self) -> tuple[str, int]:
        """The new thinking, and how many more of the reply's characters have been kept from the answer.

        The new lines at the two ends of the thinking are layout, which templates write again.
        """
        text = self._thought if self._has_thought else self._thought.lstrip("\n")
        certain, skipped_chars = text.rstrip("\n"), self._skipped_chars
        self._thought, self._skipped_chars = text[len(certain) :], 0
        self._has_thought = self._has_thought or bool(certain)
        return certain, skipped_chars


def _after_new_lines(text: str) -> str:
    return text[:_MAX_NEW_LINES].lstrip("\n") + text[_MAX_NEW_LINES:]
