"""The gateway's grammar compilers: their cache, their queue, and what happens when one dies."""

import asyncio
from contextlib import closing

import psutil
import pytest

from kvgate.engine.text.constraint import Constraint
from kvgate.engine.text.tools import HERMES
from kvgate.gateway.generation import Structure
from kvgate.gateway.prompts import grammar_cache as module
from kvgate.gateway.prompts.grammar_cache import GrammarCache
from kvgate.policies.decisions import RefusedError
from support.gate import until
from support.runner import byte_grammars

OTHER_TESTS_CHILDREN = set()


@pytest.fixture
def grammar_cache():
    OTHER_TESTS_CHILDREN.update(psutil.Process().children())
    with closing(GrammarCache()) as grammar_cache:
        yield grammar_cache
    assert not compilers()


def compilers():
    return [child for child in set(psutil.Process().children()) - OTHER_TESTS_CHILDREN if not has_ended(child)]


def has_ended(child):
    return child.status() == psutil.STATUS_ZOMBIE and child.num_threads() == 1


def suspend(child):
    child.suspend()
    until(lambda: child.status() == psutil.STATUS_STOPPED, "the compiler to stop")


def kill_compilers():
    for child in compilers():
        child.kill()
    until(lambda: not compilers(), "the compilers to end")


def prepare(grammar_cache, regex, tenant="acme"):
    return grammar_cache.prepare(Structure("regex", Constraint("regex", regex), None), "prompt", tenant, [HERMES])


def compiles(grammar_cache, regex, tenant="acme"):
    """Whether it needs a compiler, which then has to be started again."""
    kill_compilers()
    assert asyncio.run(prepare(grammar_cache, regex, tenant))
    return bool(compilers())


def test_a_tenant_compiles_a_grammar_once_until_newer_ones_push_it_out(grammar_cache, monkeypatch):
    monkeypatch.setattr(module, "MAX_CACHED_BYTES", 700)  # two of these
    asked = [("a", "acme"), ("a", "acme"), ("a", "other"), ("a", "acme"), ("b", "acme"), ("a", "acme"), ("a", "other")]
    assert [compiles(grammar_cache, *each) for each in asked] == [True, False, True, False, True, False, True]


def test_an_engine_shares_a_compiled_grammar_within_a_tenant_alone(grammar_cache):
    guides = [asyncio.run(prepare(grammar_cache, "a+", tenant)) for tenant in ("acme", "acme", "other")]
    first, again, others = (byte_grammars(258).compile(guide[HERMES].text).result() for guide in guides)
    assert first is again
    assert first is not others


def test_one_tenants_grammars_neither_fill_the_queue_nor_hold_up_anothers(grammar_cache, monkeypatch):
    monkeypatch.setattr(module, "MAX_WAITING", 6)

    async def scenario():
        await prepare(grammar_cache, "warm")
        [first] = compilers()
        suspend(first)
        flood = [asyncio.create_task(prepare(grammar_cache, f"a{number}")) for number in range(5)]
        refused = await asyncio.gather(*flood[3:], return_exceptions=True)
        assert [error.ruling.reason for error in refused] == ["queue_full"] * 2
        assert await prepare(grammar_cache, "b", "other")
        assert not any(task.done() for task in flood[:3])
        first.resume()
        assert all(await asyncio.gather(*flood[:3]))

    asyncio.run(scenario())


def test_a_request_does_not_wait_for_ever_on_a_compiler_that_is_stuck(grammar_cache, monkeypatch):
    asyncio.run(prepare(grammar_cache, "warm"))
    suspend(compilers()[0])
    monkeypatch.setattr(module, "MAX_WAIT_S", 0.05)

    async def scenario():
        with closing(grammar_cache), pytest.raises(RefusedError, match="waited"):
            await prepare(grammar_cache, "a")

    asyncio.run(scenario())


def test_a_caller_who_leaves_in_mid_compile_frees_no_turn_and_wastes_no_work(grammar_cache):
    async def scenario():
        await prepare(grammar_cache, "warm")
        [first] = compilers()
        suspend(first)
        for regex in ("a", "b"):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(prepare(grammar_cache, regex), 0.1)
            assert compilers() == [first]
        first.resume()
        await prepare(grammar_cache, "c")

    asyncio.run(scenario())
    assert not compiles(grammar_cache, "a")
