"""The load generator's HTTP client: builds a request of a given size, sends it, and times its stream."""

import asyncio
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from time import perf_counter
from typing import Any, TypeVar

import aiohttp

from kvgate.lab.traffic import Arrival

_T = TypeVar("_T")
# Ordinary pieces of text in the usual vocabularies, which keep their bytes and control tokens at either end.
_TOKEN_IDS = range(1000, 20_000)
# Each is one token in the usual vocabularies, and they are equally long, so any tokenizer counts them about alike.
_WORDS = "the and for you not are all can was one out day get has her his how new now old see two way who".split()  # noqa: SIM905
# A value so long that max_tokens ends the reply, as it ends the others.
_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
_SCHEMA = {"type": "object", "properties": {"list": _LIST}, "required": ["list"], "additionalProperties": False}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "list", "schema": _SCHEMA}}

_MAX_ERROR_BYTES = 16_384
_REASON = re.compile(r"[a-z_]{1,64}")
_AMENDED_HEADER = re.compile(rb": (x-kvgate-[a-z-]{1,16}): ([ -~]*)\n")  # of a stream that waited long to start
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass(frozen=True, slots=True)
class ChatHistory:
    """The turns of a session so far, with the replies that the server really gave."""

    messages: tuple[Mapping[str, str], ...] = ()
    tokens: int = 0  # of the last prompt and its reply


@dataclass(frozen=True, slots=True)
class RequestStyle:
    """The route and prompt form that a server accepts. The default gives every server exactly the same work."""

    chat: bool = False  # words in a chat, for a server that takes no token ids
    ignore_eos: bool = True
    template_tokens: float = 0.0
    tokens_per_word: float = 1.0
    turn_template_tokens: float = 0.0  # what the template adds with each later turn

    @property
    def route(self) -> str:
        return "chat/completions" if self.chat else "completions"

    def body(self, arrival: Arrival, max_tokens: int, salt: str, serial: int, history: ChatHistory) -> dict[str, Any]:
        """Prompts with different salts share nothing. `serial` makes a prompt its own past its prefix."""
        body = {"max_tokens": max_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        if arrival.structured:
            body["response_format"] = _FORMAT
        elif self.ignore_eos:
            body["ignore_eos"] = True
        if arrival.n > 1:
            body["n"] = arrival.n
        if self.chat:
            return body | {"messages": self.messages(arrival, salt, serial, history)}
        if arrival.prompts > 1:
            serials = (f"{serial} {index}" for index in range(arrival.prompts))
            return body | {"prompt": [self._draw(_TOKEN_IDS, arrival, salt, each) for each in serials]}
        return body | {"prompt": self._draw(_TOKEN_IDS, arrival, salt, serial)}

    def messages(self, arrival: Arrival, salt: str, serial: int, history: ChatHistory) -> list[Mapping[str, str]]:
        """The history, and a new message that brings the prompt up to the arrival's size."""
        if history.messages:
            count = (arrival.prompt_tokens - history.tokens - self.turn_template_tokens) / self.tokens_per_word
            words = Random(f"{salt} own {serial} turn {arrival.turn}").choices(_WORDS, k=max(1, int(count)))
        else:
            words = self._draw(_WORDS, arrival, salt, serial)
        return [*history.messages, {"role": "user", "content": " ".join(words)}]

    def _draw(self, pieces: Sequence[_T], arrival: Arrival, salt: str, serial: int | str) -> list[_T]:
        count = max(1, int((arrival.prompt_tokens - self.template_tokens) / self.tokens_per_word))
        drawn: list[_T] = []
        if prefix := arrival.prefix:
            for number, part in enumerate(prefix.parts, 1):
                end = min(count, round(number * prefix.part_tokens / self.tokens_per_word))
                drawn += Random(f"{salt} part {part}").choices(pieces, k=end - len(drawn))
        starts = [min(count, round(branch.start / self.tokens_per_word)) for branch in arrival.branches]
        for branch, end in zip(arrival.branches, [*starts[1:], count], strict=False):
            drawn += Random(f"{salt} branch {branch.id}").choices(pieces, k=end - len(drawn))
        return drawn + Random(f"{salt} own {serial}").choices(pieces, k=count - len(drawn))


@dataclass(slots=True)
class ObservedReply:
    """A reply as the client saw it. Times count from the moment of sending."""

    sequences: int = 1
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    first_s: float | None = None
    last_s: float | None = None
    ended_s: float = 0.0
    chunks: int = 0  # those that held a token
    content: list[str] = field(default_factory=list)  # of a chat's message, in the pieces that came
    prompt_tokens: int | None = None  # these three are the server's own counts
    completion_tokens: int | None = None
    cached_tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None  # a short code: kvgate's reason, the HTTP status, or what happened to the connection
    message: str = ""
    hung_up: bool = False  # the client did, as its traffic says

    @property
    def tokens(self) -> int:
        return self.completion_tokens or self.chunks

    @property
    def tpot_s(self) -> float | None:
        """Several sequences are taken to run side by side."""
        if self.first_s is None or self.last_s is None or self.tokens < 2 * self.sequences:
            return None
        return (self.last_s - self.first_s) / (self.tokens / self.sequences - 1)

    @property
    def decisions(self) -> tuple[str, ...]:
        """Only kvgate gives any."""
        return tuple(filter(None, self.headers.get("x-kvgate-decision", "").split(",")))

    @property
    def retry_after_s(self) -> float | None:
        for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := self.headers.get(name, "")):
                return float(value) * unit_s
        return None


@dataclass(frozen=True, slots=True)
class Timeouts:
    """The limits on a client's wait for a reply."""

    silence_s: float  # after this long without a token, the server has failed the request
    first_token_s: float = math.inf  # the client's own timeout
    total_s: float = math.inf  # the client leaves

    def hangs_up_s(self, reply: ObservedReply) -> float:
        return min(self.total_s, self.first_token_s if reply.first_s is None else math.inf)


async def send_request(
    session: aiohttp.ClientSession,
    url: str,
    headers: Mapping[str, str],
    body: Mapping[str, Any],
    timeouts: Timeouts,
    sequences: int = 1,
) -> ObservedReply:
    """Never raises: any failure of the server is recorded in the reply."""
    reply, data = ObservedReply(sequences), json.dumps(body, separators=(",", ":")).encode()
    sent_s, loop = perf_counter(), asyncio.get_running_loop()

    def deadline() -> float:
        limit_s = min(timeouts.hangs_up_s(reply), (reply.last_s or 0) + timeouts.silence_s)
        return loop.time() + limit_s - (perf_counter() - sent_s)

    try:
        async with (
            asyncio.timeout_at(deadline()) as timeout,
            # A redirect would carry the prompt and the tenant to an address that the user never named.
            session.post(url, data=data, headers=headers, allow_redirects=False) as response,
        ):
            reply.status = response.status
            reply.headers = {name.lower(): value for name, value in response.headers.items()}
            if response.status != 200:
                _parse_error(reply, await read_at_most(response, _MAX_ERROR_BYTES), f"http_{response.status}")
            else:
                async for line in response.content:
                    if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                        _parse_event(reply, event, perf_counter() - sent_s)
                        if reply.tokens > sequences * (2 * body["max_tokens"] + 16):
                            reply.error, reply.message = "endless", "The reply went on far past its max_tokens."
                            break
                        if not timeout.expired():
                            timeout.reschedule(deadline())
                    elif amended := _AMENDED_HEADER.fullmatch(line):
                        reply.headers = {**reply.headers, amended[1].decode(): amended[2].decode()}
                if reply.error is None and (reply.finish_reason is None or reply.first_s is None):
                    reply.error, reply.message = "cut_short", "The reply was not a stream that ends in a finish_reason."
    except TimeoutError:
        if timeout.expired() and timeouts.hangs_up_s(reply) <= (reply.last_s or 0) + timeouts.silence_s:
            reply.hung_up = reply.finish_reason is None and reply.error is None
        elif reply.finish_reason is None:
            reply.error, reply.message = "no_reply", f"No token came for {timeouts.silence_s:g} s."
    except (aiohttp.ClientError, OSError) as error:
        reply.error, reply.message = "connection_error", str(error) or type(error).__name__
    except (aiohttp.http.HttpProcessingError, ValueError, TypeError, AttributeError, LookupError, RecursionError):
        reply.error, reply.message = "bad_stream", "An event of the stream is not one of the OpenAI API."
    reply.ended_s = perf_counter() - sent_s
    return reply


async def read_at_most(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


def _parse_event(reply: ObservedReply, data: bytes, now_s: float) -> None:
    event = json.loads(data)
    if event.get("error"):
        _parse_error(reply, data, "stream_error")
    for choice in event.get("choices") or ():
        delta, finish_reason = choice.get("delta"), choice.get("finish_reason")
        if delta is None:  # a token that ends inside a character has no text yet
            has_token = bool(choice.get("text")) or not finish_reason
        else:  # a chat may open with the role alone, before any token exists
            has_token = any(delta.get(name) for name in _TEXT_FIELDS)
            if isinstance(content := delta.get("content"), str) and content:
                reply.content.append(content)
        if has_token or (finish_reason and not reply.chunks):
            reply.chunks += 1
            reply.first_s = reply.first_s or now_s
        if has_token or finish_reason:
            reply.last_s = now_s
        reply.finish_reason = finish_reason or reply.finish_reason
    if usage := event.get("usage"):
        reply.prompt_tokens = _count(usage.get("prompt_tokens"))
        reply.completion_tokens = _count(usage.get("completion_tokens"))
        reply.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")) or 0
    if reply.finish_reason in ("abort", "error"):  # how vLLM and SGLang end a request that they gave up
        reply.error, reply.message = "stream_error", f"The reply ended with finish_reason {reply.finish_reason}."


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**31 else None


def _parse_error(reply: ObservedReply, data: bytes, code: str) -> None:
    reply.error, reply.message = code, data.decode(errors="replace")
    try:
        body = json.loads(data)
        error = body.get("error") or body  # SGLang's is flat
        reply.message = str(error.get("message") or reply.message)
        if reply.decisions and _REASON.fullmatch(str(error.get("reason") or "")):
            reply.error = error["reason"]
    except (ValueError, AttributeError, RecursionError):
        pass  # such as a proxy's page, whose text is all there is to show
