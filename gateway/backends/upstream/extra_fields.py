"""Which of the fields that a server adds to its reply reach the caller, and how large they may be."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.bounded_json import MAX_DEPTH
from kvgate.gateway.extras import REPLY_LABELS, ExtraFields, Fields

MAX_EXTRA_BYTES = 8 << 20
MAX_EXTRA_BYTES_PER_TOKEN = 2048

# The fields that kvgate reads or writes itself.
_OF_REPLY = frozenset({"id", "object", "created", "model", "choices", "usage", "error", "obfuscation"})
_OF_CHOICE = frozenset({"index", "text", "delta", "message", "logprobs", "finish_reason", "usage"})
_OF_MESSAGE = frozenset({"role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call"})
_OF_USAGE = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_OF_EVERY_CHUNK = _OF_REPLY.union(REPLY_LABELS)

# These show the request as the gateway sent it, or the server's slots and addresses.
_PRIVATE = frozenset({"__verbose", "prompt", "kv_transfer_params", "ec_transfer_params"})
_SALT = re.compile(rb'"(?:cache_salt|prompt_cache_key)":')
# A cost or a time gives a cache hit away as surely as its count does. So only these pass where that count is hidden.
_BLIND_TO_THE_CACHE = frozenset(
    {
        *REPLY_LABELS,
        *("provider", "citations", "search_results", "prompt_filter_results", "prompt_token_ids", "prompt_logprobs"),
        *("stop_reason", "matched_stop", "native_finish_reason", "token_ids", "logprobs", "content_filter_results"),
        *("completion_tokens_details", "reasoning_tokens"),
    }
)


class ExtraFieldReader:
    """The collector of one reply's extra fields. Its methods raise UpstreamError past a limit."""

    __slots__ = ("_bytes_left", "_max_bytes", "_unread", "hides_cache")

    def __init__(self, max_tokens: int) -> None:
        self._unread: ExtraFields | None = None
        self.hides_cache = False  # from the caller, since a hit may be on another tenant's prompt
        self._bytes_left = self._max_bytes = MAX_EXTRA_BYTES + max_tokens * MAX_EXTRA_BYTES_PER_TOKEN

    def read(self, chunk: Fields, choice: Fields, message: Fields, *, is_edge: bool) -> None:
        """Labels and nulls are the same in every chunk, so they are read only in the first and last ones."""
        of_reply = _OF_REPLY if is_edge else _OF_EVERY_CHUNK
        if not of_reply.issuperset(chunk) and (found := _others(chunk, of_reply, is_edge)):
            self._add(ExtraFields(reply=self._shown(found)))
        if not _OF_CHOICE.issuperset(choice) and (found := _others(choice, _OF_CHOICE, is_edge)):
            self.add_to_choice(found)
        if not _OF_MESSAGE.issuperset(message) and (found := _others(message, _OF_MESSAGE, is_edge)):
            self.add_to_message(found)

    def add_to_choice(self, fields: Fields) -> None:
        self._add(ExtraFields(choice=self._shown(fields)))

    def add_to_message(self, fields: Fields) -> None:
        self._add(ExtraFields(message=self._checked(fields)))

    def add_to_call(self, position: int, fields: Fields) -> None:
        self._add(ExtraFields(calls={position: self._checked(fields)}))

    def of_usage(self, usage: Fields) -> Fields:
        found = {} if _OF_USAGE.issuperset(usage) else _others(usage, _OF_USAGE, keeps_nulls=False)
        return self._shown(found) if found else found

    def take(self) -> ExtraFields | None:
        taken, self._unread = self._unread, None
        return taken

    def _add(self, extras: ExtraFields) -> None:
        self._unread = self._unread.add(extras) if self._unread else extras

    def _shown(self, fields: Fields) -> Fields:
        shown = fields.keys() & _BLIND_TO_THE_CACHE if self.hides_cache else fields.keys() - _PRIVATE
        return self._checked({name: value for name, value in fields.items() if name in shown})

    def _checked(self, fields: Fields) -> Fields:
        written = msgspec.json.encode(fields)
        self._bytes_left -= len(written)
        if self._bytes_left < 0:
            raise UpstreamError(FailureKind.BROKEN, f"it sent more than {self._max_bytes} bytes of extra fields")
        if written.count(b"{") + written.count(b"[") > MAX_DEPTH and _is_too_deep(fields):
            raise UpstreamError(FailureKind.BROKEN, f"it sent a field that is nested more than {MAX_DEPTH} deep")
        if _SALT.search(written):
            return {k: v for k, v in fields.items() if not _SALT.search(msgspec.json.encode({k: v}))}
        return fields


def _others(fields: Mapping[str, Any], known: frozenset[str], keeps_nulls: bool) -> Fields:
    return {name: value for name, value in fields.items() if name not in known and (keeps_nulls or value is not None)}


def _is_too_deep(fields: Fields) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (value for each in level for value in (each.values() if type(each) is dict else each))
        level = [value for value in inner if type(value) in (dict, list)]
    return bool(level)
