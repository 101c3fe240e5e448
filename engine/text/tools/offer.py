"""The tools that a request offers, and what it demands of the model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kvgate.engine.text.grammar.constraint import Constraint
from kvgate.engine.text.tools.formats import CallFormat

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_MAY_ADD_KEYS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: tuple[Mapping[str, Any], ...]  # in OpenAI's form, which chat templates expect too
    choice: Literal["auto", "required", "none"] = "auto"
    named: str | None = None  # the one that is required
    parallel: bool = True

    @property
    def functions(self) -> list[Mapping[str, Any]]:
        """Those that may be called."""
        return [tool["function"] for tool in self.definitions if self.named in (None, tool["function"]["name"])]

    @property
    def may_call(self) -> bool:
        return self.choice != "none"

    @property
    def is_forced(self) -> bool:
        return self.choice == "required"

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions)

    @property
    def enforced(self) -> list[Mapping[str, Any]]:
        """The functions whose arguments must fit their schemas."""
        return [function for function in self.functions if self.is_forced or function.get("strict")]

    @property
    def needs_grammar(self) -> bool:
        return self.may_call and (self.is_forced or self.is_strict or not self.parallel)

    def constraint(self, style: CallFormat, answer: Constraint | None) -> Constraint:
        """`answer` is the JSON Schema of a reply that calls nothing."""
        schemas: dict[str, Mapping[str, Any]] = {function["name"]: {"type": "object"} for function in self.functions}
        schemas |= {function["name"]: _arguments(function) for function in self.enforced}
        calls = {
            "form": style.name,
            "schemas": schemas,
            "forced": self.is_forced,
            "several": self.parallel and self.named is None,
            "answer": answer and json.loads(answer.text),
        }
        return Constraint("calls", json.dumps(calls))


def _arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    if (schema := function.get("parameters")) is None:
        return _NO_ARGUMENTS
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    return {**schema, **(_NO_ARGUMENTS if lists_all and _MAY_ADD_KEYS.isdisjoint(schema) else {"type": "object"})}
