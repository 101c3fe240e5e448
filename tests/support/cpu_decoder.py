"""Drives the CPU decoder and the torch reference through the same steps."""

import random
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import torch

from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.cpu import target
from kvgate.engine.kernels.cpu.decoder import CpuDecoder
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.model.config import Mixture, ModelConfig
from kvgate.engine.model.weights.base import GROUP_MULTIPLE, QuantizedMatrix
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import Chunk, blocks_for
from support.quantized import dequantize

POOL_BLOCKS = 160
EXACT, ROUNDED = Arithmetic(), Arithmetic(bfloat16=True, byte_inputs=True)
ROUNDED_TOLERANCE = 0.15  # logits spread over about 8, and a number in the wrong place moves them by more than 1
KV_TOLERANCES = {"float16": 3e-3, "bfloat16": 3e-2, "int8": 6e-2}


def shape(hidden=64, intermediate=96, heads=4, kv_heads=2, head_dim=16, vocab=128, layers=2, **options):
    frequencies = tuple(10_000 ** (-2 * pair / head_dim) for pair in range(head_dim // 2))
    return ModelConfig(
        vocab, hidden, intermediate, layers, heads, kv_heads, head_dim, 4096, 1e-5, frequencies, **options
    )


SHAPES = {
    "groups of three, tied": shape(hidden=96, heads=6, kv_heads=2, head_dim=64, tied_head=True),
    "no size fits a tile": shape(
        hidden=37, intermediate=53, heads=3, kv_heads=3, head_dim=10, vocab=101, qkv_bias=True
    ),
    "smallest head, one KV head": shape(heads=7, kv_heads=1, head_dim=8, qk_norm=True),
    "largest head": shape(heads=2, kv_heads=1, head_dim=256, qk_norm=True, qkv_bias=True),
    "group wider than a span": shape(heads=50, kv_heads=1, head_dim=8),
    "deep product": shape(intermediate=3000, head_dim=80),
    "one layer": shape(layers=1),
    "windows": shape(layers=4, windows=(1, None, 250, 300), rope_gain=1.2),
    "experts": shape(hidden=37, layers=3, mixture=Mixture(5, 2, 21, normalized=True, dense_layers=frozenset({1}))),
    "many experts": shape(mixture=Mixture(40, 6, 16, normalized=False)),
}


class Sequence:
    """Random tokens, in blocks taken from `free_blocks`."""

    def __init__(self, length, vocab, free_blocks, seed=0):
        self.tokens = random.Random(f"{seed}/{length}").choices(range(1, vocab), k=length)
        self.blocks = [free_blocks.pop() for _ in range(blocks_for(length))]

    def chunk(self, start, end, sample=True):
        return Chunk(0, self.tokens[start:end], start, self.blocks, Sampling() if sample else None)


def scattered_blocks(seed=0):
    return random.Random(seed).sample(range(POOL_BLOCKS), POOL_BLOCKS)


def cpu_decoder(config, weights, kv_dtype="auto", arithmetic=EXACT):
    decoder = CpuDecoder(config, weights, arithmetic, kv_dtype)
    decoder.allocate(POOL_BLOCKS)
    return decoder


def logits(decoder, *chunks):
    return decoder.forward(build_batch(chunks)).clone()


def ragged_steps(vocab):
    """Decodes beside chunks that start and end inside pages, on their edges and across attention's segments."""
    free = scattered_blocks()
    a, b, c, d = (Sequence(length, vocab, free) for length in (3, 35, 290, 530))
    return [
        [a.chunk(0, 1), b.chunk(0, 16), c.chunk(0, 250, sample=False), d.chunk(0, 100, sample=False)],
        [d.chunk(100, 511, sample=False)],
        [a.chunk(1, 2), b.chunk(16, 17), c.chunk(250, 263), d.chunk(511, 512)],
        [d.chunk(512, 513)],
        [c.chunk(263, 288, sample=False), d.chunk(513, 515), b.chunk(17, 34), a.chunk(2, 3)],
        [b.chunk(34, 35), c.chunk(288, 289)],
        *([d.chunk(515, end)] for end in range(516, 530)),
    ]


class Converted:
    """The weights of `source`, with every matrix but an untied embedding put through `convert`."""

    def __init__(self, config, source, convert):
        self.final_norm, self._tied, self._source, self._convert = source.final_norm, config.tied_head, source, convert

    def embedding(self):
        return self.head() if self._tied else self._source.embedding()

    def layer(self, index):
        layer = self._source.layer(index)
        names = ("qkv", "attention_out", "gate_up", "down")
        return replace(layer, **{name: self._convert(getattr(layer, name)) for name in names})

    def head(self):
        return self._convert(self._source.head())


def random_codes(kind, group=None, zeros=False, rotated=False):
    """Makes matrices that use every code, with a scale and perhaps a zero for each `group` or each row."""

    def convert(matrix):
        (rows, columns), limit = matrix.shape, 128 if kind == "int8" else 8
        size, generator = min(group or columns, columns), torch.Generator().manual_seed(rows)
        codes = torch.randint(-limit, limit, matrix.shape, generator=generator, dtype=torch.int8)
        scales, offsets = torch.rand(2, rows, -(-columns // size), generator=generator)
        scales = ((scales + 1) / limit / columns**0.5).bfloat16().float()
        if rotated and columns % GROUP_MULTIPLE == 0:
            return QuantizedMatrix(kind, codes, scales / 8, None, size, rotated=True)
        return QuantizedMatrix(kind, codes, scales, (4 * offsets - 2.5).half().float() if zeros else None, size)

    return convert


def reference_decoder(config, weights):
    reference = EagerDecoder(config, weights, ReferenceKernels(), torch.device("cpu"), torch.float32)
    reference.allocate(POOL_BLOCKS)
    return reference


def assert_same_logits(config, decoder, reference, tolerance):
    for step in ragged_steps(config.vocab_size):
        torch.testing.assert_close(logits(decoder, *step), logits(reference, *step), atol=tolerance, rtol=tolerance)


def assert_matches_reference(config, dtype, arithmetic=EXACT):
    weights = RandomWeights(config, dtype, seed=1)
    decoder, reference = cpu_decoder(config, weights, arithmetic=arithmetic), reference_decoder(config, weights)
    assert decoder.kv_bytes_per_token == reference.kv_bytes_per_token // (1 + arithmetic.bfloat16)
    assert_same_logits(config, decoder, reference, ROUNDED_TOLERANCE if arithmetic.bfloat16 else 2e-5)


def assert_matches_dequantized(config, convert, arithmetic=EXACT):
    weights = Converted(config, RandomWeights(config, torch.bfloat16, seed=1), convert)
    reference = reference_decoder(config, Converted(config, weights, dequantize))
    decoder = cpu_decoder(config, weights, arithmetic=arithmetic)
    assert_same_logits(config, decoder, reference, ROUNDED_TOLERANCE if any(arithmetic) else 1e-3)


def assert_near_a_float32_pool(config, kv_dtype):
    weights = RandomWeights(config, torch.bfloat16, seed=1)
    decoder = cpu_decoder(config, weights, kv_dtype)
    assert_same_logits(config, decoder, cpu_decoder(config, weights), KV_TOLERANCES[kv_dtype])


def assert_compression_changes_no_bit(config, factor=1.0):
    def with_outliers(matrix):
        matrix, generator = matrix.flatten() * factor, torch.Generator().manual_seed(len(matrix))
        places = torch.randperm(len(matrix), generator=generator)[: len(matrix) // 2000]
        matrix[places] *= torch.tensor([0, 1e-7, -1e-20, 300]).repeat(len(places))[: len(places)].bfloat16()
        return matrix

    weights = Converted(config, RandomWeights(config, torch.bfloat16, seed=1), lambda m: with_outliers(m).view(m.shape))
    with mock.patch.object(target, "TARGET", replace(target.TARGET, compresses_bfloat16=False)):
        plain = cpu_decoder(config, weights, arithmetic=ROUNDED)
    compressed = cpu_decoder(config, weights, arithmetic=ROUNDED)
    assert (4 * compressed._model.matrices["strip_bytes"] == 3 * plain._model.matrices["strip_bytes"]).all()
    assert_same_logits(config, compressed, plain, tolerance=0)


def assert_batch_invariant(config, convert=lambda matrix: matrix, kv_dtype="auto", arithmetic=EXACT):
    weights = Converted(config, RandomWeights(config, torch.bfloat16, seed=1), convert)
    decoder = cpu_decoder(config, weights, kv_dtype, arithmetic)
    free = scattered_blocks()
    sequence, other = Sequence(600, config.vocab_size, free), Sequence(600, config.vocab_size, free, seed=1)
    whole = logits(decoder, sequence.chunk(0, 600))[0]
    for cuts in ([0, 599, 600], [0, 1, 2, 255, 257, 300, 587, 600], range(0, 601, 25)):
        for start, end in pairwise(cuts):
            alone = logits(decoder, sequence.chunk(start, end))[0]
        assert torch.equal(alone, whole)
        for start, end in pairwise(cuts):
            beside = logits(decoder, other.chunk(0, 1 + start // 2), sequence.chunk(start, end))[1]
        assert torch.equal(beside, whole)
