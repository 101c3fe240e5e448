"""A chat's turns in sections, so that what is worked out from its history is worked out once in a session."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, Self, TypeVar

from kvgate.engine.text.template_inputs import Message

T = TypeVar("T")


class Section:
    """Some of a chat's turns, or its tools. Requests and threads share it, so nothing in it may be changed."""

    __slots__ = ("_results", "ignored", "values")

    def __init__(self, values: Sequence[Message], ignored: Iterable[str] = ()) -> None:
        self.values = values
        self.ignored = tuple(ignored)  # the places of what its API has left out
        self._results: dict[Hashable, Any] = {}

    def result(self, work: Callable[..., T], *arguments: Hashable) -> T:
        if (key := (work, arguments)) not in self._results:
            self._results[key] = work(self.values, *arguments)
        result: T = self._results[key]
        return result


class Sectioned(tuple[Message, ...]):
    """The values of some sections, one after another."""

    sections: Sequence[Section]

    @classmethod
    def of(cls, sections: Iterable[Section]) -> Self:
        kept = [each for each in sections if each.values]
        values = cls(chain.from_iterable([each.values for each in kept]))
        values.sections = kept
        return values


def by_section(values: Sequence[Message], work: Callable[..., T], *arguments: Hashable) -> list[T]:
    """`work(some, *arguments)` for each section of them. Any other sequence is one section."""
    if isinstance(values, Sectioned):
        return [each.result(work, *arguments) for each in values.sections]
    return [work(values, *arguments)] if values else []
