import pytest
import torch

from kvgate.engine.model.config import ModelConfig, fused_shapes
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights import rounding
from kvgate.engine.model.weights.budget import choose_groups
from kvgate.engine.model.weights.quantize import QuantizedWeights, weight_bytes
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.model.weights.rounding import quantize, round_int4_compensated
from kvgate.engine.model.weights.stored import StoredWeights
from support.checkpoints import write_checkpoint
from support.quantized import dequantize

# SmolLM2-135M and 1.7B, and the bytes of the files that `llama-quantize ... Q4_K_M` makes of them.
SMALL = ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, (), tied_head=True), 105_453_600
LARGE = ModelConfig(49152, 2048, 8192, 24, 32, 32, 64, 8192, 1e-5, (), tied_head=True), 1_055_609_056


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def layer_bytes(config, groups):
    sizes = {name: inputs * sum(widths) for name, (inputs, widths) in fused_shapes(config).items()}
    return sum(sizes[name] * (0.5 + 4 / group if group else 1) for (_, name), group in groups.items())


@pytest.mark.parametrize(("kind", "most"), [("int8", 0.009), ("fp8", 0.03), ("int4", 0.078)])
@pytest.mark.parametrize("shape", [(300, 576), (5, 100), (40, 24)])
def test_a_matrix_of_any_shape_comes_back_close(kind, most, shape):
    matrix = normal(*shape).bfloat16()
    assert error(dequantize(quantize(matrix, kind)), matrix.float()) < most


def test_refitted_4_bit_grids_beat_those_from_the_extremes(monkeypatch):
    matrix = normal(64, 576)
    refitted = error(dequantize(quantize(matrix, "int4")), matrix)
    monkeypatch.setattr(rounding, "INT4_REFITS", 0)
    assert refitted < 0.96 * error(dequantize(quantize(matrix, "int4")), matrix)


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_rows_with_no_spread_keep_their_value(kind):
    matrix = torch.tensor([0, 1e-30, 0.37, -250])[:, None] + torch.zeros(64)
    torch.testing.assert_close(dequantize(quantize(matrix, kind)), matrix, atol=1e-4, rtol=0.01)


def test_4_bit_tables_survive_being_kept_in_float16():
    found = quantize(normal(64, 96), "int4")
    assert (found.codes.min(), found.codes.max()) == (-8, 7)
    assert found.scales.half().float().equal(found.scales)
    assert found.zeros.half().float().equal(found.zeros)


@pytest.mark.parametrize(("widths", "group"), [([256], 128), ([128, 64], 64), ([96, 37], 32)])
def test_compensated_rounding_cancels_errors_on_inputs_that_it_has_not_seen(widths, group):
    columns = sum(widths)
    mixing = normal(8, columns, seed=1)
    seen, unseen = (normal(2000, 8, seed=seed) @ mixing + normal(2000, columns, seed=seed + 1) for seed in (2, 4))
    matrix = normal(40, columns)
    compensated = round_int4_compensated(matrix, [part.T @ part for part in seen.split(widths, 1)], group)
    found, plain = (unseen @ dequantize(each).T for each in (compensated, quantize(matrix, "int4", group)))
    assert error(found, unseen @ matrix.T) < 0.75 * error(plain, unseen @ matrix.T)


@pytest.mark.parametrize(("config", "q4_k_m_bytes"), [SMALL, LARGE], ids=["135M", "1.7B"])
def test_int4_spends_its_budget_and_stays_under_llama_cpps_q4_k_m(config, q4_k_m_bytes):
    total = layer_bytes(config, choose_groups(config)) + config.vocab_size * config.hidden_size
    assert 0.99 * weight_bytes(config, "int4", 2) < total <= weight_bytes(config, "int4", 2) < q4_k_m_bytes


def test_the_bits_go_to_the_matrices_that_would_lose_most():
    config, _ = LARGE
    losses = dict.fromkeys(choose_groups(config), 1.0) | {(7, "down"): 100.0, (3, "down"): 0.01}
    groups = choose_groups(config, losses)
    assert (groups[7, "down"], groups[3, "down"]) == (None, 128)
    assert layer_bytes(config, groups) < weight_bytes(config, "int4", 2) - config.vocab_size * config.hidden_size


def test_random_weights_are_int4_in_the_same_mix_as_a_checkpoints():
    config = ModelConfig(258, 64, 96, 4, 4, 2, 16, 512, 1e-5, ())
    weights = QuantizedWeights(RandomWeights(config), "int4", config)
    assert {getattr(weights.layer(index), name).kind for index, name in choose_groups(config)} == {"int4", "int8"}


@pytest.mark.parametrize("tied", [True, False])
def test_the_size_of_weights_is_known_before_they_load(tmp_path, tied):
    config = read_config(write_checkpoint(tmp_path, "qwen2", dtype=torch.bfloat16, tie_word_embeddings=tied))
    whole, int8, int4 = (weight_bytes(config, kind, 2) for kind in ("none", "int8", "int4"))
    assert whole == pytest.approx(StoredWeights(tmp_path, config).file_bytes, rel=0.03)
    in_layers = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64)
    assert (whole - int8, int8 - int4) == (in_layers + 258 * 64, in_layers * 2.5 / 8)
