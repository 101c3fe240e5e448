"""Which parameters a kind of server cannot honour. Most would drop them without a word."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.text.grammar.schema import subschemas
from kvgate.gateway.backends.upstream.wire.dialects import DIALECTS
from kvgate.gateway.openai.source import Chat, Source
from kvgate.gateway.openai.structure import Structure, offered_tools
from kvgate.policies.contract.model import UpstreamKind

_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LLAMA_SKIPS = {"multipleOf", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
_LLAMA_FORMATS = (None, "date", "time", "date-time", "uuid")
_LLAMA_PATTERN = re.compile(r"\^(?:[^\\(]|\\[^A-Za-z0-9]|\((?!\?))*\$")  # anchored, with no \d and no (?:
_SKIPPED_RULES = "with a schema that the server would enforce only in part"


def unsupported(
    kind: UpstreamKind,
    source: Source,
    sampling: Sampling,
    structure: Structure | None,
    *,
    stop_token_ids: Collection[int] = (),
    echo: bool = False,
) -> tuple[str, str] | None:
    """The first such parameter, and the case in which it is one, which is empty if it always is.

    `echo` is whether the prompt's log-probabilities are wanted.
    """
    lacks, tools = DIALECTS[kind].lacks, offered_tools(source)
    asked = {
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "stop_token_ids": stop_token_ids,
        "echo": echo,
    }
    if name := next((name for name in lacks if asked.get(name)), None):
        return name, "beside `logprobs`" if name == "echo" else ""
    if structure and structure.param in lacks:
        return structure.param, ""
    if structure and (case := _case_not_taken(kind, structure, source)):
        return structure.param, case
    if kind is UpstreamKind.LLAMA_CPP and isinstance(source, Chat) and source.new_turn_field:  # it goes on regardless
        return source.new_turn_field, "after an assistant's message"
    if tools and kind is UpstreamKind.LLAMA_CPP:
        if sampling.logprobs is not None:  # it refuses the two together in a stream
            return "logprobs", "beside `tools`"
        if not _llama_enforces([function.get("parameters") for function in tools.enforced]):
            return "tools", _SKIPPED_RULES
    return None


def _case_not_taken(kind: UpstreamKind, structure: Structure, source: Source) -> str | None:
    dialect, constraint = DIALECTS[kind], structure.constraint
    if dialect.is_hosted and not isinstance(source, Chat):
        return "outside a chat"
    if offered_tools(source) and not dialect.calls_or_answers:
        return "beside `tools`"
    if constraint.kind == "grammar" and dialect.gbnf_field and not _GBNF.search(constraint.text):
        return "in a form other than GBNF"
    if constraint.kind == "json" and kind is UpstreamKind.LLAMA_CPP:
        return None if _llama_enforces(json.loads(constraint.text)) else _SKIPPED_RULES
    return None


def _llama_enforces(schema: object) -> bool:
    return all(_llama_enforces_keywords(part) for _, part in subschemas(schema))


def _llama_enforces_keywords(schema: Mapping[str, Any]) -> bool:
    if not _LLAMA_SKIPS.isdisjoint(schema) or (schema.get("type") != "integer" and not _BOUNDS.isdisjoint(schema)):
        return False
    if schema.get("type") not in ("integer", "number") and schema.get("format") not in _LLAMA_FORMATS:
        return False
    if "properties" in schema and ("anyOf" in schema or "oneOf" in schema):
        return False
    if "pattern" in schema and not _LLAMA_PATTERN.fullmatch(str(schema["pattern"])):
        return False
    # It keeps to one of a string's rules.
    return ("pattern" in schema) + ("format" in schema) + ("minLength" in schema or "maxLength" in schema) <= 1
