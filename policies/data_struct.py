"""The base of the records that are made for every request.

It is msgspec's Struct, which is made in compiled code. Type checkers take a Struct for a dataclass, so they would miss
a call of `replace` or `asdict` that fails. On this one those work.
"""

from dataclasses import make_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct


class _DataclassFields:
    def __get__(self, _: object, owner: type[Struct]) -> Any:
        return _dataclass_fields(owner.__struct_fields__)


@cache
def _dataclass_fields(names: tuple[str, ...]) -> Any:
    return vars(make_dataclass("DataStruct", names))["__dataclass_fields__"]


if TYPE_CHECKING:  # where a subclass could not choose whether it is frozen
    DataStruct = Struct
else:

    class DataStruct(Struct):
        __dataclass_fields__ = _DataclassFields()
