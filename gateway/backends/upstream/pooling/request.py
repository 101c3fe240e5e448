"""A request to a server that embeds or ranks, and the call that sends it some of the inputs."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import msgspec

from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pooling.reply import PoolingReply, ScoreParser, VectorParser, dimensions_of
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.generation import Pooling
from kvgate.policies.contract.model import Task

_ESCAPED_BYTES = 6  # the most that a server's JSON takes for a byte of ours
_TOO_LONG = "too large to process"  # llama.cpp's 500 for an input that is longer than its --ubatch-size
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRequest(UpstreamRequest):
    """A job that has no stream, so its `parser` is only told when it is over."""

    pooling: Pooling
    lengths: Sequence[int] = ()  # of its inputs, in tokens
    fields: Mapping[str, Any] = field(default_factory=dict)  # the caller's, which this server takes
    slice_s: float = inf  # the longest that one call should hold the server
    replies: list[PoolingReply] = field(default_factory=list)  # one for each call so far


def own_request(task: Task, texts: Sequence[str]) -> PoolingRequest:
    """One of the gateway's own, to test or time a server."""
    pooling = Pooling(tuple(texts), query="Hello" if task is Task.RERANK else None)
    return PoolingRequest(0, (0,), 1, prompt_input="", parser=StreamParser(1), pooling=pooling)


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
    if dialect.priorities:
        body["priority"] = dialect.priorities[-1 if request.urgency.background else request.urgency.rank]
    if dialect.takes_salt:
        body["cache_salt"] = request.cache_scope.hex() if request.cache_scope else secrets.token_hex(16)
    return body
