"""One schedule: a gateway is started, stormed, left to recover, asked once more and stopped."""

import asyncio
import json
import logging
import os
import random
import re
import sqlite3
import sys
from collections import Counter
from contextlib import ExitStack, closing, suppress
from decimal import Decimal
from functools import partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from kvgate.gateway import service
from kvgate.gateway.backends import embedded, fleet
from kvgate.gateway.backends.upstream import pool
from kvgate.gateway.batches.lane import LineExecutor
from kvgate.gateway.cluster import client, node
from kvgate.gateway.config import contract_file
from kvgate.gateway.errors import StateError
from kvgate.gateway.http.routes import APIS, build_router
from kvgate.gateway.limits import Limits
from kvgate.gateway.quotas.daily import FILE_NAME, DailyUsage
from kvgate.policies.admission.sessions import MAX_PAUSE_S
from kvgate.policies.contract.build import build_contract
from kvgate.policies.contract.load import CheckResult, check_file
from kvgate.policies.quotas import DAY_S, utc_day
from support.quotas import NOON
from support.schedules import contracts
from support.schedules.books import (
    QuotaBook,
    check_admission,
    check_ending,
    check_observed,
    check_sessions,
    check_timing,
    current_caller,
)
from support.schedules.callers import Caller, Line, random_request
from support.schedules.engines import Process, TimedRunner
from support.schedules.loop import VirtualLoop
from support.schedules.store import FAULTS, Wire
from support.schedules.upstream import Servers

_STORM_MS = 500
_RECOVERY_S = 45.0  # under the 60 s after which a waiter that nobody would ever start is refused
_SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # SQLite waits for a real disk
_LIMITS = {
    "step_timeout_s": 0.3,
    "restart_pause_s": 0.02,
    "restart_stable_s": 0.3,
    "restart_tries": 12,
    "upstream_check_every_s": 0.4,
    "upstream_first_token_s": 0.5,
    "upstream_idle_s": 0.3,
    "store_timeout_s": 0.2,
    "lease_s": 4.0,
    "stall_timeout_s": 0.4,
    "drain_s": 0.2,
    "watch_every_s": 1e6,
}


def run_schedule(seed, tokenizer, redis):
    """How often each kind of event happened, and a digest of all that callers saw. Raises AssertionError."""
    with TemporaryDirectory(dir=_SCRATCH) as folder, ExitStack() as stack:
        world = World(seed, Path(folder), redis)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)  # the gateway's own jitter
        for owner, name, stand_in in world.stand_ins(tokenizer):
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(asyncio.Runner(loop_factory=lambda: world.loop)).run(world.run())
    return world.seen, world.story.hexdigest()


class World:
    def __init__(self, seed, folder, redis):
        rng = self.rng = random.Random(seed)
        self.loop = VirtualLoop(rng)
        self.seen, self.story = Counter(), sha256()
        self.is_stormy = self.disk_fails = False
        self.processes, self.callers, self.faults = [], [], []
        self.servers = Servers(self)
        self.wire = Wire(self, redis) if rng.random() < 0.3 else None
        self._began_s = NOON + (DAY_S / 2 - 0.7 if rng.random() < 0.1 else 0)
        self._epoch_s = self._began_s - self.loop.time()
        self._folder, self._has_keys = folder, rng.random() < 0.25
        state = {"dir": str(folder)} | ({"redis": {"url": "redis://store.invalid"}} if self.wire else {})
        self.contract = contracts.random_contract(rng, contracts.random_backends(rng), state, self._has_keys)
        self._reloading = asyncio.Lock()

    def unix_s(self):
        return self._epoch_s + self.loop.time()

    @property
    def has_seen_midnight(self):
        return utc_day(self.unix_s()) > utc_day(self._began_s)

    def stand_ins(self, tokenizer):
        """All that is not the real thing: each is a clock, a process, a disk, a network or a short cut."""

        async def load_tokenizer(model, **_):
            return tokenizer

        def read_day(usage, tenants, day, read=DailyUsage.read):
            if self.disk_fails:
                raise StateError("Cannot read daily usage.")
            return read(usage, tenants, day)

        def read_contract(path):
            """Parsing YAML would take a fifth of the time, so a file that is known to be sound mostly skips it."""
            if self._is_sound and self.rng.random() < 0.95:
                return CheckResult(build_contract(json.loads(path.read_text(), object_hook=_with_money), path), ())
            return check_file(path)

        return [
            (contract_file, "check_file", read_contract),
            (embedded, "EngineProcess", partial(Process, self)),
            (fleet, "_load_tokenizer", load_tokenizer),
            (pool, "ConnectionPool", lambda: self.servers),
            (client, "Redis", self.wire),
            (DailyUsage, "read", read_day),
            (service, "LocalQuotaStore", partial(service.LocalQuotaStore, clock=self.unix_s)),
            (node, "SharedQuotaStore", partial(node.SharedQuotaStore, clock=self.unix_s)),
            (logging.Logger, "callHandlers", lambda _, record: self._note_log(record)),
        ]

    async def run(self):
        """A fault found in a callback or in another task ends the schedule too."""
        self._life = asyncio.create_task(self._live())
        self.loop.set_exception_handler(lambda _, context: self._fail(context.get("exception") or context["message"]))
        await asyncio.wait([self._life])
        if self.faults:
            raise self.faults[0]
        self._life.result()

    def _fail(self, fault):
        if not self.faults:
            self.faults.append(fault if isinstance(fault, Exception) else AssertionError(fault))
            self.loop.call_soon(self._life.cancel)

    def _note_log(self, record):
        if (error := sys.exception()) and re.search("failed(\n| inside)|internal error", record.getMessage()):
            self._fail(error)

    async def _live(self):
        rng = self.rng
        self._write_contract(json.dumps(self.contract))
        limits = Limits(**_LIMITS, **contracts.some(rng, 0.4, tiny_body_bytes=(0,), unsent_bytes=(1500,)))
        log = self._folder / "requests.jsonl"
        options = service.GatewayOptions(
            request_log=log, limits=limits, runner_for=self._runner_for, clock=self.loop.time
        )
        gateway = self.gateway = service.Gateway(self._folder / "contract.yaml", options)
        self._app = build_router(gateway)
        async with gateway.running():
            self._watch()
            self._lane = LineExecutor(gateway, APIS)
            await gateway.loading_over.wait()
            try:
                await self._storm()
                if not gateway.draining:
                    await self._recover()
                await gateway.drain()
                assert not self._book.held, "a lease outlived its request"
            finally:
                self.loop.between_turns = lambda at_rest: None
        assert gateway.failure is None, gateway.failure
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        logged = [line["id"] for line in lines]
        recorded = [caller.records[0].id for caller in self.callers]
        assert sorted(logged) == sorted(recorded), "the request log does not have each request once"
        self._check_stored_days()
        self._check_ledger(lines)
        self.seen.update(requests=len(logged), midnights=self.has_seen_midnight)

    def _runner_for(self, spec, replica):
        rng = self.rng
        sizes = {"step_tokens": rng.choice((24, 64)), "step_sequences": rng.choice((3, 8, 8))}
        return lambda: TimedRunner(total_blocks=rng.choice((7, 8, 10, 16)), context_tokens=192, **sizes)

    def _watch(self):
        gateway, record = self.gateway, self.gateway.telemetry.record
        self._book = QuotaBook(self)

        def note_record(entry):
            current_caller.get().records.append(entry)
            record(entry)

        def check(at_rest):
            self.seen["turns"] += 1
            try:
                check_admission(gateway.dispatcher)
                check_sessions(gateway.dispatcher)
                self._book.check(at_rest)
            except Exception as error:
                self._fail(error)

        gateway.telemetry.record, self.loop.between_turns = note_record, check

    async def _storm(self):
        rng, self.is_stormy = self.rng, True
        stems = ["".join(rng.choices("abcdefgh ", k=52)) for _ in range(2)]
        bursts_ms = [120 + rng.randrange(_STORM_MS) for _ in range(2)]
        events = [
            (rng.choice(bursts_ms) + rng.choice((0, 1, 5, rng.randrange(300))), partial(self._request, stems))
            for _ in range(rng.randint(4, 11))
        ]
        events += [  # a little ahead of a burst, which will then preempt them
            (rng.choice(bursts_ms) - rng.randrange(120), partial(self._request, stems, is_line=True))
            for _ in range(rng.choice((0, 1, 3)))
        ]
        mishaps = [self._harm_engine] * 3 + [self._lose_store] * (10 if self.wire else 1) + [self._reload] * 3
        mishaps += [self._lose_upstream] * 3 * (contracts.UPSTREAM in self.contract["backends"]) + [self._freeze]
        events += [
            (rng.choice(bursts_ms) + rng.randint(-30, 250), mishap)
            for mishap in rng.choices(mishaps, k=rng.randint(0, 4))
        ]
        if rng.random() < 0.08:
            events.append((rng.choice(bursts_ms) + rng.randrange(200), self._drain))

        async def at(ms, event):
            await asyncio.sleep(ms / 1000)
            await event()

        with suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_S) as self._patience:
                await asyncio.gather(*(at(ms, event) for ms, event in events))
        assert not self._patience.expired(), "a request never ended"
        self.is_stormy = False

    async def _request(self, stems, is_line=False):
        rng = self.rng
        tenant, body = random_request(rng, self.contract, stems)
        caller = Caller(f"r{len(self.callers)}", tenant, body, pause_s=rng.choice([0] * 17 + [0.01, 0.1, 0.5]))
        if is_line:
            caller = Line(caller.label, tenant, body, self.gateway)
        if rng.random() < 0.15:
            self.loop.call_later(rng.choice((0, 1, 2, 5, *rng.sample(range(300), 3))) / 1000, caller.hang_up)
        elif rng.random() < 0.1:
            caller.hangs_up_after = rng.randint(1, 4)
        await self._call(caller)
        while "prompt_cache_key" in body and caller.status == 200 and rng.random() < 0.5:  # its session goes on
            await asyncio.sleep(rng.choice((0, 0.01, 0.1)))
            await self._call(caller := Caller(f"r{len(self.callers)}", tenant, body))

    async def _call(self, caller):
        self.callers.append(caller)
        current_caller.set(caller)
        policy = self.gateway.policy
        await caller.call(self._lane if isinstance(caller, Line) else self._app)
        check_ending(caller)
        check_observed(caller, policy.contract if policy is self.gateway.policy else None)
        if not self.seen["freezes"]:
            check_timing(caller)
        [record], seen = caller.records, self.seen
        admission, said = (
            record.admission,
            [f"{r.decision}: {r.reason}" if r.reason else r.decision for r in record.rulings],
        )
        seen.update([*map(str, said), f"ended: {record.finish_reason or 'refused'}"])
        seen.update(f"would {ruling.decision}" for ruling in record.would)
        if admission:
            running = "decoding" if admission.usage.generated_tokens else "prefilling"
            stage = "waiting" if admission.started_s is None else running
            seen[f"cancelled while {stage}"] += record.finish_reason == "cancelled"
            seen["several choices"] += bool(admission.children)
            seen["prefix hits"] += admission.usage.cached_tokens > 0
            seen["batch lines" if record.params.batch else "sent to the lane"] += admission.in_batch_lane
            seen["later turns"] += admission.continues_session
            seen["tried again"] += admission.failed_on is not None
            seen["outlived a reload"] += admission.classified.traffic_class not in self._classes()
        story = (
            caller.label,
            self.loop.time(),
            caller.status,
            said,
            caller.charges,
            caller.headers.get("retry-after-ms"),
        )
        self.story.update(repr(story).encode())

    def _classes(self):
        return self.gateway.policy.contract.traffic_classes.values()

    async def _harm_engine(self):
        if running := [process for process in self.processes if process.is_running]:
            process, harm = self.rng.choice(running), self.rng.choice(("crashes", "crashes", "hangs", "slowdowns"))
            if harm == "slowdowns":
                process.runner.slowdown = 4
            elif harm == "hangs" and process.jobs:
                process.hang()
                self.loop.call_later(2, process.crash)  # should its jobs be cancelled before it is found out
            else:
                process.crash()
            self.seen[f"engine {harm}"] += 1

    async def _lose_upstream(self):
        hosts = {url.split("/")[2] for url in self.rng.sample(contracts.URLS, 2)}
        self.seen["upstream outages"] += 1
        self.servers.away |= hosts
        await asyncio.sleep(self.rng.choice((0.03, 0.5)))
        self.servers.away -= hosts

    async def _lose_store(self):
        fault = self.rng.choice((*FAULTS, "emptied")) if self.wire else "disk"
        self.seen[f"store outages: {fault}"] += 1
        if fault == "disk":
            self.disk_fails = True
        elif fault == "emptied":
            self.wire.empty()
        else:
            self.wire.fault = fault
        await asyncio.sleep(self.rng.choice((0.01, 0.1, 0.5)))
        self.disk_fails = False
        if self.wire:
            self.wire.fault = None

    async def _freeze(self):
        """The whole machine stands still."""
        pause_s = self.rng.choice((0.3, 2, 70))
        self.seen["freezes"] += 1
        self._patience.reschedule(self._patience.when() + pause_s)
        self.loop.now_s += pause_s

    async def _drain(self):
        self.seen["drains"] += 1
        await self.gateway.drain()

    async def _reload(self):
        async with self._reloading:
            await self._switch_to(*contracts.edited(self.rng, self.contract, self._has_keys))

    async def _switch_to(self, kind, text):
        gateway = self.gateway
        policy, last = gateway.policy, gateway.last_reload
        self._write_contract(text, is_sound=kind not in ("cut short", "unknown name"))
        gateway.file.ask_for_reload()
        await self._until(lambda: gateway.last_reload is not last, "a reload", every_s=0.02)
        outcome = gateway.last_reload
        is_applied = outcome.outcome == "applied"
        assert is_applied == (gateway.policy is not policy), "a reload's outcome is not what it did"
        assert is_applied == (kind == "valid") or "Cannot read daily" in outcome.message, f"{kind}: {outcome}"
        self.seen[f"reloads: {kind}"] += 1
        if is_applied:
            old, new = policy.contract.traffic_classes, gateway.policy.contract.traffic_classes
            self.seen["reloads that change a mode"] += any(
                old[name].mode != new[name].mode for name in old.keys() & new
            )
            self.contract = json.loads(text)

    def _write_contract(self, text, is_sound=True):
        self._is_sound = is_sound
        (self._folder / "contract.yaml").write_text(text)

    async def _recover(self):
        gateway = self.gateway

        def is_idle():
            for state in gateway.dispatcher.states().values():
                load = state.load
                assert load.free_blocks + load.cached_blocks + load.held_blocks == load.total_blocks
                if load.held_blocks or load.prefill or load.decode or state.pressure_percent or not state.up:
                    return False
            replicas = [each for queue in gateway.dispatcher.upstream_queues().values() for each in queue.pool.members]
            if any(each.backoff.avoid_until_s > self.loop.time() for each in replicas):  # it has asked for a pause
                return False
            engines = [engine._process for engine in gateway.fleet.every_engine]
            are_up = all(each and each.is_running and not each.core.busy for each in engines)
            return are_up and not self.servers.open_replies and (not self.wire or self._book.is_in_step)

        assert not gateway.in_flight.count
        assert not gateway.dispatcher._open, "the dispatcher still holds a request"
        await self._until(is_idle, "everything to be idle and up")
        tenant = next(iter(self.contract["tenants"]))
        for name in ("ordinary", "ordinary again"):
            await self._call(caller := Caller(name, tenant, {"prompt": "Hello", "max_tokens": 2, "temperature": 0}))
            if caller.records[0].rulings[-1].reason != "sessions_full":
                break
            await asyncio.sleep(MAX_PAUSE_S)  # room is kept for paused sessions, but for no longer than this
        # Only what the tenant has really spent may stand in its way.
        rule = caller.records[0].rulings[-1].rule or ""
        is_spent = caller.status == 429 and "max_concurrent" not in rule
        assert caller.status == 200 or is_spent, f"an ordinary request got {caller.content}"
        self.seen["ordinary requests served"] += caller.status == 200
        for queue in gateway.dispatcher._controller.queues.values():
            later = queue.sessions.counts(self.loop.time() + 2 * MAX_PAUSE_S)
            assert not any(each.live or each.paused or each.kept_tokens for each in later.values()), "room stays held"

    async def _until(self, condition, what, every_s=0.1):
        gives_up_s = self.loop.time() + _RECOVERY_S + 4 * 70
        while not condition():
            assert self.loop.time() < gives_up_s, f"waited in vain for {what}"
            await asyncio.sleep(every_s)

    def _check_ledger(self, lines):
        logged, stored = Counter(), Counter()
        for line in lines:
            if charge := line["charge"]:
                figures = 1, charge["prompt"], charge["cached"], charge["generated"], Decimal(charge["cost"] or 0)
                logged.update({(line["tenant"], charge["day"], index): n for index, n in enumerate(figures)})
        if self.wire:
            if self.wire.fault:  # the gateway has stopped in an outage
                return
            rows = self.wire.ledgers()
        elif lines and (self._folder / FILE_NAME).exists():
            with closing(sqlite3.connect(self._folder / FILE_NAME)) as file:
                rows = [row[1:] for row in file.execute("SELECT * FROM daily_charges")]
        else:
            rows = []
        for day, tenant, *figures in rows:
            stored.update({(tenant, day, index): Decimal(n) for index, n in enumerate(figures)})
        assert stored == logged, "the ledger and the log disagree"

    def _check_stored_days(self):
        if self.wire or not (self._folder / FILE_NAME).exists():
            return
        with closing(sqlite3.connect(self._folder / FILE_NAME)) as file:
            rows = file.execute("SELECT tenant, strftime('%s', day) / 86400, tokens FROM daily_usage").fetchall()
        assert {(tenant, day): n for tenant, day, n in rows} == +self._book.charged, "the stored usage is off"


def _with_money(mapping):
    return {key: Decimal(str(n)) if key.endswith(("_per_million", "_per_month")) else n for key, n in mapping.items()}
