"""The engine as a library: prompts in, completions out, in the caller's process."""

import itertools
import math
import secrets
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike, fspath

from kvgate.engine.checkpoint import find_checkpoint
from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions, KvDtype, Quantization
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.report import Finish, Progress
from kvgate.engine.speculation.speculator import Speculating
from kvgate.engine.text.stream import TextStream
from kvgate.engine.text.tokenizer import Tokenizer

_CACHE_SCOPE = b"offline"


@dataclass(frozen=True, slots=True)
class Completion:
    text: str  # without the stop string or the end token
    tokens: list[int]  # every token generated, the one that stopped the reply included
    finish_reason: str  # "stop", "length", or "error" if the model's logits were not finite


class Engine:
    """Loads `model`, a checkpoint's folder or a hub id. Raises ModelError if it cannot run here."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        device: str = "auto",
        kv_tokens: int | None = None,
        quantization: Quantization = "none",
        kv_dtype: KvDtype = "auto",
        ngram_speculation: bool = False,
        draft_model: str | PathLike[str] | None = None,
    ) -> None:
        options = EngineOptions(
            fspath(model),
            device,
            kv_tokens,
            quantization,
            kv_dtype,
            ngram_speculation=ngram_speculation,
            draft_model=None if draft_model is None else fspath(draft_model),
        )
        self._runner = load_runner(options)
        self._tokenizer = Tokenizer(find_checkpoint(fspath(model), weights=False))
        self._core: EngineCore | None = self._new_core()
        self._job_ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Sequence[str | Sequence[int]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """Continue each prompt, a text or a list of token ids, in one batch. Raises ValueError for a bad argument."""
        max_tokens = _integer("max_tokens", max_tokens, 1, math.inf)
        sampling = Sampling(
            temperature=_real("temperature", temperature, math.inf),
            top_p=_real("top_p", top_p, 1),
            top_k=_integer("top_k", top_k, 0, math.inf),
            seed=0 if seed is None else _integer("seed", seed, -(2**63), 2**64 - 1),
        )
        stop = _stop_strings(stop)
        if not isinstance(ignore_eos, bool):
            raise ValueError(f"ignore_eos must be True or False, not {ignore_eos!r}")
        if not _is_list(prompts):
            raise ValueError("prompts must be a list of texts or of token-id lists; for one prompt, pass [prompt]")
        encoded = [self._encode(f"prompts[{index}]", prompt, max_tokens) for index, prompt in enumerate(prompts)]
        stop_tokens = frozenset() if ignore_eos else self._tokenizer.stop_tokens

        with self._lock:
            # An interrupt can land inside the scheduler's bookkeeping, so only a core that finished is used again.
            core, self._core = self._core or self._new_core(), None
            replies: dict[int, _Reply] = {}
            for prompt in encoded:
                seeded = replace(sampling, seed=secrets.randbits(64)) if seed is None else sampling
                job = Job(next(self._job_ids), prompt, max_tokens, seeded, stop_tokens, _CACHE_SCOPE)
                replies[job.id] = _Reply(TextStream(self._tokenizer, prompt, stop))
                core.submit(job)
            while core.busy:
                for progress in core.step().progress:
                    reply = replies[progress.job_id]
                    reply.advance(progress)
                    if reply.finish and not progress.finish:
                        core.cancel(progress.job_id)
            core.audit()
            self._core = core
        return [reply.completion() for reply in replies.values()]

    def _new_core(self) -> EngineCore:
        core = EngineCore(self._runner)
        if isinstance(self._runner, Speculating):  # with no budgets to keep, nothing else needs the costs
            core.calibrate()
        return core

    def _encode(self, name: str, prompt: str | Sequence[int], max_tokens: int) -> list[int]:
        capacity = self._runner.capacity
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
            prompt = self._tokenizer.encode(prompt)
        elif not _is_list(prompt):
            raise ValueError(f"{name} must be a text or a list of token ids, not {type(prompt).__name__}")
        tokens = [_integer(f"a token of {name}", token, 0, capacity.vocab_size - 1) for token in prompt]
        if not tokens:
            raise ValueError(f"{name} has no tokens")
        limits = {"the model's context": capacity.context_tokens, "the KV pool": capacity.total_blocks * BLOCK_TOKENS}
        for what, limit in limits.items():
            if len(tokens) + max_tokens > limit:
                raise ValueError(
                    f"{name} has {len(tokens)} tokens and max_tokens is {max_tokens}, but {what} holds {limit} in all"
                )
        return tokens


@dataclass(slots=True)
class _Reply:
    stream: TextStream
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish: Finish | None = None

    def advance(self, progress: Progress) -> None:
        for token in progress.tokens:
            if not self.stream.stopped:
                self.tokens.append(token)
                self.pieces.append(self.stream.push(token))
        self.finish = Finish.STOP if self.stream.stopped else progress.finish

    def completion(self) -> Completion:
        assert self.finish is not None
        return Completion("".join(self.pieces) + self.stream.flush(), self.tokens, self.finish.value)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _stop_strings(stop: str | Sequence[str]) -> Sequence[str]:
    strings = stop if _is_list(stop) else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return list(map(str, strings))


def _integer(name: str, value: object, least: int, most: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be an integer {_bounds(least, most)}, not {value!r}")
    return int(value)


def _real(name: str, value: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= min(most, sys.float_info.max):
        raise ValueError(f"{name} must be a finite number {_bounds(0, most)}, not {value!r}")
    return float(value)


def _bounds(least: int, most: float) -> str:
    return f"of {least} or more" if most == math.inf else f"from {least} to {most}"
