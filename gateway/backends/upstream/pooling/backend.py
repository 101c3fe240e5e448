"""A server that embeds or ranks as a backend: the fields that it takes, its jobs, and their results."""

from collections.abc import Mapping
from math import inf
from typing import Any

from kvgate.engine.scheduling.job import Urgency
from kvgate.engine.scheduling.report import Progress
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.backends.base import Backend, ChoiceStream, PreparedRequest
from kvgate.gateway.backends.upstream.backend import request_headers
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.extras import summed
from kvgate.gateway.generation import ChoiceDelta, GenerateRequest, Pooling
from kvgate.gateway.prompts.prompt import BackendTokenizer
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import Contract, Task, UpstreamKind, UpstreamSpec
from kvgate.policies.request import TokenizedInputs

_OF_VLLM = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "use_activation")
# The fields that each kind takes beyond those of the API, by its source.
_KNOWN_FIELDS: Mapping[tuple[UpstreamKind, Task], tuple[str, ...]] = {
    (UpstreamKind.VLLM, Task.EMBED): (*_OF_VLLM, "embed_dtype", "endianness"),
    (UpstreamKind.VLLM, Task.RERANK): (*_OF_VLLM, "instruction", "max_tokens_per_query", "max_tokens_per_doc"),
    (UpstreamKind.SGLANG, Task.RERANK): ("instruct",),
    (UpstreamKind.LLAMA_CPP, Task.EMBED): ("embd_normalize",),
}
_NEVER_FORWARDED = ("content", "texts")  # llama.cpp reads these as inputs, which would not have been counted


class PoolingBackend(Backend):
    """A backend whose replicas embed, or rank."""

    needs_grammars = False

    def __init__(self, name: str, spec: UpstreamSpec, tokenizer: Tokenizer, of_callers: Tokenizer | None) -> None:
        self._name = name
        self._dialect = dialect = DIALECTS[spec.kind]
        self.tokenizer = BackendTokenizer(
            tokenizer, tokenizer.vocab_size, spec.model, spec.prefix_sharing, dialect.is_hosted, of_callers=of_callers
        )
        kinds = list(UpstreamKind) if spec.kind is UpstreamKind.KVGATE else [spec.kind]  # any may be behind a kvgate
        known = [field for kind in kinds for field in _KNOWN_FIELDS.get((kind, spec.task), ())]
        self._takes = {*known, *spec.forward_fields}.difference(_NEVER_FORWARDED)

    def check(self, request: GenerateRequest) -> None:
        """The contract's rules send it only requests of its task, and it can honour any of those."""

    def ignored(self, request: GenerateRequest) -> list[str]:
        return [name for name in request.extensions if name not in self._takes]

    def open(self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency) -> ChoiceStream:
        request, inputs = prepared.request, sequence.candidate.prompt
        assert isinstance(inputs, TokenizedInputs)
        assert isinstance(inputs.form, Pooling)
        fields: dict[str, Any] = {name: value for name, value in request.extensions.items() if name in self._takes}
        if self._dialect.takes_bookkeeping:
            fields |= request.bookkeeping
        is_sliced = not self._dialect.is_hosted and _can_be_passed(sequence, prepared.policy.contract)
        job = PoolingRequest(
            sequence.id,
            inputs.tokens,
            1,
            cache_scope=prepared.prompts[0].cache_scope(self._name),
            urgency=urgency,
            prompt_input="",
            parser=StreamParser(1),
            tenant=sequence.tenant,
            failed_on=sequence.failed_on,
            headers=request_headers(prepared.record, 0),
            model=sequence.candidate.adapter,
            pooling=inputs.form,
            lengths=inputs.lengths,
            fields=fields,
            slice_s=urgency.max_prefill_s if is_sliced else inf,
        )
        return _PooledChoice(request, sequence, job)


def _can_be_passed(sequence: AdmissionRequest, contract: Contract) -> bool:
    """Whether a request with a TTFT budget could come later and be due sooner."""
    if sequence.in_batch_lane or sequence.standing.demoted:
        return True
    own = sequence.classified.priority, sequence.classified.traffic_class.p95_ttft_ms or inf
    classes = contract.classes_on(sequence.candidate.backend)
    return any(each.p95_ttft_ms and (each.priority, each.p95_ttft_ms) < own for each in classes)


class _PooledChoice(ChoiceStream):
    """All the vectors or scores of a request, which come at once."""

    def __init__(self, request: GenerateRequest, sequence: AdmissionRequest, job: PoolingRequest) -> None:
        super().__init__(request, sequence, job, None)
        self._replies = job.replies

    def add(self, progress: Progress) -> None:
        counts = [reply.prompt_tokens for reply in self._replies]
        if all(counts):
            self.prompt_tokens = sum(filter(None, counts))
        self.usage_extras = summed(reply.usage_extras for reply in self._replies)
        self.finish_reason = "stop"
        self.settle()

    def take(self) -> ChoiceDelta:
        outputs = [output for reply in self._replies for output in reply.outputs]
        self._replies.clear()
        return ChoiceDelta(0, None, "stop", pooled=outputs)

    def flush(self) -> None:
        pass

    def settle(self, *, was_refused: bool = False) -> None:
        """Of a caller who left, the estimate of how far it had come stands."""
        done = self.prompt_tokens if self.finish_reason else 0 if was_refused else None
        self.sequence.settle(generated_tokens=0, computed_tokens=done)
