"""A request to embed or rank, the fields that each kind of server takes for it, and the call that sends it."""

import secrets
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import Any

import msgspec

from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pooling.reply import PoolingReply, ScoreParser, VectorParser, dimensions_of
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.generation import Pooling, PromptInput
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import Contract, Task, UpstreamKind, UpstreamSpec

_ESCAPED_BYTES = 6  # the most that a server's JSON takes for a byte of ours
_TOO_LONG = "too large to process"  # llama.cpp's 500 for an input that is longer than its --ubatch-size
_OF_VLLM = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "use_activation")
# The fields that each kind takes beyond those of the API, by its source.
_KNOWN_FIELDS: Mapping[tuple[UpstreamKind, Task], tuple[str, ...]] = {
    (UpstreamKind.VLLM, Task.EMBED): (*_OF_VLLM, "embed_dtype", "endianness"),
    (UpstreamKind.VLLM, Task.RERANK): (*_OF_VLLM, "instruction", "max_tokens_per_query", "max_tokens_per_doc"),
    (UpstreamKind.SGLANG, Task.RERANK): ("instruct",),
    (UpstreamKind.LLAMA_CPP, Task.EMBED): ("embd_normalize",),
}
_NEVER_FORWARDED = ("content", "texts")  # llama.cpp reads these as inputs, which would not have been counted
_encode = msgspec.json.Encoder().encode


@dataclass(slots=True, kw_only=True)
class PoolingRequest(UpstreamRequest):
    """A job that has no stream, so its `parser` is only told when it is over."""

    pooling: Pooling
    prompt_input: PromptInput = ""
    parser: StreamParser = field(default_factory=lambda: StreamParser(1))
    lengths: Sequence[int] = ()  # of its inputs, in tokens
    fields: Mapping[str, Any] = field(default_factory=dict)  # the caller's, which this server takes
    slice_s: float = inf  # the longest that one call should hold the server
    replies: list[PoolingReply] = field(default_factory=list)  # one for each call so far

    @property
    def task(self) -> Task:
        return Task.EMBED if self.pooling.query is None else Task.RERANK

    def next_slice(self, token_s: float) -> slice:
        """The inputs of its next call, at that time for each token. There is at least one."""
        start = sum(len(reply.outputs) for reply in self.replies)
        ends = list(accumulate(self.lengths[start:]))
        return slice(start, start + max(1, bisect(ends, self.slice_s / token_s)))


def fields_taken(spec: UpstreamSpec, task: Task) -> set[str]:
    kinds = list(UpstreamKind) if spec.kind is UpstreamKind.KVGATE else [spec.kind]  # any may be behind a kvgate
    known = [name for kind in kinds for name in _KNOWN_FIELDS.get((kind, task), ())]
    return {*known, *spec.forward_fields}.difference(_NEVER_FORWARDED)


def can_be_passed(sequence: AdmissionRequest, contract: Contract) -> bool:
    """Whether a request with a TTFT budget could come later and be due sooner."""
    if sequence.in_batch_lane or sequence.standing.demoted:
        return True
    own = sequence.classified.priority, sequence.classified.traffic_class.p95_ttft_ms or inf
    classes = contract.classes_on(sequence.candidate.backend)
    return any(each.p95_ttft_ms and (each.priority, each.p95_ttft_ms) < own for each in classes)


def own_request(task: Task, texts: Sequence[str]) -> PoolingRequest:
    """One of the gateway's own, to test or time a server."""
    pooling = Pooling(tuple(texts), query="Hello" if task is Task.RERANK else None)
    return PoolingRequest(0, (0,), 1, pooling=pooling)


async def pool(client: UpstreamClient, request: PoolingRequest, part: slice = slice(None)) -> PoolingReply:
    """One call, for that part of the inputs. Raises UpstreamError."""
    pooling, inputs = request.pooling, request.pooling.inputs[part]
    body, headers = _encode(_body(request, inputs, client.model, client.dialect)), dict(request.headers)
    if part.start and "x-request-id" in headers:  # vLLM needs it to be unique
        headers["x-request-id"] += f"-{part.start}"
    if pooling.query is not None:
        scores = ScoreParser(len(inputs), _ESCAPED_BYTES * len(body))
        return await _call(client, "rerank", body, headers, scores)
    reply = await _call(client, "embeddings", body, headers, VectorParser(len(inputs)))
    # llama.cpp passes over `dimensions` without a word. With `embed_dtype`, a vector's size in bytes tells nothing.
    is_checked = pooling.dimensions is not None and "embed_dtype" not in request.fields
    if is_checked and (given := dimensions_of(reply.outputs[0])) != pooling.dimensions:
        detail = f"`dimensions` is {pooling.dimensions}, and it gives only vectors of {given}. Remove the field."
        raise UpstreamError(FailureKind.REQUEST, "it cannot shorten its vectors", detail)
    return reply


async def _call(
    client: UpstreamClient, path: str, body: bytes, headers: dict[str, str], parser: ScoreParser | VectorParser
) -> PoolingReply:
    try:
        return await client.post(path, body, headers, parser.feed, parser.end)
    except UpstreamError as error:
        if _TOO_LONG in error.detail:
            raise UpstreamError(FailureKind.REQUEST, error.cause, error.detail, error.status) from None
        raise


def _body(request: PoolingRequest, inputs: Sequence[object], model: str, dialect: Dialect) -> dict[str, Any]:
    pooling = request.pooling
    body: dict[str, Any] = {**request.fields, "model": request.model or model}
    if request.model and dialect.adapter_field and ":" not in request.model:
        body["model"], body[dialect.adapter_field] = model, request.model
    if pooling.query is not None:  # with no `top_n`, since the scores of several calls may have to be merged
        body |= {"query": pooling.query, "documents": inputs}
        if not dialect.is_hosted:
            body["return_documents"] = False
    else:
        # SGLang takes token ids only as one flat list.
        body["input"] = inputs[0] if len(inputs) == 1 and not isinstance(inputs[0], str) else inputs
        stated = {"encoding_format": pooling.encoding_format, "dimensions": pooling.dimensions}
        body |= {name: value for name, value in stated.items() if value is not None}
    if dialect.priorities and not request.is_observed:
        body["priority"] = dialect.priorities[-1 if request.urgency.background else request.urgency.rank]
    if dialect.takes_salt:
        body["cache_salt"] = request.cache_scope.hex() if request.cache_scope else secrets.token_hex(16)
    return body
