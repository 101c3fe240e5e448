"""Logits processing, in place: the bias, the penalties, `min_tokens`, then the grammar. No row affects another."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgate.engine.sampling.grammars import next_masks
from kvgate.engine.sampling.sampler import to_device_of
from kvgate.engine.scheduling.job import GrammarMatcher, Sampling
from kvgate.engine.scheduling.plan import PENDING, LogitsState, Plan

_FORBIDDEN = -1e30  # finite, and so is a vocabulary of them, so a row's sum still tells whether the model's were
_TOO_EARLY = -1e20  # a stop token still wins where a grammar allows nothing else
# For each byte of a mask, what to add to its eight tokens.
_ADDITIONS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, _FORBIDDEN).astype(np.float32)

PendingToken = Callable[[int], int]  # waits for a job's token from the previous plan; negative if that failed


class _Edit(NamedTuple):
    row: int
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


@dataclass(slots=True)
class _Edits:
    biases: list[_Edit] = field(default_factory=list)
    repeats: list[_Edit] = field(default_factory=list)
    counts: list[_Edit] = field(default_factory=list)
    early_stops: list[_Edit] = field(default_factory=list)


class _PenaltyState:
    """One job's bias and token counts, updated incrementally."""

    def __init__(self, state: LogitsState, sampling: Sampling) -> None:
        bias = dict(sampling.logit_bias)
        self._sampling = sampling
        self._bias = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self._prompt = np.unique(state.tokens[: state.prompt_tokens]) if sampling.repetition_penalty != 1 else None
        self._reply: Counter[int] = Counter()
        self._length = state.prompt_tokens

    def add_row(self, edits: _Edits, row: int, committed: Sequence[int], uncommitted: Sequence[int]) -> None:
        """Add the edits for the token that follows `committed` and `uncommitted`."""
        sampling = self._sampling
        if sampling.logit_bias:
            edits.biases.append(_Edit(row, *self._bias))
        if not sampling.penalizes:
            return
        self._reply.update(committed[self._length :])
        self._length = len(committed)
        reply = self._reply.copy()
        reply.update(uncommitted)
        tokens = np.fromiter(reply, np.int64, len(reply))
        if self._prompt is not None:  # a token that is in both gets the same value twice
            seen = np.concatenate([self._prompt, tokens])
            edits.repeats.append(_Edit(row, seen, np.full(len(seen), sampling.repetition_penalty, np.float32)))
        if sampling.presence_penalty or sampling.frequency_penalty:
            times = np.fromiter(reply.values(), np.float32, len(reply))
            edits.counts.append(_Edit(row, tokens, times * sampling.frequency_penalty + sampling.presence_penalty))


class LogitsProcessor:
    """The batched processor of logit bias, penalties, `min_tokens` and grammar masks."""

    def __init__(self) -> None:
        self._penalties: WeakKeyDictionary[LogitsState, _PenaltyState] = WeakKeyDictionary()

    def apply(self, logits: Tensor, plan: Plan, pending: PendingToken | None, *, may_wait: bool) -> None:
        """`logits` has the rows that the plan samples from."""
        edits, end = _Edits(), 0
        masks: dict[int, bytes] = {}
        matchers: dict[int, GrammarMatcher] = {}  # of the chunks with no draft tokens
        for chunk in plan:
            if not (sampling := chunk.sampling):
                continue
            start, end = end, end + 1 + len(chunk.draft_tokens)
            if not (state := chunk.logits_state):
                continue
            # The position tells how long the reply is, so this waits for no pending token.
            if (too_few := state.prompt_tokens + state.min_tokens - chunk.start - len(chunk.tokens)) > 0:
                stops = np.array([token for token in state.stop_tokens if token < logits.shape[1]], np.int64)
                values = np.full(len(stops), _TOO_EARLY, np.float32)
                edits.early_stops += [_Edit(row, stops, values) for row in range(start, end)[:too_few]]
            matcher, newest = state.matcher, []
            if pending and chunk.tokens is PENDING and (matcher or sampling.penalizes):
                if (token := pending(chunk.job_id)) < 0:
                    continue
                newest = [token]
                if matcher:
                    matcher.accept_token(chunk.start - state.prompt_tokens, token)
            if sampling.logit_bias or sampling.penalizes:
                if (penalties := self._penalties.get(state)) is None:
                    penalties = self._penalties[state] = _PenaltyState(state, sampling)
                for row in range(start, end):
                    penalties.add_row(edits, row, state.tokens, [*newest, *chunk.draft_tokens[: row - start]])
            if matcher and chunk.draft_tokens:
                masks.update(enumerate(matcher.masks(chunk.draft_tokens), start))
            elif matcher:
                matchers[start] = matcher

        _edit(logits, edits.biases, torch.add)
        _edit(logits, edits.repeats, lambda old, penalty: torch.where(old > 0, old / penalty, old * penalty))
        _edit(logits, edits.counts, torch.sub)
        _edit(logits, edits.early_stops, torch.add)
        masks.update(zip(matchers, next_masks(list(matchers.values()), logits.shape[1]), strict=True))
        if masks:
            _forbid(logits, masks, may_wait)


def _edit(logits: Tensor, edits: Sequence[_Edit], combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    if edits:
        rows, tokens, values = zip(*edits, strict=True)
        indices = [np.repeat(rows, list(map(len, tokens))), np.concatenate(tokens)]
        places = to_device_of(logits, indices, np.int64).unbind()
        logits.index_put_(places, combine(logits[places], to_device_of(logits, np.concatenate(values))))


def _forbid(logits: Tensor, masks: dict[int, bytes], may_wait: bool) -> None:
    width = logits.shape[1]
    if logits.is_cpu and may_wait:
        from kvgate.engine.kernels.cpu.masks import add_where_clear

        rows = logits.numpy()
        for row, mask in masks.items():
            add_where_clear(rows[row], mask, _FORBIDDEN)
    else:
        # Some masks run past the vocabulary, and some do not.
        trimmed = [np.frombuffer(mask, np.uint8, -(-width // 8)) for mask in masks.values()]
        bits = to_device_of(logits, trimmed, np.uint8)
        additions = _additions_on(logits.device).index_select(0, bits.int().flatten()).view(len(masks), -1)
        logits.index_add_(0, to_device_of(logits, list(masks), np.int64), additions[:, :width])


@cache
def _additions_on(device: torch.device) -> Tensor:
    return to_device_of(torch.empty(0, device=device), _ADDITIONS)
