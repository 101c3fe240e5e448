"""OpenAI's chat completions."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import UNSET, Raw, Struct, UnsetType

from kvgate.engine.text.tools import ToolCallDelta, whole_calls
from kvgate.gateway.api.openai import OpenAiEncoder, OpenAiFormat, ascii_json, in_ascii, token_logprobs, with_fields
from kvgate.gateway.api.openai_body import parse_generation
from kvgate.gateway.extras import ExtraFields, Fields
from kvgate.gateway.generation import ChoiceDelta, GenerateRequest, LogprobEntry, Usage
from kvgate.gateway.histories import UNCACHED, HistoryReader


class _Message(Struct, gc=False):
    """The assistant's message, or what is new in it."""

    role: str | UnsetType
    content: str | Raw | None
    refusal: str | Raw | UnsetType | None
    reasoning: str | Raw | UnsetType | None  # some clients read this name, and some the next
    reasoning_content: str | Raw | UnsetType | None
    tool_calls: Raw | UnsetType = UNSET


class _ChatLogprobs(Struct, gc=False):
    content: Sequence[Raw]
    refusal: None = None


class _ChatChoice(Struct, gc=False):
    index: int
    message: _Message | Raw | UnsetType
    delta: _Message | Raw | UnsetType
    logprobs: _ChatLogprobs | None
    finish_reason: str | None


class ChatFormat(OpenAiFormat):
    operation = "chat"
    id_prefix = "chatcmpl-"

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
        return parse_generation(body, headers, "messages", histories)

    def encoder(self, request: GenerateRequest, reply_id: str) -> "ChatEncoder":
        return ChatEncoder(request, reply_id)


class ChatEncoder(OpenAiEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: GenerateRequest, reply_id: str) -> None:
        super().__init__(request, reply_id)
        self._begun: set[int] = set()  # the choices that have had a chunk

    def start(self, model: str, usage: Usage) -> bytes:
        """OpenAI's stream helpers need choices to appear in order, and count the logprobs of a first chunk twice.

        So where either matters, each choice opens with a chunk that has only the role.
        """
        super().start(model, usage)
        request = self._request
        if request.params.n == 1 and request.sampling.logprobs is None:
            return b""
        blank = None if request.tools else ""
        return b"".join(self.delta(ChoiceDelta(index, blank), None) for index in range(request.params.n))

    def logprobs(self, entries: Iterable[LogprobEntry]) -> list[Raw]:
        return list(map(token_logprobs, entries))

    def _chunk_choice(self, delta: ChoiceDelta) -> Struct:
        message = _message(delta, UNSET if delta.index in self._begun else "assistant", UNSET)
        self._begun.add(delta.index)
        if delta.calls:
            message.tool_calls = _calls({call.position: call.as_json() for call in _merged(delta.calls)}, delta.extras)
        if delta.extras:
            message = with_fields(message, delta.extras.message)
        logprobs = None if delta.logprobs is None else _ChatLogprobs(delta.logprobs)
        return _ChatChoice(delta.index, UNSET, message, logprobs, delta.finish_reason)

    def _whole_choice(self, delta: ChoiceDelta) -> Struct:
        message = _message(delta, "assistant", None)
        if delta.calls:
            message.tool_calls = _calls(dict(enumerate(whole_calls(delta.calls))), delta.extras)
        if delta.extras:
            message = with_fields(message, delta.extras.message)
        logprobs = None if delta.logprobs is None else _ChatLogprobs(delta.logprobs)
        return _ChatChoice(delta.index, message, UNSET, logprobs, delta.finish_reason)


def _message(delta: ChoiceDelta, role: str | UnsetType, no_refusal: UnsetType | None) -> _Message:
    refusal = in_ascii(delta.refusal) if delta.refusal else no_refusal
    reasoning = in_ascii(delta.reasoning) if delta.reasoning else UNSET
    return _Message(role, in_ascii(delta.text), refusal, reasoning, reasoning)


def _calls(by_position: Mapping[int, Fields], extras: ExtraFields | None) -> Raw:
    added = extras.calls if extras else {}
    return Raw(ascii_json([call | added.get(position, {}) for position, call in by_position.items()]))


def _merged(deltas: Sequence[ToolCallDelta]) -> Iterable[ToolCallDelta]:
    """Older clients take two pieces of one call in a chunk for two calls."""
    calls: dict[int, ToolCallDelta] = {}
    for delta in deltas:
        first = calls.get(delta.position)
        calls[delta.position] = first._replace(arguments=first.arguments + delta.arguments) if first else delta
    return calls.values()
