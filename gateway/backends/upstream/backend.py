"""An upstream server as a backend: what it can honour, the requests that it is sent, and the deltas of its replies."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from kvgate.engine.scheduling.job import Urgency
from kvgate.engine.scheduling.report import Progress
from kvgate.engine.text.controls import ESCAPE
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.backends.base import Backend, ChoiceStream, PreparedRequest
from kvgate.gateway.backends.upstream.cache_owner import Claim, claim_of
from kvgate.gateway.backends.upstream.dialects import dialect_of, left_out, unsupported
from kvgate.gateway.backends.upstream.logprobs import LogprobParser
from kvgate.gateway.backends.upstream.media_costs import MediaCosts
from kvgate.gateway.backends.upstream.pooling.choice import PooledChoice
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest, can_be_passed, fields_taken
from kvgate.gateway.backends.upstream.request import UpstreamRequest, repeats_prefill
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.backends.upstream.validation import ReplyValidator, Transcript, needs_checking
from kvgate.gateway.extras import ExtraFields
from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import GenerateRequest, Pooling
from kvgate.gateway.prompts.counting import ChatCounter
from kvgate.gateway.prompts.escaping import ArgumentUnescaper
from kvgate.gateway.prompts.prompt import BackendTokenizer, form_of
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import UpstreamSpec
from kvgate.policies.request import TokenizedInputs
from kvgate.policies.rules.fitting import MAX_OBSERVED_REPLY_TOKENS

_USUAL_TIERS = ("auto", "default")  # any other changes the operator's price and the contract's latency
_MAX_TRACE_CHARS = 512


class UpstreamBackend(Backend):
    """A backend whose replicas are servers of one kind, called over HTTP."""

    needs_grammars = False

    def __init__(
        self,
        name: str,
        spec: UpstreamSpec,
        tokenizer: Tokenizer,
        validator: ReplyValidator,
        clock: Callable[[], float],
        shows_tools: Callable[[], bool],
        of_callers: Tokenizer | None = None,
    ) -> None:
        self.name = name
        self.validator = validator
        self.media_costs = MediaCosts(spec.image_tokens, clock)
        self._spec = spec
        self._dialect = dialect = dialect_of(spec)
        self.counter = ChatCounter(
            tokenizer, is_hosted=dialect.is_hosted, is_llama_cpp=dialect.is_llama_cpp, server_shows_tools=shows_tools
        )
        self.tokenizer = BackendTokenizer(
            tokenizer,
            tokenizer.vocab_size,
            spec.model,
            spec.prefix_sharing,
            dialect.is_hosted,
            renders_as_we_do=dialect.is_kvgate,
            counter=self.counter,
            media_tokens=self.media_costs.forecast,
            of_callers=of_callers,
        )

    def check(self, request: GenerateRequest) -> None:
        if self.tokenizer.is_hosted and request.bookkeeping.get("service_tier", "auto") not in _USUAL_TIERS:
            raise invalid("service_tier", f"is the operator's to choose on backend `{self.name}`. Remove it")
        if lack := unsupported(self._dialect, request):
            name, case = lack
            complaint = f"is not supported by backend `{self.name}`, whose kind is {self._spec.kind.value}"
            raise invalid(name, f"{case} {complaint}".lstrip())
        if request.only_echoes:
            raise invalid("max_tokens", f"must be at least 1 on backend `{self.name}`, which is an upstream")

    def ignored(self, request: GenerateRequest) -> list[str]:
        if request.pooling:
            taken = fields_taken(self._spec, request.params.task)
            return [name for name in request.extensions if name not in taken]
        return left_out(self._dialect, request)

    def open(self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency) -> ChoiceStream:
        request, candidate, prompt = prepared.request, sequence.candidate, prepared.prompt_of(sequence)
        tenant, sampling = prepared.classified.caller.tenant, prepared.sampling_of(sequence)
        scope = prompt.cache_scope(self.name)
        claim: Claim = "none"
        if not self._dialect.takes_salt:
            claim = claim_of(prepared.policy.contract, self.name, tenant, is_salted=request.cache_salt is not None)
            if self.tokenizer.prefix_sharing == "none":
                scope = None  # it cannot keep a request's own scope apart from the others
        shared: dict[str, Any] = {
            "cache_scope": scope,
            "cache_claim": claim,
            "urgency": urgency,
            "tenant": tenant,
            "failed_on": sequence.failed_on,
            "headers": _request_headers(prepared.record, sequence.index),
            "model": candidate.adapter,
            "is_observed": (is_observed := sequence.standing.observed),
        }
        if request.pooling:
            return self._open_pooled(prepared, sequence, urgency, shared)
        # To give a prompt's log-probabilities, the server must echo the prompt itself.
        echoes = (
            request.wants_prompt_logprobs or request.extensions.get("echo") or repeats_prefill(request, self._dialect)
        )
        echoed_tokens = len(candidate.prompt.tokens) if echoes else 0
        tool_names = [function["name"] for function in request.tools.functions] if request.tools else ()
        max_tokens = (request.params.max_tokens or MAX_OBSERVED_REPLY_TOKENS) if is_observed else candidate.max_tokens
        parser = StreamParser(min(max_tokens, prepared.longest_reply), echoed_tokens, tool_names)
        if (top := sampling.logprobs) is not None:
            parser.logprob_parser = LogprobParser(top, max_tokens + echoed_tokens, prepared.encode_logprobs)
        form = form_of(candidate.prompt)
        job = UpstreamRequest(
            sequence.id,
            candidate.prompt.tokens,
            max_tokens,
            sampling,
            block_keys=candidate.prompt.block_keys,
            prompt_input=form.input,
            has_media=bool(form.media_tokens),
            may_lift_limit=(bool(form.media) or form.is_guess) and max_tokens != request.params.max_tokens,
            states_limit=not is_observed or request.params.max_tokens is not None,
            parser=parser,
            original=request,
            ignored=prepared.ignored,
            **shared,
        )
        return _UpstreamChoice(prepared, sequence, job, self)

    def _open_pooled(
        self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency, shared: dict[str, Any]
    ) -> ChoiceStream:
        request, inputs, dialect = prepared.request, sequence.candidate.prompt, self._dialect
        assert isinstance(inputs, TokenizedInputs)
        assert isinstance(inputs.form, Pooling)
        taken = fields_taken(self._spec, request.params.task)
        fields = {name: value for name, value in request.extensions.items() if name in taken}
        is_sliced = not dialect.is_hosted and can_be_passed(sequence, prepared.policy.contract)
        job = PoolingRequest(
            sequence.id,
            inputs.tokens,
            1,
            pooling=inputs.form,
            lengths=inputs.lengths,
            fields={**fields, **request.bookkeeping} if dialect.takes_bookkeeping else fields,
            slice_s=urgency.max_prefill_s if is_sliced else inf,
            **shared,
        )
        return PooledChoice(request, sequence, job)


class _UpstreamChoice(ChoiceStream):
    """A choice made of the text in a server's event stream."""

    __slots__ = ("_backend", "_estimated", "_final_extras", "_ignored", "_parser", "_transcript", "_unescaper")

    def __init__(
        self, prepared: PreparedRequest, sequence: AdmissionRequest, job: UpstreamRequest, backend: UpstreamBackend
    ) -> None:
        request, is_escaped = prepared.request, prepared.prompt_of(sequence).escaped_fields(backend.name)
        echo = None if request.wants_prompt_logprobs else prepared.echo_of(sequence, backend.tokenizer.base)
        super().__init__(request, sequence, job, echo)
        self._backend = backend
        self._parser = job.parser
        self._ignored = job.ignored
        self._transcript = Transcript() if needs_checking(request) else None
        self._unescaper = ArgumentUnescaper() if is_escaped else None
        self._final_extras: ExtraFields | None = None
        prompt = sequence.candidate.prompt
        self._estimated = form_of(prompt).text if prompt.is_estimate else None  # until it has been counted

    @property
    def lacks_count(self) -> bool:
        if self._estimated is None or self._parser.prompt_tokens:
            return False
        return bool(self.tokens or self.sequence.usage.computed_tokens)

    async def count_prompt(self) -> None:
        if self._estimated:
            await self._backend.counter.texts.count_late(self._estimated)
            self._take_count()

    def _take_count(self) -> None:
        if text := self._estimated:
            usage, estimate = self.sequence.usage, self.prompt_tokens
            self._estimated, self.prompt_tokens = None, text.count()
            if not self.tokens:
                computed = usage.computed_tokens * self.prompt_tokens // estimate
                self.sequence.settle(generated_tokens=0, computed_tokens=computed, billed_prompt_tokens=text.tokens)

    @property
    def shown_cached_tokens(self) -> int:
        return 0 if self._parser.extras.hides_cache else self.sequence.usage.cached_tokens

    def add(self, progress: Progress) -> None:
        parser, finish = self._parser, progress.finish
        (text, reasoning, refusal), calls = parser.take(), parser.take_calls()
        if unescaper := self._unescaper:  # an agent that quotes a file back must not write this into it
            text, reasoning = text.replace(ESCAPE, ""), reasoning.replace(ESCAPE, "")
            calls = [*map(unescaper.feed, calls), *(unescaper.flush() if finish else ())]
        self.tokens += progress.text_tokens
        self.prompt_tokens = parser.prompt_tokens or self.prompt_tokens
        self._reasoning += reasoning
        self._refusal += refusal
        if text:
            self._pieces.append(text)
        self._calls += calls
        if extras := parser.extras.take():
            self._extras = self._extras.add(extras) if self._extras else extras
        if self._logprobs is not None and parser.logprob_parser is not None:
            self._logprobs += parser.logprob_parser.take()
        if refusal or (finish and parser.finish_reason not in ("stop", "tool_calls")):
            self._transcript = None  # it does not claim to be what was asked for
        if self._transcript:
            self._transcript.pieces.append(text)
            self._transcript.calls += calls
            self._transcript.has_logprobs |= bool(self._logprobs or (extras and "logprobs" in extras.choice))
        if finish:
            self.usage_extras = parser.usage_extras
            self._learn_media_costs()
            if parser.matched_stop in self._request.stop:
                self.stop_string = str(parser.matched_stop)
            self.flush()
            if not (self._transcript or self.lacks_count):
                self.finish_reason = parser.finish_reason
            elif extras:  # clients look for these beside the finish, which must wait for the validation
                not_joined = {
                    name: value for name, value in extras.choice.items() if not isinstance(value, list | dict)
                }
                self._final_extras = ExtraFields(dict(extras.reply), not_joined)

    async def validate(self) -> str | None:
        if self.lacks_count:  # the reply's usage is the gateway's own
            await self.count_prompt()
        classified, request, fault = self.sequence.classified, self._request, None
        if "tools" in self._ignored and not classified.traffic_class.require_structured_output:
            request = replace(request, tools=None)  # the caller is told that the model never saw them
        if self._transcript:
            fault = await self._backend.validator.fault_of(request, self._transcript, classified.caller.tenant)
        if not fault:
            self.finish_reason = self._parser.finish_reason
            self._extras = self._extras or self._final_extras
        return fault

    def _learn_media_costs(self) -> None:
        sequence, counted = self.sequence, self._parser.prompt_tokens
        if counted and not sequence.index and (form := form_of(sequence.candidate.prompt)).media and form.text:
            tenant = sequence.classified.caller.tenant
            self._backend.media_costs.learn(tenant, form.media, form.text.tokens, counted)

    def flush(self) -> None:
        """It holds no text back, but the server's counts come last."""
        self._settle_reply()

    def settle(self, *, was_refused: bool = False) -> None:
        if was_refused and not self.tokens:
            self.sequence.settle(generated_tokens=0, computed_tokens=0)  # how far its prefill had come was an estimate
        elif self.lacks_count:
            self._take_count()
        self._settle_reply()

    def _settle_reply(self) -> None:
        parser = self._parser
        self.prompt_tokens = parser.prompt_tokens or self.prompt_tokens
        if self.tokens:
            self.tokens = max(1, parser.recount(self._backend.tokenizer.base.count))
            self.reasoning_tokens = parser.reasoning_tokens
            self.sequence.settle(
                generated_tokens=self.tokens,
                hidden_tokens=parser.hidden_tokens,
                cached_tokens=min(parser.cached_tokens, self.prompt_tokens),  # which may be our count
                billed_prompt_tokens=self.prompt_tokens,
            )


def _request_headers(record: RequestRecord, index: int) -> dict[str, str]:
    headers = {"x-request-id": f"{record.id}-{index}" if index else record.id}  # vLLM needs it to be unique
    for name, value in record.trace_headers.items():
        if _fits_a_header(value):
            headers[name] = value
    return headers


def _fits_a_header(value: str) -> bool:
    return len(value) <= _MAX_TRACE_CHARS and value.isascii() and value.isprintable()
