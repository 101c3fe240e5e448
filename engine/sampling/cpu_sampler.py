"""The sampler for logits on a CPU. Torch has one thread there, and takes tens of microseconds to start each pass."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.kernels.cpu.threads import ThreadPool, shared_thread_pool
from kvgate.engine.sampling.cpu_kernels import DRAW, Layout, new_scratch, sample_rows, score_rows
from kvgate.engine.sampling.sampler import noise_key, weight_scale
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.report import Logprob

_LEAST_SHARED_OUT = 1 << 20  # logits to read, counting each pass: fewer are done before another thread would wake
_WEIGHING_PASSES = 3
_ALL_GREEDY = np.empty(0, DRAW)
_GREEDY = (-1.0, 0.0, 0.0, 0.0, 0)


class CpuSampler:
    """Draws the tokens that `sample` would, and gives logprobs. Making one compiles its kernels, or loads them."""

    def __init__(self, vocab_size: int) -> None:
        self._width = vocab_size
        self._threads, self._this_thread = shared_thread_pool(), ThreadPool(1)
        self._scratch = new_scratch(self._threads.size, vocab_size)
        logits = torch.zeros(1, vocab_size)
        self.logprobs(logits, {0: 1}, self.sample(logits, [Sampling()], [0]))

    def sample(self, logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
        """A token for each row, or NOT_FINITE. `positions` are the new tokens'."""
        if logits.shape[0] != (rows := len(samplings)):
            raise ValueError(f"{logits.shape[0]} rows of logits cannot be sampled in {rows} ways")
        draws, passes, tokens = _ALL_GREEDY, rows, np.empty(rows, np.int64)
        if drawing := sum([not sampling.is_greedy for sampling in samplings]):
            draws = np.array([self._draw(*each) for each in zip(samplings, positions, strict=True)], DRAW)
            passes += _WEIGHING_PASSES * drawing
        self._pool_for(passes).run(sample_rows, self._layout(logits), self._scratch, draws, tokens)
        drawn: list[int] = tokens.tolist()
        return drawn

    def logprobs(self, logits: Tensor, counts: Mapping[int, int], tokens: Sequence[int]) -> list[Logprob]:
        """`counts` maps rows to their numbers of top tokens, and `tokens` has one for each of those rows."""
        if not counts:
            return []
        if max(counts) >= logits.shape[0] or max(tokens) >= self._width:
            raise ValueError("a row or a token is outside the logits")
        room = [0] * max(counts.values())
        ids = np.array([[row, max(token, 0), *room] for row, token in zip(counts, tokens, strict=True)], np.int64)
        values = np.empty(ids.shape, np.float32)
        threads = self._pool_for(_WEIGHING_PASSES * len(ids))
        threads.run(score_rows, self._layout(logits), self._scratch, ids, values)
        lines: Any = values.tolist()
        return [
            Logprob(logprobs[1], tuple(zip(top[2 : 2 + count], logprobs[2:], strict=False)))
            for count, top, logprobs in zip(counts.values(), ids.tolist(), lines, strict=True)
        ]

    def _draw(self, sampling: Sampling, position: int) -> tuple[float, float, float, float, int]:
        if sampling.is_greedy:
            return _GREEDY
        top_k = sampling.top_k if sampling.top_k < self._width else 0
        top_p = sampling.top_p if sampling.top_p < 1 else math.inf
        return weight_scale(sampling.temperature), sampling.min_p, top_k, top_p, noise_key(sampling.seed, position)

    def _layout(self, logits: Tensor) -> Layout:
        row_stride, stride = logits.stride()
        if not (logits.is_cpu and logits.dtype is torch.float32 and logits.shape[1] == self._width and stride == 1):
            raise ValueError(f"the logits must be on the CPU, in rows of {self._width} adjacent float32 numbers")
        return logits.data_ptr(), row_stride, self._width

    def _pool_for(self, passes: int) -> ThreadPool:
        return self._threads if passes * self._width >= _LEAST_SHARED_OUT else self._this_thread
