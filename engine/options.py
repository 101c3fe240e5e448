"""The engine's options. This module imports no torch, so the gateway can send them to the engine's process."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from kvgate.engine.scheduling.plan import BLOCK_TOKENS

Quantization = Literal["none", "int8", "int4", "fp8"]
Dtype = Literal["auto", "float32", "bfloat16"]  # auto: the fastest arithmetic that the device has
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "int8"]  # auto: what the device's kernels do best with

MOST_RESIDENT_ADAPTERS = 64
HIGHEST_ADAPTER_RANK = 512
MOST_RANKS = 64


@dataclass(frozen=True, slots=True)
class TierOptions:
    """The KV tiers that an engine has beyond its device. Raises ValueError for a bad value."""

    host_tokens: int
    keeps_prefixes: bool = True  # False where every cache scope is one request's own, so the tier is only for swaps
    shared_url: str | None = field(default=None, repr=False)  # a secret
    shared_lifetime_s: int = 3600

    def __post_init__(self) -> None:
        for name, least in (("host_tokens", BLOCK_TOKENS), ("shared_lifetime_s", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if self.shared_url is not None and not self.keeps_prefixes:
            raise ValueError("a shared tier holds only prefixes, so it needs prefix sharing")


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The model to load, and how to run it. Raises ValueError for a bad value."""

    model: str  # a folder or a hub id
    device: str = "auto"
    kv_tokens: int | None = None
    quantization: Quantization = "none"
    kv_dtype: KvDtype = "auto"
    ngram_speculation: bool | None = False  # None: wherever it is known to cost little and to change no logit
    draft_model: str | None = None  # a folder or a hub id
    max_resident_adapters: int = 8  # LoRA adapters that can run together
    max_adapter_rank: int = 64
    expects_adapters: bool = False  # take a GPU's memory for them before sizing the pool, not at the first use
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1
    replica: int = 0  # which of `replicas` engines this is: each takes the next GPUs, or its share of the cores
    replicas: int = 1
    tiers: TierOptions | None = None
    dtype: Dtype = "auto"
    random_weights: bool = False  # in the shape of the model's config.json, for measuring

    @property
    def ranks(self) -> int:
        """The number of processes that together hold one copy of the model."""
        return self.tensor_parallel * self.pipeline_parallel * self.expert_parallel

    def __post_init__(self) -> None:
        if self.kv_tokens is not None and (not isinstance(self.kv_tokens, int) or self.kv_tokens < BLOCK_TOKENS):
            raise ValueError(
                f"kv_tokens must be an integer of at least {BLOCK_TOKENS} (one block), not {self.kv_tokens!r}"
            )
        for name, kind in (("dtype", Dtype), ("quantization", Quantization), ("kv_dtype", KvDtype)):
            if (value := getattr(self, name)) not in (choices := get_args(kind)):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name, most in (
            ("max_resident_adapters", MOST_RESIDENT_ADAPTERS),
            ("max_adapter_rank", HIGHEST_ADAPTER_RANK),
            ("tensor_parallel", MOST_RANKS),
            ("pipeline_parallel", MOST_RANKS),
            ("expert_parallel", MOST_RANKS),
        ):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                raise ValueError(f"{name} must be an integer from 1 to {most}, not {value!r}")
        if self.ranks > MOST_RANKS:
            raise ValueError(f"the parallel sizes multiply to {self.ranks} ranks, and the most is {MOST_RANKS}")
        if not isinstance(self.ngram_speculation, bool | None):
            raise ValueError(f"ngram_speculation must be True, False or None, not {self.ngram_speculation!r}")


@dataclass(frozen=True, slots=True)
class ColocatedEngines:
    """The contract's other engines, which may share a GPU with this one.

    It lists them whatever their device, because only an engine's own process can tell which device `auto` chooses.
    """

    loaded: tuple[EngineOptions, ...] = ()  # the memory that is free already leaves theirs out
    unloaded: tuple[EngineOptions, ...] = ()
    earlier_blocks: int | None = None  # at a restart, the size of the pool that this engine had


NOT_COLOCATED = ColocatedEngines()
