"""The cost of bringing KV back from a tier, and the rules of waiting for it that the engine and admission share."""

from typing import NamedTuple

from kvgate.costs.step import StepCosts

COPY_SHARE = 0.5  # of a step's time, for the copies beside it. The rest is a margin for a bus that has become busier.
WAIT_SHARE = 0.5  # of the time that computing the blocks would take
SHORTEST_WAIT_S = 0.01  # a job that may not wait even this long does not ask
LONGEST_WAIT_S = 10.0  # or the engine would seem to have hung


class FetchCosts(NamedTuple):
    """The time of a read from the shared tier."""

    first_s: float = 0.0  # for its first block
    block_s: float = 0.0  # for each other

    def of(self, blocks: int) -> float:
        return self.first_s + (blocks - 1) * self.block_s


class TierCosts(NamedTuple):
    """The measured speeds of one engine's tiers."""

    round_trip_s: float  # for one block of many, from the device to the host and back
    fetch: FetchCosts | None = None  # None: there is no shared tier, or it is not being read

    def of_restore(self, blocks: int, *, beside_steps: bool) -> float:
        """A pool that has evicted a prefix is full, so for each block that comes back another is saved."""
        return blocks * self.round_trip_s / (COPY_SHARE if beside_steps else 1)


def fetch_wait_s(costs: StepCosts, start: int, tokens: int) -> float:
    """The longest that a job waits for these prompt tokens to be fetched. 0 if it computes them without asking."""
    wait_s = min(WAIT_SHARE * costs.of_prefill(start, tokens), LONGEST_WAIT_S)
    return wait_s if wait_s >= SHORTEST_WAIT_S else 0.0
