"""Learns how a model attends by watching one short pass, since every family's config has its own words for it."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.generic.refusals import NOT_PLAIN
from kvgate.engine.model.reading.settings import count

_SURVEY = "kvgate_survey"
_TOKENS = 3
_INNER_SIZES = ("intermediate_size", "ffn_dim", "n_inner")


@dataclass(frozen=True, slots=True)
class _Layer:
    sizes: tuple[int, int, int]  # heads, KV heads and head_dim
    window: int | None


_seen: ContextVar[list[_Layer]] = ContextVar("seen")


def survey(model: Any) -> ModelConfig:
    """All but the norms and the rotations, which stay the model's own business. Raises ModelError."""
    layers: list[_Layer] = []
    _seen.set(layers)
    model.config._attn_implementation = _SURVEY
    tokens = torch.arange(_TOKENS, device=model.device)[None]
    logits = model(input_ids=tokens, use_cache=False, return_dict=True).logits
    if not layers:
        raise ModelError("it does not attend through transformers' attention interface")
    if len({layer.sizes for layer in layers}) > 1:
        raise ModelError("kvgate does not implement layers that differ in their heads or head_dim")

    text = model.config.get_text_config()
    names = ("hidden_size", "max_position_embeddings")
    settings = {name: getattr(text, name, None) for name in names}
    hidden_size, context_tokens = count(settings, "hidden_size"), count(settings, "max_position_embeddings")
    heads, kv_heads, head_dim = layers[0].sizes
    windows = tuple(layer.window if layer.window and layer.window < context_tokens else None for layer in layers)
    return ModelConfig(
        vocab_size=logits.shape[-1],
        hidden_size=hidden_size,
        intermediate_size=widest_mlp(text),
        layers=len(layers),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_tokens=context_tokens,
        norm_eps=0,
        rope_frequencies=(),
        windows=windows if any(windows) else (),
    )


def widest_mlp(text: Any) -> int:
    """A bound, for a step's memory."""
    stated = [size for name in _INNER_SIZES if type(size := getattr(text, name, None)) is int]
    return max([4 * int(text.hidden_size), *stated])


def _mask(*, local_size: int | None = None, device: Any = "cpu", **_: Any) -> Tensor:
    """Some models tell attention of a window only by its mask. One that reworks the mask loses the label."""
    mask = torch.zeros(1, 1, _TOKENS, _TOKENS, device=device)
    mask.__dict__["kvgate_window"] = local_size
    return mask


def _watch(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    for name, feature in NOT_PLAIN.items():
        if options.get(name) is not None:
            raise ModelError(f"kvgate does not implement {feature}")
    if options.get("is_causal") is False or getattr(module, "is_causal", True) is False:
        raise ModelError("kvgate does not implement attention that is not causal")
    if attention_mask is not None and not hasattr(attention_mask, "kvgate_window"):
        raise ModelError("kvgate does not implement attention with a bias or a mask of its own")
    if not query.shape[2:] == key.shape[2:] == value.shape[2:] or key.shape != value.shape:
        raise ModelError("kvgate does not implement attention whose queries, keys and values differ in size")
    sizes = query.shape[1], key.shape[1], key.shape[3]
    _seen.get().append(_Layer(sizes, getattr(attention_mask, "kvgate_window", None)))
    return torch.zeros_like(query, dtype=value.dtype).transpose(1, 2).contiguous(), None


AttentionInterface.register(_SURVEY, _watch)
AttentionMaskInterface.register(_SURVEY, _mask)
