"""The masks of a reply that may think: its grammar starts after the thinking, which ends when its budget is spent.

Thinking is free text, so it costs the grammar's parser nothing. Before and just after it, a token may either go on with
a tag or a new line, or begin the answer. A mask there is the union of the two.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kvgate.engine.scheduling.job import GrammarMatcher
from kvgate.engine.thinking import Part, ThinkingState


class _TokenSets(NamedTuple):
    """Two sets of tokens, with a bit for each. One that is in neither would run from a tag on into the answer."""

    outside: int  # all of its text comes before the answer
    inside: int  # all of its text is the answer's


class ThinkingMasks:
    """What each token of a vocabulary would do in each state. A state's are worked out when a reply first meets it."""

    def __init__(self, texts: Sequence[str]) -> None:
        """A special token's text is empty."""
        self.texts = texts
        self._mask_bytes = 4 * -(-len(texts) // 32)
        self._spoken = self._bits([token for token, text in enumerate(texts) if text])
        self._all = (1 << len(texts)) - 1
        self.anything = self._as_mask(self._all)
        self._sets: dict[ThinkingState, _TokenSets] = {}
        self._outside: dict[ThinkingState, bytes] = {}
        self._closing: dict[ThinkingState, bytes] = {}

    def before_answer(self, state: ThinkingState, grammar_mask: bytes | None) -> bytes:
        """The tokens that do not reach the answer, and those that begin it as the grammar allows."""
        if (sets := self._sets.get(state)) is None:
            sets = self._sets[state] = self._sort(state)
            self._outside[state] = self._as_mask(sets.outside)
        if grammar_mask is None:
            return self._outside[state]
        return self._as_mask(sets.outside | (sets.inside & int.from_bytes(grammar_mask, "little")))

    def closing(self, state: ThinkingState) -> bytes:
        """Only the longest token that goes on with the closing tag."""
        if state not in self._closing:
            rest = state.tags.closing.removeprefix(state.held)
            _, token = max((len(text), token) for token, text in enumerate(self.texts) if rest.startswith(text))
            self._closing[state] = self._as_mask(1 << token)
        return self._closing[state]

    def _sort(self, state: ThinkingState) -> _TokenSets:
        """It reads only the few tokens that could touch a tag or a new line, since the engine's step waits for it."""
        if state.part is Part.THINKING:
            last = state.tags.closing[-1]
            unsure = [token for token, text in enumerate(self.texts) if last in text]
            return _TokenSets(self._spoken & ~self._bits(t for t in unsure if state.read(self.texts[t])[2]), 0)
        firsts = ("\n", state.tags.opening[len(state.held.lstrip("\n"))])
        answers = {token: state.read(text)[2] for token, text in enumerate(self.texts) if text.startswith(firsts)}
        outside = self._bits(token for token, answer in answers.items() if not answer)
        cut = self._bits(token for token, answer in answers.items() if not answer.endswith(self.texts[token]))
        return _TokenSets(outside, self._all & ~cut)

    def _bits(self, tokens: Iterable[int]) -> int:
        flags = np.zeros(len(self.texts), np.bool_)
        flags[list(tokens)] = True
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    def _as_mask(self, bits: int) -> bytes:
        return bits.to_bytes(self._mask_bytes, "little")


class ThinkingMatcher:
    """A `GrammarMatcher` for the whole of such a reply."""

    def __init__(
        self, masks: ThinkingMasks, state: ThinkingState, budget: float, grammar: Callable[[], GrammarMatcher] | None
    ) -> None:
        """`grammar` makes a matcher for the answer, unless that is free text."""
        self._masks = masks
        self._state = state
        self._budget = budget
        self._grammar = grammar
        self._matcher: GrammarMatcher | None = None  # None wherever the answer cannot begin
        self._tokens = 0
        self._answer_tokens = 0
        self._restart_answer()

    @property
    def answer(self) -> GrammarMatcher | None:
        """The grammar's own matcher, once that alone decides."""
        return self._matcher if self._state.part is Part.ANSWER else None

    @property
    def error(self) -> str | None:
        return self.answer.error if self.answer else None

    @property
    def accepting(self) -> bool:
        return self._matcher.accepting if self._matcher else self._grammar is None

    @property
    def complete(self) -> bool:
        return self.answer is not None and self.answer.complete

    def accept_token(self, index: int, token: int) -> None:
        if index != self._tokens:
            return
        self._tokens += 1
        before, text = self._state, self._masks.texts[token]
        if before.part is Part.ANSWER:
            self._pass_on(token)
        elif text:
            self._state, _, answer = before.read(text)
            if self._state.part is Part.START:  # what looks like a tag may yet be the answer
                if self._matcher and not self._matcher.count_allowed([token]):
                    self._matcher = None  # only the tag can follow
                self._pass_on(token)
            elif answer:
                self._pass_on(token)
            else:
                self._restart_answer()

    def count_allowed(self, draft_tokens: Sequence[int]) -> int:
        """No draft crosses from one part of the reply to the next."""
        if self._state.part is Part.ANSWER:
            return self._matcher.count_allowed(draft_tokens) if self._matcher else len(draft_tokens)
        return len(self._states_along(draft_tokens)) - 1

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        if self._state.part is Part.ANSWER:
            matcher = self._matcher
            return matcher.masks(draft_tokens) if matcher else [self._masks.anything] * (1 + len(draft_tokens))
        return [self._mask(state, index) for index, state in enumerate(self._states_along(draft_tokens), self._tokens)]

    def _restart_answer(self) -> None:
        self._matcher = self._grammar() if self._grammar and self._state.part is not Part.THINKING else None
        self._answer_tokens = 0

    def _pass_on(self, token: int) -> None:
        if self._matcher:
            self._matcher.accept_token(self._answer_tokens, token)
            self._answer_tokens += 1

    def _states_along(self, draft_tokens: Sequence[int]) -> list[ThinkingState]:
        states = [self._state]
        for token in draft_tokens if self._state.part is Part.THINKING else ():
            if (state := states[-1].read(self._masks.texts[token])[0]).part is not Part.THINKING:
                break
            states.append(state)
        return states

    def _mask(self, state: ThinkingState, index: int) -> bytes:
        if state.part is Part.THINKING and index >= self._budget:
            return self._masks.closing(state)
        if self._grammar is None:
            return self._masks.anything
        return self._masks.before_answer(state, self._matcher.masks(())[0] if self._matcher else None)
