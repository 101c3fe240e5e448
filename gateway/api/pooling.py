"""OpenAI's embeddings, and reranking as Cohere and Jina have it."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Never

from msgspec import Meta

from kvgate.gateway.api.conversation import check_text_size
from kvgate.gateway.api.openai import OpenAiFormat, ascii_json
from kvgate.gateway.api.overrides import Deadline, PriorityName, Salt, with_headers
from kvgate.gateway.bounded_json import MAX_PROMPT_IDS, load_object
from kvgate.gateway.fields import Name, Schema, check_request_id, invalid, read_leniently
from kvgate.gateway.generation import MAX_TOKEN_ID, ChoiceDelta, GenerateRequest, Pooling, Usage
from kvgate.gateway.histories import UNCACHED, HistoryReader
from kvgate.gateway.sampling import TokenId
from kvgate.policies.contract.model import Priority, Task
from kvgate.policies.request import AdmissionParams

MAX_INPUTS = 2048  # to embed, or documents to rank
_MAX_COUNT = 2**31 - 1
_INPUTS = (
    f"a string, a list of 1 to {MAX_PROMPT_IDS} token ids from 0 to {MAX_TOKEN_ID}, "
    f"or a list of 1 to {MAX_INPUTS} inputs of one of those kinds"
)
_DOCUMENTS = f"a list of 1 to {MAX_INPUTS} strings, or objects that have a string as `text`"

_TokenIds = Annotated[tuple[TokenId, ...], Meta(min_length=1)]


class _PoolingBody(Schema):
    """The fields that both routes share."""

    unsupported = {"stream": (False,)}  # noqa: RUF012
    unchecked = ("user", "prompt_cache_key")  # the second stands for a session's header, and these have no session

    model: Name = ""
    cache_salt: Salt = ""
    tenant_id: Name = ""
    task_type: Name = ""
    priority: PriorityName = ""
    deadline_ms: Deadline | None = None
    request_id: str = ""

    def pooling(self) -> Pooling:
        raise NotImplementedError


class EmbeddingsBody(_PoolingBody, kw_only=True):
    input: Annotated[str | tuple[TokenId | str | _TokenIds, ...], Meta(description=_INPUTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=_MAX_COUNT)] | None = None

    def pooling(self) -> Pooling:
        kinds = {str} if isinstance(self.input, str) else set(map(type, self.input))
        inputs: tuple[Any, ...] = (self.input,) if isinstance(self.input, str) or kinds == {int} else self.input
        if len(kinds) != 1 or len(inputs) > MAX_INPUTS:
            raise invalid("input", f"must be {_INPUTS}")
        if kinds == {str}:
            check_text_size("input", inputs)
        elif (count := sum(map(len, inputs))) > MAX_PROMPT_IDS:
            raise invalid("input", f"must hold at most {MAX_PROMPT_IDS} token ids, not {count}")
        return Pooling(inputs, None, kinds == {tuple}, self.encoding_format, self.dimensions)


class RerankBody(_PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[Any], Meta(min_length=1, max_length=MAX_INPUTS, description=_DOCUMENTS)]
    top_n: Annotated[int, Meta(ge=0, le=_MAX_COUNT)] = 0  # all
    return_documents: bool = True

    def pooling(self) -> Pooling:
        texts: tuple[Any, ...] = tuple(each.get("text") if isinstance(each, dict) else each for each in self.documents)
        if set(map(type, texts)) != {str}:
            raise invalid("documents", f"must be {_DOCUMENTS}")
        check_text_size("documents", (self.query, *texts), "of text with the query")
        return Pooling(texts, self.query)


def _request(schema: type[_PoolingBody], task: Task, content: bytes, headers: Mapping[str, str]) -> GenerateRequest:
    values = load_object(content)
    body, extensions, ignored = read_leniently(schema, with_headers(values, headers))
    return GenerateRequest(
        params=AdmissionParams(
            model=body.model or None,
            traffic_class=body.task_type or None,
            priority=Priority[body.priority.upper()] if body.priority else None,
            deadline_ms=body.deadline_ms,
            task=task,
        ),
        tenant_id=body.tenant_id or None,
        request_id=check_request_id(body.request_id, "request_id") if body.request_id else None,
        pooling=body.pooling(),
        cache_salt=body.cache_salt or None,
        bookkeeping={} if values.get("user") is None else {"user": values["user"]},
        extensions=extensions,
        ignored=ignored,
        encoder_state=body,
    )


class EmbeddingsFormat(OpenAiFormat):
    operation = "embeddings"
    id_prefix = "embd-"

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
        return _request(EmbeddingsBody, Task.EMBED, body, headers)

    def encoder(self, request: GenerateRequest, reply_id: str) -> "_EmbeddingsEncoder":
        return _EmbeddingsEncoder(request, reply_id)


class RerankFormat(OpenAiFormat):
    operation = "rerank"
    id_prefix = "rerank-"

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
        return _request(RerankBody, Task.RERANK, body, headers)

    def encoder(self, request: GenerateRequest, reply_id: str) -> "_RerankEncoder":
        return _RerankEncoder(request, reply_id)


class _PoolingEncoder:
    """A reply that is only ever whole."""

    def __init__(self, request: GenerateRequest, reply_id: str) -> None:
        self._request = request
        self._id = reply_id
        self._model = ""

    def start(self, model: str, usage: Usage) -> bytes:
        self._model = model
        return b""

    def _envelope(self, usage: Usage) -> dict[str, Any]:
        counts = {**(usage.extras or {}), "prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        return {"id": self._id, "object": "list", "model": self._model, "usage": counts}

    def _never_streamed(self, *_: object) -> Never:
        raise NotImplementedError

    delta = end = abandon = error = keep_alive = logprobs = _never_streamed


class _EmbeddingsEncoder(_PoolingEncoder):
    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> list[bytes]:
        pieces = [ascii_json(self._envelope(usage))[:-1], b',"data":[']
        for index, vector in enumerate(choices[0].pooled):
            pieces += b'{"object":"embedding","index":%d,"embedding":' % index, vector, b"},"
        pieces[-1] = b"}]}"
        return pieces


class _RerankEncoder(_PoolingEncoder):
    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> bytes:
        body: RerankBody = self._request.encoder_state
        scores, results = list(map(float, choices[0].pooled)), []
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            results.append(result)
            if body.return_documents:
                document = body.documents[index]
                result["document"] = document if isinstance(document, dict) else {"text": document}
        return json.dumps(self._envelope(usage) | {"results": results}, separators=(",", ":")).encode()
