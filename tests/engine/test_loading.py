from dataclasses import replace

import numpy as np
import pytest

from kvgate.engine import Engine, ModelError
from kvgate.engine.execution import memory
from kvgate.engine.loading import load_model, load_runner
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.quantize import weight_bytes
from kvgate.engine.options import EngineOptions
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.plan import Chunk
from kvgate.gateway.backends.fleet import model_loader
from kvgate.policies.contract.load import load_contract
from support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


def logits(folder, **options):
    decoder = load_model(EngineOptions(str(folder), "cpu", **options)).decoder
    decoder.allocate(3)
    batch = build_batch([Chunk(0, range(40), 0, [2, 0, 1], None)])
    return decoder.forward(replace(batch, logit_rows=np.arange(40, dtype=np.int32))).clone()


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"quantization": "int8"}, 0.003, 0.03),
        ({"quantization": "int4"}, 0.03, 0.3),
        ({"kv_dtype": "int8"}, 0.001, 0.03),
        ({"dtype": "bfloat16"}, 0.001, 0.03),
        ({"dtype": "bfloat16", "quantization": "int8"}, 0.003, 0.05),
    ],
)
def test_each_option_moves_the_logits_by_its_own_rounding(folder, options, least, most):
    exact, found = logits(folder, dtype="float32"), logits(folder, **{"dtype": "float32"} | options)
    assert least < (found - exact).norm() / exact.norm() < most


def test_a_smaller_kv_type_holds_more_tokens_in_the_same_memory(folder, monkeypatch):
    monkeypatch.setattr("kvgate.engine.loading.free_bytes", lambda device: 2**22)
    monkeypatch.setattr("kvgate.engine.loading.step_bytes", lambda *shape: 0)
    full, half, byte = (
        load_runner(EngineOptions(str(folder), "cpu", kv_dtype=dtype)).capacity
        for dtype in ("float32", "float16", "int8")
    )
    assert (full.kv_bytes_per_token, half.kv_bytes_per_token, byte.kv_bytes_per_token) == (1024, 512, 256 + 32)
    assert (full.total_blocks, half.total_blocks, byte.total_blocks) == (128, 256, 455)


def test_cached_prefixes_are_named_by_the_quantization_and_the_kv_type(folder):
    choices = [{}, {}, {"quantization": "int8"}, {"quantization": "int4"}, {"kv_dtype": "int8"}]
    ids = [load_runner(EngineOptions(str(folder), "cpu", 64, **choice)).capacity.weights_id for choice in choices]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4


def test_bfloat16_halves_the_kv_and_names_it_apart(folder):
    exact, rounded = (
        load_runner(EngineOptions(str(folder), "cpu", 64, dtype=dtype)).capacity for dtype in ("float32", "bfloat16")
    )
    assert exact.kv_bytes_per_token == 2 * rounded.kv_bytes_per_token
    assert exact.weights_id != rounded.weights_id
    assert (exact.dtype, rounded.dtype) == ("float32", "bfloat16")


def test_cached_prefixes_are_named_anew_when_the_weights_are_replaced(tmp_path):
    def weights_id(seed):
        folder = write_checkpoint(tmp_path, "qwen3", seed=seed)
        return load_runner(EngineOptions(str(folder), "cpu", 64)).capacity.weights_id

    assert weights_id(1) != weights_id(2)


def test_a_contract_loads_the_model_as_it_says(folder, tmp_path):
    path = tmp_path / "contract.yaml"
    path.write_text(f"""
service: test
backends:
  main: {{engine: {{model: {folder}, device: cpu, dtype: float32, quantization: int4, kv_cache: {{dtype: bfloat16}}}}}}
traffic_classes: {{any: {{max_prompt_tokens: 100, max_output_tokens: 10}}}}
""")
    capacity = model_loader(load_contract(path).backends["main"])().capacity
    options = EngineOptions(str(folder), "cpu", quantization="int4", kv_dtype="bfloat16", dtype="float32")
    assert capacity == load_runner(options).capacity


def test_a_model_too_large_for_the_memory_loads_once_it_is_quantized(folder, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: weight_bytes(read_config(folder), "none", 4) // 2)
    with pytest.raises(ModelError, match="a quantized model"):
        Engine(folder, device="cpu", dtype="float32", kv_tokens=64)
    engine = Engine(folder, device="cpu", kv_tokens=64, quantization="int8", kv_dtype="int8")
    assert len(engine.generate(["Hello"], max_tokens=5, ignore_eos=True)[0].tokens) == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantization": "fp8"}, ModelError, "needs a GPU .* the device is a CPU. Use int8"),
        ({"quantization": "awq"}, ValueError, "quantization must be one of none, int8, int4, fp8, not 'awq'"),
        ({"dtype": "float16"}, ValueError, "dtype must be one of auto, float32, bfloat16, not 'float16'"),
        ({"dtype": "bfloat16", "tensor_parallel": 2}, ModelError, "computes in float32 on a CPU, not in bfloat16"),
        ({"kv_dtype": 8}, ValueError, "kv_dtype must be one of auto, "),
    ],
)
def test_an_option_that_cannot_be_had_is_explained(folder, options, error, message):
    with pytest.raises(error, match=message):
        Engine(folder, device="cpu", **options)
