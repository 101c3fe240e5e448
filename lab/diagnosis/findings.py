"""The result of a diagnosis."""

from dataclasses import dataclass
from typing import NamedTuple


class Remedy(NamedTuple):
    """A contract key, and how to change it."""

    key: str
    how: str


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The bottleneck, the facts that point to it, and the suggested changes."""

    bottleneck: str | None  # a Stage, "tenant", "rejections" or "store"; None if there is none
    summary: str
    evidence: list[str]
    changes: list[Remedy]  # the likeliest first
    tenant: str | None = None
