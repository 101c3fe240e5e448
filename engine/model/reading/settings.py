"""Checked reads of config.json's values."""

import json
import math
from collections.abc import Mapping
from typing import Any

from kvgate.engine.checkpoint import ModelError

Settings = Mapping[str, Any]


def count(settings: Settings, name: str, if_null: int | None = None) -> int:
    value = if_null if settings.get(name) is None else settings[name]
    if type(value) is not int or value <= 0:
        raise ModelError(f"{quote(settings, name)} must be a positive integer")
    return value


def number(settings: Settings, name: str, if_null: float | None = None) -> float:
    value = if_null if settings.get(name) is None else settings[name]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"{quote(settings, name)} must be a positive number")
    return float(value)


def quote(settings: Settings, name: str) -> str:
    return f"{name} {json.dumps(settings.get(name))}"
