"""From options to a runner: find the files, load the weights, and size the pool from the memory that is left."""

from dataclasses import dataclass

import torch

from kvgate.engine.checkpoint import ModelError, find_checkpoint
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.devices import STEP_LIMITS, choose_device, load_decoder
from kvgate.engine.model.families import read_config
from kvgate.engine.model.memory import free_bytes, pool_blocks, require_room_for_weights, step_bytes
from kvgate.engine.model.quantize import QuantizedWeights, weight_bytes
from kvgate.engine.model.stored_weights import StoredWeights
from kvgate.engine.model.weights import Weights
from kvgate.engine.options import EngineOptions
from kvgate.engine.runner import DecoderRunner
from kvgate.engine.scheduling.plan import Runner

OLDEST_FP8_GPU = (8, 9)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    config: ModelConfig
    decoder: Decoder  # with no pool yet
    device: torch.device
    weights_id: str  # differs whenever the KV of the same tokens would


def load_runner(options: EngineOptions) -> Runner:
    """Raises ValueError for a bad device name, and ModelError if the model cannot run here."""
    model = load_model(options)
    config, decoder, device = model.config, model.decoder, model.device
    limits = STEP_LIMITS[device.type]
    spare_bytes = free_bytes(device) - step_bytes(config, device, limits.tokens, limits.sequences)
    total_blocks = pool_blocks(options.kv_tokens, spare_bytes, decoder.kv_bytes_per_token, device)
    return DecoderRunner(config, decoder, total_blocks, limits, weights_id=model.weights_id, device=str(device))


def load_model(options: EngineOptions) -> LoadedModel:
    device = choose_device(options.device)
    if options.quantization == "fp8":
        _require_fp8(device, "`quantization: fp8`", "Use int8, which takes the same memory.")
    if options.kv_dtype == "float32" and device.type != "cpu":
        raise ModelError(f"A float32 KV cache is for a CPU, and {device} computes in 16 bits. Set its dtype to auto.")
    folder = find_checkpoint(options.model, weights=True)
    config = read_config(folder)
    stored = StoredWeights(folder, config)
    weights: Weights = stored
    if stored.scheme:
        if options.quantization not in ("none", stored.scheme.kind):
            raise ModelError(
                f"Model {options.model!r} is already quantized to {stored.scheme.kind}, so it cannot be quantized to "
                f"{options.quantization}. Leave `quantization` out, or use the unquantized checkpoint."
            )
        if stored.scheme.kind == "fp8":
            _require_fp8(device, f"The fp8 model {options.model!r}", "Use the unquantized one, with int8 quantization.")
        needed_bytes = stored.file_bytes
    else:
        if options.quantization != "none":
            weights = QuantizedWeights(stored, options.quantization)
        needed_bytes = weight_bytes(config, options.quantization, stored.float_bytes if device.type == "cpu" else 2)
    require_room_for_weights(needed_bytes, device)
    decoder = load_decoder(config, weights, device, options.kv_dtype)
    return LoadedModel(config, decoder, device, f"{stored.id}/{options.quantization}/{options.kv_dtype}")


def _require_fp8(device: torch.device, subject: str, remedy: str) -> None:
    if device.type == "cpu" or torch.cuda.get_device_capability(device) < OLDEST_FP8_GPU:
        name = "a CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
        raise ModelError(f"{subject} needs a GPU of sm_89 (Ada, Hopper) or later, and the device is {name}. {remedy}")
