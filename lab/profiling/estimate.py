"""Step costs and capacity, estimated from a model's shape and a GPU's data sheet."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvgate.costs.profile import Origin, Profile, ProfileCapacity, ProfileError
from kvgate.costs.step import StepCosts
from kvgate.engine.checkpoint import ModelError, find_checkpoint, read_settings
from kvgate.engine.model.weights.budget import mean_int4_bits


class _DataSheet(NamedTuple):
    memory_gib: float
    memory_gb_per_s: float
    teraflops: float  # dense, 16-bit
    link_gb_per_s: float  # to another GPU, one way


GPUS = {
    "a10": _DataSheet(22.5, 600, 125, 32),
    "a100-40gb": _DataSheet(40, 1555, 312, 300),
    "a100-80gb": _DataSheet(80, 2039, 312, 300),
    "h100": _DataSheet(80, 3350, 989, 450),
    "h100-pcie": _DataSheet(80, 2000, 756, 64),
    "h200": _DataSheet(140, 4800, 989, 450),
    "l4": _DataSheet(22.5, 300, 121, 32),
    "l40s": _DataSheet(45, 864, 362, 32),
}

# The shares of the data sheet's figures that a good engine reaches, and what it spends besides.
_MEMORY_SHARE, _MATMUL_SHARE, _ATTENTION_SHARE, _LINK_SHARE = 0.8, 0.6, 0.4, 0.25
_LAYER_S, _ALL_REDUCE_S = 50e-6, 20e-6
_STEP_SPREAD = 0.1
_WORKING_BYTES, _POOL_SHARE = 4 * 2**30, 0.9
_STEP_TOKENS, _STEP_SEQUENCES = 8192, 256
_VALUE_BYTES = 2
_WEIGHT_BYTES = {"none": _VALUE_BYTES, "int8": 1, "fp8": 1}
_KV_SCALE_BYTES = 4  # for each key and value of a head, in an int8 cache

# A config does not say whether its MLP is gated. Outside these families, SiLU is taken to mean that it is.
_GEMMAS = ("gemma", "gemma2", "gemma3_text")
_GATED = (*_GEMMAS, "llama", "mistral", "phi3", "qwen2", "qwen3")
_MLP_MATRICES = dict.fromkeys(_GATED, 3) | dict.fromkeys(("gpt_neox", "nemotron", "persimmon", "phi", "starcoder2"), 2)
_TIED_UNLESS_STATED = (*_GEMMAS, "cohere", "cohere2", "smollm3", "starcoder2")
_OTHER_LAYERS = ("kv_lora_rank", "state_size", "mamba_d_state", "hybrid_override_pattern", "cross_attention_layers")


@dataclass(frozen=True, slots=True)
class ModelShape:
    """The dimensions of a model, from its config."""

    name: str
    layers: int
    hidden_size: int
    attention_width: int
    kv_width: int
    layer_parameters: int
    head_parameters: int
    tied_head: bool
    context_tokens: int
    kv_heads: int
    quantization: str = "none"
    kv_dtype: str = "auto"

    @property
    def step_weight_bytes(self) -> float:
        """A quantized head has 8 bits, whatever the layers have."""
        int4_bytes = mean_int4_bits(self.hidden_size, self.layer_parameters, self.head_parameters) / 8
        layer_bytes = int4_bytes if self.quantization == "int4" else _WEIGHT_BYTES[self.quantization]
        return self.layer_parameters * layer_bytes + self.head_parameters * max(1, layer_bytes)

    @property
    def kv_bytes_per_token(self) -> int:
        quantized_bytes = self.kv_width + self.kv_heads * _KV_SCALE_BYTES
        return 2 * self.layers * (quantized_bytes if self.kv_dtype == "int8" else self.kv_width * _VALUE_BYTES)


@dataclass(frozen=True, slots=True)
class GpuNode:
    """GPUs that share one model by tensor parallelism."""

    gpu: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "GpuNode":
        found = re.fullmatch(r"(?:([1248])x)?(.*)", text.lower(), re.DOTALL)
        if not found or found[2] not in GPUS:
            raise ProfileError(f"no GPU is named {text!r}; choose from {', '.join(GPUS)}, after 2x, 4x or 8x for more")
        return cls(found[2], int(found[1] or 1))

    def __str__(self) -> str:
        return self.gpu if self.count == 1 else f"{self.count}x{self.gpu}"


def read_shape(model: str) -> ModelShape:
    """The shape of a dense decoder with plain attention. `model` is a config file, a folder or a hub id."""
    path = Path(model)
    try:
        file = path if path.is_file() else (path if path.is_dir() else _download(model)) / "config.json"
        config = read_settings(file)
    except (ModelError, OSError, RecursionError) as error:
        raise ProfileError(str(error)) from None
    if experts := [key for key in config if "expert" in key and config[key]]:
        raise ProfileError(f"{file} has {experts[0]}, and a mixture of experts cannot be estimated; measure it")
    kinds = config["layer_types"] if isinstance(config.get("layer_types"), list) else []
    others = [f"layers of type {kind}" for kind in kinds if kind not in ("full_attention", "sliding_attention")]
    if others := others + [key for key in _OTHER_LAYERS if config.get(key)]:
        raise ProfileError(f"{file} has {others[0]}, and only plain attention can be estimated; measure it")
    family = str(config.get("model_type"))
    if family not in _MLP_MATRICES and (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ProfileError(f"{file} has hidden_act {activation}, so the size of its MLP is not known; measure it")

    def count(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or not 0 < value <= 10**8:
            raise ProfileError(f"{file} needs {key}, as a positive whole number")
        return value

    hidden, heads, layers = count("hidden_size"), count("num_attention_heads"), count("num_hidden_layers")
    head_dim = count("head_dim", hidden // heads)
    width, kv_width = heads * head_dim, count("num_key_value_heads", heads) * head_dim
    mlp_width = _MLP_MATRICES.get(family, 3) * count("intermediate_size")
    return ModelShape(
        name=path.stem if path.is_file() and path.stem != "config" else model,
        layers=layers,
        hidden_size=hidden,
        attention_width=width,
        kv_width=kv_width,
        layer_parameters=layers * hidden * (2 * width + 2 * kv_width + mlp_width),
        head_parameters=hidden * count("vocab_size"),
        tied_head=bool(config.get("tie_word_embeddings", family in _TIED_UNLESS_STATED)),
        context_tokens=count("max_position_embeddings"),
        kv_heads=kv_width // head_dim,
    )


def _download(model: str) -> Path:
    try:
        return find_checkpoint(model, weights=False)
    except ImportError:
        raise ModelError(f"{model!r} is not a file or a folder, and a hub id needs the `serve` extra") from None


def estimate_profile(shape: ModelShape, node: GpuNode) -> Profile:
    """A step reads the weights once, and every token in it multiplies by them, in 16 bits."""
    sheet, sizes = GPUS[node.gpu], _estimate_capacity(shape, node)
    bytes_per_s = node.count * sheet.memory_gb_per_s * 1e9 * _MEMORY_SHARE
    flops = node.count * sheet.teraflops * 1e12
    all_reduces = 2 * shape.layers if node.count > 1 else 0
    ring_bytes = 2 * (1 - 1 / node.count) * shape.hidden_size * _VALUE_BYTES
    token_s = 2 * shape.layer_parameters / (flops * _MATMUL_SHARE)
    token_s += all_reduces * ring_bytes / (sheet.link_gb_per_s * 1e9 * _LINK_SHARE)
    read_s = shape.step_weight_bytes / bytes_per_s
    costs = StepCosts(
        step_s=read_s + shape.layers * _LAYER_S + all_reduces * _ALL_REDUCE_S,
        prefill_token_s=token_s,
        prefill_pair_s=4 * shape.layers * shape.attention_width / (flops * _ATTENTION_SHARE),
        decode_s=token_s + 2 * shape.head_parameters / (flops * _MATMUL_SHARE),
        decode_context_s=sizes.kv_bytes_per_token / bytes_per_s,
        error=_STEP_SPREAD,
    )
    return Profile(shape.name, str(node), Origin.ESTIMATE, costs, sizes)


def stand_in_profile() -> Profile:
    """A profile for commands that were given none. It is roomy, so that the contract's own limits decide."""
    shape = ModelShape("Llama-3.1-8B", 32, 4096, 4096, 1024, 6_979_321_856, 525_336_576, False, 131_072, kv_heads=8)
    return estimate_profile(shape, GpuNode("h100", 1))


def _estimate_capacity(shape: ModelShape, node: GpuNode) -> ProfileCapacity:
    """The pool takes what the weights and a full step leave."""
    weight_bytes = shape.step_weight_bytes + (0 if shape.tied_head else shape.head_parameters * _VALUE_BYTES)
    usable_bytes = node.count * (GPUS[node.gpu].memory_gib * 2**30 - _WORKING_BYTES)
    kv_tokens = int((usable_bytes - weight_bytes) * _POOL_SHARE / shape.kv_bytes_per_token)
    if kv_tokens <= 0:
        raise ProfileError(
            f"the weights of {shape.name} take {weight_bytes / 2**30:,.0f} GiB, and {node} has "
            f"{usable_bytes / 2**30:,.0f} GiB for them and the KV pool; name a larger GPU, or more of them"
        )
    return ProfileCapacity(kv_tokens, shape.context_tokens, _STEP_TOKENS, _STEP_SEQUENCES, shape.kv_bytes_per_token)
