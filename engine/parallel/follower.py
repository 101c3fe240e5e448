"""The process of a rank other than the lead: it loads its shard, and then makes the calls that the lead sends."""

import gc
import os
import pickle
import sys
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.process.lifeline import log_fault
from kvgate.engine.tracebacks import cause_of, serving

BEAT_S = 0.25
_LONGEST_CAUSE = 2000  # so that a message is one write, and a process that stops cannot leave half of it


@dataclass(frozen=True, slots=True)
class Call:
    method: str  # of `Rank`
    arguments: tuple[Any, ...]
    answered: bool = False
    is_serving: bool = field(default_factory=serving.is_set)  # whether the lead is


@dataclass(frozen=True, slots=True)
class Answer:
    value: int | None


@dataclass(frozen=True, slots=True)
class Fault:
    cause: str


def main() -> NoReturn:
    """The argument is the socket's descriptor. The first message holds the arguments of `load_rank`."""
    lead, sending = Connection(int(sys.argv[1])), threading.Lock()

    def tell(message: Answer | Fault | None) -> None:
        with sending:
            lead.send(message)

    def beat() -> NoReturn:
        try:
            while True:
                tell(None)
                time.sleep(BEAT_S)
        finally:
            os._exit(0)  # the lead hung up

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        from kvgate.engine.parallel.rank import load_rank

        rank = load_rank(*pickle.loads(lead.recv_bytes()))
        gc.collect()
        gc.freeze()
        tell(Answer(None))
        while True:
            call = pickle.loads(lead.recv_bytes())
            if call.is_serving:
                serving.set()
            result = getattr(rank, call.method)(*call.arguments)
            if call.answered:
                tell(Answer(result))
    except (EOFError, ConnectionError):
        os._exit(0)
    except ModelError as error:
        tell(Fault(str(error)[:_LONGEST_CAUSE]))
    except BaseException as error:  # a panic in a Rust library is no Exception
        log_fault(error)
        tell(Fault(cause_of(error)[:_LONGEST_CAUSE]))
    while True:  # until the lead kills it: an exit would make its neighbours fail too, and hide who was first
        time.sleep(BEAT_S)
