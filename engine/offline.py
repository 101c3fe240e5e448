"""Offline inference: the engine as a library, in the caller's process."""

import gc
import itertools
import math
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any

from kvgate.engine import arguments
from kvgate.engine.checkpoint import find_checkpoint
from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.model.adapters import find_adapter
from kvgate.engine.model.families import read_config
from kvgate.engine.options import Dtype, EngineOptions, KvDtype, Quantization
from kvgate.engine.scheduling.job import Adapter, Job, Sampling, SamplingRange
from kvgate.engine.scheduling.plan import Runner
from kvgate.engine.scheduling.prefix import cache_scope
from kvgate.engine.scheduling.report import Logprob, Progress
from kvgate.engine.speculation.speculator import SpeculativeRunner
from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.tokenizer import Tokenizer

_Folder = str | PathLike[str]


@dataclass(frozen=True, slots=True)
class Completion:
    """The result of one prompt."""

    text: str  # without the stop string or the end token
    tokens: list[int]  # every token generated, the one that stopped the reply included
    finish_reason: str  # "stop", "length" or "error"
    logprobs: list[Logprob] | None = None  # one for each of `tokens`, if asked for
    prompt_logprobs: list[Logprob] | None = None  # one for each of the prompt's tokens but its first, if asked for
    error: str | None = field(default=None, compare=False)


class Engine:
    """An offline engine for `model`, a checkpoint's folder or a hub id. Raises ModelError if it cannot run here."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        device: str = "auto",
        kv_tokens: int | None = None,
        dtype: Dtype = "auto",
        quantization: Quantization = "none",
        kv_dtype: KvDtype = "auto",
        ngram_speculation: bool | None = None,
        draft_model: str | PathLike[str] | None = None,
        max_resident_adapters: int = 8,
        max_adapter_rank: int = 64,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        expert_parallel: int = 1,
    ) -> None:
        self._options = EngineOptions(
            fspath(model),
            device,
            kv_tokens,
            quantization,
            kv_dtype,
            dtype=dtype,
            ngram_speculation=ngram_speculation,
            draft_model=None if draft_model is None else fspath(draft_model),
            max_resident_adapters=max_resident_adapters,
            max_adapter_rank=max_adapter_rank,
            tensor_parallel=tensor_parallel,
            pipeline_parallel=pipeline_parallel,
            expert_parallel=expert_parallel,
        )
        self._runner: Runner | None = None
        self._core: EngineCore | None = self._new_core()
        self._folder = find_checkpoint(fspath(model), weights=False)
        self._tokenizer = Tokenizer(self._folder)
        self._job_ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Sequence[str | Sequence[int]],
        *,
        max_tokens: int = 256,
        min_tokens: int = 0,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        stop_token_ids: Sequence[int] = (),
        logprobs: int | None = None,
        prompt_logprobs: bool = False,
        structured_outputs: Mapping[str, Any] | None = None,
        adapter: _Folder | Sequence[_Folder | None] | None = None,
    ) -> list[Completion]:
        """Continue each prompt, a text or a list of token ids, in one batch.

        Raises ValueError for a bad argument, and ModelError for an adapter that cannot be used. After a RankError,
        the next call starts the ranks again.
        """
        vocab_size = self._capacity.vocab_size
        max_tokens = arguments.integer("max_tokens", max_tokens, 1, math.inf)
        min_tokens = arguments.integer("min_tokens", min_tokens, 0, max_tokens)
        sampling = Sampling(
            temperature=arguments.real("temperature", temperature, *SamplingRange.temperature),
            top_p=arguments.real("top_p", top_p, *SamplingRange.top_p),
            top_k=arguments.integer("top_k", top_k, *SamplingRange.top_k),
            seed=0 if seed is None else arguments.integer("seed", seed, *SamplingRange.seed),
            min_p=arguments.real("min_p", min_p, *SamplingRange.min_p),
            presence_penalty=arguments.real("presence_penalty", presence_penalty, *SamplingRange.penalty),
            frequency_penalty=arguments.real("frequency_penalty", frequency_penalty, *SamplingRange.penalty),
            repetition_penalty=arguments.real(
                "repetition_penalty", repetition_penalty, *SamplingRange.repetition_penalty
            ),
            logit_bias=arguments.biases(logit_bias, vocab_size),
            logprobs=None if logprobs is None else arguments.integer("logprobs", logprobs, *SamplingRange.logprobs),
        )
        if arguments.flag("prompt_logprobs", prompt_logprobs) and logprobs is None:
            sampling = replace(sampling, logprobs=0)
        stop = arguments.stop_strings(stop)
        stop_tokens = frozenset(arguments.token_ids("stop_token_ids", stop_token_ids, vocab_size))
        if structured_outputs is not None and (stop or stop_tokens or ignore_eos):
            raise ValueError(
                "structured_outputs says when a reply ends, so leave out stop, stop_token_ids and ignore_eos"
            )
        if not arguments.flag("ignore_eos", ignore_eos):
            stop_tokens |= self._tokenizer.stop_tokens
        if not arguments.is_list(prompts):
            raise ValueError("prompts must be a list of texts or of token-id lists; for one prompt, pass [prompt]")
        encoded = [self._encode(f"prompts[{index}]", prompt, max_tokens) for index, prompt in enumerate(prompts)]
        grammar = None if structured_outputs is None else arguments.grammar_of(structured_outputs)
        adapters = self._find_adapters(adapter, len(encoded))

        with self._lock:
            # An interrupt can land inside the scheduler's bookkeeping, so only a core that finished is used again.
            core, self._core = self._core or self._new_core(), None
            replies: dict[int, _PartialCompletion] = {}
            for prompt, found in zip(encoded, adapters, strict=True):
                job = Job(
                    next(self._job_ids),
                    prompt,
                    max_tokens,
                    replace(sampling, seed=secrets.randbits(64)) if seed is None else sampling,
                    stop_tokens,
                    cache_scope(self._capacity.weights_id, adapter=found.digest if found else None),
                    grammar=grammar,
                    wants_prompt_logprobs=prompt_logprobs,
                    adapter=found,
                    min_tokens=min_tokens,
                )
                detokenizer = Detokenizer(self._tokenizer, prompt, stop, min_tokens=min_tokens)
                replies[job.id] = _PartialCompletion(job, detokenizer)
                core.submit(job)
            while core.busy:
                for progress in core.step().progress:
                    reply = replies[progress.job_id]
                    reply.add(progress)
                    if reply.detokenizer.stopped and not progress.finish:
                        core.cancel(progress.job_id)
            core.audit()
            self._core = core
        return [reply.completion() for reply in replies.values()]

    def close(self) -> None:
        """Frees the model and ends its ranks, as dropping the engine does. A later call loads it again."""
        with self._lock:
            self._unload()

    def _unload(self) -> None:
        self._runner = self._core = None
        gc.collect()

    def _new_core(self) -> EngineCore:
        if self._runner and self._options.ranks > 1:  # ranks do not survive a call that was cut short
            self._unload()
        if self._runner is None:
            self._runner = load_runner(self._options)
            self._capacity = self._runner.capacity
        core = EngineCore(self._runner)
        if isinstance(self._runner, SpeculativeRunner):  # with no budgets to keep, nothing else needs the costs
            core.calibrate(briefly=self._runner.draft is None and self._capacity.device == "cpu")
        return core

    def _find_adapters(self, adapter: object, prompts: int) -> list[Adapter | None]:
        """Each prompt's adapter. Folders are read at every call, so one that was trained further gets a new digest."""
        given: Sequence[Any] = adapter if isinstance(adapter, list | tuple) else [adapter] * prompts
        if len(given) != prompts or not all(each is None or isinstance(each, str | PathLike) for each in given):
            raise ValueError("adapter must be a folder, or a list with a folder or None for each prompt")
        max_rank = self._options.max_adapter_rank
        found = {
            each: find_adapter(fspath(each), read_config(self._folder, sizes_only=True), max_rank)
            for each in set(given) - {None}
        }
        return [found.get(each) for each in given]

    def _encode(self, name: str, prompt: str | Sequence[int], max_tokens: int) -> list[int]:
        capacity = self._capacity
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
            prompt = self._tokenizer.encode(prompt)
        elif not arguments.is_list(prompt):
            raise ValueError(f"{name} must be a text or a list of token ids, not {type(prompt).__name__}")
        tokens = arguments.token_ids(name, prompt, capacity.vocab_size)
        if not tokens:
            raise ValueError(f"{name} has no tokens")
        if problem := capacity.why_too_long(name, len(tokens), max_tokens):
            raise ValueError(problem)
        return tokens


@dataclass(slots=True)
class _PartialCompletion:
    job: Job
    detokenizer: Detokenizer
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None

    def add(self, progress: Progress) -> None:
        self.pieces.append(self.detokenizer.update(progress.tokens, progress.finish))
        self.tokens += progress.tokens
        self.logprobs += progress.logprobs
        self.prompt_logprobs += progress.prompt_logprobs
        self.error = progress.error

    def completion(self) -> Completion:
        text, count = "".join(self.pieces) + self.detokenizer.flush(), self.detokenizer.tokens
        assert self.detokenizer.finish is not None
        return Completion(
            text,
            self.tokens[:count],
            self.detokenizer.finish.value,
            None if self.job.sampling.logprobs is None else self.logprobs[:count],
            self.prompt_logprobs if self.job.wants_prompt_logprobs else None,
            self.error,
        )
