"""Validation of an upstream's reply against what was asked for, since a server may skip parts of a schema."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgate.engine.text.constraint import Constraint
from kvgate.engine.text.tools import ToolCallDelta, Tools, whole_calls
from kvgate.gateway.backends.upstream.conformance import NO_MATCH, NOT_JSON
from kvgate.gateway.generation import Chat, GenerateRequest
from kvgate.gateway.prompts.sandbox_pool import SandboxPool

log = logging.getLogger(__name__)

MAX_CHECK_WAIT_S = 10.0
_CHECKERS = 2
# Servers' own fields that end a reply early, or put other text beside it.
_RESHAPING = frozenset(
    {"echo", "reasoning_format", "repetition_detection", "separate_reasoning", "stop_regex", "t_max_predict_ms"}
)


@dataclass(slots=True)
class Transcript:
    """All that an upstream has written for one choice."""

    pieces: list[str] = field(default_factory=list)
    calls: list[ToolCallDelta] = field(default_factory=list)
    has_logprobs: bool = False


def needs_checking(request: GenerateRequest) -> bool:
    tools = request.tools
    return bool(request.structure or (tools and tools.needs_grammar) or request.sampling.logprobs is not None)


class ReplyValidator:
    """Sandboxed checks of finished replies. It has its own processes, so none waits behind a grammar's compile."""

    def __init__(self) -> None:
        self._sandboxes = SandboxPool(_CHECKERS, "kvgate.gateway.backends.upstream.conformance:flaw_in", "check")

    async def fault_of(self, request: GenerateRequest, transcript: Transcript, tenant: str) -> str | None:
        """What is wrong with a reply that the model itself has ended. It quotes nothing of the caller's."""
        text = "".join(transcript.pieces)
        calls = [call["function"] for call in whole_calls(transcript.calls)]
        if param := _broken_param(request, text, [call["name"] for call in calls], transcript.has_logprobs):
            return f"its reply does not keep to `{param}`"
        try:
            for param, constraint, written in _constrained_texts(request, text, calls):
                async with asyncio.timeout(MAX_CHECK_WAIT_S), self._sandboxes.turn(tenant):
                    verdict = await self._sandboxes.call(tenant, constraint, written)
                if verdict.text and not (verdict.text in (NOT_JSON, NO_MATCH) and _may_be_cut(request)):
                    problem = "cannot be checked against" if verdict.is_complaint else "does not keep to"
                    return f"its reply {problem} `{param}`. {verdict.text.rstrip('.')}"
        except TimeoutError:
            return f"its reply waited {MAX_CHECK_WAIT_S:g} s behind others to be checked"
        except OSError as error:
            log.error("cannot check a reply: %s", error)
            return "kvgate could not check its reply"
        return None

    def close(self) -> None:
        self._sandboxes.close()


def _may_be_cut(request: GenerateRequest) -> bool:
    """Whether the text may rightly be less than was asked for, or more. Not every server reports a stop string."""
    chat = request.prompts[0]
    # llama.cpp goes on with the assistant's last message even if it is not asked to.
    may_go_on = isinstance(chat, Chat) and chat.messages[-1]["role"] == "assistant" and not chat.new_turn_field
    is_reshaped = may_go_on or not _RESHAPING.isdisjoint(request.extensions)
    return bool(request.stop or request.stop_tokens or is_reshaped)


def _broken_param(request: GenerateRequest, text: str, called: list[str], has_logprobs: bool) -> str | None:
    """Those that take no time to check."""
    tools, structure, may_be_cut = request.tools, request.structure, _may_be_cut(request)
    if tools and tools.needs_grammar:
        is_missing = tools.is_forced and not called and not may_be_cut
        if is_missing or set(called) - {function["name"] for function in tools.functions}:
            return "tool_choice"
        if len(called) > 1 and not tools.parallel:
            return "parallel_tool_calls"
    if called:
        return None
    if structure and structure.constraint.kind == "choice" and not (request.wants_prompt_logprobs or may_be_cut):
        choices = map(str.strip, json.loads(structure.constraint.text))
        if text.strip() not in choices:  # space may follow its reasoning
            return structure.param
    return "logprobs" if request.sampling.logprobs is not None and text and not has_logprobs else None


def _constrained_texts(
    request: GenerateRequest, text: str, calls: list[dict[str, str]]
) -> Iterator[tuple[str, Constraint, str]]:
    """A grammar is not among them: llguidance splits a text otherwise than GBNF does, and would fail good replies."""
    structure = request.structure
    if calls and request.tools:
        schemas = _enforced_schemas(request.tools)
        for call in calls:
            if call["name"] in schemas:
                yield "tools", Constraint.of_schema(schemas[call["name"]]), call["arguments"] or "{}"
    # A scored prompt comes back in front of the reply, with nothing to tell where it ends.
    elif structure and structure.constraint.kind in ("json", "regex") and not request.wants_prompt_logprobs:
        yield structure.param, structure.constraint, text


def _enforced_schemas(tools: Tools) -> dict[str, dict[str, object]]:
    """A call does not say which of several tools of one name it is for."""
    uses = Counter(function["name"] for function in tools.functions)
    unique = [function for function in tools.enforced if uses[function["name"]] == 1]
    return {function["name"]: {**function.get("parameters", {}), "type": "object"} for function in unique}
