"""The adapters that a CPU decoder holds, and which of them each row of a step has."""

from collections.abc import Sequence

import numpy as np

from kvgate.engine.kernels.cpu.adapters.packing import pack_adapter
from kvgate.engine.kernels.cpu.adapters.products import FACTORS, Mix
from kvgate.engine.kernels.cpu.adapters.tiles import BLOCK_RANKS
from kvgate.engine.kernels.cpu.formats import Format
from kvgate.engine.kernels.cpu.memory import Arena, Indices, round_up, zeros
from kvgate.engine.kernels.cpu.model import MATRICES_PER_LAYER
from kvgate.engine.kernels.cpu.target import LINE_FLOATS
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Batch
from kvgate.engine.model.weights.fused import LayerAdapter

_GROUP_ROWS = 24  # their inputs stay in the second-level cache from one block of ranks to the next


class AdapterStore:
    """A slot takes memory only when it is set, and only as much as its adapter needs."""

    def __init__(self, config: ModelConfig, slots: int, base: Format) -> None:
        self._stored = Format.FLOAT32 if base == Format.FLOAT32 else Format.INT16
        self._config = config
        self._factors = np.zeros((config.layers * MATRICES_PER_LAYER + 1, slots), FACTORS)
        self._arenas: dict[int, Arena] = {}
        self._ranks = 0  # the most that any matrix has
        self._shrunk = zeros(0, 0)
        nothing = np.empty(0, np.int32)
        self._plain = Mix(self._factors, nothing, nothing, nothing.reshape(0, 3), self._shrunk)

    def set(self, slot: int, layers: Sequence[LayerAdapter]) -> None:
        if not 0 <= slot < self._factors.shape[1]:
            raise ValueError(f"there is no adapter slot {slot}")
        factors, arena = self._factors.copy(), Arena()
        factors[:, slot] = pack_adapter(self._config, layers, self._stored, arena)
        self._factors, self._arenas[slot] = factors, arena
        self._ranks = round_up(int(factors["blocks"].max()) * BLOCK_RANKS, LINE_FLOATS)

    def mixes(self, batch: Batch) -> tuple[Mix, Mix]:
        """For all of a batch's rows, and for its logit rows."""
        if batch.adapter_slots is None:
            return self._plain, self._plain
        if unset := set(batch.adapter_slots.tolist()) - {-1, *self._arenas}:
            raise ValueError(f"adapter slot {min(unset)} holds no adapter")
        slots = batch.adapter_slots.astype(np.int32).repeat(np.diff(batch.starts))
        if len(slots) > len(self._shrunk) or self._ranks != self._shrunk.shape[1]:
            self._shrunk = zeros(2 * len(slots), self._ranks)
        mix = self._mix(slots)
        return mix, mix if len(batch.logit_rows) == len(slots) else self._mix(slots[batch.logit_rows])

    def _mix(self, slots: Indices) -> Mix:
        rows_by_slot: dict[int, list[int]] = {}
        for row, slot in enumerate(slots.tolist()):
            if slot >= 0:
                rows_by_slot.setdefault(slot, []).append(row)
        rows: list[int] = []
        groups = []
        for slot, own in rows_by_slot.items():
            first = len(rows)
            rows += own
            groups += [
                (slot, start, min(start + _GROUP_ROWS, len(rows))) for start in range(first, len(rows), _GROUP_ROWS)
            ]
        return Mix(
            self._factors, slots, np.array(rows, np.int32), np.array(groups, np.int32).reshape(-1, 3), self._shrunk
        )
