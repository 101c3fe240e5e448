"""A checkpoint's config.json as a `ModelConfig`, or a refusal that names what is not implemented.

This reads the file as transformers does, versions 4 and 5, without the seconds that importing it takes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvgate.engine.checkpoint import ModelError, read_settings
from kvgate.engine.model.config import Mixture, ModelConfig
from kvgate.engine.model.reading.rope_settings import ROPE_TYPES, rope_frequencies, rope_gain, rope_settings
from kvgate.engine.model.reading.settings import Settings, count, number, quote

LAYER_TYPES = ("full_attention", "sliding_attention")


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
_MIXTRAL = {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN_MOE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", _COMMON | _LLAMA),  # SmolLM2 too
    "mistral": _Family("MistralForCausalLM", _COMMON | _MISTRAL),
    "qwen2": _Family("Qwen2ForCausalLM", _COMMON | _QWEN, qkv_bias=True),
    "qwen3": _Family("Qwen3ForCausalLM", _COMMON | _QWEN | {"head_dim": 128}, qk_norm=True),
    "mixtral": _Family("MixtralForCausalLM", _COMMON | _MISTRAL | _MIXTRAL),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", _COMMON | _QWEN | _QWEN_MOE, qk_norm=True),
}
_FEATURES_OFF = ("rope_interleaved", "use_mrope", "per_layer_config")


def needs_transformers(folder: Path) -> bool:
    """Whether the model is left to `generic/`. `read_config` refuses those that are."""
    stated = read_settings(folder / "config.json")
    return isinstance(stated.get("model_type"), str) and any(_foreign_parts(stated))


def read_config(folder: Path, *, sizes_only: bool = False) -> ModelConfig:
    """With `sizes_only` it leaves the rotary frequencies out, and so does not import torch."""
    path = folder / "config.json"
    stated = read_settings(path)
    try:
        return _parse(stated, sizes_only)
    except ModelError as error:
        raise ModelError(f"Cannot run the model that {path} describes: {error}.") from None


def _parse(stated: Settings, sizes_only: bool) -> ModelConfig:
    if not isinstance(stated.get("model_type"), str):
        raise ModelError(f"{quote(stated, 'model_type')} must name a family of models")
    if parts := list(_foreign_parts(stated)):
        raise ModelError(
            f"it has {'; '.join(parts)}, so it can run only through transformers, where kvgate does not implement "
            "adapters, quantization, parallelism or draft models"
        )
    family = _FAMILIES[stated["model_type"]]
    settings = {**family.defaults, **stated}
    rope = rope_settings(settings)
    if features := list(_unsupported(settings, rope, family)):
        raise ModelError(f"kvgate does not implement {'; '.join(features)}")

    hidden_size, heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    kv_heads = count(settings, "num_key_value_heads", if_null=heads)
    head_dim = count(settings, "head_dim", if_null=hidden_size // heads)
    if heads % kv_heads:
        raise ModelError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise ModelError(f"head_dim ({head_dim}) must be even")
    return ModelConfig(
        vocab_size=count(settings, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(settings, "intermediate_size"),
        layers=count(settings, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_tokens=count(settings, "max_position_embeddings"),
        norm_eps=number(settings, "rms_norm_eps"),
        rope_frequencies=() if sizes_only else rope_frequencies(rope, head_dim),
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
        tied_head=bool(settings.get("tie_word_embeddings")),
        rope_gain=rope_gain(rope),
        windows=_windows(settings),
        mixture=_mixture(settings),
    )


def _foreign_parts(stated: Settings) -> Iterator[str]:
    if stated["model_type"] not in _FAMILIES:
        yield quote(stated, "model_type")
    elif not any(stated.get(name) for name in _FEATURES_OFF):  # which transformers would ignore
        if stated.get("hidden_act", "silu") not in ("silu", "swish"):
            yield quote(stated, "hidden_act")
        yield from (quote(stated, name) for name in ("attention_bias", "mlp_bias") if stated.get(name))


def _unsupported(settings: Settings, rope: Settings, family: _Family) -> Iterator[str]:
    if settings.get("architectures") not in (None, [], [family.architecture]):
        yield f"{quote(settings, 'architectures')} (only {family.architecture})"
    if settings.get("is_causal") is False:
        yield quote(settings, "is_causal")
    yield from (quote(settings, name) for name in _FEATURES_OFF if settings.get(name))
    if rope["rope_type"] not in ROPE_TYPES:
        yield f"{quote(rope, 'rope_type')} (only {', '.join(ROPE_TYPES)})"
    if rope["partial_rotary_factor"] not in (None, 1):
        yield quote(rope, "partial_rotary_factor")
    if any(isinstance(value, dict) for value in rope.values()):
        yield "rope_parameters that differ by layer"


def _windows(settings: Settings) -> tuple[int | None, ...]:
    family, layers = settings["model_type"], count(settings, "num_hidden_layers")
    if family == "llama" or settings["sliding_window"] is None:
        return ()
    if family.startswith("qwen") and not settings.get("use_sliding_window"):
        return ()
    slides = [True] * layers
    if family in ("qwen2", "qwen3") and settings.get("layer_types") is None:
        if type(full_layers := settings["max_window_layers"]) is not int:
            raise ModelError(f"{quote(settings, 'max_window_layers')} must be an integer")
        slides = [layer >= full_layers for layer in range(layers)]
    elif family in ("qwen2", "qwen3", "mistral") and (kinds := settings.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in LAYER_TYPES for kind in kinds):
            raise ModelError(f"layer_types must list {' or '.join(LAYER_TYPES)} for each of the {layers} layers")
        slides = [kind == "sliding_attention" for kind in kinds]
    if not any(slides) or (window := count(settings, "sliding_window")) >= count(settings, "max_position_embeddings"):
        return ()
    return tuple(window if sliding else None for sliding in slides)


def _mixture(settings: Settings) -> Mixture | None:
    if settings["model_type"] not in ("mixtral", "qwen3_moe"):
        return None
    experts = count(settings, "num_experts" if "num_experts" in settings else "num_local_experts")
    if (chosen := count(settings, "num_experts_per_tok")) > experts:
        raise ModelError(f"num_experts_per_tok ({chosen}) must be at most the number of experts ({experts})")
    if settings["model_type"] == "mixtral":
        return Mixture(experts, chosen, count(settings, "intermediate_size"), normalized=True)
    listed, stride = settings.get("mlp_only_layers") or [], count(settings, "decoder_sparse_step", if_null=1)
    if not isinstance(listed, list):
        raise ModelError(f"{quote(settings, 'mlp_only_layers')} must be a list")
    dense = [layer for layer in range(count(settings, "num_hidden_layers")) if layer in listed or (layer + 1) % stride]
    inner_size, normalized = count(settings, "moe_intermediate_size"), bool(settings.get("norm_topk_prob"))
    return Mixture(experts, chosen, inner_size, normalized, frozenset(dense))
