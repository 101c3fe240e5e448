"""OpenAI's completions of raw prompts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct

from kvgate.gateway.api.openai import OpenAiEncoder, OpenAiFormat, finite_logprob, in_ascii, token_logprobs
from kvgate.gateway.api.openai_body import parse_generation
from kvgate.gateway.generation import ChoiceDelta, GenerateRequest, LogprobEntry
from kvgate.gateway.histories import UNCACHED, HistoryReader

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_LogprobRow = tuple[object, ...]  # one token's value in each column, and its entry in a chat's form or None


class _TextChoice(Struct, gc=False):
    index: int
    text: str | Raw | None
    logprobs: dict[str, list[Any]] | None
    finish_reason: str | None


class CompletionFormat(OpenAiFormat):
    operation = "text_completion"
    id_prefix = "cmpl-"

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
        return parse_generation(body, headers, "prompt")

    def encoder(self, request: GenerateRequest, reply_id: str) -> "CompletionEncoder":
        return CompletionEncoder(request, reply_id)


class CompletionEncoder(OpenAiEncoder):
    whole_object = chunk_object = "text_completion"

    def logprobs(self, entries: Iterable[LogprobEntry]) -> list[_LogprobRow]:
        return list(map(_row, entries))

    def _chunk_choice(self, delta: ChoiceDelta) -> Struct:
        columns = None if delta.logprobs is None else _columns(delta.logprobs)
        return _TextChoice(delta.index, in_ascii(delta.text), columns, delta.finish_reason)

    _whole_choice = _chunk_choice


def _columns(rows: Sequence[_LogprobRow]) -> dict[str, list[Any]]:
    columns = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
    if rows and rows[-1][-1] is not None:
        columns["content"] = [row[-1] for row in rows]
    return columns


def _row(entry: LogprobEntry) -> _LogprobRow:
    top = None
    if entry.logprob is not None:
        named: dict[str, float | None] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            named.setdefault(token.name, finite_logprob(logprob))  # two tokens may spell the same text
        top = Raw(json.dumps(named))
    as_in_a_chat = None if entry.token.id is None else token_logprobs(entry)  # as llama.cpp's own clients read it
    return in_ascii(entry.token.name), finite_logprob(entry.logprob), top, entry.offset, as_in_a_chat
