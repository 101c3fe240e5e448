from dataclasses import replace

import numpy as np
import pytest
import torch

from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.runner import build_batch
from support.cpu_adapters import adapted_logits, assert_matches_merged, random_adapter, with_adapters
from support.cpu_decoder import (
    ROUNDED,
    ROUNDED_TOLERANCE,
    SHAPES,
    Converted,
    Sequence,
    cpu_decoder,
    logits,
    random_codes,
    scattered_blocks,
)
from support.quantized import dequantize

CONFIG = SHAPES["groups of three, tied"]


@pytest.mark.parametrize("name", ["groups of three, tied", "no size fits a tile", "smallest head, one KV head"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-4)])
def test_a_mixed_batch_matches_each_adapter_merged_into_the_weights(name, dtype, tolerance):
    weights = RandomWeights(SHAPES[name], dtype, seed=1)
    assert_matches_merged(SHAPES[name], weights, weights, tolerance)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_adapters_run_over_quantized_weights(kind):
    weights = Converted(CONFIG, RandomWeights(CONFIG, torch.bfloat16, seed=1), random_codes(kind, 32, zeros=True))
    assert_matches_merged(CONFIG, weights, Converted(CONFIG, weights, dequantize), 2e-3)


@pytest.mark.parametrize("config", [CONFIG, SHAPES["deep product"]], ids=["whole", "sliced"])
@pytest.mark.parametrize("convert", [torch.clone, random_codes("int8", rotated=True)])
def test_adapters_run_beside_dot_products(config, convert):
    weights = Converted(config, RandomWeights(config, torch.bfloat16, seed=1), convert)
    floats = weights if convert is torch.clone else Converted(config, weights, dequantize)
    assert_matches_merged(config, weights, floats, ROUNDED_TOLERANCE, ROUNDED)


def test_a_rows_logits_do_not_depend_on_its_batch_or_its_slot():
    weights, free = RandomWeights(CONFIG, torch.bfloat16, seed=1), scattered_blocks()
    own, other = random_adapter(CONFIG, [5] * 7), random_adapter(CONFIG, [16] * 7)
    decoder = with_adapters(CONFIG, weights, [own, other])
    a, b, c = (Sequence(length, CONFIG.vocab_size, free) for length in (70, 9, 30))
    whole = adapted_logits(decoder, [a.chunk(0, 70)], [0])[0]
    decoder.set_adapter(0, other)
    decoder.set_adapter(1, own)
    adapted_logits(decoder, [b.chunk(0, 7), a.chunk(0, 69)], [0, 1])
    beside = adapted_logits(decoder, [b.chunk(7, 9), a.chunk(69, 70), c.chunk(0, 30)], [0, 1, -1])
    assert torch.equal(beside[1], whole)
    assert torch.equal(beside[2], logits(cpu_decoder(CONFIG, weights), c.chunk(0, 30))[0])


def test_an_adapter_that_was_never_trained_changes_nothing():
    adapter = random_adapter(CONFIG, [4] * 7)
    for layer in adapter:
        for part in (*layer.qkv, *layer.attention_out, *layer.gate_up, *layer.down):
            part.up.zero_()
    decoder = with_adapters(CONFIG, RandomWeights(CONFIG, torch.bfloat16, seed=1), [adapter])
    chunk = Sequence(20, CONFIG.vocab_size, scattered_blocks()).chunk(0, 20)
    assert torch.equal(adapted_logits(decoder, [chunk], [0]), logits(decoder, chunk))


def test_a_slot_with_no_adapter_and_an_adapter_of_another_shape_are_refused():
    decoder = with_adapters(CONFIG, RandomWeights(CONFIG, torch.bfloat16, seed=1), [random_adapter(CONFIG, [2] * 7)])
    batch = build_batch([Sequence(3, CONFIG.vocab_size, scattered_blocks()).chunk(0, 3)])
    with pytest.raises(ValueError, match="slot 1 holds no adapter"):
        decoder.forward(replace(batch, adapter_slots=np.array([1], np.int32)))
    with pytest.raises(ValueError, match="do not fit"):
        decoder.set_adapter(0, random_adapter(replace(CONFIG, hidden_size=64), [2] * 7))
