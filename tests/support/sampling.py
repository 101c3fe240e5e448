"""One tiny model, run in each of the ways that must not change a reply."""

import itertools
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

from kvgate.engine.core import EngineCore
from kvgate.engine.execution.devices import StepLimits
from kvgate.engine.runner import DecoderRunner, OverlappingRunner
from kvgate.engine.sampling.grammars import GrammarCompiler
from kvgate.engine.speculation.ngram import NgramProposer
from kvgate.engine.speculation.speculator import SpeculativeRunner
from kvgate.engine.text.tokenizer import Tokenizer
from support.decoders import Outcome, load, run_jobs

WAYS = ("batched", "chunked and preempted", "overlapped", "speculating", "speculating as on a GPU")


def _runner_type(way):
    return OverlappingRunner if way in ("overlapped", "speculating as on a GPU") else DecoderRunner


@dataclass
class TinyModel:
    folder: Path

    @cached_property
    def loaded(self):
        return load("cpu", self.folder)

    def runner(self, runner_type=DecoderRunner, blocks=128, step_tokens=512, step_sequences=128):
        config, decoder = self.loaded
        grammars = GrammarCompiler(lambda: Tokenizer(self.folder).for_grammars(config.vocab_size))
        return runner_type(config, decoder, blocks, StepLimits(step_tokens, step_sequences), grammars=grammars)

    def run(self, jobs, may_fail=False):
        return run_jobs(EngineCore(self.runner()), jobs, may_fail)

    def run_alone(self, jobs, way="batched"):
        """With the sampler of that way, since the two round their logprobs differently."""
        whole = Outcome()
        for job in jobs:
            outcome = run_jobs(EngineCore(self.runner(_runner_type(way))), [job])
            for name in ("tokens", "logprobs", "prompt_logprobs", "finishes"):
                getattr(whole, name).update(getattr(outcome, name))
        return whole

    def run_another_way(self, way, jobs, replies):
        """`replies` are what it takes draft tokens from."""
        if way == "batched":
            return self.run(jobs)
        runner_type = _runner_type(way)
        if way.startswith("speculating"):
            return self._run_speculating(self.runner(runner_type), jobs, replies)
        runner = self.runner(runner_type, 9, 11, 8)
        for job in jobs:  # or a job could end before the next one's grammar is ready, and none would be preempted
            wait(runner.prepare(job).futures)
        outcome = run_jobs(EngineCore(runner), jobs)
        assert outcome.preemptions
        return outcome

    def _run_speculating(self, runner, jobs, replies):
        def propose(_, slots, *__):
            """Right, but for every fifth position. Some jobs get none."""
            for slot in (each for each in slots if each.sequence.id % 3 != 2):
                start = len(slot.sequence.tokens) - slot.sequence.prompt_tokens
                truth = list(enumerate([*replies[slot.sequence.id], *b"past the end"]))[start : start + slot.max_tokens]
                slot.chunk.draft_tokens = [token if index % 5 < 4 else (token + 1) % 256 for index, token in truth]

        # The clock stops after calibration, so that proposing never takes too long.
        ticks = itertools.count()
        core = EngineCore(SpeculativeRunner(runner, ngram=True), lambda: next(ticks))
        core.calibrate()
        ticks = itertools.repeat(0)
        with mock.patch.object(NgramProposer, "propose", propose):
            outcome = run_jobs(core, jobs)
        assert outcome.accepted_tokens > 2 * len(jobs)
        return outcome
