"""The models' shapes and the size of each measurement: for an H100, and small enough for a test on a CPU."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Model(NamedTuple):
    name: str
    config: dict[str, Any]

    def write(self, parent: Path) -> str:
        """Returns its folder."""
        (folder := parent / "models" / self.name).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        return str(folder)


LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,  # Llama 3.1 has the same shape, and a longer window still
    "rope_theta": 500_000,
    "eos_token_id": None,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 32_768,
    "rope_theta": 1_000_000,
}
_SHRUNK = {
    "vocab_size": 32_000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
}


@dataclass(frozen=True)
class Sizes:
    """Pairs of lengths are the least and the most."""

    device: str = "cuda"
    dense: Model = Model("llama-3-8b", LLAMA_3_8B)  # noqa: RUF009
    mixture: Model = Model("qwen3-30b-a3b", QWEN3_30B_A3B)  # noqa: RUF009

    # kernels
    copy_bytes: int = 2**30  # far more than any L2 cache
    product_side: int = 8192
    decodes: tuple[tuple[int, int], ...] = ((16, 8192), (128, 1024), (128, 4096))  # sequences, and tokens of each
    prefills: tuple[tuple[int, int], ...] = ((1, 1024), (8, 1024), (1, 8192))
    product_rows: tuple[int, ...] = (1, 64, 2048)
    swept_tiles: int = 100  # of each kernel, at most

    # steps: between the sizes that calibration times, so that they test its forecasts
    rows: tuple[int, ...] = (1, 3, 6, 12, 24, 48, 100, 160, 200, 250)
    contexts: tuple[int, ...] = (100, 400, 1000, 4000, 24_000)
    chunks: tuple[int, ...] = (12, 40, 100, 200, 400, 700, 1500, 3000, 6000)

    # offline
    requests: int = 128
    even_tokens: int = 256  # of each prompt and each reply, for throughput
    ttft_tokens: int = 1000
    mixed_prompt_tokens: tuple[int, int] = (32, 1024)  # drawn evenly on a logarithmic scale
    mixed_output_tokens: tuple[int, int] = (16, 512)
    transformers_batch: int = 32

    # overload and flood
    seconds: float = 20
    length_share: float = 1  # of the traffic's prompts and replies
    capacity_requests: int = 500
    most_per_second: float = 1000  # beyond it, the load generator would be what is measured
    flood_requests: int = 4000


FULL = Sizes()
TINY = Sizes(
    device="cpu",
    dense=Model("tiny-dense", LLAMA_3_8B | _SHRUNK),
    mixture=Model("tiny-mixture", QWEN3_30B_A3B | _SHRUNK | {"num_experts": 8, "moe_intermediate_size": 32}),
    copy_bytes=4096,
    product_side=32,
    decodes=((2, 32),),
    prefills=((2, 20),),
    product_rows=(1, 3),
    swept_tiles=1,
    rows=(1, 3),
    contexts=(40, 100),
    chunks=(12, 30),
    requests=3,
    even_tokens=4,
    ttft_tokens=20,
    mixed_prompt_tokens=(2, 20),
    mixed_output_tokens=(2, 6),
    transformers_batch=2,
    seconds=1,
    length_share=0.04,
    capacity_requests=12,
    most_per_second=20,
    flood_requests=4000,
)
