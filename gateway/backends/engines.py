"""The replicas of one embedded backend, and how they look together."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvgate.gateway.backends.embedded import EmbeddedEngine, Phase

_BEST_FIRST = (Phase.UP, Phase.LOADING, Phase.RESTARTING, Phase.FAILED)


@dataclass(frozen=True, slots=True)
class Engines:
    replicas: Sequence[EmbeddedEngine]

    def __post_init__(self) -> None:
        for each in self.replicas:
            each.siblings = [other for other in self.replicas if other is not each]

    @property
    def phase(self) -> Phase:
        """A backend serves while any replica does, and has failed only when all have."""
        return min([each.phase for each in self.replicas], key=_BEST_FIRST.index)

    @property
    def pid(self) -> int | None:
        """None for several."""
        return self.replicas[0].pid if len(self.replicas) == 1 else None

    @property
    def restarts(self) -> int:
        return sum(each.restarts for each in self.replicas)

    @property
    def last_failure(self) -> str | None:
        latest = max(self.replicas, key=lambda each: each.failed_at_s)
        return (
            f"replica {latest.replica}: {latest.last_failure}"
            if latest.replica and latest.last_failure
            else latest.last_failure
        )
