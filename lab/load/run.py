"""One whole run: the survey, then one rate or a search over rates."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile

from kvgate.lab.load import BenchError
from kvgate.lab.load.client.survey import survey
from kvgate.lab.load.client.target import Keys, Target, open_session
from kvgate.lab.load.result import Bench, Trial
from kvgate.lab.load.trial import Progress, play
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.contract.model import Contract

MAX_PROMPT_TOKENS = 1 << 21
MAX_PER_SECOND = 20_000


@dataclass(frozen=True, slots=True)
class Plan:
    contract: Contract
    traffic: Traffic
    url: str
    rate: float
    seed: int
    seconds: float  # of each rate's traffic, at most
    search: bool
    model: str | None
    keys: Keys = field(repr=False)

    def arrivals(self, rate: float) -> Iterator[Arrival]:
        return takewhile(lambda arrival: arrival.at_s <= self.seconds, self.traffic.arrivals(rate, self.seed))

    def check(self, rate: float) -> None:
        """Raises BenchError for traffic that no single process could send."""
        for count, arrival in enumerate(self.arrivals(rate)):
            if (tokens := arrival.prompts * arrival.prompt_tokens) > MAX_PROMPT_TOKENS:
                raise BenchError(f"a prompt has {tokens:,} tokens; the limit is {MAX_PROMPT_TOKENS:,}")
            if arrival.batch:
                raise BenchError("the traffic has lines of batch jobs, which bench cannot send; take them out of it")
            if count > MAX_PER_SECOND * (1 + arrival.at_s):
                raise BenchError(f"rate {rate:g} gives over {MAX_PER_SECOND:,} requests a second; lower --rate")


async def run_bench(
    plan: Plan, progress_of: Callable[[float], AbstractContextManager[Progress]], on_trial: Callable[[Trial], None]
) -> Bench:
    """`progress_of` takes a rate. Raises BenchError."""
    plan.check(plan.rate)
    async with open_session() as session:
        target = Target(session, plan.url, plan.contract, plan.keys, plan.model)
        target = await survey(target, plan.arrivals(plan.rate))
        bench = Bench(plan.url, plan.search, ())
        rate: float | None = plan.rate
        while rate is not None:
            seconds = min(plan.seconds, plan.traffic.seconds(rate))
            with progress_of(rate) as progress:
                trial = await play(target, plan.arrivals(rate), rate, seconds, progress)
            on_trial(trial)
            bench = Bench(plan.url, plan.search, (*bench.trials, trial))
            if (rate := bench.next_rate()) is not None:
                plan.check(rate)
        return bench
