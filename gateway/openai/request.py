"""From a request's body and headers to checked values."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvgate.engine.scheduling.job import Sampling
from kvgate.gateway.openai.fields import Fields, invalid, load_object
from kvgate.gateway.openai.source import MAX_NAME_CHARS, Source, read_chat, read_prompt
from kvgate.policies.contract.model import Priority
from kvgate.policies.request import Ask

Route = Literal["chat", "text_completion"]

MAX_COUNT = 2**31 - 1  # of max_tokens, prompt_tokens and top_k
MAX_TEMPERATURE = 2
MIN_SEED, MAX_SEED = -(2**63), 2**64 - 1
MAX_STOP_STRINGS = 16
MAX_STOP_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_REQUEST_ID_CHARS = 128
MAX_DEADLINE_MS = 24 * 60 * 60 * 1000

# Features that kvgate lacks, each with the values that ask for nothing.
UNSUPPORTED_FIELDS: Mapping[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# Accepted with any value, since none of them can change a reply's text.
BOOKKEEPING_FIELDS = (
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_FIELDS = {
    *("model", "max_tokens", "max_completion_tokens", "stream", "stream_options", "stop", "ignore_eos"),
    *("temperature", "top_p", "top_k", "seed", "cache_salt", "prompt_cache_key"),
    *("tenant_id", "task_type", "priority", "deadline_ms", "request_id"),
    *UNSUPPORTED_FIELDS,
    *BOOKKEEPING_FIELDS,
}
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
_PRIORITIES = {priority.name.lower(): priority for priority in Priority}
_REQUEST_ID = re.compile(r"[!-~]([ -~]*[!-~])?")
_DECIMAL = re.compile(r"[0-9]{1,20}(\.[0-9]{1,20})?")


@dataclass(frozen=True, slots=True)
class Generation:
    ask: Ask
    tenant_id: str | None  # the body's; whether it counts is for the identity rules to say
    request_id: str | None  # the caller's label, which need not be unique
    source: Source
    sampling: Sampling
    is_seeded: bool  # by the caller
    stop: tuple[str, ...]
    ignore_eos: bool
    cache_salt: str | None
    stream: bool
    include_usage: bool
    continuous_usage: bool


@dataclass(frozen=True, slots=True)
class Description:
    """A request to decide on without running it."""

    ask: Ask
    tenant_id: str | None
    request_id: str | None
    source: Source | int  # a number is a stated count of prompt tokens
    cache_salt: str | None


def parse_request(route: Route, body: bytes, headers: Mapping[str, str]) -> Generation:
    """Header names are in lower case. Raises RefusedError."""
    fields = Fields(load_object(body))
    own, other = ("messages", "prompt") if route == "chat" else ("prompt", "messages")
    if other in fields:
        raise fields.invalid(other, f"is not a field of this route, which takes `{own}`")
    fields.allow({*_FIELDS, own})
    return _generation(fields, headers, read_chat(fields) if route == "chat" else read_prompt(fields))


def parse_description(body: bytes, headers: Mapping[str, str]) -> Description:
    """Takes either route's body, or one with `prompt_tokens` in place of the prompt. Raises RefusedError."""
    fields = Fields(load_object(body))
    forms = ("prompt_tokens", "messages", "prompt")
    fields.allow({*_FIELDS, *forms})
    if sum(form in fields for form in forms) != 1:
        raise fields.invalid("prompt_tokens", "or `messages` or `prompt` is required, and only one of them")
    count = fields.integer("prompt_tokens", 1, MAX_COUNT)
    source = () if count else read_chat(fields) if "messages" in fields else read_prompt(fields)
    request = _generation(fields, headers, source)
    return Description(request.ask, request.tenant_id, request.request_id, count or source, request.cache_salt)


def check_request_id(label: str, param: str = "X-Request-Id") -> str:
    """`label`, if it is safe to send back in a header and to log. Raises RefusedError."""
    if len(label) > MAX_REQUEST_ID_CHARS or not _REQUEST_ID.fullmatch(label):
        raise invalid(
            param, f"must be 1 to {MAX_REQUEST_ID_CHARS} printable ASCII characters, with no space at either end"
        )
    return label


def _generation(body: Fields, headers: Mapping[str, str], source: Source) -> Generation:
    body.allow_only_neutral(UNSUPPORTED_FIELDS)
    options = body.child("stream_options")
    options.allow(_STREAM_OPTIONS)
    head = _header_fields(headers)
    return Generation(
        ask=_ask(body, head),
        tenant_id=body.text("tenant_id", MAX_NAME_CHARS) or None,
        request_id=_request_id(head, "X-Request-Id") or _request_id(body, "request_id"),
        source=source,
        sampling=_sampling(body),
        is_seeded="seed" in body,
        stop=_stop(body),
        ignore_eos=body.flag("ignore_eos"),
        cache_salt=body.text("cache_salt", MAX_SALT_CHARS) or None,
        stream=body.flag("stream"),
        include_usage=options.flag("include_usage"),
        continuous_usage=options.flag("continuous_usage_stats"),
    )


def _header_fields(headers: Mapping[str, str]) -> Fields:
    """The headers that stand for body fields. A blank one is absent, as proxies send for an unset variable."""
    names = ("X-Traffic-Class", "X-Priority", "X-Deadline-Ms", "X-Request-Id", "X-Session-Id")
    values: dict[str, object] = {name: headers.get(name.lower(), "").strip() or None for name in names}
    if deadline := _DECIMAL.fullmatch(str(values["X-Deadline-Ms"])):
        values["X-Deadline-Ms"] = float(deadline[0])
    return Fields(values)


def _ask(body: Fields, head: Fields) -> Ask:
    caps = [body.integer(name, 1, MAX_COUNT) for name in ("max_tokens", "max_completion_tokens")]
    return Ask(
        model=body.text("model", MAX_NAME_CHARS) or None,
        traffic_class=head.text("X-Traffic-Class", MAX_NAME_CHARS) or body.text("task_type", MAX_NAME_CHARS) or None,
        priority=_priority(head, "X-Priority") if "X-Priority" in head else _priority(body, "priority"),
        max_tokens=min(filter(None, caps), default=None),
        deadline_ms=head.number("X-Deadline-Ms", 1, MAX_DEADLINE_MS) or body.number("deadline_ms", 1, MAX_DEADLINE_MS),
        session=head.text("X-Session-Id", MAX_SALT_CHARS) or body.text("prompt_cache_key", MAX_SALT_CHARS) or None,
    )


def _request_id(fields: Fields, name: str) -> str | None:
    label = fields.text(name)
    return check_request_id(label, name) if label else None


def _priority(fields: Fields, name: str) -> Priority | None:
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, str) or value.lower() not in _PRIORITIES:
        raise fields.invalid(name, f"must be one of {', '.join(_PRIORITIES)}")
    return _PRIORITIES[value.lower()]


def _sampling(body: Fields) -> Sampling:
    temperature = body.number("temperature", 0, MAX_TEMPERATURE)
    top_p = body.number("top_p", 0, 1)
    top_k = max(body.integer("top_k", -1, MAX_COUNT) or 0, 0)  # vLLM's clients send -1 for no filter
    seed = body.integer("seed", MIN_SEED, MAX_SEED)
    return Sampling(
        temperature=1.0 if temperature is None else temperature,
        top_p=top_p or 1.0,
        top_k=1 if top_p == 0 else top_k,  # the smallest nucleus is the likeliest token
        seed=secrets.randbits(63) if seed is None else seed,
    )


def _stop(body: Fields) -> tuple[str, ...]:
    stop = body.get("stop")
    strings = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(strings) > MAX_STOP_STRINGS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARS for s in strings):
        raise body.invalid(
            "stop", f"must be a string of 1 to {MAX_STOP_CHARS} characters, or a list of up to {MAX_STOP_STRINGS}"
        )
    return tuple(strings)
