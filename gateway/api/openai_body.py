"""OpenAI's request bodies for a chat and for raw prompts, and their translation into a `GenerateRequest`.

/kvgate/decide and /tokenize take the same bodies. `kvgate explain` reads them too, so this needs no web stack.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, field

from kvgate.engine.text.tools import Tools
from kvgate.gateway.api.common_fields import CommonFields
from kvgate.gateway.api.conversation import MAX_MESSAGES, ChatMessage, check_text_size, checked_turns
from kvgate.gateway.api.overrides import with_headers
from kvgate.gateway.api.structured import (
    MAX_TOOLS,
    FunctionTool,
    ResponseFormat,
    StructuredOutputs,
    ToolChoice,
    read_definitions,
    read_structure,
    read_tools,
)
from kvgate.gateway.api.template_fields import ReasoningEffort, is_reserved, template_variables
from kvgate.gateway.bounded_json import MAX_PROMPT_IDS, load_object
from kvgate.gateway.fields import (
    Schema,
    check_neutral,
    invalid,
    read,
    read_leniently,
)
from kvgate.gateway.generation import MAX_TOKEN_ID, Chat, GenerateRequest, PromptInput
from kvgate.gateway.histories import NOTHING_RECALLED, UNCACHED, HistoryFormat, HistoryReader, Recalled
from kvgate.gateway.prompts.sections import Section
from kvgate.gateway.sampling import MAX_TOP_LOGPROBS, TokenId, TopLogprobs

MAX_COUNT = 2**31 - 1  # of max_tokens and prompt_tokens
MAX_CHOICES = 128  # `n` times the prompts

# What a hosted API may keep, and on whose behalf. They mean nothing to other servers, which keep no request.
BOOKKEEPING_FIELDS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_BUDGETS_OF = attrgetter(*_BUDGET_FIELDS)
_OUTPUT_CAPS = f"a whole number from 1 to {MAX_COUNT}"
_LOGPROBS = f"a whole number from 0 to {MAX_TOP_LOGPROBS}"
_TOOL_CHOICES = "`auto`, `required`, `none` or an object that names a function"
_PROMPTS = (
    f"a string, a list of 1 to {MAX_PROMPT_IDS} token ids from 0 to {MAX_TOKEN_ID}, "
    f"or a list of at most {MAX_CHOICES} prompts of one of those kinds"
)

_OutputCap = Annotated[int, Meta(ge=-1, le=MAX_COUNT, description=_OUTPUT_CAPS)]  # 0 with `echo`, -1 for none
_ThinkingBudget = Annotated[int, Meta(ge=-1, le=MAX_COUNT)]  # -1 for none
_TokenIds = Annotated[tuple[TokenId, ...], Meta(min_length=1)]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class GenerateBody(CommonFields):
    """The fields that a chat and a completion share."""

    unchecked = BOOKKEEPING_FIELDS

    max_tokens: _OutputCap | None = None
    max_completion_tokens: _OutputCap | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    top_logprobs: TopLogprobs = 0
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Annotated[ToolChoice, Meta(description=_TOOL_CHOICES)] = "auto"
    parallel_tool_calls: Any = True  # read only if there are tools
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def output_cap(self, *, may_be_zero: bool) -> int | None:
        caps = [cap for cap in (self.max_tokens, self.max_completion_tokens) if cap is not None and cap >= 0]
        if 0 in caps and not may_be_zero:
            raise invalid("max_tokens" if self.max_tokens == 0 else "max_completion_tokens", f"must be {_OUTPUT_CAPS}")
        return min(caps) if caps else None


class ChatBody(GenerateBody, kw_only=True):
    """The body of a chat."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: _ThinkingBudget = -1  # vLLM's name
    reasoning_budget_tokens: _ThinkingBudget = -1  # llama.cpp's
    thinking_budget_tokens: _ThinkingBudget = -1  # its older one
    include_reasoning: bool = True
    documents: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def prompts(self, tools: Tools | None, history: Sequence[Section]) -> tuple[PromptInput, ...]:
        turns = checked_turns("messages", list(map(ChatMessage.for_template, self.messages)), tools, history)
        budget, budget_param = None, _BUDGET_FIELDS[0]
        if max(budgets := _BUDGETS_OF(self)) >= 0:
            budget, budget_param = min(each for each in zip(budgets, _BUDGET_FIELDS, strict=True) if each[0] >= 0)
        variables = self.chat_template_kwargs
        if self.documents:  # vLLM hands them to the template
            variables = variables | {"documents": self.documents}
        chat = Chat(
            turns,
            tools,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=budget,
            budget_param=budget_param,
            template_variables=template_variables(variables) if variables else {},
            is_prefilled=self._is_prefilled(),
            new_turn_field=self._new_turn_field(),
            may_repeat_prefill=not self.stream,
        )
        return (chat,)

    def unusual_turn_fields(self) -> dict[str, bool]:
        """Those that ask for neither a new turn nor the rest of the assistant's, which only some servers can give."""
        if self._is_prefilled():
            return {}
        if self.continue_final_message:
            return {"continue_final_message": True, "add_generation_prompt": False}
        return {"add_generation_prompt": False} if self.add_generation_prompt is False else {}

    def _is_prefilled(self) -> bool:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "and `add_generation_prompt` cannot both be true")
        return bool(self.continue_final_message) and self.messages[-1].role == "assistant"

    def _new_turn_field(self) -> str | None:
        if self.messages[-1].role != "assistant" or self.continue_final_message:
            return None
        names = ("add_generation_prompt", "continue_final_message")
        return next((name for name in names if getattr(self, name) is not None), None)

    def wanted_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(GenerateBody, kw_only=True):
    """The body of a completion of one or more raw prompts."""

    prompt: Annotated[str | tuple[TokenId | str | _TokenIds, ...], Meta(description=_PROMPTS)]
    logprobs: Annotated[TopLogprobs | bool, Meta(description=_LOGPROBS)] = False
    echo: bool = False
    suffix: str = ""

    def prompts(self) -> tuple[PromptInput, ...]:
        kinds = {str} if isinstance(self.prompt, str) else set(map(type, self.prompt))
        prompts: tuple[Any, ...] = (self.prompt,) if isinstance(self.prompt, str) or kinds == {int} else self.prompt
        if len(kinds) != 1 or len(prompts) > MAX_CHOICES:
            raise invalid("prompt", f"must be {_PROMPTS}")
        if kinds == {str}:
            check_text_size("prompt", [*prompts, *[self.suffix] * len(prompts)])
        elif self.suffix:
            raise invalid("suffix", "needs `prompt` to be text")
        elif (count := sum(map(len, prompts))) > MAX_PROMPT_IDS:
            raise invalid("prompt", f"must hold at most {MAX_PROMPT_IDS} token ids, not {count}")
        if (choices := self.n * len(prompts)) > MAX_CHOICES:
            raise invalid("n", f"for each of {len(prompts)} prompts makes {choices} choices, over {MAX_CHOICES}")
        return prompts

    def wanted_logprobs(self) -> int | None:
        if self.top_logprobs:
            raise invalid("top_logprobs", "is a field of chats. On this route, send the number as `logprobs`")
        if self.logprobs is True:
            raise invalid("logprobs", f"must be {_LOGPROBS}")
        return None if self.logprobs is False else self.logprobs


class StatedCeiling(Schema):
    allows_unknown = True
    max_tokens_is_ceiling: bool = False  # as on /v1/messages


class StatedLength(Schema):
    allows_unknown = True
    prompt_tokens: Annotated[int, Meta(ge=1, le=MAX_COUNT)]


class _ChatSection(Schema):
    """A section of a chat's messages, or its tools."""

    messages: list[ChatMessage] = field(default_factory=list)
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)


def _read_messages(messages: list[Any]) -> Section:
    lists, _, ignored = read_leniently(_ChatSection, {"messages": messages})
    return Section(checked_turns("messages", list(map(ChatMessage.for_template, lists.messages)), None), ignored)


def _read_tools(tools: list[Any]) -> Section:
    lists, _, ignored = read_leniently(_ChatSection, {"tools": tools})
    return read_definitions(lists.tools, ignored)


_HISTORY = HistoryFormat("messages", MAX_MESSAGES, _read_messages, _read_tools)


def parse_generation(
    body: bytes, headers: Mapping[str, str], prompt_field: str, histories: HistoryReader = UNCACHED
) -> GenerateRequest:
    """`prompt_field` is `messages` or `prompt`. Header names are in lower case. Raises RefusedError."""

    def parse(values: dict[str, Any], recalled: Recalled) -> GenerateRequest:
        if values.get(other := "prompt" if prompt_field == "messages" else "messages") is not None:
            raise invalid(other, f"is not a field of this route, which takes `{prompt_field}`")
        return _request(values, headers, prompt_field, recalled=recalled)

    return histories.parse(body, _HISTORY, parse)


def parse_description(body: bytes, headers: Mapping[str, str], _: HistoryReader = UNCACHED) -> GenerateRequest:
    """A body for /kvgate/decide, which may have `prompt_tokens` in place of the prompt. Raises RefusedError."""
    values = load_object(body)
    is_ceiling = read(StatedCeiling, values).max_tokens_is_ceiling
    request = _described(values | {"max_tokens_is_ceiling": None}, headers)
    return replace(request, params=replace(request.params, max_tokens_is_ceiling=is_ceiling))


def _described(values: dict[str, Any], headers: Mapping[str, str]) -> GenerateRequest:
    prompt_field = _only_one_of(values, "prompt_tokens", "messages", "prompt")
    if prompt_field != "prompt_tokens":
        return _request(values, headers, prompt_field)
    count = read(StatedLength, values).prompt_tokens
    del values["prompt_tokens"]
    # The prompt is a blank of the kind that the other fields call for.
    if values.get("echo") or type(values.get("logprobs")) is int:
        return _request(values | {"prompt": ""}, headers, "prompt", count)
    return _request(values | {"messages": [{"role": "user", "content": ""}]}, headers, "messages", count)


def parse_tokenizing(body: bytes, headers: Mapping[str, str], _: HistoryReader = UNCACHED) -> GenerateRequest:
    """A body for /tokenize. Raises RefusedError."""
    values = load_object(body)
    prompt_field = _only_one_of(values, "prompt", "messages")
    # A chat's template writes the special tokens itself.
    options = {"add_special_tokens": (prompt_field == "prompt",), "return_token_strs": (False,)}
    check_neutral(values, options)
    request = _request(values | dict.fromkeys(options), headers, prompt_field)
    if len(request.prompts) > 1:
        raise invalid("prompt", "must be one prompt on this route")
    return request


def _only_one_of(values: Mapping[str, Any], *names: str) -> str:
    stated = [name for name in names if values.get(name) is not None]
    if len(stated) != 1:
        raise invalid(names[0], f"or `{'` or `'.join(names[1:])}` is required, and only one of them")
    return stated[0]


def _request(
    values: dict[str, Any],
    headers: Mapping[str, str],
    prompt_field: str,
    stated_tokens: int | None = None,
    recalled: Recalled = NOTHING_RECALLED,
) -> GenerateRequest:
    ignored: list[str] = []
    if type(values.get("priority")) is int:  # vLLM's and SGLang's, which the contract sets
        values, ignored = values | {"priority": None}, ["priority"]
    overlaid = with_headers(values, headers)
    body, extensions, unknown = (
        read_leniently(ChatBody, overlaid) if prompt_field == "messages" else read_leniently(CompletionBody, overlaid)
    )
    definitions = read_definitions(body.tools) if body.tools else recalled.tools
    tools = read_tools(definitions, body.tool_choice, body.parallel_tool_calls)
    prompts = body.prompts(tools, recalled.history) if isinstance(body, ChatBody) else body.prompts()
    ignored += dict.fromkeys([*recalled.ignored, *unknown, *(definitions.ignored if definitions else ())])
    if isinstance(body, ChatBody):
        for name in filter(is_reserved, body.chat_template_kwargs):
            ignored.append(f"chat_template_kwargs.{name}")
        extensions |= body.unusual_turn_fields()
    elif tools and not stated_tokens:
        raise invalid("tools", "needs `messages`. Use /v1/chat/completions")
    else:
        extensions["suffix"] = body.suffix
    echo = isinstance(body, CompletionBody) and body.echo
    structure = read_structure(body.response_format, body.structured_outputs, extensions)
    cap = body.output_cap(may_be_zero=echo)
    if cap is not None and body.min_tokens > cap:
        raise invalid("min_tokens", f"must be at most the limit on the reply, which is {cap} tokens")
    logprobs = body.wanted_logprobs()
    return body.request(
        prompts,
        structure,
        extensions,
        max_tokens=None if cap is None else max(cap, 1),
        n=body.n,
        logprobs=logprobs,
        stated_tokens=stated_tokens,
        min_tokens=body.min_tokens,
        hides_reasoning=isinstance(body, ChatBody) and not body.include_reasoning,
        include_usage=body.stream_options.include_usage,
        continuous_usage=body.stream_options.continuous_usage_stats,
        pads_chunks=body.stream_options.include_obfuscation,
        bookkeeping={name: values[name] for name in BOOKKEEPING_FIELDS if values.get(name) is not None},
        ignored=tuple(ignored),
        echo=echo,
        only_echoes=cap == 0,
        wants_prompt_logprobs=echo and logprobs is not None,
    )
