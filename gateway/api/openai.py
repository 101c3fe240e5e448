"""The parts that OpenAI's APIs share: the shape of an error, and the envelope of a reply and of its chunks."""

import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from starlette.responses import Response

from kvgate.gateway.errors import STATUS_OF_REASON, retry_headers
from kvgate.gateway.extras import REPLY_LABELS, Fields
from kvgate.gateway.generation import ChoiceDelta, GenerateRequest, LogprobEntry, SpelledToken, Usage
from kvgate.gateway.requests.api_format import KEEP_ALIVE_COMMENT
from kvgate.policies.decisions import Reason, Ruling

# LiteLLM goes by the body before the status: any that says `invalid_request_error` is a bad request to it.
_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
# Clients that trim a history and try again know an overflow by its code (LangChain) or by this phrase (LiteLLM).
_OVERFLOW_PHRASE = "This model's maximum context length is"
_OVERFLOWS = {
    Reason.EXCEEDS_MODEL_CONTEXT: "too small for the request.",
    Reason.EXCEEDS_KV_CAPACITY: "limited here by the KV cache.",
    Reason.PROMPT_EXCEEDS_CLASS_BUDGET: "limited here by the traffic class.",
}
_OPENAI_CODES = {
    Reason.UNKNOWN_MODEL: "model_not_found",
    Reason.QUOTA_EXCEEDED: "rate_limit_exceeded",
    **dict.fromkeys(_OVERFLOWS, "context_length_exceeded"),
}
_DONE = b"data: [DONE]\n\n"
_PADDED_BYTES = 32
_LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come, since JSON has no infinity
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_encode = msgspec.json.Encoder().encode


def refusal_response(ruling: Ruling) -> Response:
    """A refusal as OpenAI's clients, and the libraries built on them, expect to read it."""
    reason, message = ruling.reason, ruling.message
    assert reason is not None
    if reason in _OVERFLOWS and _OVERFLOW_PHRASE.lower() not in message.lower():
        message = f"{message.rstrip('.')}. {_OVERFLOW_PHRASE} {_OVERFLOWS[reason]}"
    details = {"param": ruling.param, "reason": reason, "rule": ruling.rule}
    code = _OPENAI_CODES.get(reason, reason)
    return error_response(STATUS_OF_REASON[reason], message, code, retry_headers(ruling), **details)


def error_response(
    status: int, message: str, code: str | None = None, headers: Mapping[str, str] = {}, **details: str | None
) -> Response:
    """For an error that is no decision of the policy: an unknown route, a wrong method, a fault of our own."""
    kind = "server_error" if status >= 500 else _TYPE_OF_STATUS.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "param": None, "code": code, **details}
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return json_response({"error": error}, status, {**headers, **challenge})


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, unlike Starlette's own, since a message may quote bytes of a header that are not UTF-8."""
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


class OpenAiFormat:
    """The base of each of OpenAI's APIs."""

    def refusal(self, ruling: Ruling) -> Response:
        return refusal_response(ruling)

    def error(self, status: int, message: str, code: str | None = None, headers: Mapping[str, str] = {}) -> Response:
        return error_response(status, message, code, headers)


class _Reply(Struct, gc=False):
    """A whole reply, or one chunk of it."""

    id: str
    created: int
    model: str | Raw | None
    object: str
    choices: Sequence[Struct | Raw]
    usage: Fields | Raw | UnsetType | None = UNSET
    obfuscation: str | UnsetType = UNSET


class _TokenLogprob(Struct, gc=False):
    id: int | UnsetType
    token: str | Raw | None
    bytes: list[int] | None
    logprob: float | None
    top_logprobs: "list[_TokenLogprob] | UnsetType" = UNSET


class OpenAiEncoder(ABC):
    """A reply as a list of choices, whole or in server-sent events. A subclass says what is inside a choice."""

    whole_object: str
    chunk_object: str

    __slots__ = ("_chunk_end", "_created", "_final_fields", "_id", "_labels", "_model", "_request")

    def __init__(self, request: GenerateRequest, reply_id: str) -> None:
        self._request = request
        self._id = reply_id
        self._created = 0
        self._model: str | Raw | None = None
        self._labels: Fields = {}
        self._chunk_end = b"}"  # the labels, as the last members of an object
        self._final_fields: Fields = {}

    def start(self, model: str, usage: Usage) -> bytes:
        self._created, self._model = int(time.time()), in_ascii(model)
        return b""

    def delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes:
        """The role and the finish ride with tokens, because benchmarks time each chunk with a choice as a token."""
        choice: Struct | Raw = self._chunk_choice(delta)
        end = self._chunk_end
        if (extras := delta.extras) is not None:
            choice, end = with_fields(choice, extras.choice), self._end_with(extras.reply)
            if delta.finish_reason:
                self._final_fields = self._final_fields or extras.reply
        counts = _counts(usage) if usage else None if self._request.include_usage else UNSET
        chunk = _Reply(self._id, self._created, self._model, self.chunk_object, (choice,), counts)
        if self._request.pads_chunks:  # so that the sizes of encrypted chunks do not spell out those of their tokens
            chunk.obfuscation = secrets.token_urlsafe(_PADDED_BYTES)[: -len(_encode(choice)) % _PADDED_BYTES]
        if end == b"}":
            return b"data: %b\n\n" % _encode(chunk)
        return b"data: %b%b\n\n" % (_encode(chunk)[:-1], end)

    def end(self, usage: Usage) -> bytes:
        if not self._request.include_usage:
            return _DONE
        chunk = _Reply(self._id, self._created, self._model, self.chunk_object, (), _counts(usage))
        # Clients look for a field such as `timings` in the last chunk.
        return b"data: %b%b\n\n%b" % (_encode(chunk)[:-1], self._end_with(self._final_fields), _DONE)

    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> bytes:
        """Where the choices differ in a field of the reply, the first one's value stands."""
        written: list[Struct | Raw] = []
        fields: Fields = {}
        for delta in choices:
            written.append(self._whole_choice(delta))
            if delta.extras:
                written[-1], fields = with_fields(written[-1], delta.extras.choice), delta.extras.reply | fields
        reply = _Reply(self._id, self._created, self._model, self.whole_object, written, _counts(usage))
        return _encode(with_fields(reply, fields))

    def error(self, refusal: Ruling) -> bytes:
        return b"data: %b\n\n%b" % (bytes(refusal_response(refusal).body), _DONE)

    def abandon(self) -> None:  # noqa: B027
        """Nothing is kept."""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def _end_with(self, fields: Fields) -> bytes:
        """The end of a chunk that has these fields, and the labels that any chunk has had."""
        if not fields:
            return self._chunk_end
        if labels := {name: fields[name] for name in REPLY_LABELS if fields.get(name) is not None}:
            self._labels |= labels
            self._chunk_end = b"," + ascii_json(self._labels)[1:]
        return b"," + ascii_json(self._labels | fields)[1:]

    @abstractmethod
    def _chunk_choice(self, delta: ChoiceDelta) -> Struct: ...

    @abstractmethod
    def _whole_choice(self, delta: ChoiceDelta) -> Struct: ...


def in_ascii(text: str | None) -> str | Raw | None:
    """`text` in a form that msgspec writes in ASCII, for which it has no option.

    A reply is all ASCII, since some clients read a stream as Latin-1, or split it at Unicode's line separators.
    """
    return text if text is None or text.isascii() else Raw(encode_basestring_ascii(text))


def ascii_json(value: object) -> bytes:
    """For values from an upstream. A number that is not finite becomes null."""
    written = _encode(value)
    if written.isascii():
        return written
    return _NOT_ASCII.sub(lambda run: encode_basestring_ascii(run[0])[1:-1], written.decode()).encode()


def with_fields(part: Any, fields: Fields) -> Any:
    """A Struct, or the JSON of it and an upstream's extra fields if there are any."""
    if not fields:
        return part
    own = {name: value for name, value in msgspec.structs.asdict(part).items() if value is not UNSET}
    return Raw(ascii_json(own | fields))


def token_logprobs(entry: LogprobEntry) -> Raw:
    """In a chat's form."""
    drawn = _token(entry.token, entry.logprob)
    drawn.top_logprobs = [_token(token, logprob) for token, logprob in entry.top]
    return Raw(_encode(drawn))


def _token(token: SpelledToken, logprob: float | None) -> _TokenLogprob:
    token_id, data = UNSET if token.id is None else token.id, list(token.data) if token.data else None
    return _TokenLogprob(token_id, in_ascii(token.name), data, finite_logprob(logprob))


def finite_logprob(logprob: float | None) -> float | None:
    return None if logprob is None else min(logprob, 0.0) if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _counts(usage: Usage) -> Fields | Raw:
    counts: Fields = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    if not usage.extras:
        return counts
    for name, value in usage.extras.items():
        if name not in counts:
            counts[name] = value
        elif isinstance(value, dict):
            counts[name] = value | counts[name]
    return Raw(ascii_json(counts))
