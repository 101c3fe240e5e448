"""The embedded engine as a backend: its replicas, the jobs that they are given, and the text made of their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

from kvgate.engine.scheduling.job import FREE_TEXT, Job, Urgency
from kvgate.engine.scheduling.report import Finish, Progress
from kvgate.engine.text.detokenizer import Detokenizer
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tool_parser import ToolParser
from kvgate.engine.text.tools import ToolCallDelta
from kvgate.engine.thinking import Part, ThinkingSplitter
from kvgate.gateway.backends.base import Backend, ChoiceStream, PreparedRequest
from kvgate.gateway.backends.embedded import EmbeddedEngine, Phase
from kvgate.gateway.backends.logprobs import ReplyLogprobs
from kvgate.gateway.backends.upstream.validation import ReplyValidator, Transcript
from kvgate.gateway.extensions import check_for_engine
from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import Chat, GenerateRequest, LogprobEntry
from kvgate.policies.admission.request import AdmissionRequest

_BEST_FIRST = (Phase.UP, Phase.LOADING, Phase.RESTARTING, Phase.FAILED)


class EngineBackend(Backend):
    """A backend whose replicas are engines in this gateway's child processes."""

    def __init__(self, name: str, replicas: Sequence[EmbeddedEngine], validator: ReplyValidator) -> None:
        self.name = name
        self.replicas = replicas
        self._validator = validator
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
        check_for_engine(request)
        names: set[str] = set()  # a grammar has one schema for each
        for index, tool in enumerate(request.tools.definitions if request.tools else ()):
            if (name := tool["function"]["name"]) in names:
                raise invalid(f"tools[{index}].function.name", f"repeats `{name}`. Give each tool its own name")
            names.add(name)

    def ignored(self, request: GenerateRequest) -> list[str]:
        """Agents send an effort to every model, so one that the template has no use for is no error."""
        names, tokenizer = super().ignored(request), self.tokenizer.base
        if isinstance(chat := request.prompts[0], Chat) and (template := tokenizer.chat_template):
            if chat.reasoning_effort and not tokenizer.heeds_effort(chat.reasoning_effort):
                names.append(chat.effort_param)
            if chat.thinking_budget is not None and tokenizer.thinking_after(prompt=()) is None:
                names.append(chat.budget_param)
            variables = chat.template_variables.items()
            names += [f"chat_template_kwargs.{name}" for name, value in variables if not template.takes(name, value)]
        return names

    def open(self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency) -> ChoiceStream:
        request, candidate, tokenizer = prepared.request, sequence.candidate, self.tokenizer.base
        sampling = prepared.sampling_of(sequence)
        if defaults := {name: v for name, v in self.sampling_defaults.items() if name not in request.stated_sampling}:
            sampling = replace(sampling, **defaults)
        grammar = validator = None
        if compiled := prepared.grammars.get(tokenizer.call_format):
            grammar, validator = compiled.text, self._validator if compiled.needs_check else None
            if not sequence.index:
                prepared.ignored += compiled.ignored
        thinking, budget = None, inf
        if isinstance(chat := request.prompts[0], Chat):
            prefill = chat.messages[-1]["content"] if chat.is_prefilled else ""
            thinking = tokenizer.thinking_after(candidate.prompt.tokens, prefill)
            may_think = thinking is not None and thinking.part in (Part.START, Part.THINKING)
            if may_think and chat.thinking_budget is not None and chat.thinking_budget < candidate.max_tokens:
                grammar, budget = grammar or FREE_TEXT, chat.thinking_budget
        job = Job(
            sequence.id,
            candidate.prompt.tokens,
            min(candidate.max_tokens, prepared.longest_reply),
            sampling,
            request.stop_tokens if request.ignore_eos else request.stop_tokens | tokenizer.stop_tokens,
            prepared.prompt_of(sequence).cache_scope(self.name),
            urgency,
            candidate.prompt.block_keys,
            grammar=grammar,
            wants_prompt_logprobs=request.wants_prompt_logprobs and sequence.index % request.params.n == 0,
            adapter=prepared.policy.adapters.get((self.name, candidate.adapter)) if candidate.adapter else None,
            min_tokens=request.min_tokens,
            thinking=thinking,
            thinking_budget=budget,
        )
        return _EngineChoice(prepared, sequence, job, tokenizer, validator)


class _EngineChoice(ChoiceStream):
    """A choice made of token ids: its thinking, then an answer that is cut at a stop string and searched for calls."""

    def __init__(
        self,
        prepared: PreparedRequest,
        sequence: AdmissionRequest,
        job: Job,
        tokenizer: Tokenizer,
        validator: ReplyValidator | None,
    ) -> None:
        """It has a `validator` if its grammar allows more than its schema does."""
        request, echo = prepared.request, prepared.echo_of(sequence, tokenizer)
        super().__init__(request, sequence, job, echo)
        start = len(echo.text) if echo else 0
        self._held = None if self._logprobs is None else ReplyLogprobs(tokenizer, job.prompt, start)
        self._encode_logprobs = prepared.encode_logprobs
        self._is_chat = isinstance(request.prompts[0], Chat)
        self._splitter = ThinkingSplitter(job.thinking) if job.thinking else None
        self._parser = ToolParser(tokenizer.call_format, request.tools, request.stop) if request.tools else None
        stop = () if self._parser else request.stop  # only the parser knows where a call lies
        self._detokenizer = Detokenizer(
            tokenizer, job.prompt, stop, job.stop_tokens, min_tokens=job.min_tokens, splitter=self._splitter
        )
        self._validator = validator
        self._transcript = Transcript(has_logprobs=True) if validator else None
        self._is_flushed = False

    def add(self, progress: Progress) -> None:
        if self._request.only_echoes:
            self.tokens, self.finish_reason = len(progress.tokens), "length"
            return
        if self._held is not None:
            self._held.coming += progress.logprobs
        detokenizer, parser = self._detokenizer, self._parser
        if parser and self._request.stop:  # a token at a time, so that none past a stop string is counted
            for token in progress.tokens:
                if parser.stop_string is None:
                    parser.may_stop = self.tokens >= self.job.min_tokens
                    self._add_tokens([token])
        else:
            self._add_tokens(progress.tokens)
        if not (progress.finish or detokenizer.stopped or (parser and parser.stop_string)):
            return
        self.flush()
        self.stop_string = parser.stop_string if parser else detokenizer.stop_string
        if progress.finish is Finish.LENGTH and self.stop_string is None:
            self.finish_reason = "length"
        elif self._validator is None or not progress.finish:
            self._finish()

    async def validate(self) -> str | None:
        assert self._validator is not None
        assert self._transcript is not None
        tenant = self.sequence.classified.caller.tenant
        if not (fault := await self._validator.fault_of(self._request, self._transcript, tenant)):
            self._finish()
        return fault

    def _finish(self) -> None:
        self.finish_reason = "tool_calls" if self._parser and self._parser.calls else "stop"

    def _add_tokens(self, tokens: Sequence[int]) -> None:
        detokenizer = self._detokenizer
        text = detokenizer.update(tokens)
        if (held := self._held) is not None:
            for token in tokens[: detokenizer.tokens - self.tokens]:
                if token not in self.job.stop_tokens:
                    held.push(token)
                elif not self._is_chat:  # evaluation tools count on an entry for each token sampled
                    held.push(token, adds_text=False)
        self.tokens = detokenizer.tokens
        self._add_text(text)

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
        """`text` is the answer's. Any thinking came before it."""
        if (splitter := self._splitter) is not None:
            thought, skipped_chars = splitter.take()
            self._reasoning, self.reasoning_tokens = self._reasoning + thought, splitter.tokens
            if self._held is not None:
                self._held.release(skipped_chars)  # and dropped, since a reply's logprobs are those of its content
        if not text:
            return
        if self._held is not None:
            self._add_logprobs(self._held.release(len(text)))
        if self._parser is None:
            self._add_parsed(text, ())
        else:
            self._add_parsed(*self._parser.push(text))

    def _add_logprobs(self, entries: Sequence[LogprobEntry]) -> None:
        assert self._logprobs is not None
        self._logprobs += self._encode_logprobs(entries)

    def _add_parsed(self, text: str, calls: Sequence[ToolCallDelta]) -> None:
        self._calls += calls
        if text:
            self._pieces.append(text)
        if self._transcript is not None:
            self._transcript.pieces.append(text)
            self._transcript.calls += calls
