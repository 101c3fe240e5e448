"""Grammar compilation before admission, away from the event loop, with a cache of the outcomes."""

import asyncio
import hashlib
import json
import logging
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from kvgate.engine.text.constraint import Constraint
from kvgate.engine.text.tools import ToolCallFormat
from kvgate.gateway.fields import check_constraint_size, invalid
from kvgate.gateway.generation import PromptInput, Structure, offered_tools
from kvgate.gateway.prompts.sandbox_pool import SandboxPool, SandboxResult
from kvgate.policies.decisions import Reason, RefusedError

log = logging.getLogger(__name__)

COMPILERS = 2
MAX_WAITING = 512  # requests
MAX_WAIT_S = 10.0
MAX_CACHED_BYTES = 32 << 20
_ENTRY_BYTES = 256  # beside its text
_RETRY_S = 1.0


class Grammar(NamedTuple):
    """A compiled grammar, and what it leaves out of the request's schemas."""

    text: str
    ignored: tuple[str, ...]  # for `X-Kvgate-Ignored`
    needs_check: bool  # it allows more than a schema does, so the finished reply must be validated


class GrammarCache:
    """An LRU cache of compiled grammars. Each tenant has its own entries, so timing reveals no other's schemas."""

    def __init__(self) -> None:
        self._compilers = SandboxPool(COMPILERS, "kvgate.engine.text.grammar:compile_with_gaps", "compile")
        self._known: OrderedDict[tuple[str, str, bytes], SandboxResult] = OrderedDict()
        self._bytes = 0

    async def prepare(
        self, structure: Structure | None, prompt: PromptInput, tenant: str, formats: Collection[ToolCallFormat]
    ) -> dict[ToolCallFormat, Grammar]:
        """The grammar for each way in which a model may write a call; none if nothing constrains the reply.

        Raises RefusedError.
        """
        tools = offered_tools(prompt)
        answer = Grammar("", (), needs_check=False)
        if structure:
            if tools and not structure.response_format:
                raise invalid(structure.param, "cannot be combined with tools that may be called. Use a JSON Schema")
            answer = await self._grammar(structure.param, structure.constraint, tenant)
            if not tools:
                return dict.fromkeys(formats, answer)
        elif not (tools and tools.needs_grammar):
            return {}
        grammars = {}
        for call_format in formats:
            constraint = tools.constraint(call_format, structure.constraint if structure else None)
            check_constraint_size("tools", constraint)
            text, ignored, needs_check = await self._grammar("tools", constraint, tenant)
            grammars[call_format] = Grammar(text, answer.ignored + ignored, answer.needs_check or needs_check)
        return grammars

    def close(self) -> None:
        self._compilers.close()

    async def _grammar(self, param: str, constraint: Constraint, tenant: str) -> Grammar:
        key = (tenant, constraint.kind, hashlib.sha256(constraint.text.encode()).digest())
        if outcome := self._known.get(key):
            self._known.move_to_end(key)
        else:
            outcome = await self._in_turn(key, constraint, tenant)
        if outcome.is_complaint:
            raise invalid(param, f"cannot be enforced. {outcome.text.rstrip('.')}")
        gaps, _, text = outcome.text.partition("\n")
        ignored, needs_check = json.loads(gaps)
        # An engine caches grammars by their text, so this comment keeps it from sharing one between tenants.
        text = f"{text}\n# {hashlib.sha256(tenant.encode()).hexdigest()}\n"
        return Grammar(text, tuple(f"{param}.{keyword}" for keyword in ignored), needs_check)

    async def _in_turn(self, key: tuple[str, str, bytes], constraint: Constraint, tenant: str) -> SandboxResult:
        compilers, keep = self._compilers, partial(self._remember, key)
        # No tenant takes more than half of the room that is left.
        if compilers.waiting_of(tenant) >= MAX_WAITING - compilers.waiting:
            raise _busy("Too many requests are waiting for a grammar to compile.")
        try:
            async with asyncio.timeout(MAX_WAIT_S), compilers.turn(tenant):
                return self._known.get(key) or await compilers.call(tenant, constraint, keep=keep)
        except TimeoutError:
            raise _busy(f"The grammar waited {MAX_WAIT_S:g} s behind others to compile.") from None
        except OSError as error:
            log.error("cannot compile a grammar: %s", error)
            raise _busy("The grammar compiler is not running.", Reason.BACKEND_UNAVAILABLE) from None

    def _remember(self, key: tuple[str, str, bytes], outcome: SandboxResult) -> None:
        self._known[key] = outcome
        self._bytes += _ENTRY_BYTES + len(outcome.text)
        while self._bytes > MAX_CACHED_BYTES:
            self._bytes -= _ENTRY_BYTES + len(self._known.popitem(last=False)[1].text)


def _busy(cause: str, reason: Reason = Reason.QUEUE_FULL) -> RefusedError:
    return RefusedError(reason, f"{cause} Retry in {_RETRY_S:g} s.", retry_after_s=_RETRY_S)
