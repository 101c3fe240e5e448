"""The tensors that a config calls for, by their names in a checkpoint."""

from kvgate.engine.model.config import ModelConfig


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """[out, in] of each linear layer. A tied head is not one, nor are routers and experts."""
    hidden, inner, widths = config.hidden_size, config.intermediate_size, _qkv_widths(config)
    layer = {
        **{f"self_attn.{part}_proj": (width, hidden) for part, width in widths.items()},
        "self_attn.o_proj": (hidden, widths["q"]),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {
        f"model.layers.{index}.{name}": shape
        for index in range(config.layers)
        for name, shape in layer.items()
        if not (name.startswith("mlp.") and config.has_experts(index))
    }
    return shapes if config.tied_head else shapes | {"lm_head": (config.vocab_size, hidden)}


def other_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The embedding, norms and biases."""
    hidden = config.hidden_size
    layer = {
        "input_layernorm.weight": (hidden,),
        **{f"self_attn.{part}_proj.bias": (width,) for part, width in _qkv_widths(config).items() if config.qkv_bias},
        **{f"self_attn.{part}_norm.weight": (config.head_dim,) for part in "qk" if config.qk_norm},
        "post_attention_layernorm.weight": (hidden,),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()}
    return {**shapes, "model.embed_tokens.weight": (config.vocab_size, hidden), "model.norm.weight": (hidden,)}


def expert_parameters(config: ModelConfig) -> int:
    """Of all the experts and their routers."""
    if config.mixture is None:
        return 0
    in_layer = config.mixture.experts * (3 * config.mixture.inner_size + 1) * config.hidden_size
    return in_layer * sum(map(config.has_experts, range(config.layers)))


def _qkv_widths(config: ModelConfig) -> dict[str, int]:
    return {"q": config.heads * config.head_dim} | dict.fromkeys("kv", config.kv_heads * config.head_dim)
