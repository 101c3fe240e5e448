"""Anthropic's Messages API: its request bodies, its replies as content blocks, and its errors."""

import json
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from starlette.responses import Response

from kvgate.engine.text.tools import ToolCallDelta, Tools
from kvgate.gateway.api.call_ids import CallId, CallIds, unwrapped
from kvgate.gateway.api.common_fields import CommonFields
from kvgate.gateway.api.conversation import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOL_CALLS,
    Image,
    checked_turns,
    tool_call,
    turn,
)
from kvgate.gateway.api.openai import ascii_json, json_response
from kvgate.gateway.api.openai_body import MAX_COUNT
from kvgate.gateway.api.overrides import with_headers
from kvgate.gateway.api.structured import MAX_TOOLS, FunctionDefinition, StructuredOutputs, read_structure
from kvgate.gateway.api.template_fields import ReasoningEffort, is_reserved, template_variables
from kvgate.gateway.bounded_json import load_object
from kvgate.gateway.errors import STATUS_OF_REASON, retry_headers
from kvgate.gateway.fields import (
    MAX_IGNORED_FIELDS,
    Name,
    Schema,
    invalid,
    read_leniently,
)
from kvgate.gateway.generation import Chat, ChoiceDelta, GenerateRequest, LogprobEntry, Structure, Usage
from kvgate.gateway.histories import UNCACHED, HistoryFormat, HistoryReader, Recalled
from kvgate.gateway.prompts.sections import Section, Sectioned
from kvgate.gateway.sampling import MAX_STOP_CHARS, MAX_STOP_STRINGS
from kvgate.policies.decisions import Reason, RefusedError, Ruling

# Claude Code opens its system prompt with this line. It varies, so no prefix would ever be found in a cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_SIGNATURE = "kvgate"  # clients drop a thinking block that has none

_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
_AT_MOST_PARTS = Meta(max_length=MAX_CONTENT_PARTS)
_Parts = list[str | Image]


class _ContentBlock(Schema):
    unchecked: ClassVar[Collection[str]] = ("cache_control",)

    def parts(self) -> _Parts:
        """What it adds to the content of its turn."""
        return []


class _TextBlock(_ContentBlock, tag="text"):
    unchecked = ("cache_control", "citations", "parsed_output")  # the last two are notes on a past reply
    text: str

    def parts(self) -> _Parts:
        return [self.text]


class _Base64Source(Schema, tag="base64"):
    other_types = "uploaded files"
    media_type: Annotated[str, Meta(pattern=r"\Aimage/[a-z0-9.+-]{1,32}\Z", description="a type such as `image/png`")]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(Schema, tag="url"):
    url: str


class _ImageBlock(_ContentBlock, tag="image"):
    source: _Base64Source | _UrlSource

    def parts(self) -> _Parts:
        return [Image(self.source.url)]


class _PlainTextSource(Schema, tag="text"):
    unchecked = ("media_type",)
    other_types = "PDFs and uploaded files"
    data: str


class _BlocksSource(Schema, tag="content"):
    content: str | Annotated[list[_TextBlock | _ImageBlock], _AT_MOST_PARTS]


class _DocumentBlock(_ContentBlock, tag="document"):
    source: _PlainTextSource | _BlocksSource
    title: str = ""
    context: str = ""

    def parts(self) -> _Parts:
        content = self.source.data if isinstance(self.source, _PlainTextSource) else self.source.content
        return [*filter(None, (self.title, self.context)), *_parts_of(content)]


class _SearchResultBlock(_ContentBlock, tag="search_result"):
    source: str
    title: str
    content: Annotated[list[_TextBlock], _AT_MOST_PARTS]

    def parts(self) -> _Parts:
        return [self.title, self.source, *_parts_of(self.content)]


class _ToolReferenceBlock(_ContentBlock, tag="tool_reference"):
    """What a client's own search for tools has found. The model is shown every tool, so the name is enough."""

    tool_name: Name

    def parts(self) -> _Parts:
        return [f"The tool {self.tool_name} is available."]


_Readable = _TextBlock | _ImageBlock | _DocumentBlock | _SearchResultBlock | _ToolReferenceBlock


def _parts_of(content: str | Sequence[_Readable]) -> _Parts:
    return [content] if isinstance(content, str) else [part for block in content for part in block.parts()]


class _ToolResultBlock(_ContentBlock, tag="tool_result"):
    tool_use_id: CallId
    content: str | Annotated[list[_Readable], _AT_MOST_PARTS] = ""
    is_error: bool = False

    def as_turn(self) -> dict[str, Any]:
        parts = _parts_of(self.content)
        if self.is_error:  # a chat has no flag for it
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            assert isinstance(first, str)
            parts.insert(0, first if first[:5].lower() == "error" else f"Error: {first}")
        return turn("tool", _joined(parts), call_id=unwrapped(self.tool_use_id)[0])


class _ToolUseBlock(_ContentBlock, tag="tool_use"):
    unchecked = ("cache_control", "caller")
    id: CallId
    name: Name
    input: dict[str, Any]

    def as_call(self) -> dict[str, Any]:
        call_id, extra_content = unwrapped(self.id)
        return tool_call(call_id, self.name, self.input, extra_content)


class _ThinkingBlock(_ContentBlock, tag="thinking"):
    unchecked = ("cache_control", "signature")
    thinking: str


class _RedactedThinkingBlock(_ContentBlock, tag="redacted_thinking"):
    """Only Anthropic can read its `data`, which is therefore named as ignored."""


_AnyBlock = _Readable | _ToolUseBlock | _ToolResultBlock | _ThinkingBlock | _RedactedThinkingBlock
_ROLE_OF_BLOCK = {
    _ToolResultBlock: "user",
    **dict.fromkeys((_ToolUseBlock, _ThinkingBlock, _RedactedThinkingBlock), "assistant"),
}


class _InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_AnyBlock], _AT_MOST_PARTS]

    def __post_init__(self) -> None:
        if type(blocks := self.content) is list:
            for block in blocks:
                if (role := _ROLE_OF_BLOCK.get(type(block), self.role)) != self.role:
                    raise invalid(f"content[{blocks.index(block)}]", f"belongs in a message whose `role` is `{role}`")


class _ToolDefinition(FunctionDefinition, kw_only=True):
    allows_unknown = False
    unchecked = ("cache_control", "defer_loading")
    parameters: dict[str, Any] = msgspec.field(name="input_schema")
    type: Literal["custom"] = "custom"
    eager_input_streaming: bool = False

    def __post_init__(self) -> None:
        if self.parameters.get("type") not in (None, "object"):
            raise invalid("input_schema", "must be the schema of an object")

    def as_function(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        function: dict[str, Any] = {"name": self.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function | {"strict": True} if self.strict else function}


class _ToolPolicy(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Schema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, le=MAX_COUNT)] | None = None
    display: Name = ""


class _OutputFormat(Schema, tag="json_schema"):
    schema: dict[str, Any]

    def structure(self) -> Structure:
        return StructuredOutputs(json=self.schema).structure("output_config.format")


class _OutputConfig(Schema):
    effort: ReasoningEffort | None = None
    format: _OutputFormat | None = None


class _MessagesSection(Schema):
    """A section of a chat's messages, or its tools."""

    messages: list[_InputMessage] = msgspec.field(default_factory=list)
    tools: Annotated[list[_ToolDefinition], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)


class _MessagesBody(CommonFields, kw_only=True):
    """The body of a message to create, or to count the tokens of."""

    unchecked = ("cache_control", "metadata", "service_tier", "tools")  # `_read_tools` reads the last

    max_tokens: Annotated[int, Meta(ge=1, le=MAX_COUNT)] | None = None
    messages: Annotated[list[_InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Annotated[list[_TextBlock], _AT_MOST_PARTS] = ""
    stop: Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOP_STRINGS)] = msgspec.field(
        default=(), name="stop_sequences"
    )
    tool_choice: _ToolPolicy = msgspec.field(default_factory=_ToolPolicy)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None  # where the beta had it
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def chat(self, tools: Tools | None, history: Sequence[Section]) -> Chat:
        turns = _turns(self.system, self.messages)
        is_prefilled = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        if (
            is_prefilled
            and (history or len(turns) > 1)
            and not (turns[-1]["content"] or "reasoning_content" in turns[-1])
        ):
            turns, is_prefilled = turns[:-1], False  # there is nothing to go on from
        thinking = self.thinking
        may_think = thinking is None or thinking.type != "disabled"
        return Chat(
            checked_turns("messages", turns, tools, history),
            tools,
            reasoning_effort=self.output_config.effort if may_think else "none",
            effort_param="output_config.effort" if may_think else "thinking",
            thinking_budget=thinking.budget_tokens if thinking and may_think else None,
            budget_param="thinking.budget_tokens",
            template_variables=template_variables(self.chat_template_kwargs),
            is_prefilled=is_prefilled,
        )


def _turns(system: str | Sequence[_TextBlock], messages: Sequence[_InputMessage]) -> list[dict[str, Any]]:
    """A run of messages from one side is one turn. A system message in the midst of a chat becomes the user's text.

    Many templates take one only at the start, and moving it there would change a prefix that is in the cache.
    """
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts]
    speaker, blocks = "system", list[str | _AnyBlock](filter(None, texts))
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = "user" if message.role == "system" and speaker != "system" else message.role
        if role != speaker:
            _add_turns(turns, speaker, blocks)
            speaker, blocks = role, []
        blocks += [message.content] if isinstance(message.content, str) else message.content
    if speaker == "system":
        raise invalid("messages", "must have a message whose `role` is `user` or `assistant`")
    _add_turns(turns, speaker, blocks)
    if len(turns) > MAX_MESSAGES:
        raise invalid("messages", f"must come to at most {MAX_MESSAGES} turns, with each `tool_result` as one")
    return turns


def _add_turns(turns: list[dict[str, Any]], role: str, blocks: Iterable[str | _AnyBlock]) -> None:
    """Results come first, since a chat has them straight after their calls."""
    parts: _Parts = []
    thoughts, calls, needs_turn = [], [], role != "system"
    for block in blocks:
        if type(block) is _ToolResultBlock:
            turns.append(block.as_turn())
            needs_turn = False
        elif type(block) is _ToolUseBlock:
            calls.append(block.as_call())
        elif type(block) is _ThinkingBlock:
            thoughts.append(block.thinking)
        else:
            parts += [block] if isinstance(block, str) else block.parts()
    if len(calls) > MAX_TOOL_CALLS:
        raise invalid("messages", f"may have at most {MAX_TOOL_CALLS} `tool_use` blocks in one turn")
    if parts or needs_turn:
        turns.append(turn(role, _joined(parts), reasoning="\n".join(thoughts), calls=calls))


def _joined(parts: _Parts) -> str | _Parts:
    """Text alone is one string, which every server takes in every role."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _read_messages(messages: list[Any]) -> Section:
    lists, _, ignored = read_leniently(_MessagesSection, {"messages": messages})
    return Section(checked_turns("messages", _turns("", lists.messages), None), ignored)


class _ToolsSection(Section):
    def __init__(self, tools: Collection[_ToolDefinition] = (), ignored: Iterable[str] = ()) -> None:
        super().__init__([tool.as_function() for tool in tools], ignored)
        self.eager_names = {tool.name for tool in tools if tool.eager_input_streaming}  # streamed as they come


def _read_tools(stated: Any) -> _ToolsSection:
    if not isinstance(stated, list) or len(stated) > MAX_TOOLS:
        raise invalid("tools", f"must be a list of at most {MAX_TOOLS} items, each an object")
    # A blank keeps a server tool's place, so that an error names the caller's own index.
    left_out = {index: f"tools[{index}]" for index, tool in enumerate(stated) if _is_server_tool(tool)}
    blanked = [{"name": "_", "input_schema": {}} if index in left_out else tool for index, tool in enumerate(stated)]
    lists, _, ignored = read_leniently(_MessagesSection, {"tools": blanked})
    tools: dict[str, _ToolDefinition] = {}
    for index, tool in enumerate(lists.tools):
        if index not in left_out and tools.setdefault(tool.name, tool) is not tool:
            raise invalid(f"tools[{index}].name", f"repeats `{tool.name}`. Give each tool its own name")
    return _ToolsSection(tools.values(), [*left_out.values(), *ignored])


def _tools(definitions: Section, choice: _ToolPolicy) -> Tools | None:
    if choice.type == "tool" and all(each["function"]["name"] != choice.name for each in definitions.values):
        raise invalid("tool_choice.name", "must name one of `tools` that has an `input_schema`")
    if not definitions.values:
        if choice.type == "any":
            raise invalid("tool_choice", "requires a call, so `tools` must list a tool that has an `input_schema`")
        return None
    return Tools(
        Sectioned.of([definitions]),
        "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
        choice.name if choice.type == "tool" else None,
        not choice.disable_parallel_tool_use,
    )


def _is_server_tool(tool: object) -> bool:
    """Only Anthropic has the schema of a tool such as `web_search_20250305`."""
    return isinstance(tool, dict) and isinstance(tool.get("type"), str) and tool["type"] != "custom"


def _blank_server_blocks(messages: object) -> list[str]:
    """Returns where the history has a server tool's call or result. Each becomes a block that holds nothing."""
    places = []
    for at, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and isinstance(blocks := message.get("content"), list):
            for index, block in enumerate(blocks):
                kind = block.get("type") if isinstance(block, dict) else None
                if isinstance(kind, str) and kind.endswith(("_tool_use", "_tool_result")):
                    blocks[index] = {"type": "redacted_thinking"}
                    places.append(f"messages[{at}].content[{index}]")
    return places[: MAX_IGNORED_FIELDS + 1]


_HISTORY = HistoryFormat("messages", MAX_MESSAGES, _read_messages, _read_tools)
_NO_TOOLS = _ToolsSection()


def parse_message(content: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
    """Raises RefusedError."""
    return histories.parse(content, _HISTORY, partial(_request, headers))


def _request(headers: Mapping[str, str], values: dict[str, Any], recalled: Recalled) -> GenerateRequest:
    values = with_headers(values, headers)
    if isinstance(thread := values.get("thread"), dict) and thread.get("type") != "create":
        raise invalid("thread", "cannot be continued, since kvgate keeps none. Send the whole history")
    definitions = (recalled.tools or _NO_TOOLS) if values.get("tools") is None else _read_tools(values["tools"])
    assert isinstance(definitions, _ToolsSection)
    left_out = list(definitions.ignored)
    try:
        body, extensions, ignored = read_leniently(_MessagesBody, values)
    except RefusedError:  # only then, since few histories have any; their places are those in the whole
        if recalled.history or not (blanked := _blank_server_blocks(values.get("messages"))):
            raise
        left_out += blanked
        body, extensions, ignored = read_leniently(_MessagesBody, values)
    left_out += [f"chat_template_kwargs.{name}" for name in body.chat_template_kwargs if is_reserved(name)]
    if body.thinking and body.thinking.display == "omitted":  # the text is needed back in the next turn
        left_out.append("thinking.display")

    chat = body.chat(_tools(definitions, body.tool_choice), recalled.history)
    structure = read_structure(body.output_config.format or body.output_format, None, extensions)
    return body.request(
        (chat,),
        structure,
        extensions,
        max_tokens=body.max_tokens,
        max_tokens_is_ceiling=True,
        ignored=tuple(dict.fromkeys([*left_out, *recalled.ignored, *ignored])),
        encoder_state=definitions.eager_names,
    )


_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    529: "overloaded_error",
}
_OUTAGES = (Reason.BACKEND_UNAVAILABLE, Reason.SHUTTING_DOWN)  # a load balancer knows 503, and tries another gateway
# Backends name a field as a chat has it.
_OWN_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "thinking",
    "continue_final_message": "messages",
    "response_format": "output_config.format",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


def model_info(name: str, created_s: int) -> dict[str, str]:
    """An entry of /v1/models."""
    created_at = datetime.fromtimestamp(created_s, UTC).isoformat()
    return {"type": "model", "id": name, "display_name": name, "created_at": created_at, "lifecycle": "active"}


class MessagesFormat:
    operation = "chat"
    id_prefix = "msg_"

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> GenerateRequest:
        return parse_message(body, headers, histories)

    def encoder(self, request: GenerateRequest, reply_id: str) -> "MessagesEncoder":
        return MessagesEncoder(request, reply_id)

    def refusal(self, ruling: Ruling) -> Response:
        reason, message = ruling.reason, ruling.message
        assert reason is not None
        status, advice = STATUS_OF_REASON[reason], retry_headers(ruling) or {"x-should-retry": "false"}
        # Claude Code retries a 503 whatever it is advised.
        if status == 503 and (reason not in _OUTAGES or "x-should-retry" in advice):
            status = 529
        if (param := _OWN_NAMES.get(ruling.param or "", ruling.param)) != ruling.param:
            message = message.replace(f"`{ruling.param}`", f"`{param}`")
        # Claude Code and LangChain shorten a history on these words, and Claude Code reads the numbers.
        if excess := ruling.excess:
            message = f"prompt is too long: {excess.prompt_tokens} tokens > {excess.most} maximum. {message}"
        elif reason is Reason.EXCEEDS_MODEL_CONTEXT:
            message = f"prompt is too long. {message}"
        # On this code the SDK's tool runner sends the whole history, and soon gives up on threads.
        lost = {"details": {"error_code": "thread_not_found"}} if param == "thread" else {}
        return self.error(status, message, reason, advice, param=param, rule=ruling.rule, **lost)

    def error(
        self, status: int, message: str, code: str | None = None, headers: Mapping[str, str] = {}, **details: Any
    ) -> Response:
        kind = _TYPE_OF_STATUS.get(status, "invalid_request_error")
        error = {"type": kind, "message": message, "reason": code, **details}
        challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
        return json_response({"type": "error", "error": error}, status, {**headers, **challenge})


@dataclass(slots=True)
class _OutputBlock:
    """A content block of a reply, with the pieces of it that have not been sent."""

    kind: Literal["thinking", "text", "tool_use"]
    pieces: list[str] = field(default_factory=list)
    id: str = ""
    name: str = ""
    is_eager: bool = False  # a call whose pieces are sent unchecked, as they come
    sent: int = 0  # of the pieces

    def as_json(self, content: Any) -> dict[str, Any]:
        if self.kind == "tool_use":
            return {"type": "tool_use", "id": self.id, "name": self.name, "input": content or {}}
        if self.kind == "thinking":
            return {"type": "thinking", "thinking": content, "signature": content and _SIGNATURE}
        return {"type": "text", "text": content}

    def arguments(self) -> dict[str, Any] | None:
        try:
            return load_object("".join(self.pieces))
        except RefusedError:
            return None

    def checked_input(self, *, was_cut: bool) -> dict[str, Any]:
        """Clients would crash on broken JSON, or run a tool on half of it. Wrapped, it fails the tool's schema."""
        if (arguments := self.arguments()) is not None:
            return arguments
        text = "".join(self.pieces)
        return {"INVALID_JSON": text} if was_cut or text.strip() else {}


_DELTA_EVENTS = {
    kind: 'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    f'"delta":{{"type":"{name}_delta","{key}":%s}}}}\n\n'
    for kind, name, key in (
        ("text", "text", "text"),
        ("thinking", "thinking", "thinking"),
        ("tool_use", "input_json", "partial_json"),
    )
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), ascii_json({"type": kind, **fields}))


_PING = _event("ping")


class MessagesEncoder:
    """A reply as content blocks.

    A stream has one block open at a time, but the pieces of parallel calls may interleave. So blocks wait in a queue
    behind a call until its arguments are whole.
    """

    def __init__(self, request: GenerateRequest, reply_id: str) -> None:
        self._request = request
        self._message: dict[str, Any] = {"id": reply_id, "type": "message", "role": "assistant"}
        self._queue: deque[_OutputBlock] = deque()
        self._calls: dict[int, _OutputBlock] = {}  # by position
        self._call_ids = CallIds(request, "toolu")
        self._index = 0  # of the queue's first block
        self._is_open = False  # that block has been started
        self._has_refused = False
        self._last = ChoiceDelta(0, None)

    def start(self, model: str, usage: Usage) -> bytes:
        self._message["model"] = model
        if not self._request.stream:
            return b""
        blank: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _counts(usage)}
        return _event("message_start", message=self._message | blank)

    def delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes:
        queue = self._queue
        waiting = len(queue)
        self._add(delta)
        written = b""
        if len(queue) > waiting:  # only then, since a call is parsed to learn whether it is whole
            while len(queue) > 1 and (queue[0].kind != "tool_use" or queue[0].arguments() is not None):
                written += self._close_block()
        return written + self._progress() if queue else written

    def end(self, usage: Usage) -> bytes:
        written = [self._close_block() for _ in range(len(self._queue))]
        return b"".join(
            (*written, _event("message_delta", delta=self._ending(), usage=_counts(usage)), _event("message_stop"))
        )

    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> bytes:
        self._add(choices[0])
        content = [
            block.as_json(self._input_of(block) if block.kind == "tool_use" else "".join(block.pieces))
            for block in self._queue
        ]
        return ascii_json({**self._message, "content": content, **self._ending(), "usage": _counts(usage)})

    def error(self, refusal: Ruling) -> bytes:
        return b"event: error\ndata: %b\n\n" % bytes(MessagesFormat().refusal(refusal).body)

    def abandon(self) -> None:
        """Nothing is kept."""

    def keep_alive(self) -> bytes:
        return _PING

    def logprobs(self, entries: Iterable[LogprobEntry]) -> list[Any]:
        """This API cannot ask for any."""
        return []

    def _add(self, delta: ChoiceDelta) -> None:
        self._last = delta
        if delta.reasoning:
            self._extend("thinking", delta.reasoning)
        if delta.text:
            self._extend("text", delta.text)
        if delta.refusal:
            self._has_refused = True
            self._extend("text", delta.refusal)
        for call in delta.calls:
            if call.position not in self._calls:
                self._begin_call(call, delta.extras.calls.get(call.position, {}) if delta.extras else {})
            self._calls[call.position].pieces.append(call.arguments)

    def _extend(self, kind: Literal["thinking", "text"], piece: str) -> None:
        if not self._queue or self._queue[-1].kind != kind:
            self._queue.append(_OutputBlock(kind))
        self._queue[-1].pieces.append(piece)

    def _begin_call(self, call: ToolCallDelta, extras: Mapping[str, Any]) -> None:
        name = call.name or ""
        block = _OutputBlock("tool_use", id=self._call_ids.issue(call.id or "", extras.get("extra_content")), name=name)
        block.is_eager = name in self._request.encoder_state
        self._calls[call.position] = block
        self._queue.append(block)

    def _progress(self) -> bytes:
        """What is new in the first block. A call that is held back has an empty delta, which shows that it is alive."""
        block, piece = self._queue[0], ""
        if block.is_eager or block.kind != "tool_use":
            piece, block.sent = "".join(block.pieces[block.sent :]), len(block.pieces)
        written = self._piece(block, piece) if piece or block.kind == "tool_use" else b""
        if self._is_open:
            return written
        self._is_open = True
        return _event("content_block_start", index=self._index, content_block=block.as_json("")) + written

    def _close_block(self) -> bytes:
        written, block = self._progress(), self._queue.popleft()
        if block.kind == "thinking":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            written += _event("content_block_delta", index=self._index, delta=signed)
        elif block.kind == "tool_use" and not (block.is_eager and any(block.pieces)):
            written += self._piece(block, json.dumps(self._input_of(block), ensure_ascii=False))
        written += _event("content_block_stop", index=self._index)
        self._index, self._is_open = self._index + 1, False
        return written

    def _piece(self, block: _OutputBlock, piece: str) -> bytes:
        return (_DELTA_EVENTS[block.kind] % (self._index, encode_basestring_ascii(piece))).encode()

    def _input_of(self, call: _OutputBlock) -> dict[str, Any]:
        return call.checked_input(was_cut=self._last.finish_reason in ("length", "content_filter"))

    def _ending(self) -> dict[str, str | None]:
        reason, stop_string = _STOP_REASONS[self._last.finish_reason or "stop"], self._last.stop_string
        if reason == "end_turn":
            reason = "refusal" if self._has_refused else "stop_sequence" if stop_string else reason
        return {"stop_reason": reason, "stop_sequence": stop_string if reason == "stop_sequence" else None}


def _counts(usage: Usage) -> dict[str, Any]:
    """The three counts of input add up to the prompt."""
    cached = min(usage.cached_tokens, usage.prompt_tokens)
    counts: dict[str, Any] = {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
    }
    if usage.reasoning_tokens is not None:
        counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return counts
