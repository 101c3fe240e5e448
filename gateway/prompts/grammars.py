"""Compiles each request's grammar before admission, away from the event loop, and remembers the outcome."""

import asyncio
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import LifoQueue

from kvgate.engine.text.grammar.constraint import Constraint, GrammarError
from kvgate.engine.text.grammar.process import Compiler
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tools.formats import CallFormat
from kvgate.gateway.openai.fields import invalid
from kvgate.gateway.openai.source import Source
from kvgate.gateway.openai.structure import Structure, check_size, offered_tools
from kvgate.policies.decisions import Reason, RefusedError

log = logging.getLogger(__name__)

COMPILERS = 2
MAX_WAITING = 512  # requests
MAX_WAIT_S = 10.0
MAX_CACHED_BYTES = 32 << 20
_ENTRY_BYTES = 256  # beside its text
_RETRY_S = 1.0


@dataclass(frozen=True, slots=True)
class Guide:
    """A request's grammar, for each way in which the backends' models write a call."""

    grammars: Mapping[CallFormat, str]

    def grammar_for(self, tokenizer: Tokenizer) -> str:
        return self.grammars[tokenizer.call_format]


@dataclass(frozen=True, slots=True)
class _Outcome:
    text: str
    is_complaint: bool = False


@dataclass(slots=True)
class _Line:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    length: int = 0


class Grammars:
    """A tenant compiles one grammar at a time, and has a cache of its own, whose speed tells of no other's schemas."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(COMPILERS, "kvgate-grammar")
        self._compilers = [Compiler() for _ in range(COMPILERS)]
        self._idle: LifoQueue[Compiler] = LifoQueue()
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._lines: dict[str, _Line] = {}
        self._compiling: dict[str, asyncio.Future[_Outcome]] = {}  # by tenant
        self._waiting = 0
        self._known: OrderedDict[tuple[str, str, bytes], _Outcome] = OrderedDict()
        self._bytes = 0

    async def prepare(
        self, structure: Structure | None, source: Source, tenant: str, styles: Collection[CallFormat]
    ) -> Guide | None:
        """None if nothing constrains the reply. Raises RefusedError."""
        tools = offered_tools(source)
        if structure:
            grammar = await self._grammar(structure.param, structure.constraint, tenant)
            if not tools:
                return Guide(dict.fromkeys(styles, grammar))
        elif not (tools and tools.needs_grammar):
            return None
        grammars = {}
        for style in styles:
            constraint = tools.constraint(style, structure.constraint if structure else None)
            check_size("tools", constraint)
            grammars[style] = await self._grammar("tools", constraint, tenant)
        return Guide(grammars)

    def close(self) -> None:
        for outcome in self._compiling.values():
            outcome.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for compiler in self._compilers:
            compiler.close()

    async def _grammar(self, param: str, constraint: Constraint, tenant: str) -> str:
        key = (tenant, constraint.kind, hashlib.sha256(constraint.text.encode()).digest())
        if outcome := self._known.get(key):
            self._known.move_to_end(key)
        else:
            outcome = await self._in_turn(key, constraint, tenant)
        if outcome.is_complaint:
            raise invalid(param, f"cannot be enforced. {outcome.text.rstrip('.')}")
        return outcome.text

    async def _in_turn(self, key: tuple[str, str, bytes], constraint: Constraint, tenant: str) -> _Outcome:
        line = self._lines.get(tenant) or _Line()
        if line.length >= MAX_WAITING - self._waiting:  # so no tenant takes more than half of the room that is left
            raise _busy("Too many requests are waiting for a grammar to compile.")
        self._lines[tenant] = line
        line.length += 1
        self._waiting += 1
        try:
            async with asyncio.timeout(MAX_WAIT_S), line.turn:
                if abandoned := self._compiling.get(tenant):
                    await asyncio.wait([abandoned])
                return self._known.get(key) or await self._begin(key, constraint, tenant)
        except TimeoutError:
            raise _busy(f"The grammar waited {MAX_WAIT_S:g} s behind others to compile.") from None
        except OSError as error:
            log.error("cannot compile a grammar: %s", error)
            raise _busy("The grammar compiler is not running.", Reason.BACKEND_UNAVAILABLE) from None
        finally:
            self._waiting -= 1
            line.length -= 1
            if not line.length:
                del self._lines[tenant]

    def _begin(self, key: tuple[str, str, bytes], constraint: Constraint, tenant: str) -> Awaitable[_Outcome]:
        """A compiler that has started cannot be called off, so the tenant's turn outlasts a caller who leaves."""

        def on_done(outcome: asyncio.Future[_Outcome]) -> None:
            del self._compiling[tenant]
            if not (outcome.cancelled() or outcome.exception()):
                self._remember(key, outcome.result())

        work = self._threads.submit(self._compile, constraint)
        self._compiling[tenant] = asyncio.wrap_future(work)
        self._compiling[tenant].add_done_callback(on_done)
        return asyncio.wrap_future(work)

    def _compile(self, constraint: Constraint) -> _Outcome:
        compiler = self._idle.get()
        try:
            return _Outcome(compiler.compile(constraint))
        except GrammarError as error:
            return _Outcome(str(error), is_complaint=True)
        finally:
            self._idle.put(compiler)

    def _remember(self, key: tuple[str, str, bytes], outcome: _Outcome) -> None:
        self._known[key] = outcome
        self._bytes += _ENTRY_BYTES + len(outcome.text)
        while self._bytes > MAX_CACHED_BYTES:
            self._bytes -= _ENTRY_BYTES + len(self._known.popitem(last=False)[1].text)


def _busy(cause: str, reason: Reason = Reason.QUEUE_FULL) -> RefusedError:
    return RefusedError(reason, f"{cause} Retry in {_RETRY_S:g} s.", retry_after_s=_RETRY_S)
