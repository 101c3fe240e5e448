"""What a config gives away, before any weights are read, of a model that cannot run on the paged pool."""

from collections.abc import Iterator

from kvgate.engine.model.families import LAYER_TYPES
from kvgate.engine.model.reading.rope_settings import ROPE_TYPES
from kvgate.engine.model.reading.settings import Settings, quote

# By the name of a setting, or of an argument to the attention interface.
NOT_PLAIN = {
    "attn_logit_softcapping": "soft-capping of attention scores",
    "softcap": "soft-capping of attention scores",
    "s_aux": "attention sinks",
    "alibi": "ALiBi",
    "position_bias": "a position bias in attention",
    "kv_lora_rank": "multi-head latent attention (MLA)",
    "attention_chunk_size": "chunked attention",
    "use_bidirectional_attention": "attention that is not causal",
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "is_encoder_decoder": "cross-attention to an encoder",
    "state_size": "state-space layers",
    "mamba_d_state": "state-space layers",
    "quantization_config": "quantized weights for a model that runs through transformers",
}
_BY_FAMILY = {"bloom": "ALiBi", "mpt": "ALiBi", "gpt_oss": "attention sinks"}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def unsupported(settings: Settings) -> Iterator[str]:
    yield from (f"{feature} ({name})" for name, feature in NOT_PLAIN.items() if settings.get(name))
    if feature := _BY_FAMILY.get(settings.get("model_type", "")):
        yield feature
    if settings.get("is_causal") is False:
        yield quote(settings, "is_causal")
    if not all(str(name).endswith(_GENERATORS) for name in settings.get("architectures") or []):
        yield f"{quote(settings, 'architectures')} (only causal language models)"
    if kinds := sorted(set(settings.get("layer_types") or []) - {*LAYER_TYPES}):
        yield f"layers of type {', '.join(kinds)} (only {', '.join(LAYER_TYPES)})"
    stated = settings.get("rope_parameters") or {}
    for rope in [stated, *(by_layer for by_layer in stated.values() if isinstance(by_layer, dict))]:
        if rope.get("rope_type", "default") not in ROPE_TYPES:
            yield f"{quote(rope, 'rope_type')} (only {', '.join(ROPE_TYPES)})"
