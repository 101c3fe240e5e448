"""What a reply must look like, as its caller put it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


class GrammarError(ValueError):
    """The constraint cannot be enforced."""


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Literal["json", "regex", "choice", "grammar", "calls"]
    text: str  # a regex or a grammar as it was written, and the others in JSON

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any]) -> "Constraint":
        return cls("json", json.dumps(schema, ensure_ascii=False))

    @classmethod
    def of_choices(cls, choices: Sequence[str]) -> "Constraint":
        return cls("choice", json.dumps(list(choices), ensure_ascii=False))
