"""Catches a server that has passed over a constraint, as llama.cpp does with a grammar that it cannot read."""

import json
from dataclasses import dataclass

from kvgate.gateway.openai.structure import Structure


@dataclass(frozen=True, slots=True)
class Expected:
    """Only the form of a reply is checked: a caller's schema or regex could take any time to match."""

    structure: Structure | None = None
    requires_call: bool = False

    def broken_by(self, text: str) -> str | None:
        """The parameter that a finished reply with no tool call does not keep to."""
        if self.requires_call:
            return "tool_choice"
        return self.structure.param if self.structure and not _fits(self.structure, text) else None


def _fits(structure: Structure, text: str) -> bool:
    if structure.constraint.kind == "choice":
        return text.strip() in map(str.strip, json.loads(structure.constraint.text))  # space may follow its reasoning
    if structure.constraint.kind == "json":
        try:
            json.loads(text, parse_int=str)
        except (ValueError, RecursionError):
            return False
    return True
