import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from kvgate.engine import Engine, ModelError
from kvgate.engine.execution import devices
from kvgate.engine.execution.cuda_graphs import GraphDecoder
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.execution.memory import return_freed_memory
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.loading import load_model
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.rounding import quantize
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.parallel.layout import RankLayout
from kvgate.engine.parallel.rank import load_rank
from kvgate.engine.parallel.sharding import columns_of
from support.checkpoints import write_checkpoint
from support.gate import PATIENCE_S
from support.quantized import dequantize
from support.ranks import BLOCKS, CPU, ThreadGroup, logits_of, options_for, steps

QUANTIZED = Path(__file__).parents[1] / "model/weights/quantized_checkpoints"
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


def assert_gives_the_whole_models_logits(group, folder):
    config = read_config(folder)
    whole = EagerDecoder(config, StoredWeights(folder, config), ReferenceKernels(), CPU, torch.float32)
    whole.allocate(BLOCKS)
    group.each("allocate", BLOCKS)
    batches = steps(config.vocab_size)
    torch.testing.assert_close(logits_of(group, batches), logits_of(whole, batches), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "sizes"),
    [
        ("qwen2", SLIDING, {"tensor": 2, "pipeline": 2}),
        ("qwen3", {"vocab_size": 301, "dtype": torch.bfloat16}, {"tensor": 4}),  # more ranks than KV heads
        ("smollm2", {"num_hidden_layers": 3}, {"pipeline": 3}),
        ("mixtral", {"fused": True}, {"tensor": 2}),
        ("mixtral", {}, {"tensor": 2, "expert": 2}),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {"pipeline": 2}),
        ("qwen3_moe", {"mlp_only_layers": [1]}, {"tensor": 2, "pipeline": 2, "expert": 2}),
    ],
)
def test_any_mix_of_sizes_gives_the_whole_models_logits(tmp_path, family, settings, sizes):
    folder = write_checkpoint(tmp_path / "model", family, **settings)
    assert_gives_the_whole_models_logits(ThreadGroup(options_for(folder, **sizes), folder, tmp_path), folder)


def test_stages_that_replay_graphs_give_the_whole_models_logits(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "smollm2")
    group = ThreadGroup(options_for(folder, tensor=2, pipeline=2), folder, tmp_path)
    for rank in group.ranks:
        rank.decoder = GraphDecoder(rank.decoder, buckets=(4, 16))
    assert_gives_the_whole_models_logits(group, folder)


@pytest.mark.parametrize("name", ["w8a16", "w8a8"])
def test_a_published_quantized_model_splits(tmp_path, name):
    folder = QUANTIZED / name
    assert_gives_the_whole_models_logits(ThreadGroup(options_for(folder, tensor=2), folder, tmp_path), folder)


def test_a_cut_inside_a_quantization_group_keeps_every_weight_or_is_refused():
    matrix = quantize(torch.randn(4, 384, generator=torch.Generator().manual_seed(0)), "int4")
    matrix = replace(matrix, scales=matrix.scales[:, ::4], zeros=matrix.zeros[:, ::4], group=128)
    halves = [dequantize(columns_of("down", matrix, range(start, start + 192))) for start in (0, 192)]
    assert torch.cat(halves, dim=1).equal(dequantize(matrix))
    with pytest.raises(
        ModelError, match=r"is 8, .* 384 inputs of down.* of 128\. Smaller sizes that do: 1, 2, 3, 4, 6\."
    ):
        columns_of("down", matrix, range(48))


def test_shards_quantized_as_they_load_are_as_close_as_the_whole_is(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "smollm2")
    group = ThreadGroup(options_for(folder, tensor=2, quantization="int8"), folder, tmp_path)
    group.each("allocate", BLOCKS)
    exact, rounded = (load_model(options_for(folder, quantization=kind)).decoder for kind in ("none", "int8"))
    exact.allocate(BLOCKS)
    rounded.allocate(BLOCKS)
    batches = steps(read_config(folder).vocab_size)
    split_error, whole_error = (
        (logits_of(each, batches) - logits_of(exact, batches)).std() for each in (group, rounded)
    )
    assert whole_error / 4 < split_error < 1.2 * whole_error


@pytest.mark.parametrize("step", [0, 2], ids=["prefill", "decodes"])
def test_two_stages_work_on_separate_batches_at_once(tmp_path, step):
    folder = write_checkpoint(tmp_path / "model")
    group = ThreadGroup(options_for(folder, pipeline=2), folder, tmp_path)
    group.each("allocate", BLOCKS)
    both_inside = threading.Barrier(2, timeout=PATIENCE_S)
    met = []

    def meet_in_call(decoder, number):
        forward, calls = decoder.forward, []

        def meeting(batch, given):
            calls.append(batch)
            if len(calls) == number:
                both_inside.wait()
                met.append(set(batch.slots.tolist()))
            return forward(batch, given)

        decoder.forward = meeting

    last, first = group.ranks
    meet_in_call(first.decoder, 2)
    meet_in_call(last.decoder, 1)
    group.forward(steps(16)[step])
    assert len(met) == 2
    assert met[0].isdisjoint(met[1])


@pytest.mark.parametrize(("family", "kind"), [("llama", "tensor"), ("llama", "pipeline"), ("mixtral", "expert")])
def test_each_of_two_ranks_holds_about_half_the_weights(tmp_path, family, kind):
    inner = 4096 if family == "llama" else 2048
    shape = {"hidden_size": 512, "intermediate_size": inner, "vocab_size": 2048}
    folder = write_checkpoint(tmp_path, family, dtype=torch.bfloat16, **shape)
    options, config = options_for(folder, **{kind: 2}), read_config(folder)

    def resident_bytes():
        return_freed_memory()
        return psutil.Process().memory_info().rss

    kept = [load_rank(options, folder, config, RankLayout.of(rank, options), CPU) for rank in range(2)]  # compiles
    for rank in range(2):
        before = resident_bytes()
        kept.append(load_rank(options, folder, config, RankLayout.of(rank, options), CPU))
        assert 0.4 < (resident_bytes() - before) / (folder / "model.safetensors").stat().st_size < 0.62


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("smollm2", {"tensor_parallel": 3}, "tensor_parallel is 3, .* 6 query heads, 2 KV .* that do: 1, 2, 6\\."),
        ("llama", {"pipeline_parallel": 3}, "pipeline_parallel is 3, .* 2 layers. Sizes that do: 1, 2\\."),
        ("llama", {"expert_parallel": 2}, "expert_parallel is 2, .* experts: it has none. Sizes that do: 1\\."),
        ("mixtral", {"expert_parallel": 3}, "expert_parallel is 3, .* 4 experts. Sizes that do: 1, 2, 4\\."),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(tmp_path, family, sizes, message):
    with pytest.raises(ModelError, match=message):
        Engine(write_checkpoint(tmp_path, family), device="cpu", **sizes)


@pytest.mark.parametrize("size", [0, 65, 2.0, True, "2"])
def test_a_size_must_be_a_small_whole_number(size):
    with pytest.raises(ValueError, match="pipeline_parallel must be an integer from 1 to 64"):
        Engine("unused", pipeline_parallel=size)


def test_replicas_take_consecutive_runs_of_gpus_and_too_few_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(devices, "choose_device", torch.device)

    def driver(device, replica):
        return str(devices.main_device(EngineOptions("m", device, tensor_parallel=2, replica=replica, replicas=2)))

    assert [driver("auto", 0), driver("cuda", 1), driver("cuda:2", 1)] == ["cuda:0", "cuda:2", "cuda:4"]
    with pytest.raises(ModelError, match=r"takes 4 GPUs, and there are 3 from cuda:3 on.* at most 3"):
        driver("cuda:3", 0)
