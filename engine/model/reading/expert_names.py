"""What a checkpoint calls a mixture's tensors. Mixtral and Qwen3-MoE differ, and transformers 5 can save them fused."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig

_GATE, _UP, _DOWN = range(3)
_MIXTRAL_PARTS = ("w1", "w3", "w2")
_QWEN_PARTS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class ExpertNames:
    block: str
    parts: tuple[str, str, str] | None  # an expert's gate, up and down; None if one tensor holds every expert's

    @classmethod
    def among(cls, names: Collection[str]) -> "ExpertNames":
        def has(piece: str) -> bool:
            return any(piece in name for name in names)

        block = "block_sparse_moe" if has(".block_sparse_moe.") else "mlp"
        if has(".experts.gate_up_proj"):
            return cls(block, None)
        return cls(block, _MIXTRAL_PARTS if has(".w1.") else _QWEN_PARTS)

    def shapes(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        if config.mixture is None:
            return {}
        count, inner, hidden = config.mixture.experts, config.mixture.inner_size, config.hidden_size
        layer: dict[str, tuple[int, ...]] = {"gate.weight": (count, hidden)}
        if self.parts is None:
            layer |= {"experts.gate_up_proj": (count, 2 * inner, hidden), "experts.down_proj": (count, hidden, inner)}
        else:
            own = dict(zip(self.parts, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
            layer |= {f"experts.{index}.{part}.weight": shape for index in range(count) for part, shape in own.items()}
        sparse = filter(config.has_experts, range(config.layers))
        return {self._name(index, name): shape for index in sparse for name, shape in layer.items()}

    def read(
        self, layer: int, experts: range, view: Callable[[str], Tensor], cut: Callable[[str, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the whole router, and of these experts' `gate_up` and `down`. Each matrix goes through `cut`."""

        def matrix(expert: int, part: int) -> Tensor:
            name = self._name(layer, f"experts.{expert}.{(self.parts or _QWEN_PARTS)[part]}.weight")
            if self.parts:
                return cut(name, view(name))
            if part == _DOWN:
                return cut(name, view(self._name(layer, "experts.down_proj"))[expert])
            return cut(name, view(self._name(layer, "experts.gate_up_proj"))[expert].chunk(2)[part])

        def stacked(*parts: int) -> Tensor:
            rows = torch.cat([matrix(expert, part) for expert in experts for part in parts])
            return rows.view(len(experts), -1, rows.shape[1])

        return view(self._name(layer, "gate.weight")).clone(), stacked(_GATE, _UP), stacked(_DOWN)

    def _name(self, layer: int, name: str) -> str:
        return f"model.layers.{layer}.{self.block}.{name}"
