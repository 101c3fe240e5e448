"""Edits a step's logits in place: the bias first, then the penalties, then the grammar. No row affects another."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgate.engine.sampler import beside
from kvgate.engine.scheduling.extras import Extras
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import PENDING, Chunk, Plan

FORBIDDEN = -1e30  # finite, and so is a vocabulary of them, so a row's sum still tells whether the model's were

Pending = Callable[[int], int]  # waits for the token that the plan before drew for a job; negative if it failed


class _Edit(NamedTuple):
    row: int
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


class _History:
    """What a job's edits need, brought up to date with its new tokens alone."""

    def __init__(self, extras: Extras, sampling: Sampling) -> None:
        bias = dict(sampling.logit_bias)
        self.bias = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self.prompt = np.unique(extras.tokens[: extras.prompt_tokens]) if sampling.repetition_penalty != 1 else None
        self.reply: Counter[int] = Counter()
        self.length = extras.prompt_tokens


class Steering:
    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Extras, _History] = WeakKeyDictionary()

    def apply(self, logits: Tensor, plan: Plan, pending: Pending | None) -> None:
        """`logits` has the rows that the plan samples from."""
        biases: list[_Edit] = []
        repeats: list[_Edit] = []
        counts: list[_Edit] = []
        masks: dict[int, bytes] = {}
        end = 0
        for chunk in plan:
            if not (sampling := chunk.sampling):
                continue
            rows = range(end, end := end + 1 + len(chunk.guesses))
            if not (extras := chunk.extras):
                continue
            if sampling.logit_bias:
                biases += [_Edit(row, *self._history(extras, sampling).bias) for row in rows]
            if not (sampling.penalizes or extras.guide):
                continue
            newest = []
            if pending and chunk.tokens is PENDING:
                if (token := pending(chunk.job_id)) < 0:
                    continue
                newest = [token]
            if sampling.penalizes:
                self._penalize(chunk, self._history(extras, sampling), extras, newest, rows, repeats, counts)
            if guide := extras.guide:
                for token in newest:
                    guide.read(chunk.start - extras.prompt_tokens, token)
                masks.update(zip(rows, guide.masks(chunk.guesses), strict=False))

        _edit(logits, biases, torch.add)
        _edit(logits, repeats, lambda old, penalty: torch.where(old > 0, old / penalty, old * penalty))
        _edit(logits, counts, torch.sub)
        if masks:
            _forbid(logits, masks)

    def _history(self, extras: Extras, sampling: Sampling) -> _History:
        if (history := self._histories.get(extras)) is None:
            history = self._histories[extras] = _History(extras, sampling)
        return history

    @staticmethod
    def _penalize(
        chunk: Chunk,
        history: _History,
        extras: Extras,
        newest: list[int],
        rows: range,
        repeats: list[_Edit],
        counts: list[_Edit],
    ) -> None:
        sampling = chunk.sampling
        assert sampling
        history.reply.update(extras.tokens[history.length :])
        history.length = len(extras.tokens)
        reply = history.reply.copy()
        for row, unconfirmed in zip(rows, [newest, *([guess] for guess in chunk.guesses)], strict=True):
            reply.update(unconfirmed)
            tokens = np.fromiter(reply, np.int64, len(reply))
            if history.prompt is not None:  # a token that is in both gets the same value twice
                seen = np.concatenate([history.prompt, tokens])
                repeats.append(_Edit(row, seen, np.full(len(seen), sampling.repetition_penalty, np.float32)))
            if sampling.presence_penalty or sampling.frequency_penalty:
                times = np.fromiter(reply.values(), np.float32, len(reply))
                counts.append(_Edit(row, tokens, times * sampling.frequency_penalty + sampling.presence_penalty))


def _edit(logits: Tensor, edits: Sequence[_Edit], combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    if edits:
        rows, tokens, values = zip(*edits, strict=True)
        places = beside(logits, [np.repeat(rows, list(map(len, tokens))), np.concatenate(tokens)], np.int64).unbind()
        logits.index_put_(places, combine(logits[places], beside(logits, np.concatenate(values))))


def _forbid(logits: Tensor, masks: dict[int, bytes]) -> None:
    """Each byte of a mask looks up what to add to its eight tokens."""
    table, width = _additions(logits.device), logits.shape[1]
    bits = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
    additions = table.index_select(0, beside(logits, bits, np.uint8).int().flatten()).view(len(masks), -1)
    logits.index_add_(0, beside(logits, list(masks), np.int64), additions[:, :width])


@cache
def _additions(device: torch.device) -> Tensor:
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return beside(torch.empty(0, device=device), np.where(allowed, 0, FORBIDDEN))
