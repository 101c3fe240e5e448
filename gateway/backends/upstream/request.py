"""A request to an upstream, and its body in each kind of server's words. Only what is listed is sent."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvgate.engine.scheduling.job import Job
from kvgate.engine.text.template_inputs import NO_THINKING
from kvgate.engine.text.tools import Tools
from kvgate.gateway.backends.upstream.cache_owner import Claim
from kvgate.gateway.backends.upstream.dialects import NOT_IN_EXTRA_BODY, Dialect
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.backends.upstream.turns import wire_messages, written_items
from kvgate.gateway.extensions import CONSTRAINT_FIELDS
from kvgate.gateway.generation import Chat, GenerateRequest, PromptInput, Structure
from kvgate.gateway.prompts.sections import by_section

_GREEDY = GenerateRequest(stated_sampling=("temperature",))
_UNPRINTABLE_IN_GBNF = re.compile(r'[\x00-\x1f\x7f"\\]')


@dataclass(slots=True, kw_only=True)
class UpstreamRequest(Job):
    """A job for a server that reads and writes text, so the tokens in `prompt` are only for counting."""

    prompt_input: PromptInput
    parser: StreamParser  # where the text arrives
    tenant: str = ""  # never sent
    failed_on: str | None = None  # in a request's second try, the replica of its first
    original: GenerateRequest = _GREEDY  # for its other fields; the prompt, limit and sampling are the job's own
    ignored: list[str] = field(default_factory=list)  # its client adds the fields that the server does not act on
    has_media: bool = False
    may_lift_limit: bool = False  # `max_tokens` is the gateway's own, and rests on a guess at the prompt's length
    states_limit: bool = True
    is_observed: bool = False  # so it is sent with no priority, and with its caller's own limit or none
    states_stream_options: bool = True
    cache_claim: Claim = "none"  # on a server that takes no salt
    headers: Mapping[str, str] = field(default_factory=dict)
    model: str | None = None  # an adapter's name, in place of the backend's model

    @property
    def path(self) -> str:
        return "chat/completions" if isinstance(self.prompt_input, Chat) else "completions"


def body_of(request: UpstreamRequest, model: str, dialect: Dialect) -> bytes:
    """A stream wherever it can be, even for a caller who wants the reply whole, since the first token must be timed."""
    body: dict[str, Any] = {"model": request.model or model, "stream": True, "stream_options": {"include_usage": True}}
    original = request.original
    body = _sampling_fields(request, dialect) | _extensions(original, dialect) | body
    if request.model and dialect.adapter_field and ":" not in request.model:  # SGLang reads `base:adapter` itself
        body["model"], body[dialect.adapter_field] = model, request.model
    if isinstance(request.prompt_input, Chat):
        body["messages"] = wire_messages(request.prompt_input.messages, dialect)
        body |= _template_fields(request.prompt_input, dialect)
        if repeats_prefill(original, dialect):
            body["echo"] = True
    else:
        body["prompt"] = request.prompt_input
    if request.states_limit:
        body[dialect.limit_field if isinstance(request.prompt_input, Chat) else "max_tokens"] = request.max_tokens
    if original.stop:
        body["stop"] = original.stop
    if original.ignore_eos:
        body["ignore_eos"] = True
    if original.is_seeded:
        seed = request.sampling.seed % dialect.seeds
        body["seed"] = seed if seed < 2**63 else seed - 2**64
    if dialect.counts_as_it_goes:
        body["stream_options"]["continuous_usage_stats"] = True
    if dialect.priorities and not request.is_observed:
        body["priority"] = dialect.priorities[-1 if request.urgency.background else request.urgency.rank]
    if dialect.takes_salt:
        body["cache_salt"] = request.cache_scope.hex() if request.cache_scope else secrets.token_hex(16)
    elif request.cache_scope is None and not dialect.is_hosted:
        body["cache_prompt"] = False
    if dialect.takes_bookkeeping:
        body |= original.bookkeeping
    if dialect.is_hosted and (key := _hosted_cache_key(request)):
        body["prompt_cache_key"] = key
    body |= _extras(request, dialect)
    if _is_refused_in_a_stream(body, dialect):
        body["stream"] = False
    if not (body["stream"] and request.states_stream_options):
        del body["stream_options"]
    return msgspec.json.encode(body)  # on the event loop, and ten times as fast as `json` on images


def repeats_prefill(request: GenerateRequest, dialect: Dialect) -> bool:
    """llama.cpp begins a whole reply with the prompt's part of the assistant's turn, but a stream only with `echo`."""
    chat = request.prompts[0] if dialect.is_llama_cpp and request.prompts else None
    if not (isinstance(chat, Chat) and chat.may_repeat_prefill):
        return False
    shows_tags = "reasoning_format" in request.extensions  # such as an opening <think>
    return shows_tags or chat.messages[-1]["role"] == "assistant"


def _is_refused_in_a_stream(body: Mapping[str, Any], dialect: Dialect) -> bool:
    if dialect.is_llama_cpp:
        return "tools" in body and "logprobs" in body
    return "prompt_logprobs" in body and not dialect.is_kvgate


def _extensions(request: GenerateRequest, dialect: Dialect) -> dict[str, Any]:
    fields = {name: value for name, value in request.extensions.items() if name in dialect.extensions}
    if isinstance(inner := fields.get("extra_body"), dict):
        fields["extra_body"] = {name: value for name, value in inner.items() if name not in NOT_IN_EXTRA_BODY}
    return fields


def _template_fields(chat: Chat, dialect: Dialect) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    variables = chat.template_variables
    if chat.reasoning_effort:
        fields["reasoning_effort"] = chat.reasoning_effort
    if chat.reasoning_effort == "none" and not (dialect.is_kvgate or dialect.is_hosted):
        variables = {**NO_THINKING, **variables}  # only recent servers pass the effort on to the template themselves
    if variables and "chat_template_kwargs" not in dialect.lacks:
        fields["chat_template_kwargs"] = variables
    if chat.is_prefilled and "continue_final_message" not in dialect.lacks:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    elif chat.new_turn_field and dialect.is_kvgate:  # so that it can tell if a llama-server behind it would go on
        fields["continue_final_message"] = False
    if chat.thinking_budget is not None and "thinking_token_budget" not in dialect.lacks:
        for outer, _, inner in (path.partition(".") for path in dialect.budget_fields):
            fields[outer] = {inner: chat.thinking_budget} if inner else chat.thinking_budget
    return fields


def _hosted_cache_key(request: UpstreamRequest) -> str | None:
    """None where there is nobody to keep apart, since not every hosted API knows the field."""
    own = request.original.bookkeeping.get("prompt_cache_key")
    is_alone = request.cache_claim == "any" and request.cache_scope is not None
    if own is None and (is_alone or not isinstance(request.prompt_input, Chat)):  # only chats have the field
        return None
    return hashlib.sha256((request.cache_scope or secrets.token_bytes(32)) + str(own or "").encode()).hexdigest()


def _extras(request: UpstreamRequest, dialect: Dialect) -> dict[str, Any]:
    original, chat = request.original, request.prompt_input if isinstance(request.prompt_input, Chat) else None
    fields: dict[str, Any] = {}
    tools = chat.tools if chat else None
    # Given a format, llama.cpp would answer in it and never make the call that is required.
    if original.structure and not (tools and tools.is_forced and dialect.is_llama_cpp):
        fields |= _structure_fields(original.structure, dialect)
    if tools:
        fields |= _tool_fields(tools, dialect)
    if request.sampling.logprobs is not None:
        top = max(request.sampling.logprobs, 1)  # some servers take 0 for no report at all
        fields |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
    if original.min_tokens and "min_tokens" not in dialect.lacks:
        fields["min_tokens"] = min(original.min_tokens, request.max_tokens)  # admission may have lowered the limit
    if original.stop_tokens and "stop_token_ids" not in dialect.lacks:
        fields["stop_token_ids"] = sorted(original.stop_tokens)
    if original.wants_prompt_logprobs:
        fields["echo"] = True
    return fields


def _structure_fields(structure: Structure, dialect: Dialect) -> dict[str, Any]:
    kind, text = structure.constraint.kind, structure.constraint.text
    if structure.param in CONSTRAINT_FIELDS and structure.param in dialect.extensions:
        return {structure.param: json.loads(text) if kind in ("json", "choice") else text}
    if kind == "json":
        # llama.cpp ignores `json_object`, and any `response_format` of a completion.
        if not dialect.is_llama_cpp:
            return {"response_format": structure.response_format}
        return {"json_schema": json.loads(text)}
    if not dialect.gbnf_field:
        return {"structured_outputs": {kind: json.loads(text) if kind == "choice" else text}}
    if kind == "regex":
        return {"regex": text}
    return {dialect.gbnf_field: _one_of(json.loads(text)) if kind == "choice" else text}


def _tool_fields(tools: Tools, dialect: Dialect) -> dict[str, Any]:
    fields: dict[str, Any] = {"tools": by_section(tools.definitions, written_items), "tool_choice": tools.choice}
    if tools.named and dialect.is_llama_cpp:  # it would read a named choice as `auto`
        only = [{"type": "function", "function": function} for function in tools.functions]
        return fields | {"tools": only, "parallel_tool_calls": False}
    if tools.named:
        fields["tool_choice"] = {"type": "function", "function": {"name": tools.named}}
    if not tools.parallel or dialect.is_llama_cpp:  # whose default is false; some hosted models refuse the field
        fields["parallel_tool_calls"] = tools.parallel
    return fields


def _sampling_fields(request: UpstreamRequest, dialect: Dialect) -> dict[str, Any]:
    """A stated field is sent even if it turns a filter off, since the server's default may have that on."""
    sampling = request.sampling
    fields = {name: getattr(sampling, name) for name in request.original.stated_sampling if name not in dialect.lacks}
    if sampling.top_k == 1:  # greedy, in words that every server knows
        fields |= {"temperature": 0, "top_k": None, "top_p": None}
    elif fields.get("top_k") == 0:
        fields["top_k"] = dialect.no_top_k
    if dialect.is_llama_cpp and "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields.pop("repetition_penalty")
        if sampling.repetition_penalty != 1:  # left alone, it looks back over 64 tokens
            # It allocates that many, and an observed request's limit has no bound. -1 is its window.
            fields["repeat_last_n"] = -1 if request.is_observed else len(request.prompt) + request.max_tokens
    if biases := sampling.logit_bias:
        fields["logit_bias"] = {str(token): int(bias) if bias == int(bias) else bias for token, bias in biases}
    return {name: value for name, value in fields.items() if value is not None}


def _one_of(choices: Sequence[str]) -> str:
    literals = (_UNPRINTABLE_IN_GBNF.sub(lambda char: f"\\u{ord(char[0]):04x}", choice) for choice in choices)
    return "root ::= " + " | ".join(f'"{literal}"' for literal in literals)
