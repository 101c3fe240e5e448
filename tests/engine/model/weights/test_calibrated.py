import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvgate.engine import ModelError
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.execution.weights import quantize_checkpoint
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.loading import load_model
from kvgate.engine.model.config import fused_shapes
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights import calibrate
from kvgate.engine.model.weights.calibrated import CalibratedWeights
from kvgate.engine.model.weights.float_model import FloatModel
from kvgate.engine.model.weights.quantize import QuantizedWeights
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.parallel.layout import RankLayout
from kvgate.engine.parallel.sharding import ShardWeights
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.plan import Chunk
from support.checkpoints import edit_tensors, write_checkpoint
from support.quantized import dequantize

CPU = torch.device("cpu")
TOKENS = list(b"Some other words, which calibration never read.")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(calibrate, "MAX_CALIBRATION_TOKENS", 1024)
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", "qwen3")


def calibrated(folder, kind):
    config = read_config(folder)
    return CalibratedWeights(folder, config, quantize_checkpoint(folder, config, kind, CPU))


def logits(folder, weights=None):
    config = read_config(folder)
    decoder = EagerDecoder(config, weights or StoredWeights(folder, config), ReferenceKernels(), CPU, torch.float32)
    decoder.allocate(3)
    batch = build_batch([Chunk(0, TOKENS, 0, [0, 1, 2], None)])
    return decoder.forward(replace(batch, logit_rows=np.arange(len(TOKENS), dtype=np.int32)))


def error(folder, weights):
    exact = logits(folder)
    return ((logits(folder, weights) - exact).norm() / exact.norm()).item()


def uncalibrated(folder, kind):
    config = read_config(folder)
    return QuantizedWeights(StoredWeights(folder, config), kind, config)


def scale(folder, name, factors):
    edit_tensors(folder, {name: load_file(folder / "model.safetensors")[name] * factors})


def weights_id(folder, kind="int4"):
    return load_model(EngineOptions(str(folder), "cpu", quantization=kind)).weights_id


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {}), ("qwen3", {}), ("smollm2", {}), ("mistral", {"sliding_window": 9})]
)
def test_calibration_runs_the_model_that_the_decoders_run(tmp_path, family, settings):
    config = read_config(folder := write_checkpoint(tmp_path, family, **settings))
    model = FloatModel(config, StoredWeights(folder, config), CPU, len(TOKENS))
    model.dtype = torch.float32
    hidden, (norm, head) = model.embed(torch.tensor([TOKENS])), model.head()
    for index, layer in model.layers("testing"):
        hidden = model.run(index, layer, hidden)
    torch.testing.assert_close(model.norm(hidden[0], norm) @ head.T, logits(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
@pytest.mark.parametrize(
    ("family", "settings"), [("smollm2", {}), ("qwen2", {"intermediate_size": 77, "max_position_embeddings": 48})]
)
def test_a_model_of_any_shape_with_nothing_to_calibrate_for_loses_no_more_than_plain_rounding(
    tmp_path, family, settings, kind
):
    folder = write_checkpoint(tmp_path, family, dtype=torch.bfloat16, **settings)
    weights = calibrated(folder, kind)
    assert error(folder, weights) < 1.15 * error(folder, uncalibrated(folder, kind))
    assert kind in {getattr(weights.layer(1), name).kind for name in fused_shapes(read_config(folder))}


def test_calibrated_int4_is_closer_than_rounding_to_the_nearest(folder, monkeypatch):
    monkeypatch.setattr(calibrate, "_HESSIAN_COLUMNS", 64)  # so that the wider matrices have several blocks
    assert error(folder, calibrated(folder, "int4")) < 0.85 * error(folder, uncalibrated(folder, "int4"))


def test_a_large_column_does_not_coarsen_its_neighbours(folder):
    factors = torch.ones(64).index_fill(0, torch.tensor(7), 50)
    for index in range(2):
        scale(folder, f"model.layers.{index}.input_layernorm.weight", 1 / factors)
        for part in "qkv":
            scale(folder, f"model.layers.{index}.self_attn.{part}_proj.weight", factors)
    assert error(folder, calibrated(folder, "int8")) < error(folder, uncalibrated(folder, "int8")) / 2


def test_a_large_input_is_made_smaller_for_the_kernels_that_round_it(folder):
    scale(folder, "model.layers.0.input_layernorm.weight", torch.ones(64).index_fill(0, torch.tensor(7), 100))
    before, after = (
        weights.layer(0).attention_norm.abs()
        for weights in (StoredWeights(folder, read_config(folder)), calibrated(folder, "int8"))
    )
    assert after.max() / after.median() < before.max() / before.median() / 4


@pytest.mark.parametrize("index", [2, 6])
def test_the_matrix_that_matters_most_gets_8_bits(tmp_path, index):
    folder = write_checkpoint(tmp_path, num_hidden_layers=8)
    for each in range(8):
        scale(folder, f"model.layers.{each}.mlp.down_proj.weight", 5 if each == index else 0.1)
    weights = calibrated(folder, "int4")
    assert [each for each in range(8) if weights.layer(each).down.kind == "int8"] == [index]


def test_a_layer_that_does_nothing_is_quantized_too(folder):
    for name in ("self_attn.v_proj", "mlp.up_proj"):
        scale(folder, f"model.layers.1.{name}.weight", 0)
    assert error(folder, calibrated(folder, "int4")) < 0.15


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_weights_that_are_not_numbers_are_refused(folder, kind):
    scale(folder, "model.layers.0.mlp.up_proj.weight", torch.nan)
    with pytest.raises(ModelError, match="not finite"):
        calibrated(folder, kind)


@pytest.mark.parametrize("inner", [128, 96], ids=["between groups", "inside a group"])
def test_ranks_hold_the_whole_models_rounding(tmp_path, inner):
    config = read_config(folder := write_checkpoint(tmp_path, "qwen3", intermediate_size=inner, num_hidden_layers=4))
    entry, options = quantize_checkpoint(folder, config, "int4", CPU), EngineOptions(str(folder), tensor_parallel=2)
    whole = CalibratedWeights(folder, config, entry)
    ranks = [
        ShardWeights(
            lambda shard: CalibratedWeights(folder, config, entry, shard), config, RankLayout.of(rank, options)
        )
        for rank in range(2)
    ]
    assert "int4" in {whole.layer(index).down.kind for index in range(4)}
    for index in range(4):
        joined = torch.cat([dequantize(rank.layer(index).down) for rank in ranks], dim=1)
        torch.testing.assert_close(joined, dequantize(whole.layer(index).down), atol=0.004 * (inner == 96), rtol=0)


def test_a_second_start_quantizes_nothing_and_a_lost_cache_gives_the_same_weights(folder, cache, caplog):
    caplog.set_level("INFO")
    first = weights_id(folder)
    assert (weights_id(folder), caplog.text.count("quantizing ")) == (first, 1)
    shutil.rmtree(cache)
    with torch.inference_mode():
        assert (weights_id(folder), caplog.text.count("quantizing ")) == (first, 2)


def test_other_codes_from_the_same_checkpoint_give_its_kv_another_name(folder, cache, monkeypatch):
    first = weights_id(folder)
    shutil.rmtree(cache)
    monkeypatch.setattr(calibrate, "_DAMPING", 0.31)
    assert weights_id(folder).partition("/")[2] != first.partition("/")[2]  # the part that the shared tier keeps


def test_a_checkpoint_replaced_with_the_same_size_and_date_is_quantized_again(folder):
    calibrated(folder, "int8")
    date_ns = (folder / "model.safetensors").stat().st_mtime_ns
    write_checkpoint(folder, "qwen3", seed=1)
    os.utime(folder / "model.safetensors", ns=(date_ns, date_ns))
    assert error(folder, calibrated(folder, "int8")) < 0.025


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_random_weights_are_not_calibrated_or_cached(folder, cache, kind):
    load_model(EngineOptions(str(folder), "cpu", quantization=kind, random_weights=True))
    assert not cache.exists()
