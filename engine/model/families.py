"""A checkpoint's config.json as a `ModelConfig`, or a refusal that names what is not implemented.

This reads the file as transformers does, versions 4 and 5, without the seconds that importing it takes.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate.engine.checkpoint import ModelError, read_settings
from kvgate.engine.model.config import ModelConfig

Settings = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class _Family:
    architecture: str
    defaults: Settings
    qkv_bias: bool = False
    qk_norm: bool = False


_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
_LLAMA = {"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048}
_MISTRAL = {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_QWEN = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", _COMMON | _LLAMA),  # SmolLM2 too
    "mistral": _Family("MistralForCausalLM", _COMMON | _MISTRAL),
    "qwen2": _Family("Qwen2ForCausalLM", _COMMON | _QWEN, qkv_bias=True),
    "qwen3": _Family("Qwen3ForCausalLM", _COMMON | _QWEN | {"head_dim": 128}, qk_norm=True),
}
_ROPE_TYPES = ("default", "linear", "llama3")
_FEATURES_OFF = ("attention_bias", "mlp_bias", "rope_interleaved", "use_mrope", "per_layer_config")


def read_config(folder: Path, *, sizes_only: bool = False) -> ModelConfig:
    """With `sizes_only` it leaves the rotary frequencies out, and so does not import torch."""
    path = folder / "config.json"
    stated = read_settings(path)
    try:
        return _parse(stated, sizes_only)
    except ModelError as error:
        raise ModelError(f"Cannot run the model that {path} describes: {error}.") from None


def _parse(stated: Settings, sizes_only: bool) -> ModelConfig:
    family = _FAMILIES.get(str(stated.get("model_type")))
    if family is None:
        raise ModelError(f"kvgate does not implement {_quote(stated, 'model_type')}, only {', '.join(_FAMILIES)}")
    settings = {**family.defaults, **stated}
    rope = _rope_settings(settings)
    if features := list(_unsupported(settings, rope, family)):
        raise ModelError(f"kvgate does not implement {'; '.join(features)}")

    hidden_size, heads = _count(settings, "hidden_size"), _count(settings, "num_attention_heads")
    kv_heads = _count(settings, "num_key_value_heads", if_null=heads)
    head_dim = _count(settings, "head_dim", if_null=hidden_size // heads)
    if heads % kv_heads:
        raise ModelError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise ModelError(f"head_dim ({head_dim}) must be even")
    return ModelConfig(
        vocab_size=_count(settings, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(settings, "intermediate_size"),
        layers=_count(settings, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_tokens=_count(settings, "max_position_embeddings"),
        norm_eps=_number(settings, "rms_norm_eps"),
        rope_frequencies=() if sizes_only else _rope_frequencies(rope, head_dim),
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
        tied_head=bool(settings.get("tie_word_embeddings")),
    )


def _unsupported(settings: Settings, rope: Settings, family: _Family) -> Iterator[str]:
    if settings.get("architectures") not in (None, [], [family.architecture]):
        yield f"{_quote(settings, 'architectures')} (only {family.architecture})"
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        yield f"{_quote(settings, 'hidden_act')} (only silu)"
    if settings.get("is_causal") is False:
        yield _quote(settings, "is_causal")
    yield from (_quote(settings, name) for name in _FEATURES_OFF if settings.get(name))
    if rope["rope_type"] not in _ROPE_TYPES:
        yield f"{_quote(rope, 'rope_type')} (only {', '.join(_ROPE_TYPES)})"
    if rope["partial_rotary_factor"] not in (None, 1):
        yield _quote(rope, "partial_rotary_factor")
    if any(isinstance(value, dict) for value in rope.values()):
        yield "rope_parameters that differ by layer"
    if _has_sliding_layers(settings):
        window, context = _count(settings, "sliding_window"), _count(settings, "max_position_embeddings")
        if window < context:
            yield f"sliding_window {window} in a context of {context} (set max_position_embeddings to {window})"


def _has_sliding_layers(settings: Settings) -> bool:
    if settings["model_type"] == "llama" or settings["sliding_window"] is None:
        return False
    if settings["model_type"] == "mistral":
        return True
    if not settings.get("use_sliding_window"):
        return False
    if isinstance(kinds := settings.get("layer_types"), list):
        return "sliding_attention" in kinds
    full_layers = settings["max_window_layers"]
    return not isinstance(full_layers, int) or full_layers < _count(settings, "num_hidden_layers")


def _rope_settings(settings: Settings) -> Settings:
    """Version 5 keeps these in `rope_parameters`; version 4 in `rope_scaling` and at the top level."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    stated = settings.get(name) or {}
    if not isinstance(stated, dict):
        raise ModelError(f"{_quote(settings, name)} must be an object")
    return {
        "rope_type": stated.get("type", "default"),
        "rope_theta": settings["rope_theta"],
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        "original_max_position_embeddings": settings["max_position_embeddings"],
        **stated,
    }


def _rope_frequencies(rope: Settings, head_dim: int) -> tuple[float, ...]:
    from kvgate.engine.model.rope import llama3_frequencies, plain_frequencies

    frequencies = plain_frequencies(head_dim, _number(rope, "rope_theta"))
    if rope["rope_type"] == "linear":
        frequencies /= _number(rope, "factor")
    elif rope["rope_type"] == "llama3":
        names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        frequencies = llama3_frequencies(frequencies, *(_number(rope, name) for name in names))
    return tuple(frequencies.tolist())


def _count(settings: Settings, name: str, if_null: int | None = None) -> int:
    value = if_null if settings.get(name) is None else settings[name]
    if type(value) is not int or value <= 0:
        raise ModelError(f"{_quote(settings, name)} must be a positive integer")
    return value


def _number(settings: Settings, name: str) -> float:
    value = settings.get(name)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"{_quote(settings, name)} must be a positive number")
    return float(value)


def _quote(settings: Settings, name: str) -> str:
    return f"{name} {json.dumps(settings.get(name))}"
