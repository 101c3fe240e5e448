"""An adapter_config.json, read as PEFT reads it, or a refusal that names what is not implemented."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from kvgate.engine.checkpoint import ModelError

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_READ |= {"target_modules", "exclude_modules", "layers_to_transform"}
# These describe the adapter or its training, or matter only beside a setting that is refused.
_HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"}
_HARMLESS |= {"layers_pattern", "megatron_core", "qalora_group_size", "ensure_weight_tying"}
_HARMLESS |= {"eva_config", "corda_config", "loftq_config"}
_CHOICES: dict[str, tuple[object, ...]] = {
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # PiSSA and its like change the base weights
}
_OFF: tuple[object, ...] = (None, False, [], {})
_QUOTED_CHARACTERS = 80


class AdapterSettings:
    """Every method raises ModelError. A module is named in full, as in `model.layers.0.mlp.up_proj`."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._stated = stated
        if stated.get("peft_type") != "LORA":
            raise ModelError(f"kvgate does not implement {self._quote('peft_type')}, only LORA")
        others = [key for key in stated if key not in _READ and key not in _HARMLESS]
        if refused := [self._quote(key) for key in others if stated[key] not in _CHOICES.get(key, _OFF)]:
            raise ModelError(f"kvgate does not implement {'; '.join(refused)}")

    def targets(self, module: str) -> bool:
        if self._names("exclude_modules", module):
            return False
        targets, layers = self._stated.get("target_modules"), self._stated.get("layers_to_transform")
        if targets in (None, "all-linear"):
            return True
        if not self._names("target_modules", module):
            return False
        if layers in (None, []) or isinstance(targets, str) or module in targets:
            return True
        return int(module.split(".")[2]) in (layers if isinstance(layers, list) else [layers])

    def rank(self, module: str) -> int:
        key, rank = self._setting("r", "rank_pattern", module)
        if type(rank) is not int or rank < 1:
            raise ModelError(f"{self._quote(key)} must give a rank of 1 or more")
        return rank

    def scale(self, module: str) -> float:
        key, alpha = self._setting("lora_alpha", "alpha_pattern", module)
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise ModelError(f"{self._quote(key)} must give a finite number")
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._stated.get("use_rslora") else rank))

    def _setting(self, key: str, patterns_key: str, module: str) -> tuple[str, Any]:
        """The key that decides for this module, and its value. The first pattern to match wins."""
        patterns = self._stated.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise ModelError(f"{self._quote(patterns_key)} must be an object")
        for pattern, value in patterns.items():
            if self._matches(patterns_key, rf"(.*\.)?({pattern})", module):
                return patterns_key, value
        return key, self._stated.get(key, 8)  # PEFT's default for both

    def _names(self, key: str, module: str) -> bool:
        names = self._stated.get(key) or []
        if isinstance(names, str):
            return self._matches(key, names, module)
        if not isinstance(names, list):
            raise ModelError(f"{self._quote(key)} must be a list or a regular expression")
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise ModelError(f"{self._quote(key)} has a bad regular expression ({error})") from None

    def _quote(self, key: str) -> str:
        value = json.dumps(self._stated.get(key))
        return f"{key} = {value if len(value) <= _QUOTED_CHARACTERS else value[:_QUOTED_CHARACTERS] + '...'}"
