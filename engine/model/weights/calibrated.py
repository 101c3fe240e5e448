"""A checkpoint's `Weights` as calibration quantized them. They are read from the cache, where they are first made."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig, fused_shapes
from kvgate.engine.model.weights.base import Kind, Matrix, QuantizedMatrix, concatenate
from kvgate.engine.model.weights.cache import CacheEntry, cached
from kvgate.engine.model.weights.calibrate import CALIBRATION_TEXT, METHOD_VERSION, Quantizer
from kvgate.engine.model.weights.named import HEAD, ShardFn, unsharded
from kvgate.engine.model.weights.rounding import dequantize, quantize
from kvgate.engine.model.weights.smoothing import SMOOTHED, Factors
from kvgate.engine.model.weights.stored import StoredWeights, weight_files

Encoder = Callable[[str], list[int]]

_MATRICES = {"q_proj": "qkv", "o_proj": "attention_out", "gate_proj": "gate_up", "down_proj": "down", HEAD: "head"}
_NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm", "norm": "final_norm"}
_HEAD_FILE, _FACTORS_FILE = "head.safetensors", "factors.safetensors"
_SAMPLES, _SAMPLE_BYTES = 1024, 256

_log = logging.getLogger(__name__)


def quantized_entry(
    folder: Path,
    config: ModelConfig,
    kind: Kind,
    device: torch.device,
    load_encoder: Callable[[], Encoder],
    rotated: bool = False,
) -> CacheEntry:
    """The files of the checkpoint in `folder` once quantized, which is done on `device` if they are not cached."""
    stored = StoredWeights(folder, config)

    def make() -> Iterator[tuple[str, bytes]]:
        _log.info("quantizing %s to %s", folder, kind)
        started_s = time.monotonic()
        yield from _files(config, Quantizer(config, stored, kind, device, load_encoder(), rotated))
        _log.info("quantized in %.0f s", time.monotonic() - started_s)

    key = repr((str(folder.resolve()), kind, rotated, METHOD_VERSION, CALIBRATION_TEXT.read_bytes()))
    return cached(key, f"{stored.id}/{_sample_digest(folder)}", make)


class CalibratedWeights(StoredWeights):
    """A checkpoint with the matrices and norms of its `quantized_entry` in place of its own."""

    def __init__(self, folder: Path, config: ModelConfig, entry: CacheEntry, shard: ShardFn = unsharded) -> None:
        super().__init__(folder, config, shard)
        self.digest, self._files = entry.digest, entry.files
        self._loaded: dict[str, dict[str, Tensor]] = {}  # the latest file

    def head(self) -> Matrix:
        return self._matrix(HEAD)

    def factors(self) -> list[Factors]:
        """By which each layer was smoothed."""
        stacks = load(self._files[_FACTORS_FILE][:])
        return [{name: stacks[name][index] for name in SMOOTHED} for index in range(self._config.layers)]

    def _view(self, name: str) -> Tensor:
        norm = _NORMS.get(name.split(".")[-2])
        return self._file_of(name)[norm] if norm else super()._view(name)

    def _matrix(self, *names: str) -> Matrix:
        columns = self._shapes.get(names[0], (0, self._config.hidden_size))[1]
        whole = _unpacked(self._file_of(names[0]), _MATRICES[names[0].rpartition(".")[2]], columns)
        parts, start = [], 0
        for name in names:
            end = start + self._shapes.get(name, whole.shape)[0]
            parts.append(self._shard_of(f"{name}.weight", whole.rows(slice(start, end))))
            start = end
        return concatenate(parts)

    def _shard_of(self, name: str, matrix: QuantizedMatrix) -> QuantizedMatrix:
        try:
            shard: QuantizedMatrix = self._shard(name, matrix)
        except ModelError:  # the cut would leave groups that no kernel takes, and 8 bits add next to no error
            return quantize(self._shard(name, dequantize(matrix)), "int8")
        return shard

    def _file_of(self, name: str) -> Mapping[str, Tensor]:
        file = _layer_file(int(name.split(".")[2])) if name.startswith("model.layers.") else _HEAD_FILE
        if file not in self._loaded:
            self._loaded = {file: load(self._files[file][:])}
        return self._loaded[file]


def _files(config: ModelConfig, quantizer: Quantizer) -> Iterator[tuple[str, bytes]]:
    all_factors = []
    for index, (layer, factors) in enumerate(quantizer.layers()):
        tensors = {"attention_norm": layer.attention_norm, "mlp_norm": layer.mlp_norm}
        for name in fused_shapes(config):
            tensors |= _packed(name, getattr(layer, name))
        yield _layer_file(index), _saved(tensors)
        all_factors.append(factors)
    norm, head = quantizer.head()
    yield _HEAD_FILE, _saved({"final_norm": norm, **_packed("head", head)})
    yield _FACTORS_FILE, _saved({name: torch.stack([each[name] for each in all_factors]) for name in SMOOTHED})


def _layer_file(index: int) -> str:
    return f"layer-{index}.safetensors"


def _saved(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})


def _packed(name: str, matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """4-bit codes go two to a byte, with the left half of a row in the high bits."""
    tensors = {"codes": matrix.codes, "scales": matrix.scales}
    if matrix.rotated:
        tensors["rotated"] = torch.tensor(True)
    if matrix.zeros is not None:
        left, right = pad(matrix.codes, (0, matrix.shape[1] % 2)).chunk(2, dim=1)
        tensors = {"codes": left * 16 + (right + 8), "scales": matrix.scales.half(), "zeros": matrix.zeros.half()}
        tensors["group"] = torch.tensor(matrix.group)
    return {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def _unpacked(tensors: Mapping[str, Tensor], name: str, columns: int) -> QuantizedMatrix:
    codes, scales, zeros = tensors[f"{name}.codes"], tensors[f"{name}.scales"], tensors.get(f"{name}.zeros")
    if zeros is None:
        kind: Kind = "int8" if codes.dtype == torch.int8 else "fp8"
        return QuantizedMatrix(kind, codes, scales, None, columns, rotated=f"{name}.rotated" in tensors)
    codes = torch.cat([codes >> 4, (codes & 15) - 8], dim=1)[:, :columns]
    return QuantizedMatrix("int4", codes, scales.float(), zeros.float(), int(tensors[f"{name}.group"]))


def _sample_digest(folder: Path) -> str:
    """Images and package stores give all files one date, and every fine-tune of a model has the same size."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
