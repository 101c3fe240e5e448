"""What a checkpoint calls a mixture's tensors. Mixtral and Qwen3-MoE differ, and transformers 5 can save them fused."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig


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
        return cls(block, ("w1", "w3", "w2") if has(".w1.") else ("gate_proj", "up_proj", "down_proj"))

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

    def read(self, layer: int, experts: range, view: Callable[[str], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the whole router, and of these experts' `gate_up` and `down`."""

        def stacked(*parts: str) -> Tensor:
            names = [self._name(layer, f"experts.{expert}.{part}.weight") for expert in experts for part in parts]
            rows = torch.cat([view(name) for name in names])
            return rows.view(len(experts), -1, rows.shape[1])

        router = view(self._name(layer, "gate.weight")).clone()
        if self.parts is None:
            gate_up, down = (view(self._name(layer, f"experts.{part}_proj")) for part in ("gate_up", "down"))
            return router, gate_up[list(experts)], down[list(experts)]
        return router, stacked(*self.parts[:2]), stacked(self.parts[2])

    def _name(self, layer: int, name: str) -> str:
        return f"model.layers.{layer}.{self.block}.{name}"
