"""LoRA adapters with random weights, saved by PEFT."""

import json

import torch
from safetensors.torch import load_file, save_file

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(folder, base, *, seed=0, dtype=torch.float32, strength=0.5, **settings):
    """`settings` are `LoraConfig`'s. PEFT starts one factor at zero, which would hide every fault."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            values = torch.randn(parameter.shape, generator=generator) * strength * parameter.shape[-1] ** -0.5
            parameter.data = values.to(dtype)
    model.save_pretrained(folder)
    return folder


def peft_logits(base, folder, tokens):
    """At every position. With no folder, the base model's."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        return (PeftModel.from_pretrained(model, folder) if folder else model)(torch.tensor([tokens])).logits[0]


def edit_adapter(folder, settings=None, tensors=None):
    """None removes a tensor."""
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (settings or {})))
    path = folder / "adapter_model.safetensors"
    changed = load_file(path) | (tensors or {})
    save_file({name: tensor.clone() for name, tensor in changed.items() if tensor is not None}, path)
