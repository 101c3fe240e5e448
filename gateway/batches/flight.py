"""Keeps a job's lines going through the batch lane, and saves each answer."""

import asyncio
import random
from collections import deque
from pathlib import Path

from kvgate.gateway.batches.errors import StorageError
from kvgate.gateway.batches.lines import read_body
from kvgate.gateway.batches.objects import ROUTES, Answer, Line
from kvgate.gateway.batches.storage import results
from kvgate.gateway.batches.window import Seat
from kvgate.gateway.batches.work import Work
from kvgate.gateway.http.lane import Result
from kvgate.policies.decisions import Reason

MAX_STRIKES = 5
_LONGEST_PAUSE = 30  # in ticks, for a line that no backend started
_LONGEST_PAUSE_AFTER_FAILURE = 600  # it may be what brings the backend down


class Flight:
    def __init__(self, work: Work, path: Path, seat: Seat) -> None:
        self._work = work
        self._path = path
        self._seat = seat
        self._tasks: set[asyncio.Task[None]] = set()
        self._unsaved: list[Answer] = []
        self._successes = 0

    async def run(self) -> None:
        """Until every line has a result, or the job is over. Lines cut short have none, so they can run later."""
        try:
            await self._feed()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._save()

    async def _feed(self) -> None:
        work = self._work
        ahead: deque[Line] = deque()
        last, is_read = 0, False
        while not work.is_over and (self._tasks or self._unsaved or not is_read):
            work.changed.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                task.result()
            try:
                await self._save()
                if not ahead and not is_read:
                    ahead.extend(await work.folder.call(results.unanswered, work.batch, last))
                    last, is_read = (ahead[-1].number, False) if ahead else (last, True)
            except StorageError as error:  # the answers stay in memory, and no more lines start
                await work.pause(error)
                continue
            while ahead and work.may_start_lines and not work.no_room and self._has_room():
                self._start(ahead.popleft())
            if ahead or (is_read and self._tasks):
                await work.changed.wait()

    async def _save(self) -> None:
        if answers := self._unsaved[:]:
            await self._work.folder.call(results.save, self._work.batch, answers)
            del self._unsaved[: len(answers)]

    def _has_room(self) -> bool:
        self._seat.weight = self._work.require_caller().terms.weight
        return self._work.window.has_room(self._seat)

    def _start(self, line: Line) -> None:
        self._seat.approaching += 1
        self._seat.bytes += line.length
        task = asyncio.create_task(self._answer(line))
        task.add_done_callback(lambda _: self._leave(line))
        self._tasks.add(task)

    def _leave(self, line: Line) -> None:
        self._seat.approaching -= 1
        self._seat.bytes -= line.length
        self._work.changed.set()

    async def _answer(self, line: Line) -> None:
        work = self._work
        body = await work.folder.work(read_body, self._path, line, work.batch.traffic_class)
        strikes, pause, successes = 0, 1, self._successes
        while True:
            if work.may_start_lines:
                result = await self._try(body)
                if not _may_succeed_later(result):
                    break
                if result.backend is not None:
                    # Only while the backend serves others is a failure held against the line.
                    strikes += self._successes > successes or work.engine_is_up(result.backend)
                    successes = self._successes
                    if strikes == MAX_STRIKES:
                        break
                pause = min(2 * pause, _LONGEST_PAUSE_AFTER_FAILURE if result.backend else _LONGEST_PAUSE)
            await asyncio.sleep(work.tick_s * pause * random.uniform(0.25, 0.75))
        self._successes += result.status == 200
        self._unsaved.append(Answer(line, result.status, result.request_id, result.body))

    async def _try(self, body: bytes) -> Result:
        seat, work = self._seat, self._work
        admitted = 0

        def on_admitted() -> None:
            nonlocal admitted
            admitted = 1
            seat.approaching -= 1
            seat.admitted += 1
            work.changed.set()

        try:
            return await work.lane.run(work.require_caller, ROUTES[work.batch.endpoint], body, on_admitted)
        finally:
            seat.approaching += admitted
            seat.admitted -= admitted


def _may_succeed_later(result: Result) -> bool:
    reason = result.refusal and result.refusal.reason
    return result.status in (429, 503) or reason is Reason.UNKNOWN_TENANT
