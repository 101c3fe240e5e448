"""What an engine is told of the contract's other engines, so that those on one GPU share it. It imports no torch."""

from dataclasses import dataclass

from kvgate.engine.options import EngineOptions


@dataclass(frozen=True, slots=True)
class Neighbours:
    """On any device: only an engine's own process can tell where `auto` leads."""

    loaded: tuple[EngineOptions, ...] = ()  # the memory that is free already leaves theirs out
    unloaded: tuple[EngineOptions, ...] = ()
    earlier_blocks: int | None = None  # at a restart, the size of the pool that this engine had


NO_NEIGHBOURS = Neighbours()
