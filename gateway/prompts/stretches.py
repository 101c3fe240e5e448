"""A chat's turns in stretches, so that what is worked out from its history is worked out once in a session."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, Self, TypeVar

from kvgate.engine.text.template_inputs import Message

T = TypeVar("T")


class Stretch:
    """Some of a chat's turns, or its tools. Requests and threads share it, so nothing in it may be changed."""

    __slots__ = ("_results", "ignored", "own", "values")

    def __init__(self, values: Sequence[Message], ignored: Iterable[str] = (), own: Any = None) -> None:
        self.values = values
        self.ignored = tuple(ignored)  # the places of what its API has left out
        self.own = own  # what else its API has read
        self._results: dict[Hashable, Any] = {}

    def result(self, work: Callable[..., T], *arguments: Hashable) -> T:
        if (key := (work, arguments)) not in self._results:
            self._results[key] = work(self.values, *arguments)
        result: T = self._results[key]
        return result


class Stretched(tuple[Message, ...]):
    """The values of some stretches, one after another."""

    stretches: Sequence[Stretch]

    @classmethod
    def of(cls, stretches: Iterable[Stretch]) -> Self:
        kept = [each for each in stretches if each.values]
        values = cls(chain.from_iterable([each.values for each in kept]))
        values.stretches = kept
        return values


def by_stretch(values: Sequence[Message], work: Callable[..., T], *arguments: Hashable) -> list[T]:
    """`work(some, *arguments)` for each stretch of them. Any other sequence is one stretch."""
    if isinstance(values, Stretched):
        return [each.result(work, *arguments) for each in values.stretches]
    return [work(values, *arguments)] if values else []
