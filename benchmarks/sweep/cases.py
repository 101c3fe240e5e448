"""The sweep's cases: a contract, its traffic, and how much of it one run plays."""

from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from itertools import islice, takewhile
from pathlib import Path

from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware
from kvgate.lab.traffic import Arrival, Traffic, open_traffic
from kvgate.lab.traffic.trace import Trace
from kvgate.policies import Contract, load_contract

PROFILE = Path(__file__).parents[2] / "examples/planning/llama-2-70b-4xh100.json"
LONG_CONTEXT_TOKENS = 131_072  # the profile's costs are carried far past the lengths that it was fitted to
_FILES = Path(__file__).with_name("inputs")
_SLICES = 3  # seeds 0, 1 and 2 start a third of a trace apart


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    contract_file: Path
    traffic_file: Path
    rows: int = 2500  # in one slice, if the traffic is a trace
    # A mix plays for its `seconds` at every load, unless it is stretched: then each load has the same requests.
    is_stretched: bool = False
    pool_share: float = 1.0  # of a mix's `seconds`, for which a pool of replicas plays it
    context_tokens: int | None = None  # in place of the profile's
    retries: int | None = None  # in place of the traffic's

    @property
    def contract(self) -> Contract:
        return load_contract(str(self.contract_file))

    @property
    def traffic(self) -> Traffic:
        return _open(self.traffic_file)

    def hardware(self, replicas: int) -> Hardware:
        hardware = Hardware.of(read_profile(PROFILE), replicas)
        context_tokens = self.context_tokens or hardware.capacity.context_tokens
        return replace(hardware, capacity=replace(hardware.capacity, context_tokens=context_tokens))

    def digest(self) -> str:
        """It changes with anything that would make earlier runs of the case incomparable."""
        settings = self.rows, self.is_stretched, self.pool_share, self.context_tokens, self.retries
        files = [file.read_bytes() for file in (self.contract_file, self.traffic_file, PROFILE)]
        return sha256(repr((settings, files)).encode()).hexdigest()[:12]

    @property
    def has_fixed_requests(self) -> bool:
        return self.is_stretched or isinstance(self.traffic, Trace)

    def draw(self, replicas: int, seed: int, rate: float = 1.0) -> tuple[list[Arrival], float]:
        """One run's arrivals, and for how long they come. `rate` is a mix's, for each replica."""
        traffic, share = self.traffic, self.pool_share if replicas > 1 else 1.0
        if isinstance(traffic, Trace):
            first = seed * (traffic.requests // _SLICES) % max(traffic.requests - self.rows + 1, 1)
            rows = list(islice(traffic.arrivals(seed=seed), first, first + self.rows))
            arrivals = [replace(row, at_s=row.at_s - rows[0].at_s) for row in rows]
            seconds = arrivals[-1].at_s
        else:
            seconds = traffic.seconds() * share
            arrivals = list(takewhile(lambda each: each.at_s < seconds, traffic.arrivals(rate * replicas, seed)))
        return [replace(each, retries=self.retries or each.retries) for each in arrivals], seconds


@cache
def _open(file: Path) -> Traffic:
    return open_traffic(file)


def _mix(name: str, title: str, **settings: float) -> Case:
    return Case(name, title, _FILES / f"{name}.yaml", _FILES / f"{name}-mix.yaml", **settings)


MIXED = _mix("mixed", "Short and long prompts", is_stretched=True, pool_share=1 / 3)
REASONING = _mix("reasoning", "Long reasoning", is_stretched=True, pool_share=0.5)
AGENTS = _mix("agents", "Agents' sessions", pool_share=1 / 3)
RETRYING = replace(MIXED, name="retrying", retries=2)  # as OpenAI's clients do


def trace_cases(folder: Path) -> list[Case]:
    mooncake = _FILES / "long-context.yaml", folder / "mooncake_conversation.jsonl"
    return [
        Case("azure_conv", "Azure's conversation trace", MIXED.contract_file, folder / "azure_conv.csv"),
        Case("azure_code", "Azure's code trace", MIXED.contract_file, folder / "azure_code.csv"),
        Case("mooncake", "Mooncake's conversation trace", *mooncake, rows=500, context_tokens=LONG_CONTEXT_TOKENS),
    ]
