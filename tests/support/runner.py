"""A model with no tensors whose output depends on every KV slot that it reads."""

import os
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from kvgate.engine.scheduling.plan import BLOCK_TOKENS, PENDING, Capacity

EOS = 257


def _link(state, token):
    return zlib.crc32(token.to_bytes(4, "little"), state)


def _next_token(state, seed=0):
    return ord("a") + (state + seed) % 26


def expected_output(prompt, count):
    """What a greedy job must generate, however it is scheduled."""
    state, output = 1, []
    for token in prompt:
        state = _link(state, token)
    while len(output) < count:
        output.append(_next_token(state))
        state = _link(state, output[-1])
    return output


@dataclass
class FakeRunner:
    """Token ids 0-255 are bytes. It writes letters for ever, unless the prompt says otherwise:

    `[[text]]`: it replies with that text, then EOS. `[nan]`: its logits are not finite.
    In the `control` folder, a file `hold` stops it before a step (it then creates `held`), and `crash` ends it once.
    """

    total_blocks: int = 256
    context_tokens: int = 2048
    step_tokens: int = 64
    step_sequences: int = 32
    vocab_size: int = 258
    control: Path | None = None
    _slots: dict = field(default_factory=dict)
    _last_sampled: dict = field(default_factory=dict)

    @property
    def capacity(self):
        sizes = self.total_blocks, self.context_tokens, self.vocab_size, self.step_tokens, self.step_sequences
        return Capacity(*sizes, kv_bytes_per_token=1024, weights_id="fake", device="fake")

    def run(self, plan):
        assert sum(len(chunk.tokens) + len(chunk.guesses) for chunk in plan) <= self.step_tokens
        assert sum(1 + len(chunk.guesses) for chunk in plan) <= self.step_sequences
        self._obey_control()
        results = [self._run_chunk(chunk) for chunk in plan]
        self._last_sampled = {chunk.job_id: sampled or [0] for chunk, sampled in zip(plan, results, strict=True)}
        return results

    def _obey_control(self):
        while self.control:
            if (self.control / "crash").exists():
                (self.control / "crash").unlink()
                os._exit(70)
            if not (self.control / "hold").exists():
                return
            (self.control / "held").touch()
            time.sleep(0.002)

    def _run_chunk(self, chunk):
        def slot(position):
            return chunk.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        state, history = 1, []
        for position in range(chunk.start):
            token, stored = self._slots[slot(position)]
            state = _link(state, token)
            assert stored == state, f"job {chunk.job_id} read a wrong or stale block at position {position}"
            history.append(token)
        tokens = self._last_sampled[chunk.job_id] if chunk.tokens is PENDING else chunk.tokens
        sampled = []
        for row, token in enumerate([*tokens, *chunk.guesses]):
            state = _link(state, token)
            self._slots[slot(chunk.start + row)] = token, state
            history.append(token)
            if chunk.sampling and row >= len(tokens) - 1:
                sampled.append(_sample(history, state, chunk.sampling))
        return sampled[: sampled.index(None)] or None if None in sampled else sampled


def _sample(history, state, sampling):
    text = bytes(token for token in history if token < 256)
    if b"[nan]" in text:
        return None
    script, closed, rest = text.partition(b"[[")[2].partition(b"]]")
    if closed:
        said = max(n for n in range(len(script) + 1) if rest.endswith(script[:n]))
        return script[said] if said < len(script) else EOS
    return _next_token(state, sampling.seed if sampling.temperature else 0)
