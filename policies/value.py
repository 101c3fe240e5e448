"""Immutable records that are made for every request."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[T]) -> type[T]:
    """A dataclass that only the type checker keeps frozen. One that guards itself is five times as slow to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
