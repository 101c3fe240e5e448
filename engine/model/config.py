"""The shape of a Llama-family decoder."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    inner_size: int  # of one expert's MLP
    normalized: bool  # the shares of the chosen add up to 1
    dense_layers: frozenset[int] = frozenset()  # these have the plain MLP


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_tokens: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # head_dim / 2 angles per position, any scaling applied
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    tied_head: bool = False
    rope_gain: float = 1.0  # on the cosines and sines, as YaRN has
    windows: tuple[int | None, ...] = ()  # for each layer, if any slides: the most positions that a token sees
    mixture: Mixture | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers
