"""Steps that try a decoder out, and a group whose ranks are threads: real gloo, without the wait for processes."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch

from kvgate.engine.model.families import read_config
from kvgate.engine.options import EngineOptions
from kvgate.engine.parallel.layout import RankLayout
from kvgate.engine.parallel.rank import load_rank
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import Chunk

CPU = torch.device("cpu")
BLOCKS = 64


def options_for(folder, tensor=1, pipeline=1, expert=1, **others):
    sizes = {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "expert_parallel": expert}
    return EngineOptions(str(folder), "cpu", dtype="float32", **sizes, **others)


def steps(vocab_size):
    """A prefill with no logits, a mixed step with logprobs and draft tokens, 16 decodes, and one."""
    seeded = random.Random(0)

    def chunk(sequence, start, count, sampling=Sampling(), **others):  # noqa: B008
        tokens = [seeded.randrange(vocab_size) for _ in range(count)]
        return Chunk(sequence, tokens, start, range(3 * sequence, 3 * sequence + 3), sampling, **others)

    plans = [
        [chunk(sequence, 0, 5, None) for sequence in range(16)],
        [
            chunk(0, 5, 1, draft_tokens=[1, vocab_size - 1]),
            chunk(1, 5, 37, logprob_rows=36),
            chunk(2, 5, 9, None),
        ],
        [chunk(sequence, 5, 1) for sequence in range(16)],
        [chunk(3, 6, 1)],
    ]
    return [build_batch(plan) for plan in plans]


def logits_of(decoder, batches):
    return torch.cat([decoder.forward(batch).clone() for batch in batches])


class ThreadGroup:
    def __init__(self, options, folder, scratch):
        config = read_config(folder)
        self.ranks = [
            load_rank(options, folder, config, RankLayout.of(rank, options), CPU) for rank in range(options.ranks)
        ]
        self.each("connect", str(scratch / "store"))

    def each(self, method, *arguments):
        """Rank 0's result."""
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            return list(threads.map(lambda rank: getattr(rank, method)(*arguments), self.ranks))[0]  # noqa: RUF015

    def forward(self, batch):
        return self.each("forward", batch, False)
