"""The room that a step of decodes has for guesses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvgate.engine.scheduling.builder import PlanBuilder
from kvgate.engine.scheduling.plan import Chunk
from kvgate.engine.scheduling.residents import Residents
from kvgate.engine.scheduling.sequence import SequenceState

MAX_GUESSES = 7  # for one sequence in one step, which makes 8 rows: a tile on a CPU, and a captured graph on a GPU


@dataclass(slots=True)
class Opening:
    chunk: Chunk
    sequence: SequenceState
    most: int  # guesses that its blocks and its max_tokens allow


@dataclass(slots=True)
class Openings:
    decodes: Sequence[Opening]  # the whole step
    rows: int  # guesses that the step has room for, in all
    spare_s: float  # what they may add to the step without breaking a budget, even if every one is wrong


Guesser = Callable[[Openings], None]  # sets the `guesses` of any of the chunks


def find_openings(builder: PlanBuilder, residents: Residents, *, may_grow: bool) -> Openings:
    decodes = []
    for chunk in builder.chunks:
        sequence = residents.by_id[chunk.job_id]
        wanted = min(MAX_GUESSES, sequence.last_position - sequence.planned)
        decodes.append(Opening(chunk, sequence, residents.stretch(sequence, wanted, may_grow)))
    # Chunks are in order of standing, and every pace binds the last.
    return Openings(decodes, residents.limit - len(decodes), builder.spare_s(decodes[-1].sequence))
