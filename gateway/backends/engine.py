"""The embedded engine as a backend: its replicas, the jobs that they are given, and the text made of their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.report import Finish, Progress
from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tool_parser import ToolParser
from kvgate.engine.text.tools import ToolCallDelta
from kvgate.gateway.backends.base import Backend, ChoiceStream, PreparedRequest
from kvgate.gateway.backends.embedded import EmbeddedEngine, Phase
from kvgate.gateway.backends.logprobs import ReplyLogprobs
from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import Chat, GenerateRequest, LogprobEntry
from kvgate.policies.admission.request import AdmissionRequest

_BEST_FIRST = (Phase.UP, Phase.LOADING, Phase.RESTARTING, Phase.FAILED)


class EngineBackend(Backend):
    """A backend whose replicas are engines in this gateway's child processes."""

    def __init__(self, name: str, replicas: Sequence[EmbeddedEngine]) -> None:
        self.name = name
        self.replicas = replicas
        self.sampling_defaults: Mapping[str, Any] = {}  # the model's, once it has loaded
        for each in replicas:
            each.siblings = [other for other in replicas if other is not each]

    @property
    def phase(self) -> Phase:
        """A backend serves while any replica does, and has failed only when all have."""
        return min([each.phase for each in self.replicas], key=_BEST_FIRST.index)

    @property
    def pid(self) -> int | None:
        """None for several."""
        return self.replicas[0].pid if len(self.replicas) == 1 else None

    @property
    def restarts(self) -> int:
        return sum(each.restarts for each in self.replicas)

    @property
    def last_failure(self) -> str | None:
        latest = max(self.replicas, key=lambda each: each.failed_at_s)
        label = f"replica {latest.replica}: " if latest.replica else ""
        return latest.last_failure and label + latest.last_failure

    def check(self, request: GenerateRequest) -> None:
        chat = request.prompts[0]
        if isinstance(chat, Chat) and not chat.may_think and self.tokenizer.base.always_thinks:
            raise invalid("reasoning_effort", f"cannot be `none` on backend `{self.name}`, whose model always thinks")

    def open(self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency) -> ChoiceStream:
        request, candidate, tokenizer = prepared.request, sequence.candidate, self.tokenizer.base
        sampling = prepared.sampling_of(sequence)
        if defaults := {name: v for name, v in self.sampling_defaults.items() if name not in request.stated_sampling}:
            sampling = replace(sampling, **defaults)
        job = Job(
            sequence.id,
            candidate.prompt.tokens,
            candidate.max_tokens,
            sampling,
            request.stop_tokens if request.ignore_eos else request.stop_tokens | tokenizer.stop_tokens,
            prepared.prompt_of(sequence).cache_scope(self.name),
            urgency,
            candidate.prompt.block_keys,
            grammar=prepared.grammars[tokenizer.call_format] if prepared.grammars else None,
            wants_prompt_logprobs=request.wants_prompt_logprobs and sequence.index % request.params.n == 0,
            adapter=prepared.policy.adapters.get((self.name, candidate.adapter)) if candidate.adapter else None,
        )
        return _EngineChoice(prepared, sequence, job, tokenizer)


class _EngineChoice(ChoiceStream):
    """A choice made of token ids: detokenized, cut at a stop string, and searched for tool calls."""

    def __init__(self, prepared: PreparedRequest, sequence: AdmissionRequest, job: Job, tokenizer: Tokenizer) -> None:
        request, echo = prepared.request, prepared.echo_of(sequence, tokenizer)
        super().__init__(request, sequence, job, echo)
        start = len(echo.text) if echo else 0
        self._held = None if self._logprobs is None else ReplyLogprobs(tokenizer, job.prompt, start)
        self._encode_logprobs = prepared.encode_logprobs
        self._is_chat = isinstance(request.prompts[0], Chat)
        self._detokenizer = Detokenizer(tokenizer, job.prompt, request.stop, omitted=job.stop_tokens)
        self._parser = ToolParser(tokenizer.call_format, request.tools) if request.tools else None
        self._is_flushed = False

    def add(self, progress: Progress) -> None:
        if self._request.only_echoes:
            self.tokens, self.finish_reason = len(progress.tokens), "length"
            return
        detokenizer = self._detokenizer
        text = detokenizer.update(progress.tokens, progress.finish)
        if (held := self._held) is not None:
            held.coming += progress.logprobs
            for token in progress.tokens[: detokenizer.tokens - self.tokens]:
                if token not in self.job.stop_tokens:
                    held.push(token)
                elif not self._is_chat:  # evaluation tools count on an entry for each token sampled
                    held.push(token, adds_text=False)
        self.tokens = detokenizer.tokens
        self._add_text(text)
        if detokenizer.finish:
            self.flush()
            self.stop_string = detokenizer.stop_string
            if detokenizer.finish is Finish.LENGTH:
                self.finish_reason = "length"
            else:
                self.finish_reason = "tool_calls" if self._parser and self._parser.calls else "stop"

    def flush(self) -> None:
        if self._is_flushed or self._request.only_echoes:
            return
        self._is_flushed = True
        self._add_text(self._detokenizer.flush())
        if self._held is not None:
            self._add_logprobs(self._held.flush(at_stop_string=self._detokenizer.stopped))
        if self._parser is not None:
            self._add_parsed(*self._parser.flush())

    def settle(self, *, was_refused: bool = False) -> None:
        self.sequence.settle(generated_tokens=self.tokens)  # a speculative step may have run on past a stop string

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._held is not None:
            self._add_logprobs(self._held.release(len(text)))
        if self._parser is None:
            self._pieces.append(text)
        else:
            self._add_parsed(*self._parser.push(text))

    def _add_logprobs(self, entries: Sequence[LogprobEntry]) -> None:
        assert self._logprobs is not None
        self._logprobs += self._encode_logprobs(entries)

    def _add_parsed(self, text: str, calls: Sequence[ToolCallDelta]) -> None:
        self._calls += calls
        if text:
            self._pieces.append(text)
