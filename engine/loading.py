"""The model loader: it loads the weights, sizes the KV pool from the memory that is left, and makes a runner."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from kvgate.engine.checkpoint import ModelError, find_checkpoint, find_config
from kvgate.engine.colocation import colocated_budget
from kvgate.engine.execution.adapter_slots import AdapterRescaler, AdapterSlots
from kvgate.engine.execution.devices import (
    STEP_LIMITS,
    cpu_arithmetic,
    load_decoder,
    main_device,
    require_float32,
    require_kernels_for,
)
from kvgate.engine.execution.memory import (
    PoolBudget,
    free_bytes,
    pool_blocks,
    prefault_pool,
    require_room_for_weights,
    return_freed_memory,
    step_bytes,
)
from kvgate.engine.execution.streams import SideStream
from kvgate.engine.execution.weights import open_weights
from kvgate.engine.host import take_share
from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.families import needs_transformers, read_config
from kvgate.engine.model.weights.base import Weights
from kvgate.engine.model.weights.calibrate import METHOD_VERSION
from kvgate.engine.model.weights.calibrated import CalibratedWeights
from kvgate.engine.model.weights.quantize import QuantizedWeights, weight_bytes
from kvgate.engine.model.weights.quantized_checkpoints import read_scheme
from kvgate.engine.model.weights.smoothing import smoothed_adapter
from kvgate.engine.model.weights.stored import StoredWeights, stamps, weight_files
from kvgate.engine.options import NOT_COLOCATED, ColocatedEngines, EngineOptions
from kvgate.engine.parallel.group import GroupDecoder
from kvgate.engine.parallel.layout import check_sizes
from kvgate.engine.runner import DecoderRunner, OverlappingRunner
from kvgate.engine.sampling.grammars import GrammarCompiler
from kvgate.engine.scheduling.plan import Runner
from kvgate.engine.speculation.speculator import SpeculativeRunner
from kvgate.engine.text.tokenizer import Tokenizer, load_tokenizer
from kvgate.engine.tiers.factory import ModelFiles, open_tiers

if TYPE_CHECKING:
    from llguidance import LLTokenizer

OLDEST_FP8_GPU = (8, 9)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A decoder with its weights on the device, and what a runner needs to know about it."""

    config: ModelConfig
    decoder: Decoder  # with no pool yet
    device: torch.device
    weights_id: str  # differs whenever the KV of the same tokens would
    folder: Path
    arithmetic: Arithmetic
    rescale_adapter: AdapterRescaler = list


def load_runner(options: EngineOptions, colocated: ColocatedEngines = NOT_COLOCATED) -> Runner:
    """Raises ValueError for a bad device name, and ModelError if the model cannot run here."""
    device = main_device(options)
    if shares_memory := options.replicas > 1 and device.type == "cpu":
        take_share(options.replica, options.replicas)
    drafts = [] if options.draft_model is None else [_load_draft(options, options.draft_model, device)]
    is_shared = options.tiers and options.tiers.shared_url
    files = ModelFiles(find_checkpoint(options.model, weights=True)) if is_shared else None
    main = load_model(options, device)
    models = [main, *drafts]
    grammars = GrammarCompiler(partial(_prepare_for_grammars, main, options.random_weights))
    overlaps = device.type == "cuda" and options.ranks == 1  # ranks keep in step by making every call in one order
    side_stream = SideStream(device) if overlaps else None
    slots, max_rank = options.max_resident_adapters, options.max_adapter_rank
    adapters = AdapterSlots(main.config, main.decoder, slots, max_rank, main.rescale_adapter, side_stream)
    if options.expects_adapters:
        adapters.take_memory()
    limits = STEP_LIMITS[device.type]
    working_bytes = sum(step_bytes(model.config, device, limits.tokens, limits.sequences) for model in models)
    kv_bytes_per_token = sum(model.decoder.kv_bytes_per_token for model in models)
    if isinstance(main.decoder, GroupDecoder):
        budgets = main.decoder.pool_budgets(working_bytes, kv_bytes_per_token - main.decoder.kv_bytes_per_token)
    else:
        budgets = [PoolBudget(free_bytes(device) - working_bytes, kv_bytes_per_token, device)]
    if options.kv_tokens is None:
        budgets = [colocated_budget(budget, colocated) for budget in budgets]
    budget = min(budgets, key=lambda each: each.spare_bytes / each.kv_bytes_per_token)
    if shares_memory and options.kv_tokens is None:  # the other replicas' pools take no memory until they are used
        budget = budget._replace(spare_bytes=budget.spare_bytes // options.replicas)
    total_blocks = pool_blocks(options.kv_tokens, *budget)
    runner_type = DecoderRunner if device.type == "cpu" else OverlappingRunner  # a CPU has no core to spare for it
    new_runner = partial(runner_type, total_blocks=total_blocks, limits=limits, device=str(device))
    target = new_runner(main.config, main.decoder, weights_id=main.weights_id, adapters=adapters, grammars=grammars)
    if isinstance(target, OverlappingRunner) and isinstance(main.decoder, GroupDecoder):
        target.confirm = main.decoder.require_all_ranks
    draft = [new_runner(model.config, model.decoder, weights_id=model.weights_id) for model in drafts]
    dtype = "bfloat16" if main.arithmetic.bfloat16 or device.type != "cpu" else "float32"
    target.capacity = replace(target.capacity, kv_bytes_per_token=kv_bytes_per_token, dtype=dtype)
    if options.tiers:
        target.tiers, target.capacity = open_tiers(
            options.tiers, main.decoder, target.capacity, files, overlaps=overlaps
        )
    if device.type == "cpu" and options.kv_tokens is not None:
        for model in models:
            prefault_pool(model.decoder, total_blocks)
    ngram = _speculates_by_default(main) if options.ngram_speculation is None else options.ngram_speculation
    return SpeculativeRunner(target, ngram, *draft) if ngram or draft else target


def _speculates_by_default(model: LoadedModel) -> bool:
    """Only the CPU kernels give a row the same logits beside draft tokens. A GPU would also overlap fewer steps."""
    if model.device.type != "cpu":
        return False
    from kvgate.engine.kernels.cpu.decoder import CpuDecoder

    return isinstance(model.decoder, CpuDecoder)


def load_model(options: EngineOptions, device: torch.device | None = None) -> LoadedModel:
    device = device or main_device(options)
    if options.quantization == "fp8":
        _require_fp8(device, "`quantization: fp8`", "Use int8, which takes the same memory.")
    if options.kv_dtype == "float32" and device.type != "cpu":
        raise ModelError(f"A float32 KV cache is for a CPU, and {device} computes in 16 bits. Set its dtype to auto.")
    if options.dtype == "float32" and device.type != "cpu":
        raise ModelError(f"`dtype: float32` is for a CPU, and {device} computes in bfloat16. Leave `dtype` out.")
    folder = find_config(options.model) if options.random_weights else find_checkpoint(options.model, weights=True)
    if needs_transformers(folder):
        return _load_through_transformers(options, folder, device)
    config = read_config(folder)
    require_kernels_for(config)
    check_sizes(config, options)
    stored = None if options.random_weights else StoredWeights(folder, config)
    weights_id = f"{stored.id if stored else _random_id(folder)}/{options.quantization}/{options.kv_dtype}"
    if scheme := read_scheme(folder):
        if options.quantization not in ("none", scheme.kind):
            raise ModelError(
                f"Model {options.model!r} is already quantized to {scheme.kind}, so it cannot be quantized to "
                f"{options.quantization}. Leave `quantization` out, or use the unquantized checkpoint."
            )
        if scheme.kind == "fp8":
            _require_fp8(device, f"The fp8 model {options.model!r}", "Use the unquantized one, with int8 quantization.")
        options = replace(options, quantization=scheme.kind)
    arithmetic = cpu_arithmetic(options, device)
    weights_id += "/bfloat16-inputs" if arithmetic.bfloat16 else ""
    weights_id += "/int8-inputs" if arithmetic.byte_inputs and options.quantization != "none" else ""
    if stored and scheme:
        needed_bytes = stored.file_bytes
    else:
        if options.quantization != "none" and config.mixture:
            raise ModelError("kvgate does not implement quantization for a mixture of experts. Leave it out.")
        float_bytes = stored.float_bytes if stored and device.type == "cpu" and not arithmetic.bfloat16 else 2
        needed_bytes = weight_bytes(config, options.quantization, float_bytes)
    require_room_for_weights(needed_bytes if device.type == "cpu" else needed_bytes // options.ranks, device)
    weights: Weights = open_weights(options, folder, config, device)
    rescale_adapter: AdapterRescaler = list
    if isinstance(weights, CalibratedWeights):
        rescale_adapter = partial(smoothed_adapter, weights.factors())
        weights_id += f"/{weights.digest}"  # the codes depend on the last bits of this device's arithmetic
    elif options.random_weights and options.quantization != "none":
        weights = QuantizedWeights(weights, options.quantization, config, rotated=arithmetic.byte_inputs)
        weights_id += f"/rounded-{METHOD_VERSION}"
    decoder: Decoder
    if options.ranks > 1:
        weights_id += f"/{options.tensor_parallel}x{options.pipeline_parallel}x{options.expert_parallel}"
        decoder = GroupDecoder(options, folder, config, device)
    else:
        decoder = load_decoder(config, weights, device, options)
        return_freed_memory()
    return LoadedModel(config, decoder, device, weights_id, folder, arithmetic, rescale_adapter)


def _prepare_for_grammars(model: LoadedModel, random_weights: bool) -> "LLTokenizer":
    """Runs off the engine's loop, when the first grammar comes."""
    if model.device.type == "cpu":
        from kvgate.engine.kernels.cpu.masks import compile_masks

        compile_masks()
    return Tokenizer(model.folder, generated=random_weights).for_grammars(model.config.vocab_size)


def _load_draft(options: EngineOptions, name: str, device: torch.device) -> LoadedModel:
    """A draft model is never sharded: all of it goes on rank 0's device."""
    larger = read_config(find_config(name)).vocab_size > read_config(find_config(options.model)).vocab_size
    if larger or not (
        options.random_weights or load_tokenizer(name).fingerprint == load_tokenizer(options.model).fingerprint
    ):
        raise ModelError(
            f"The draft model {name!r} has {'a larger' if larger else 'another'} vocabulary than {options.model!r}, so "
            "it cannot draft that model's tokens. Use a smaller model of the same family, or leave `draft_model` out."
        )
    return load_model(replace(options, model=name, tensor_parallel=1, pipeline_parallel=1, expert_parallel=1), device)


def _load_through_transformers(options: EngineOptions, folder: Path, device: torch.device) -> LoadedModel:
    subject = f"Model {options.model!r} can run only through transformers"
    if options.quantization != "none" or options.ranks > 1:
        raise ModelError(f"{subject}, where kvgate does not implement quantization or parallelism. Leave them out.")
    require_float32(options, device, f"{subject}, which")
    if find_spec("transformers") is None:
        raise ModelError(f"{subject}. Install it with: pip install 'kvgate[transformers]'")
    from kvgate.engine.transformers.loading import VERSION, load_through_transformers

    config, decoder = load_through_transformers(folder, device, options.kv_dtype, random_weights=options.random_weights)
    return_freed_memory()
    if options.random_weights:
        files = _random_id(folder)
    else:
        files = hashlib.sha256(repr(stamps([folder / "config.json", *weight_files(folder)])).encode()).hexdigest()
    weights_id = f"{files}/transformers-{VERSION}/{options.kv_dtype}"
    return LoadedModel(config, decoder, device, weights_id, folder, Arithmetic())


def _random_id(folder: Path) -> str:
    return "random-" + hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()


def _require_fp8(device: torch.device, subject: str, remedy: str) -> None:
    if device.type == "cpu" or torch.cuda.get_device_capability(device) < OLDEST_FP8_GPU:
        name = "a CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
        raise ModelError(f"{subject} needs a GPU of sm_89 (Ada, Hopper) or later, and the device is {name}. {remedy}")
