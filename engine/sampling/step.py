"""The sampling of one step: raw logprobs first, then the logits processor, then the sampler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.sampling.logits_processor import LogitsProcessor, PendingToken
from kvgate.engine.sampling.sampler import NOT_FINITE, sample, to_device_of
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import Chunk, Plan, Sampled, SampledWithLogprobs
from kvgate.engine.scheduling.report import Logprob

if TYPE_CHECKING:
    from kvgate.engine.sampling.cpu_sampler import CpuSampler


class LogprobTensors:
    """The logprobs of some rows of logits, on the device. `counts` maps each row to its number of top tokens."""

    def __init__(self, logits: Tensor, counts: dict[int, int]) -> None:
        self._counts = counts
        self._rows = to_device_of(logits, list(counts), np.int64)
        self._logprobs = logits.index_select(0, self._rows).log_softmax(1)
        self._on_host: Sequence[Tensor] = ()

    def choose(self, tokens: Tensor) -> None:
        """Keep the logprob of one token for each of its own rows, and start the copy to the host."""
        chosen = self._logprobs.gather(1, tokens.long().clamp(min=0)[:, None])[:, 0]
        top = self._logprobs.topk(max(self._counts.values()))
        self._on_host = [each.to("cpu", non_blocking=True) for each in (chosen, top.indices, top.values)]
        del self._logprobs

    def choose_among(self, tokens: Tensor) -> None:
        """Like `choose`, given a token for every row of the logits."""
        self.choose(tokens.index_select(0, self._rows))

    def read(self) -> list[Logprob]:
        rows = zip(self._counts.values(), *(each.tolist() for each in self._on_host), strict=True)
        return [
            Logprob(logprob, tuple(zip(tokens[:count], logprobs[:count], strict=True)))
            for count, logprob, tokens, logprobs in rows
        ]


@dataclass(slots=True)
class SamplerOutput:
    """A step's sampled tokens and logprobs, which may still be on their way from the device."""

    plan: Plan
    tokens: Tensor  # on the device
    logprobs: LogprobTensors | None = None
    prompt_logprobs: LogprobTensors | None = None

    def results(self, tokens: list[int]) -> list[Sampled]:
        """One result for each chunk. Call it once the device has finished, with the host's copy of `tokens`."""
        results = by_chunk(self.plan, tokens)
        if not (self.logprobs or self.prompt_logprobs):
            return results
        logprobs, prompt_logprobs = (each.read() if each else () for each in (self.logprobs, self.prompt_logprobs))
        return _with_logprobs(self.plan, results, logprobs, prompt_logprobs)


def sample_step(
    plan: Plan, logits: Tensor, processor: LogitsProcessor, pending: PendingToken | None = None
) -> SamplerOutput:
    """Queue a plan's sampling. Waits for the previous step only if a penalty or a grammar needs a `pending` token."""
    if not any(chunk.logits_state for chunk in plan):
        return SamplerOutput(plan, sample(logits, *_draws(plan)))
    with torch.inference_mode():
        prompt_logprobs = None
        if prompt := _prompt_rows(plan):
            prompt_logprobs = LogprobTensors(logits, prompt.counts)
            prompt_logprobs.choose(to_device_of(logits, prompt.targets, np.int64))
            logits = prompt.removed_from(logits)
        logprobs = LogprobTensors(logits, counts) if (counts := _logprob_counts(plan)) else None
        processor.apply(logits, plan, pending, may_wait=False)
        tokens = sample(logits, *_draws(plan))
        if logprobs:
            logprobs.choose_among(tokens)
    return SamplerOutput(plan, tokens, logprobs, prompt_logprobs)


def sample_step_on_cpu(plan: Plan, logits: Tensor, processor: LogitsProcessor, sampler: "CpuSampler") -> list[Sampled]:
    if not any(chunk.logits_state for chunk in plan):
        return by_chunk(plan, sampler.sample(logits, *_draws(plan)))
    prompt_logprobs: Sequence[Logprob] = ()
    if prompt := _prompt_rows(plan):
        prompt_logprobs = sampler.logprobs(logits, prompt.counts, prompt.targets)
        logits = prompt.removed_from(logits)
    counts, edited = _logprob_counts(plan), logits
    if any(map(_edits_logits, plan)):
        with torch.inference_mode():
            processor.apply(edited := logits.clone() if counts else logits, plan, None, may_wait=True)
    tokens = sampler.sample(edited, *_draws(plan))
    logprobs = sampler.logprobs(logits, counts, [tokens[row] for row in counts])
    return _with_logprobs(plan, by_chunk(plan, tokens), logprobs, prompt_logprobs)


def by_chunk(plan: Plan, tokens: list[int]) -> list[Sampled]:
    results: list[Sampled] = []
    end = 0
    for chunk in plan:
        start, end = end, end + (1 + len(chunk.draft_tokens) if chunk.sampling else 0)
        sampled = tokens[start:end]
        results.append(sampled[: sampled.index(NOT_FINITE)] or None if NOT_FINITE in sampled else sampled)
    return results


def _with_logprobs(
    plan: Plan, results: list[Sampled], logprobs: Iterable[Logprob], prompt_logprobs: Iterable[Logprob]
) -> list[Sampled]:
    logprobs, prompt_logprobs = iter(logprobs), iter(prompt_logprobs)
    for index, chunk in enumerate(plan):
        if chunk.logits_state and chunk.logits_state.top_logprobs is not None:
            result = SampledWithLogprobs(results[index] or ())
            result.logprobs = list(islice(logprobs, 1 + len(chunk.draft_tokens) if chunk.sampling else 0))
            result.prompt_logprobs = list(islice(prompt_logprobs, chunk.logprob_rows))
            results[index] = None if results[index] is None else result
    return results


def _edits_logits(chunk: Chunk) -> bool:
    state, sampling = chunk.logits_state, chunk.sampling
    return bool(state and sampling and (state.matcher or state.min_tokens or sampling.logit_bias or sampling.penalizes))


def _logprob_counts(plan: Plan) -> dict[int, int]:
    """For each sampled row that reports logprobs, its number of top tokens."""
    states = [chunk.logits_state for chunk in plan if chunk.sampling for _ in range(1 + len(chunk.draft_tokens))]
    return {row: each.top_logprobs for row, each in enumerate(states) if each and each.top_logprobs is not None}


def _draws(plan: Plan) -> tuple[list[Sampling], list[int]]:
    """Each sampled row's parameters, and the position of its new token."""
    samplings, positions = [], []
    for chunk in plan:
        if sampling := chunk.sampling:
            first = chunk.start + len(chunk.tokens)
            for position in range(first, first + 1 + len(chunk.draft_tokens)):
                samplings.append(sampling)
                positions.append(position)
    return samplings, positions


class _PromptRows(NamedTuple):
    """The rows of a step's logits that give a prompt's logprobs."""

    counts: dict[int, int]  # the number of top tokens of each
    targets: list[int]  # the prompt's token after each
    sampled_rows: list[int]  # all the others

    def removed_from(self, logits: Tensor) -> Tensor:
        return logits.index_select(0, to_device_of(logits, self.sampled_rows, np.int64))


def _prompt_rows(plan: Plan) -> _PromptRows | None:
    if not any(chunk.logprob_rows for chunk in plan):
        return None
    counts: dict[int, int] = {}
    targets: list[int] = []
    sampled_rows: list[int] = []
    row = 0
    for chunk in plan:
        if chunk.logprob_rows and chunk.logits_state:
            counts |= dict.fromkeys(range(row, row := row + chunk.logprob_rows), chunk.logits_state.top_logprobs or 0)
            targets += chunk.logits_state.tokens[chunk.start + 1 : chunk.start + 1 + chunk.logprob_rows]
        if chunk.sampling:
            sampled_rows += range(row, row := row + 1 + len(chunk.draft_tokens))
    return _PromptRows(counts, targets, sampled_rows)
