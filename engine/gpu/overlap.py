"""A runner that queues a step behind the one that is running, so that a GPU never waits for the host."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.gpu.transfer import upload
from kvgate.engine.model.decoder import Batch
from kvgate.engine.runner import DecoderRunner, build_batch, by_chunk, draw
from kvgate.engine.scheduling.plan import PENDING, Plan, Sampled


class OverlappingRunner(DecoderRunner):
    """A `QueuingRunner`. The tokens that one step draws reach the next without leaving the device."""

    _drawn: Tensor  # by the last plan
    _row_by_job: Mapping[int, int]  # in `_drawn`; no plan is queued behind one with guesses

    def queue(self, plan: Plan) -> Callable[[], list[Sampled]]:
        batch = build_batch(plan)
        logits = self._decoder.forward(batch, self._fill_pending(plan, batch))
        self._drawn = draw(plan, batch, logits, may_wait=False)
        self._row_by_job = {chunk.job_id: row for row, chunk in enumerate([each for each in plan if each.sampling])}

        on_host = self._drawn.to("cpu", non_blocking=True)
        # Waiting for the whole stream would wait for the next step too.
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

        def results() -> list[Sampled]:
            if copied is not None:
                copied.synchronize()
            return by_chunk(plan, on_host.tolist())

        return results

    def _fill_pending(self, plan: Plan, batch: Batch) -> Tensor | None:
        sources = [self._row_by_job[chunk.job_id] for chunk in plan if chunk.tokens is PENDING]
        if not sources:
            return None
        pending = batch.tokens < 0
        batch.tokens[pending] = 0
        source_rows = np.full_like(batch.tokens, -1)
        source_rows[pending] = sources
        known, rows = upload(self._drawn.device, batch.tokens, source_rows)
        # A row that was not finite feeds token 0 to a sequence whose results are about to be dropped.
        return torch.where(rows < 0, known, self._drawn.index_select(0, rows.clamp(min=0)).clamp(min=0))
