"""Tiny random checkpoints, saved by transformers, with the byte-level tokenizer beside them."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.tokenizer import IM_END, VOCAB_SIZE, write_tokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": IM_END,
}
FAMILIES = {
    "llama": {"model_type": "llama", "num_key_value_heads": 4},
    "mistral": {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "smollm2": {
        "model_type": "llama",
        "hidden_size": 96,
        "num_attention_heads": 6,
        "rope_theta": 1e5,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(folder, family="llama", *, dtype=torch.float32, sharded=False, fused=False, seed=0, **settings):
    """`settings` override config.json's. Norms and biases are random too: at ones and zeros they would hide faults."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**_SHAPE | FAMILIES.get(family, {"model_type": family}) | settings)
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        deviation = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.data.normal_(1 if "norm" in name or ".ln_" in name else 0, deviation, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB" if sharded else "1GB", save_original_format=not fused)
    return write_tokenizer(folder)


def write_shape(folder, family="llama", **settings):
    """A config.json alone, for random weights."""
    folder.mkdir(exist_ok=True)
    config = _SHAPE | {"vocab_size": 3000} | FAMILIES.get(family, {"model_type": family}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path)
