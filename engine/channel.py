"""The messages between an engine's process and the gateway, as length-prefixed pickles: both ends are trusted."""

import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from typing import Any

from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import Capacity, Runner
from kvgate.engine.scheduling.report import Load, Progress, Report, StepTiming

_LENGTH = struct.Struct("!I")
_REPORT_VALUES, _PROGRESS_VALUES, _LOAD_VALUES, _COSTS_VALUES = (
    attrgetter(*kind.__match_args__) for kind in (Report, Progress, Load, StepCosts)
)
_PROGRESS, _LOAD, _COSTS, _TIMING = map(Report.__match_args__.index, ("progress", "load", "costs", "timing"))
_costs_of = lru_cache(maxsize=1)(StepCosts)  # most reports repeat the last one's

RunnerFactory = Callable[[], Runner]  # picklable, and called in the engine process


@dataclass(frozen=True, slots=True)
class Cancel:
    """A command to abort a job."""

    job_id: int


@dataclass(frozen=True, slots=True)
class Auditing:
    """A command that turns the periodic audit of KV blocks on or off."""

    enabled: bool


@dataclass(frozen=True, slots=True)
class Ready:
    """The first event, sent once the model is loaded and calibrated."""

    capacity: Capacity
    costs: StepCosts


@dataclass(frozen=True, slots=True)
class Failed:
    """The last message of a process that cannot go on."""

    cause: str
    leaked_blocks: bool = False


Command = Job | Cancel | Auditing  # after a first message, the RunnerFactory
Event = Ready | Report | Failed


def frame(message: RunnerFactory | Command | Event) -> bytes:
    payload = pickle.dumps(_flatten(message) if type(message) is Report else message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def _flatten(report: Report) -> list[Any]:
    """A report is sent after every step, and tuples pickle several times as fast as objects do."""
    flat = list(_REPORT_VALUES(report))
    flat[_PROGRESS] = list(map(_PROGRESS_VALUES, report.progress))
    flat[_LOAD], flat[_COSTS] = _LOAD_VALUES(report.load), _COSTS_VALUES(report.costs)
    if timing := report.timing:
        flat[_TIMING] = (*timing.work,), *timing[1:]
    return flat


def _report_of(flat: list[Any]) -> Report:
    flat[_PROGRESS] = list(starmap(Progress, flat[_PROGRESS]))
    flat[_LOAD], flat[_COSTS] = Load(*flat[_LOAD]), _costs_of(*flat[_COSTS])
    if timing := flat[_TIMING]:
        flat[_TIMING] = StepTiming(StepWork(*timing[0]), *timing[1:])
    return Report(*flat)


class Frames:
    """A decoder that turns a byte stream, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def __iter__(self) -> Iterator[object]:
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            payload = buffer[_LENGTH.size : end]
            del buffer[:end]
            message = pickle.loads(payload)
            yield _report_of(message) if type(message) is list else message
