"""A checkpoint's `quantization_config` as a `Scheme`, or a refusal that names what is not implemented."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kvgate.engine.checkpoint import ModelError, read_settings
from kvgate.engine.model.weights.quantized import GROUP_MULTIPLE, Kind

Settings = Mapping[str, Any]
Layout = Literal["plain", "packed", "awq", "gptq", "gptq_v2"]

WHOLE = 2**62  # as many rows, or inputs, as a matrix has

_COMPRESSED_LAYOUTS: dict[str, Layout] = {
    "pack-quantized": "packed",
    "int-quantized": "plain",
    "float-quantized": "plain",
    "naive-quantized": "plain",
}


@dataclass(frozen=True, slots=True)
class Scheme:
    layout: Layout
    kind: Kind
    scale_rows: int  # one scale covers this many outputs...
    group: int  # ...by this many inputs
    has_zeros: bool


def read_scheme(folder: Path) -> Scheme | None:
    path = folder / "config.json"
    config = read_settings(path)
    name = "quantization_config" if config.get("quantization_config") else "compression_config"  # its older name
    if not config.get(name):
        return None
    try:
        settings = _object(config, name)
        method: str = _choice(settings, "quant_method", *_READERS)
        return _READERS[method](settings)
    except ModelError as error:
        raise ModelError(
            f"Cannot read the {name} in {path}: {error}. Use the unquantized checkpoint, with `quantization`."
        ) from None


def _compressed_tensors(settings: Settings) -> Scheme:
    layout = _COMPRESSED_LAYOUTS[_choice(settings, "format", *_COMPRESSED_LAYOUTS)]
    if settings.get("transform_config"):
        raise ModelError("kvgate does not implement transform_config (rotated weights)")
    if settings.get("sparsity_config"):
        _choice(_object(settings, "sparsity_config"), "format", "dense", default="dense")
    groups = _object(settings, "config_groups")
    schemes = {_compressed_weights(_object(_object(groups, name), "weights"), layout) for name in groups}
    if len(schemes) != 1:
        raise ModelError(f"kvgate does not implement config_groups with {len(schemes)} kinds of weights, only one")
    return schemes.pop()


def _compressed_weights(weights: Settings, layout: Layout) -> Scheme:
    packed = layout == "packed"
    is_int = _choice(weights, "type", *(("int",) if packed else ("int", "float")), default="int") == "int"
    bits = _choice(weights, "num_bits", *((4, 8) if packed else (8,)), default=8)
    symmetric = _choice(weights, "symmetric", *((True, False) if is_int else (True,)), default=True)
    kind: Kind = "fp8" if not is_int else "int4" if bits == 4 else "int8"
    match _choice(weights, "strategy", "tensor", "channel", "group", "block"):
        case "tensor":
            covered = WHOLE, WHOLE
        case "channel":
            covered = 1, WHOLE
        case "group":
            covered = 1, _group(weights)
        case _:
            covered = _block(weights, "block_structure")
    return Scheme(layout, kind, *covered, has_zeros=not symmetric)


def _awq(settings: Settings) -> Scheme:
    _choice(settings, "bits", 4, default=4)
    _choice(settings, "backend", "autoawq", "auto", default="auto")
    _choice(settings, "zero_point", True, default=True)
    for name in ("version", "format"):
        _choice(settings, name, "gemm", "GEMM", default="gemm")
    return Scheme("awq", "int4", 1, _group(settings), has_zeros=True)


def _gptq(settings: Settings) -> Scheme:
    """Act-order is judged by the tensors, since `desc_act` with static groups leaves the inputs in order."""
    kind: Kind = "int4" if _choice(settings, "bits", 4, 8) == 4 else "int8"
    _choice(settings, "pack_dtype", "int32", default="int32")
    _choice(settings, "is_marlin_format", False, default=False)
    for name in ("dynamic", "rotation"):
        if settings.get(name):
            raise ModelError(f"kvgate does not implement GPTQ's {name}")
    name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    return Scheme(_choice(settings, name, "gptq", "gptq_v2", default="gptq"), kind, 1, _group(settings), has_zeros=True)


def _fp8(settings: Settings) -> Scheme:
    _choice(settings, "fmt", "e4m3", default="e4m3")
    covered = _block(settings, "weight_block_size") if settings.get("weight_block_size") else (WHOLE, WHOLE)
    return Scheme("plain", "fp8", *covered, has_zeros=False)


_READERS = {"compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq, "fp8": _fp8}


def _group(settings: Settings) -> int:
    size = settings.get("group_size")
    if size == -1:
        return WHOLE
    if type(size) is not int or size <= 0 or size % GROUP_MULTIPLE:
        raise _unsupported(settings, "group_size", f"-1 and multiples of {GROUP_MULTIPLE}")
    return size


def _block(settings: Settings, name: str) -> tuple[int, int]:
    match settings.get(name):
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % GROUP_MULTIPLE == 0:
            return rows, columns
    raise _unsupported(settings, name, f"[outputs, a multiple of {GROUP_MULTIPLE} inputs]")


def _choice(settings: Settings, name: str, *choices: object, default: object = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if value not in choices:
        raise _unsupported(settings, name, ", ".join(map(json.dumps, choices)))
    return value


def _object(settings: Settings, name: str) -> Settings:
    if not isinstance(value := settings.get(name), dict):
        raise ModelError(f"{name} must be an object, not {json.dumps(value)}")
    return value


def _unsupported(settings: Settings, name: str, known: str) -> ModelError:
    return ModelError(f"kvgate does not implement {name} {json.dumps(settings.get(name))}, only {known}")
