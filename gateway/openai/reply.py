"""A reply's bytes: the whole JSON body, or its server-sent events."""

import json
import secrets
import time
from dataclasses import dataclass

from kvgate.gateway.openai.errors import ErrorReply
from kvgate.gateway.openai.request import Route

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # among the prompt's


def new_reply_id(route: Route) -> str:
    return f"{'chatcmpl' if route == 'chat' else 'cmpl'}-{secrets.token_hex(12)}"


class Reply:
    """Either `whole` once, or `chunk` for each piece of text and then `end` or `error`.

    The JSON is all ASCII, since some clients split an event stream at Unicode's line separators too.
    """

    def __init__(
        self, route: Route, reply_id: str, model: str, *, include_usage: bool = False, continuous_usage: bool = False
    ) -> None:
        self._chat = route == "chat"
        self._identity = f'"id":"{reply_id}","created":{int(time.time())},"model":{json.dumps(model)}'
        self._chunk_kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._include_usage = include_usage
        self._continuous_usage = continuous_usage
        self._role = '"role":"assistant",'

    def whole(self, text: str, usage: Usage, finish_reason: str, reasoning: str = "") -> bytes:
        if self._chat:
            kind, content = "chat.completion", f'"message":{{{self._role}{_said(text, reasoning)},"refusal":null}}'
        else:
            kind, content = "text_completion", f'"text":{json.dumps(text)}'
        return self._object(kind, _choice(content, finish_reason), _usage(usage)).encode()

    def chunk(self, text: str, usage: Usage, finish_reason: str | None = None, reasoning: str = "") -> bytes:
        """`usage` is the count so far, and the last token's chunk has the `finish_reason`.

        The role and the finish ride with tokens, because benchmarks time every chunk that has a choice as a token.
        """
        if self._chat:
            content = f'"delta":{{{self._role}{_said(text, reasoning)}}}'
            self._role = ""
        else:
            content = f'"text":{json.dumps(text)}'
        counts = _usage(usage) if self._continuous_usage else ',"usage":null' if self._include_usage else ""
        return self._event(_choice(content, finish_reason), counts)

    def end(self, usage: Usage) -> bytes:
        return self._event("", _usage(usage)) + _DONE if self._include_usage else _DONE

    def error(self, error: ErrorReply) -> bytes:
        """Ends a stream whose status line has gone out already."""
        return b"data: " + error.body + b"\n\n" + _DONE

    def _event(self, choice: str, counts: str) -> bytes:
        return f"data: {self._object(self._chunk_kind, choice, counts)}\n\n".encode()

    def _object(self, kind: str, choice: str, counts: str) -> str:
        return f'{{{self._identity},"object":"{kind}","choices":[{choice}]{counts}}}'


def _said(text: str, reasoning: str) -> str:
    """Only an upstream tells its reasoning from its text."""
    content = f'"content":{json.dumps(text)}'
    return f'"reasoning_content":{json.dumps(reasoning)},{content}' if reasoning else content


def _choice(content: str, finish_reason: str | None) -> str:
    finish = f'"{finish_reason}"' if finish_reason else "null"
    return f'{{"index":0,{content},"logprobs":null,"finish_reason":{finish}}}'


def _usage(usage: Usage) -> str:
    return (
        f',"usage":{{"prompt_tokens":{usage.prompt_tokens},"completion_tokens":{usage.completion_tokens},'
        f'"total_tokens":{usage.prompt_tokens + usage.completion_tokens},'
        f'"prompt_tokens_details":{{"cached_tokens":{usage.cached_tokens}}}}}'
    )
