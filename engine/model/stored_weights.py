"""A checkpoint's safetensors files as `Weights`: checked against the config up front, and read on demand."""

import hashlib
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvgate.engine.checkpoint import ModelError, read_settings
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights import LayerWeights

NAMES_IN_AN_ERROR = 5

_EMBEDDING = "model.embed_tokens.weight"
_FINAL_NORM = "model.norm.weight"
_HEAD = "lm_head.weight"
_DTYPES = ("BF16", "F16", "F32")

Shape = tuple[int, ...]


class StoredWeights:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._config = config
        self._paths: dict[str, Path] = {}
        expected = _expected_shapes(config)
        if problems := self._index(folder, expected):
            raise ModelError(f"The weights in {folder} do not match its config.json. {' '.join(problems)}")
        self.parameters = sum(map(math.prod, expected.values()))
        # Hashing gigabytes would double the time to load, so a file's size and date stand for its contents.
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(set(self._paths.values()))]
        self.file_bytes = sum(size for size, _ in files)
        self.id = hashlib.sha256(repr((config, files)).encode()).hexdigest()

    def embedding(self) -> Tensor:
        return self._read(_EMBEDDING)

    def layer(self, index: int) -> LayerWeights:
        def fused(*names: str) -> Tensor:
            return self._read(*(f"model.layers.{index}.{name}" for name in names))

        config = self._config
        return LayerWeights(
            attention_norm=fused("input_layernorm.weight"),
            qkv=fused(*(f"self_attn.{part}_proj.weight" for part in "qkv")),
            qkv_bias=fused(*(f"self_attn.{part}_proj.bias" for part in "qkv")) if config.qkv_bias else None,
            query_norm=fused("self_attn.q_norm.weight") if config.qk_norm else None,
            key_norm=fused("self_attn.k_norm.weight") if config.qk_norm else None,
            attention_out=fused("self_attn.o_proj.weight"),
            mlp_norm=fused("post_attention_layernorm.weight"),
            gate_up=fused("mlp.gate_proj.weight", "mlp.up_proj.weight"),
            down=fused("mlp.down_proj.weight"),
        )

    def final_norm(self) -> Tensor:
        return self._read(_FINAL_NORM)

    def head(self) -> Tensor:
        return self._read(_EMBEDDING if self._config.tied_head else _HEAD)

    def _read(self, *names: str) -> Tensor:
        """Always a copy: a view of the mapped file would change, or fault, when the file is overwritten."""
        return torch.cat([self._view(name) for name in names])

    def _view(self, name: str) -> Tensor:
        with _opened(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _index(self, folder: Path, expected: dict[str, Shape]) -> list[str]:
        """Note which file holds each tensor, and return a sentence for each kind of mismatch."""
        misshapen, wrong_dtype, repeated = [], [], []
        for path in _weight_files(folder):
            with _opened(path) as file:
                for name in file.offset_keys():
                    header = file.get_slice(name)
                    if name in expected and (shape := header.get_shape()) != list(expected[name]):
                        misshapen.append(f"{name} is {shape} instead of {list(expected[name])}")
                    if name in expected and header.get_dtype() not in _DTYPES:
                        wrong_dtype.append(f"{name} is {header.get_dtype()}")
                    if name in self._paths:
                        repeated.append(name)
                    self._paths[name] = path

        # Older checkpoints store the RoPE frequencies, and some store a tied head a second time.
        unexpected = {name for name in self._paths.keys() - expected if not name.endswith(".rotary_emb.inv_freq")}
        if _HEAD in unexpected and _EMBEDDING in self._paths and self._view(_HEAD).equal(self._view(_EMBEDDING)):
            unexpected.remove(_HEAD)
        problems = {
            "Missing": expected.keys() - self._paths,
            "Unexpected": unexpected - {_HEAD},
            "Unlike the embedding, although tie_word_embeddings is true": unexpected & {_HEAD},
            "Wrong shape": misshapen,
            f"Not one of {', '.join(_DTYPES)}": wrong_dtype,
            "In more than one file": repeated,
        }
        return [f"{kind}: {_some(names)}." for kind, names in problems.items() if names]


def _expected_shapes(config: ModelConfig) -> dict[str, Shape]:
    hidden, inner = config.hidden_size, config.intermediate_size
    widths = {"q": config.heads * config.head_dim} | dict.fromkeys("kv", config.kv_heads * config.head_dim)
    layer: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        **{f"self_attn.{part}_proj.weight": (width, hidden) for part, width in widths.items()},
        **{f"self_attn.{part}_proj.bias": (width,) for part, width in widths.items() if config.qkv_bias},
        **{f"self_attn.{part}_norm.weight": (config.head_dim,) for part in "qk" if config.qk_norm},
        "self_attn.o_proj.weight": (hidden, widths["q"]),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()}
    shapes |= {_EMBEDDING: (config.vocab_size, hidden), _FINAL_NORM: (hidden,)}
    return shapes if config.tied_head else shapes | {_HEAD: (config.vocab_size, hidden)}


def _weight_files(folder: Path) -> list[Path]:
    shards = read_settings(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [folder / name for name in sorted(set(shards)) or ["model.safetensors"]]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Restore the file, or download it again.") from error


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:NAMES_IN_AN_ERROR])
    return f"{shown} and {len(names) - NAMES_IN_AN_ERROR} more" if len(names) > NAMES_IN_AN_ERROR else shown
