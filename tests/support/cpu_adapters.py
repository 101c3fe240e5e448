"""Compares the CPU decoder's adapters with the torch reference on weights that have them merged in."""

from dataclasses import replace

import numpy as np
import torch

from kvgate.engine.kernels.cpu.decoder import CpuDecoder
from kvgate.engine.model.config import matrix_shapes
from kvgate.engine.model.weights.base import LayerAdapter, LoraWeights
from kvgate.engine.runner import build_batch
from support.cpu_decoder import EXACT, POOL_BLOCKS, Sequence, logits, reference_decoder, scattered_blocks


def _projection_shapes(config):
    return list(matrix_shapes(config).values())[:7]


def random_adapter(config, ranks):
    """A rank for each of the seven projections, where 0 leaves one alone."""
    generator = torch.Generator().manual_seed(sum(ranks))

    def factor(rows, columns):
        return torch.randn(rows, columns, generator=generator) * 0.5 * columns**-0.5

    def layer():
        sizes = zip(ranks, _projection_shapes(config), strict=True)
        parts = tuple(LoraWeights(factor(r, depth), factor(width, r)) if r else None for r, (width, depth) in sizes)
        return LayerAdapter(parts[:3], parts[3:4], parts[4:6], parts[6:])

    return [layer() for _ in range(config.layers)]


class Merged:
    def __init__(self, config, source, adapter):
        self.embedding, self.final_norm, self.head = source.embedding, source.final_norm, source.head
        self._config, self._source, self._adapter = config, source, adapter

    def layer(self, index):
        layer, shapes, merged = self._source.layer(index), iter(_projection_shapes(self._config)), {}
        for name in ("qkv", "attention_out", "gate_up", "down"):
            parts = zip(getattr(self._adapter[index], name), shapes, strict=False)
            change = torch.cat([part.up @ part.down if part else torch.zeros(shape) for part, shape in parts])
            merged[name] = getattr(layer, name) + change
        return replace(layer, **merged)


def with_adapters(config, weights, adapters, arithmetic=EXACT):
    decoder = CpuDecoder(config, weights, arithmetic)
    decoder.allocate_adapters(8, 64)
    decoder.allocate(POOL_BLOCKS)
    for slot, adapter in enumerate(adapters):
        decoder.set_adapter(slot, adapter)
    return decoder


def adapted_logits(decoder, chunks, slots):
    return decoder.forward(replace(build_batch(chunks), adapter_slots=np.array(slots, np.int32))).clone()


def assert_matches_merged(config, weights, float_weights, tolerance, arithmetic=EXACT):
    adapters = [
        random_adapter(config, [16] * 7),
        random_adapter(config, [3, 0, 7, 0, 0, 1, 0]),
        random_adapter(config, [0, 64, 2, 5, 9, 4, 33]),
    ]
    decoder, free = with_adapters(config, weights, adapters, arithmetic), scattered_blocks()
    references = [reference_decoder(config, Merged(config, float_weights, adapter)) for adapter in adapters]
    references.append(reference_decoder(config, float_weights))
    slots, prompts = [0, 2, -1, 1, 1, 0], [1, 61, 5, 14, 3, 7]
    sequences = [Sequence(length + 2, config.vocab_size, free) for length in prompts]
    steps = [
        [sequence.chunk(0, end, sample=end != 14) for sequence, end in zip(sequences, prompts, strict=True)],
        [sequence.chunk(end, end + 1, sample=False) for sequence, end in zip(sequences, prompts, strict=True)],
        [sequence.chunk(end + 1, end + 2) for sequence, end in zip(sequences, prompts, strict=True)],
    ]
    for chunks in steps:
        expected = torch.cat([logits(references[slot], chunk) for slot, chunk in zip(slots, chunks, strict=True)])
        torch.testing.assert_close(adapted_logits(decoder, chunks, slots), expected, atol=tolerance, rtol=tolerance)
