"""The model runners: a plan becomes a batch, the decoder turns that into logits, and the sampler those into tokens."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.execution.adapter_slots import AdapterSlots
from kvgate.engine.execution.devices import STEP_LIMITS, StepLimits
from kvgate.engine.execution.streams import upload
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder, ForwardBatch
from kvgate.engine.sampling.grammars import GrammarCompiler
from kvgate.engine.sampling.logits_processor import LogitsProcessor
from kvgate.engine.sampling.sampler import warm_up
from kvgate.engine.sampling.step import sample_step, sample_step_on_cpu
from kvgate.engine.scheduling.job import Job, PendingResources
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, PENDING, Capacity, Plan, Sampled, blocks_for
from kvgate.engine.scheduling.tiers.interface import Tiers


class DecoderRunner:
    """A `Runner` over any decoder on a CPU. It allocates the decoder's pool."""

    tiers: Tiers | None = None

    def __init__(
        self,
        config: ModelConfig,
        decoder: Decoder,
        total_blocks: int,
        limits: StepLimits = STEP_LIMITS["cpu"],
        *,
        weights_id: str = "",
        device: str = "cpu",
        adapters: AdapterSlots | None = None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self._adapters = adapters
        decoder.allocate(total_blocks)
        self._prepare_sampler(config.vocab_size, limits.sequences, torch.device(device))
        self._decoder = decoder
        self._grammars = grammars
        self._logits_processor = LogitsProcessor()
        self.capacity = Capacity(
            total_blocks=total_blocks,
            context_tokens=config.context_tokens,
            vocab_size=config.vocab_size,
            step_tokens=limits.tokens,
            step_sequences=limits.sequences,
            kv_bytes_per_token=decoder.kv_bytes_per_token,
            weights_id=weights_id,
            device=device,
            adapter_slots=adapters.count if adapters else 0,
            buckets=limits.buckets,
        )

    def prepare(self, job: Job) -> PendingResources:
        grammar = self._grammars.compile(job.grammar) if self._grammars and job.grammar is not None else None
        if not (self._adapters and job.adapter):
            return PendingResources(grammar=grammar)
        bring_in = partial(self._adapters.bring_in, job.adapter)
        return PendingResources(self._adapters.fetch(job.adapter), grammar, bring_in)

    def run(self, plan: Plan) -> list[Sampled]:
        logits = self._decoder.forward(build_batch(plan, self._adapters))
        return sample_step_on_cpu(plan, logits, self._logits_processor, self._sampler)

    def _prepare_sampler(self, vocab_size: int, most_rows: int, device: torch.device) -> None:
        from kvgate.engine.sampling.cpu_sampler import CpuSampler  # only a CPU needs numba

        self._sampler = CpuSampler(vocab_size)


def build_batch(plan: Plan, adapters: AdapterSlots | None = None) -> ForwardBatch:
    """Lay the chunks end to end, in the plan's order. It calls little of numpy, whose code is cold after every step."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    starts, context_lengths, tables = [0], [], []
    for chunk in plan:
        if chunk.logprob_rows:
            logit_rows += range(len(tokens), len(tokens) + chunk.logprob_rows)
        tokens += chunk.tokens
        if chunk.sampling:
            logit_rows += range(len(tokens) - 1, len(tokens) + len(chunk.draft_tokens))
        tokens += chunk.draft_tokens
        start, end = chunk.start, chunk.start + len(tokens) - starts[-1]
        positions += range(start, end)
        starts.append(len(tokens))
        context_lengths.append(end)
        tables.append(table := chunk.blocks[: blocks_for(end)])
        for index in range(start // BLOCK_TOKENS, len(table)):
            first, shift = index * BLOCK_TOKENS, (table[index] - index) * BLOCK_TOKENS
            slots += range(max(start, first) + shift, min(end, first + BLOCK_TOKENS) + shift)

    block_tables = np.zeros((len(plan), max(map(len, tables))), np.int32)
    for row, table in enumerate(tables):
        block_tables[row, : len(table)] = table
    return ForwardBatch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        starts=np.array(starts, np.int32),
        context_lengths=np.array(context_lengths, np.int32),
        block_tables=block_tables,
        logit_rows=np.array(logit_rows, np.int32),
        adapter_slots=adapters.assign([chunk.adapter for chunk in plan]) if adapters else None,
    )


class OverlappingRunner(DecoderRunner):
    """A `QueuingRunner`, which queues a step behind the running one so that a GPU never waits for the host.

    The tokens that one step draws reach the next without leaving the device.
    """

    confirm: Callable[[], None] | None = None  # raises if the device's work was abandoned rather than finished
    _sampled: Tensor  # by the last plan
    _read_sampled: Callable[[], list[int]]  # waits for them
    _row_by_job: Mapping[int, int]  # in `_sampled`; no plan is queued behind one with draft tokens

    def run(self, plan: Plan) -> list[Sampled]:
        output = sample_step(plan, self._decoder.forward(build_batch(plan, self._adapters)), self._logits_processor)
        results = output.results(output.tokens.tolist())
        if self.confirm:
            self.confirm()
        return results

    def queue(self, plan: Plan) -> Callable[[], list[Sampled]]:
        batch = build_batch(plan, self._adapters)
        logits = self._decoder.forward(batch, self._fill_pending(plan, batch))
        # The model's pass is queued by now, so the device stays busy while the host waits for a token and masks.
        output = sample_step(plan, logits, self._logits_processor, self._wait_for_pending)

        on_host = output.tokens.to("cpu", non_blocking=True)
        # Waiting for the whole stream would wait for the next step too.
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        tokens: list[int] = []
        confirm = self.confirm

        def read() -> list[int]:
            if not tokens:
                if copied is not None:
                    copied.synchronize()
                if confirm:
                    confirm()
                tokens.extend(on_host.tolist())
            return tokens

        self._sampled, self._read_sampled = output.tokens, read
        self._row_by_job = {chunk.job_id: row for row, chunk in enumerate([each for each in plan if each.sampling])}
        return lambda: output.results(read())

    def _prepare_sampler(self, vocab_size: int, most_rows: int, device: torch.device) -> None:
        if device.type != "cpu":
            warm_up(vocab_size, most_rows, device)

    def _wait_for_pending(self, job_id: int) -> int:
        return self._read_sampled()[self._row_by_job[job_id]]

    def _fill_pending(self, plan: Plan, batch: ForwardBatch) -> Tensor | None:
        sources = [self._row_by_job[chunk.job_id] for chunk in plan if chunk.tokens is PENDING]
        if not sources:
            return None
        pending = batch.tokens < 0
        batch.tokens[pending] = 0
        source_rows = np.full_like(batch.tokens, -1)
        source_rows[pending] = sources
        known, rows = upload(self._sampled.device, batch.tokens, source_rows)
        # A row that was not finite feeds token 0 to a sequence whose results are about to be dropped.
        return torch.where(rows < 0, known, self._sampled.index_select(0, rows.clamp(min=0)).clamp(min=0))
