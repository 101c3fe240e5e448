"""The checkpoints in quantized_checkpoints/ were written by the libraries that define their layouts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvgate.engine import ModelError
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.loading import load_model
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.plan import Chunk
from support.checkpoints import edit_config, edit_tensors

CHECKPOINTS = Path(__file__).with_name("quantized_checkpoints")
INTEGERS = ["awq", "gptq-int4", "gptq-int8", "w4a16", "w4a16-asymmetric", "w8a16", "w8a8"]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(CHECKPOINTS / name, tmp_path / name)


def on_the_reference(folder):
    config = read_config(folder)
    return EagerDecoder(config, StoredWeights(folder, config), ReferenceKernels(), torch.device("cpu"), torch.float32)


def assert_gives_the_librarys_logits(decoder, folder):
    decoder.allocate(1)
    batch = replace(build_batch([Chunk(0, range(16), 0, [0], None)]), logit_rows=np.arange(16, dtype=np.int32))
    # The libraries round each weight that they decode to float16.
    np.testing.assert_allclose(decoder.forward(batch), np.load(folder / "logits.npy"), atol=0.01)


def edit_quantization(folder, **settings):
    before = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=before | settings)


def weights_of(**settings):
    return {"config_groups": {"a": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | settings}}}


@pytest.mark.parametrize("name", INTEGERS)
def test_an_integer_checkpoint_runs_on_a_cpu_as_in_its_own_library(name):
    folder = CHECKPOINTS / name
    assert_gives_the_librarys_logits(load_model(EngineOptions(str(folder), "cpu", dtype="float32")).decoder, folder)


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block"])
def test_an_fp8_checkpoint_is_read_as_in_its_own_library_and_refused_on_a_cpu(name):
    assert_gives_the_librarys_logits(on_the_reference(CHECKPOINTS / name), CHECKPOINTS / name)
    with pytest.raises(ModelError, match=r"fp8 model .* needs a GPU"):
        load_model(EngineOptions(str(CHECKPOINTS / name), "cpu"))


def test_the_fp8_method_of_transformers_differs_only_in_names(copy):
    folder = copy("fp8-block")
    edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]})
    scales = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if "_scale" in name}
    edit_tensors(folder, dict.fromkeys(scales) | {f"{name}_inv": tensor for name, tensor in scales.items()})
    assert_gives_the_librarys_logits(on_the_reference(folder), folder)


def test_the_second_gptq_format_stores_zero_points_as_they_are(copy):
    folder = copy("gptq-int4")
    edit_quantization(folder, checkpoint_format="gptq_v2")
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: words + 0x11111111 for name, words in tensors.items() if name.endswith("qzeros")})
    assert_gives_the_librarys_logits(on_the_reference(folder), folder)


def test_scales_that_go_unused_are_reported(caplog):
    on_the_reference(CHECKPOINTS / "fp8-tensor")
    assert "scales for activations" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes"'),
        ("awq", {"quant_method": ["awq"]}, 'quant_method ["awq"]'),
        ("awq", {"version": "gemv"}, 'version "gemv"'),
        ("awq", {"group_size": 16}, "group_size 16"),
        ("awq", {"group_size": 64}, "Wrong shape: "),
        ("awq", {"quant_method": "gptq"}, "Wrong shape: "),
        ("gptq-int4", {"bits": 3}, "bits 3"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        ("gptq-int4", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, 'format "nvfp4-pack-quantized"'),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", weights_of(num_bits=2), "num_bits 2"),
        ("w4a16", weights_of(symmetric=False), "Missing: model.layers.0.mlp.down_proj.weight_zero_point"),
        ("w4a16", {"config_groups": None}, "config_groups must be an object"),
        ("w8a8", weights_of(strategy="channel"), "num_bits 4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy, name, settings, message):
    edit_quantization(folder := copy(name), **settings)
    with pytest.raises(ModelError) as refusal:
        on_the_reference(folder)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g_idx": torch.arange(64, dtype=torch.int32) % 2}, "act-order"),
        ({"bias": torch.ones(96)}, f"Unexpected: {UP}.bias"),
        ({"scales": None}, f"Missing: {UP}.scales"),
        (dict.fromkeys(["qweight", "qzeros", "scales", "g_idx", "bias"]) | {"weight": torch.ones(96, 64)}, "only some"),
    ],
)
def test_tensors_that_would_change_the_result_are_refused(copy, changes, message):
    edit_tensors(folder := copy("gptq-int4"), {f"{UP}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(ModelError, match=message):
        on_the_reference(folder)


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(ModelError, match="already quantized to int4"):
        load_model(EngineOptions(str(CHECKPOINTS / "awq"), "cpu", quantization="int8"))
