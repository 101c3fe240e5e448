"""Real decoders from a checkpoint's folder, and a way to run jobs on them to the end."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from kvgate.engine.core import EngineCore
from kvgate.engine.execution.devices import StepLimits
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.cpu.decoder import CpuDecoder
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.runner import DecoderRunner

# The CPU decoder comes first because it holds torch to one thread; on a busy machine more are far slower.
DECODERS = ("cpu", "reference")


def load(kind, folder):
    """The config, and a float32 decoder with no pool yet."""
    config = read_config(folder)
    weights = StoredWeights(folder, config)
    if kind == "reference":
        return config, EagerDecoder(config, weights, ReferenceKernels(), torch.device("cpu"), torch.float32)
    return config, CpuDecoder(config, weights, Arithmetic())


def fresh_core(config, decoder, total_blocks=64, step_tokens=512):
    return EngineCore(DecoderRunner(config, decoder, total_blocks, StepLimits(step_tokens, 128)))


@dataclass
class Outcome:
    tokens: dict = field(default_factory=lambda: defaultdict(list))  # by job id
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    prompt_logprobs: dict = field(default_factory=lambda: defaultdict(list))
    finishes: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    cached_tokens: dict = field(default_factory=dict)
    accepted_tokens: int = 0
    preemptions: int = 0
    mixed_steps: int = 0  # in which one job decoded while another was in mid-prompt


def run_jobs(core, jobs, may_fail=False):
    outcome = Outcome()
    for job in jobs:
        core.submit(job)
    while core.busy:
        report = core.step()
        core.audit()
        decoded = any(progress.tokens and outcome.tokens[progress.job_id] for progress in report.progress)
        prefilled = any(progress.blocks and not progress.tokens for progress in report.progress)
        outcome.mixed_steps += decoded and prefilled
        outcome.preemptions += report.preemptions
        outcome.accepted_tokens += report.accepted_tokens
        for progress in report.progress:
            assert may_fail or progress.error is None
            if progress.error:
                outcome.errors[progress.job_id] = progress.error
            outcome.finishes[progress.job_id] = progress.finish
            outcome.logprobs[progress.job_id] += progress.logprobs
            outcome.prompt_logprobs[progress.job_id] += progress.prompt_logprobs
            outcome.tokens[progress.job_id] += progress.tokens
            outcome.cached_tokens[progress.job_id] = progress.cached_tokens
    return outcome
