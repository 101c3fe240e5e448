"""OpenAI's Responses API. A request's items are gathered into a chat's turns, and the reply is split into items."""

import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, cast

from msgspec import Meta, Raw
from starlette.responses import Response

from kvgate.engine.text.tools import ToolCallDelta, new_call_id
from kvgate.gateway.api.call_ids import CallId, CallIds, unwrapped
from kvgate.gateway.api.common_fields import CommonFields
from kvgate.gateway.api.conversation import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    Image,
    checked_turns,
    tool_call,
    turn,
)
from kvgate.gateway.api.openai import (
    OpenAiFormat,
    ascii_json,
    error_response,
    finite_logprob,
    json_response,
    refusal_response,
)
from kvgate.gateway.api.openai_body import BOOKKEEPING_FIELDS, MAX_COUNT
from kvgate.gateway.api.overrides import with_headers
from kvgate.gateway.api.response_store import HistoryItem, HistoryPart, InlineFile, ResponseStore, StoredResponse
from kvgate.gateway.api.response_tools import (
    DeclaredTool,
    ResponseToolChoice,
    ToolCatalog,
    ToolList,
    custom_arguments,
    custom_input,
    function_name,
)
from kvgate.gateway.api.structured import (
    MAX_TOOLS,
    JsonObjectFormat,
    JsonSchemaFormat,
    NamedJsonSchema,
    StructuredOutputs,
    TextFormat,
    read_structure,
)
from kvgate.gateway.api.template_fields import ReasoningEffort, is_reserved, template_variables
from kvgate.gateway.errors import STATUS_OF_REASON, retry_headers
from kvgate.gateway.fields import (
    MAX_IGNORED_FIELDS,
    Name,
    NeutralValues,
    Schema,
    invalid,
    known_fields,
    read,
    read_leniently,
    read_plain,
)
from kvgate.gateway.generation import (
    Chat,
    ChoiceDelta,
    GenerateRequest,
    LogprobEntry,
    SpelledToken,
    Structure,
    Usage,
)
from kvgate.gateway.histories import UNCACHED, HistoryFormat, HistoryReader, NotRecallableError, Recalled
from kvgate.gateway.prompts.parts import Part
from kvgate.gateway.prompts.sections import Section
from kvgate.gateway.requests.api_format import PendingRequest
from kvgate.gateway.requests.body import RequestBody
from kvgate.gateway.sampling import TopLogprobs
from kvgate.policies.decisions import Reason, RefusedError, Ruling, quoted

MAX_ITEMS = 2 * MAX_MESSAGES  # in a history, with those that it cites

_ID_PREFIX = "resp_"
_LOGPROBS = "message.output_text.logprobs"
_TOOL_CHOICES = "`auto`, `required`, `none` or an object that names tools"
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p", "user")
_NO_RESPONSE, _NO_ITEM = "Previous response with id", "Item with id"  # OpenAI's words, which callers look for
# Without storage, some clients send reasoning back only if it has `encrypted_content`. Its text comes back beside this.
_NOT_ENCRYPTED = "see-summary"
_OWN_NAMES = {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort", "logprobs": "top_logprobs"}
_CHAT_FIELD = re.compile(rf"(?<![\w.])({'|'.join(_OWN_NAMES)})\b")
_FIRST_SPEAKERS = {"system": "system", "developer": "system"}
_LATER_SPEAKERS = {"system": "user", "developer": "user", "reasoning": "assistant", "call": "assistant"}
_ITEM_PREFIXES = {"text": "msg", "refusal": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc"}


class _InputText(Schema, tag="input_text", forbid_unknown_fields=False):
    allows_unknown = True
    other_types = "other parts"
    text: str

    def for_history(self) -> HistoryPart:
        return self.text


class _OutputText(_InputText, tag="output_text"):
    pass


class _ChatText(_InputText, tag="text"):
    pass


class _PastRefusal(_InputText, tag="refusal", rename={"text": "refusal"}):
    text: str


class _InputImage(Schema, tag="input_image", forbid_unknown_fields=False):
    allows_unknown = True
    image_url: str
    detail: Name = ""

    def for_history(self) -> HistoryPart:
        return Image(self.image_url, self.detail)


class _InputFile(Schema, tag="input_file", forbid_unknown_fields=False):
    allows_unknown = True
    file_data: str
    filename: Name = ""

    def for_history(self) -> HistoryPart:
        return InlineFile(self.file_data, self.filename)


_Parts = list[_InputText | _OutputText | _ChatText | _PastRefusal | _InputImage | _InputFile]
_Content = str | Annotated[_Parts, Meta(max_length=MAX_CONTENT_PARTS)]


class _InputItem(Schema, forbid_unknown_fields=False):
    allows_unknown = True  # `_read_item` names them
    unchecked = ("type", "id", "status", "phase", "name", "namespace", "encrypted_content", "parsed_arguments")

    def for_history(self) -> "HistoryItem | _Reference":
        raise NotImplementedError


class _MessageItem(_InputItem):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def for_history(self) -> HistoryItem:
        return HistoryItem(self.role, _content(self.content))


class _AgentMessageItem(_InputItem):
    """Codex's message from one agent to another, whose text says who sent it."""

    author: Any = None
    recipient: Any = None
    content: _Content = ""

    def for_history(self) -> HistoryItem:
        return HistoryItem("user", _content(self.content))


class _Thought(Schema, forbid_unknown_fields=False):
    allows_unknown = True
    text: str


class _ReasoningItem(_InputItem):
    summary: Annotated[list[_Thought], Meta(max_length=MAX_CONTENT_PARTS)] | None = None
    content: Annotated[list[_Thought], Meta(max_length=MAX_CONTENT_PARTS)] | None = None

    def for_history(self) -> HistoryItem:
        return HistoryItem("reasoning", "\n\n".join([part.text for part in self.content or self.summary or ()]))


class _CallItem(_InputItem):
    call_id: CallId
    name: Name
    arguments: str = ""
    input: str | None = None  # in their place, for a custom tool
    namespace: Name = ""
    extra_content: Any = None  # such as Gemini's signature, which it must be sent back

    def for_history(self) -> HistoryItem:
        arguments = self.arguments if self.input is None else custom_arguments(self.input)
        call_id, wrapped_extra = unwrapped(self.call_id)
        extra = json.dumps(stated) if (stated := self.extra_content or wrapped_extra) else ""
        return HistoryItem("call", arguments, call_id, function_name(self.namespace, self.name), extra)


class _CallOutputItem(_InputItem):
    call_id: CallId
    output: _Content

    def for_history(self) -> HistoryItem:
        return HistoryItem("tool", _content(self.output), unwrapped(self.call_id)[0])


class _Reference(_InputItem):
    id: Name

    def for_history(self) -> "_Reference":
        return self


_ITEM_SCHEMAS: Mapping[str, type[_InputItem]] = {
    "message": _MessageItem,
    "agent_message": _AgentMessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "function_call_output": _CallOutputItem,
    "custom_tool_call": _CallItem,
    "custom_tool_call_output": _CallOutputItem,
    "item_reference": _Reference,
}


class _FlatSchemaFormat(NamedJsonSchema, tag="json_schema"):
    pass


class _TextOptions(Schema):
    format: TextFormat | JsonObjectFormat | _FlatSchemaFormat | None = None
    verbosity: Name = ""

    def structure(self) -> Structure | None:
        stated = self.format
        nested = JsonSchemaFormat(json_schema=stated) if isinstance(stated, _FlatSchemaFormat) else stated
        if nested is None or (structure := nested.structure()) is None:
            return None
        return replace(structure, param="text.format")


class _ReasoningOptions(Schema):
    unchecked = ("summary", "generate_summary")  # the summary is always given, and is the whole reasoning
    effort: ReasoningEffort | None = None


class _ResponsesBody(CommonFields):
    unsupported: ClassVar[NeutralValues] = {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "n": (1,),
    }
    unchecked = (*BOOKKEEPING_FIELDS, "client_metadata")

    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_ITEMS)] | None = None
    instructions: str = ""
    previous_response_id: Name = ""
    store: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=MAX_COUNT)] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Annotated[ResponseToolChoice, Meta(description=_TOOL_CHOICES)] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    structured_outputs: StructuredOutputs | None = None
    reasoning: _ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: tuple[Name, ...] = ()
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"


class _ItemLists(Schema):
    """A section of a request's input, or its tools."""

    input: list[dict[str, Any]] = []  # noqa: RUF012 (msgspec copies it)
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012


class ResponsesFormat(OpenAiFormat):
    operation = "chat"
    id_prefix = _ID_PREFIX

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    def parse(self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED) -> PendingRequest:
        exchange = histories.parse(body, _HISTORY, partial(_Exchange, self._store, headers))
        return PendingRequest(exchange.body.tenant_id or None, exchange.complete)

    def encoder(self, request: GenerateRequest, reply_id: str) -> "ResponsesEncoder":
        return ResponsesEncoder(request, reply_id)

    def refusal(self, ruling: Ruling) -> Response:
        ruling = _in_own_names(ruling)
        details = {"param": ruling.param, "reason": ruling.reason, "rule": ruling.rule}
        if ruling.message.startswith(_NO_RESPONSE):
            return error_response(400, ruling.message, "previous_response_not_found", {}, **details)
        if ruling.message.startswith(_NO_ITEM):
            return _not_found(ruling.message, **details)
        if ruling.reason is Reason.QUOTA_EXCEEDED and "x-should-retry" in (advice := retry_headers(ruling)):
            # Codex reads no such header, and would sleep for as long as `Retry-After` says.
            return error_response(
                429, ruling.message, "insufficient_quota", advice, type="insufficient_quota", **details
            )
        return refusal_response(ruling)

    def retrieve(self, tenant: str, response_id: str) -> Response:
        if (stored := self._store.get(tenant, response_id)) is None:
            return _not_found(f"Response with id {quoted(response_id)} not found.")
        return Response(_joined(stored.outcome, stored.settings.value), media_type="application/json")

    def delete(self, tenant: str, response_id: str) -> Response:
        if self._store.get(tenant, response_id) is None:
            return _not_found(f"Response with id {quoted(response_id)} not found.")
        self._store.delete(tenant, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


class _Exchange:
    """One request as this API sees it, from its body until its response is stored. Raises RefusedError."""

    def __init__(
        self, store: ResponseStore, headers: Mapping[str, str], values: dict[str, Any], recalled: Recalled
    ) -> None:
        body, self._extensions, ignored = read_leniently(_ResponsesBody, with_headers(values, headers))
        if body.input is None and not body.previous_response_id:
            raise invalid("input", "is required")
        self.store, self.body, self.tenant = store, body, ""
        self._ignored = dict.fromkeys([*ignored, *recalled.ignored])
        self._past = cast("Sequence[_ItemsSection]", recalled.history)
        self._bookkeeping = {name: values[name] for name in BOOKKEEPING_FIELDS if values.get(name) is not None}
        if isinstance(recalled.tools, _CatalogSection):
            self.catalog, listed = recalled.tools.catalog, recalled.tools.listed
        else:
            self.catalog, listed = _catalog_of(body.tools or [])
        self._ignored |= self.catalog.ignored
        self.history: list[HistoryItem] = []
        self.settings = _settings(values, listed)
        stated = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or ()
        self._items: list[HistoryItem | _Reference] = []
        for index, item in enumerate(stated):
            if item.get("type") == "additional_tools":
                if recalled.tools:
                    raise NotRecallableError("It adds to tools that other requests share.")
                self.catalog.add(read(ToolList, item, f"input[{index}]").tools, f"input[{index}].tools")
                self._ignored |= self.catalog.ignored
            elif (past := _read_item(item, index, self._ignored)) is not None:
                self._items.append(past)
        body.input = body.tools = None  # or they would stay in memory for as long as the reply takes
        cites = body.previous_response_id or _Reference in map(type, self._items)
        if cites and recalled.history:
            raise NotRecallableError("It cites a history of its own.")
        self._ready = None if cites else self._request(None, {})

    async def complete(self, tenant: str, body: RequestBody) -> GenerateRequest:
        self.tenant = tenant
        if ready := self._ready:
            self._ready = None  # it refers to this
            return ready
        previous, previous_id = None, self.body.previous_response_id
        if previous_id:
            if (previous := self.store.get(tenant, previous_id)) is None:
                message = f"{_NO_RESPONSE} {quoted(previous_id)} not found. Send the whole history as `input`."
                raise RefusedError(Reason.INVALID_REQUEST, message, param="previous_response_id")
            body.include(previous.last.path_size)
        ids = [item.id for item in self._items if isinstance(item, _Reference)]
        cited = {item_id: self._stored_item(item_id) for item_id in dict.fromkeys(ids)}
        body.include(sum(cited[item_id].size for item_id in ids))
        return await body.run(lambda: self._request(previous, cited))

    def _stored_item(self, item_id: str) -> HistoryItem:
        """An item's id holds its response's, and its place there."""
        digits, _, place = item_id.partition("_")[2].partition("_")
        stored = self.store.get(self.tenant, _ID_PREFIX + digits)
        if stored and place.isdecimal() and int(place) < len(stored.output):
            return stored.output[int(place)]
        message = f"{_NO_ITEM} {quoted(item_id)} not found. Send the item itself, as with `store` set to false."
        raise RefusedError(Reason.INVALID_REQUEST, message, param="input")

    def _request(self, previous: StoredResponse | None, cited: Mapping[str, HistoryItem]) -> GenerateRequest:
        body, ignored = self.body, self._ignored
        self.history = previous.history() if previous else []
        self.history += [cited[item.id] if isinstance(item, _Reference) else item for item in self._items]
        if previous and previous.session and not body.prompt_cache_key:
            body.prompt_cache_key = previous.session
        ignored |= {
            f"chat_template_kwargs.{name}": None for name in filter(is_reserved, body.chat_template_kwargs or ())
        }
        if body.truncation == "auto":  # the traffic class says whether a prompt is shortened
            ignored["truncation"] = None
        verbosity = {"verbosity": body.text.verbosity} if body.text and body.text.verbosity else {}
        return body.request(
            (self._chat(),),
            read_structure(body.text, body.structured_outputs, self._extensions),
            self._extensions | verbosity,
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None,
            bookkeeping={name: value for name, value in self._bookkeeping.items() if name != "store"},
            ignored=tuple(ignored)[: MAX_IGNORED_FIELDS + 1],
            previous_reply_id=body.previous_response_id or None,
            is_stored=body.store is not False,
            encoder_state=self,
        )

    def _chat(self) -> Chat:
        body, history = self.body, self.history
        turns = _turns([HistoryItem("system", body.instructions), *history] if body.instructions else history)
        if self._past:
            opening = next(at for at, item in enumerate(history) if item.kind not in _FIRST_SPEAKERS)
            history[opening:opening] = [item for section in self._past for item in section.items]
        if not turns:
            raise invalid("input", "must hold at least one message")
        if len(history) > MAX_ITEMS or len(turns) > MAX_MESSAGES:
            raise invalid(
                "input", f"must come to at most {MAX_ITEMS} items and {MAX_MESSAGES} turns, with those it cites"
            )
        tools = self.catalog.tools(body.tool_choice, parallel=body.parallel_tool_calls)
        return Chat(
            checked_turns("input", turns, tools, self._past),
            tools,
            param="input",
            reasoning_effort=body.reasoning.effort if body.reasoning else None,
            effort_param="reasoning.effort",
            template_variables=template_variables(body.chat_template_kwargs or {}),
        )


class _ItemsSection(Section):
    def __init__(self, items: Sequence[HistoryItem], ignored: Iterable[str]) -> None:
        super().__init__(checked_turns("input", _turns(items), None), ignored)
        self.items = items  # as they are stored


class _CatalogSection(Section):
    def __init__(self, tools: list[Any]) -> None:
        self.catalog, self.listed = _catalog_of(read(_ItemLists, {"tools": tools}).tools)
        super().__init__(self.catalog.definitions.values)


def _read_items(items: list[Any]) -> _ItemsSection:
    ignored: dict[str, None] = {}
    stated = read(_ItemLists, {"input": items}).input
    history = [past for at, item in enumerate(stated) if (past := _read_item(item, at, ignored)) is not None]
    plain = [item for item in history if isinstance(item, HistoryItem)]
    if len(plain) < len(history):
        raise NotRecallableError("It cites a stored item.")
    return _ItemsSection(plain, ignored)


def _catalog_of(tools: Sequence[Mapping[str, Any]]) -> tuple[ToolCatalog, bytes]:
    """With the tools as a response repeats them."""
    catalog = ToolCatalog()
    catalog.add(tools, "tools")
    return catalog, ascii_json(tools)


_HISTORY = HistoryFormat("input", MAX_ITEMS, _read_items, _CatalogSection)


def _read_item(item: dict[str, Any], index: int, ignored: dict[str, None]) -> HistoryItem | _Reference | None:
    """None for the work of a hosted tool, which is left out as the tool is."""
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if not isinstance(kind, str) or (schema := _ITEM_SCHEMAS.get(kind)) is None:
        if isinstance(kind, str) and (kind.endswith(("_call", "_output")) or kind.startswith("mcp_")):
            ignored[f"input[].{kind}"] = None
            return None
        raise invalid(f"input[{index}].type", f"must be one of {', '.join(f'`{name}`' for name in _ITEM_SCHEMAS)}")
    if not (known := known_fields(schema)).issuperset(item):
        ignored |= {f"input[].{name}": None for name in item if name not in known and item[name] is not None}
    return (read_plain(schema, item) or read(schema, item, f"input[{index}]")).for_history()


def _content(stated: str | _Parts) -> str | tuple[HistoryPart, ...]:
    """Text alone is one string, which every server takes in every role."""
    if isinstance(stated, str):
        return stated
    if len(stated) == 1 and isinstance(stated[0], _InputText):
        return stated[0].text
    parts = [part.for_history() for part in stated]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


def _turns(history: Iterable[HistoryItem]) -> list[dict[str, Any]]:
    """Neighbours with one speaker make one turn, since many templates need the speakers to alternate.

    Many take a system turn only at the start. A later one becomes the user's text, which keeps the cached prefix.
    """
    turns: list[dict[str, Any]] = []
    speakers = _FIRST_SPEAKERS

    def speaker_of(item: HistoryItem) -> str:
        nonlocal speakers
        if item.kind not in speakers:
            speakers = _LATER_SPEAKERS
        return speakers.get(item.kind, item.kind)

    for speaker, run in groupby(history, speaker_of):
        if speaker == "tool":
            turns += [turn(speaker, _merged([item.content]), call_id=item.call_id) for item in run]
            continue
        contents, thoughts, calls = [], [], []
        for item in run:
            if item.kind == "call":
                calls.append(tool_call(item.call_id, item.name, str(item.content)))
                if item.extra_content:
                    calls[-1]["extra_content"] = json.loads(item.extra_content)
            elif item.content and item.kind == "reasoning":
                thoughts.append(str(item.content))
            elif item.content:
                contents.append(item.content)
        role = item.kind if speaker == "system" else speaker
        turns.append(turn(role, _merged(contents), reasoning="\n\n".join(thoughts), calls=calls))
    return turns


def _merged(contents: Sequence[str | tuple[HistoryPart, ...]]) -> str | list[str | Image | Part]:
    if len(contents) == 1 and isinstance(contents[0], str):
        return contents[0]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(texts)
    parts = [part for content in contents for part in ((content,) if isinstance(content, str) else content)]
    return [part.as_part() if isinstance(part, InlineFile) else part for part in parts]


def _settings(values: Mapping[str, Any], tools: bytes) -> bytes:
    """The fields of a response that repeat its request. They are encoded once, since the tools may be long."""
    settings = {name: values.get(name) for name in _ECHOED} | {
        "tool_choice": values.get("tool_choice") or "auto",
        "parallel_tool_calls": values.get("parallel_tool_calls") is not False,
    }
    return _joined(ascii_json(settings), b'{"tools":%b}' % tools)


def _joined(first: bytes, second: bytes) -> bytes:
    """Two JSON objects as one."""
    return b"%b,%b" % (first[:-1], second[1:])


def _in_own_names(ruling: Ruling) -> Ruling:
    """Rules and backends word a refusal in the fields of a chat."""
    message = _CHAT_FIELD.sub(lambda name: _OWN_NAMES[name[0]], ruling.message)
    return replace(ruling, message=message, param=ruling.param and _OWN_NAMES.get(ruling.param, ruling.param))


def _not_found(message: str, **details: str | None) -> Response:
    return error_response(404, message, None, {}, type="invalid_request_error", **details)


@dataclass(slots=True)
class _OutputItem:
    """One item of a response, as far as it has come."""

    kind: str  # a key of _ITEM_PREFIXES
    id: str
    index: int
    call_id: str = ""
    tool: DeclaredTool = field(default=DeclaredTool(""))
    extra_content: Any = None
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Raw] = field(default_factory=list)

    def text(self) -> str:
        if len(self.pieces) != 1:
            self.pieces = ["".join(self.pieces)]
        return custom_input(self.pieces[0]) if self.kind == "custom" else self.pieces[0]

    def part(self, text: str) -> dict[str, Any]:
        if self.kind == "text":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}
        return (
            {"type": "refusal", "refusal": text} if self.kind == "refusal" else {"type": "summary_text", "text": text}
        )

    def as_json(self, text: str | None) -> dict[str, Any]:
        """With no text, it has no parts yet."""
        fields: dict[str, Any]
        if self.call_id:
            kind, key = ("custom_tool_call", "input") if self.kind == "custom" else ("function_call", "arguments")
            fields = {"type": kind, "call_id": self.call_id, "name": self.tool.name, key: text or ""}
            if self.tool.namespace:
                fields["namespace"] = self.tool.namespace
            if self.extra_content:
                fields["extra_content"] = self.extra_content
        elif self.kind == "reasoning":
            fields = {"type": "reasoning", "summary": [], "encrypted_content": _NOT_ENCRYPTED}
            if text is not None:  # most clients show only the summary, and some read only the content
                fields |= {"summary": [self.part(text)], "content": [{"type": "reasoning_text", "text": text}]}
        else:
            fields = {"type": "message", "role": "assistant", "content": [] if text is None else [self.part(text)]}
        return {"id": self.id, "status": self.status, **fields}

    def for_history(self) -> HistoryItem:
        if not self.call_id:
            return HistoryItem("reasoning" if self.kind == "reasoning" else "assistant", self.text())
        arguments = custom_arguments(self.text()) if self.kind == "custom" else self.text()
        name, namespace = self.tool.name, self.tool.namespace
        return _CallItem(self.call_id, name, arguments, None, namespace, self.extra_content).for_history()


class _EventNames(NamedTuple):
    """How one kind of item is streamed."""

    text: str  # before `.delta` and `.done`
    key: str  # of the whole text in the latter
    part: str = ""  # before `.added` and `.done`
    part_index: str = ""


_EVENTS = {
    "text": _EventNames("output_text", "text", "content_part", "content_index"),
    "refusal": _EventNames("refusal", "refusal", "content_part", "content_index"),
    "reasoning": _EventNames("reasoning_summary_text", "text", "reasoning_summary_part", "summary_index"),
    "function": _EventNames("function_call_arguments", "arguments"),
    "custom": _EventNames("custom_tool_call_input", "input"),
}


class ResponsesEncoder:
    """The writer of one response, which it stores as it ends.

    Reasoning and text are done when another item begins. Calls are done only at the end, since their pieces may
    interleave, and since a client runs a call that is done even if the response then fails.
    """

    def __init__(self, request: GenerateRequest, reply_id: str) -> None:
        self._exchange: _Exchange = request.encoder_state
        self._request = request
        self._id = reply_id
        self._model = request.params.model or ""
        self._created = int(time.time())
        # A job's lines would push everything else out, so they are stored only if they ask.
        self._stores = bool(self._exchange.body.store) if request.params.batch else request.is_stored
        self._items: list[_OutputItem] = []
        self._prose: _OutputItem | None = None  # the open item that is not a call
        self._calls: dict[int, _OutputItem] = {}
        self._call_ids = CallIds(request, "call")
        self._blank = ""  # whitespace that no message has begun with yet, as models write around calls
        self._logprobs: list[Raw] = []  # since the last text
        self._finish_reason: str | None = None
        self._events: list[bytes] = []
        self._sequence = 0

    def start(self, model: str, usage: Usage) -> bytes:
        self._model = model
        return self.keep_alive() if self._request.stream else b""

    def keep_alive(self) -> bytes:
        """An event, since Codex does not count a comment as a sign of life."""
        self._progress("in_progress")
        return self._take()

    def delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes:
        if delta.reasoning:
            self._write("reasoning", delta.reasoning)
        elif delta.logprobs and not delta.calls:
            self._logprobs += delta.logprobs
        if text := delta.text:
            if text.isspace() and not (self._prose and self._prose.kind == "text"):
                self._blank += text
            else:
                self._write("text", self._blank + text)
                self._blank = ""
        if delta.refusal:
            self._write("refusal", delta.refusal)
        for call in delta.calls:
            self._write_call(call, delta.extras.calls.get(call.position, {}) if delta.extras else {})
        for position, fields in delta.extras.calls.items() if delta.extras else ():
            if item := self._calls.get(position):
                item.extra_content = fields.get("extra_content") or item.extra_content
        self._finish_reason = delta.finish_reason
        return self._take()

    def end(self, usage: Usage) -> bytes:
        status, response = self._finish(usage)
        self._event(status, {"response": Raw(response)})
        return self._take()

    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> bytes:
        self.delta(choices[0], None)
        return self._finish(usage)[1]

    def error(self, refusal: Ruling) -> bytes:
        """Both events, as OpenAI sends them. Its clients raise on the first, and Codex reads only the second."""
        if not self._sequence:
            self._progress("created")
        error = _stream_error(_in_own_names(refusal))
        self._cut_short()
        self._event("error", {**error, "error": {"type": error["code"], **error}}, prefix="")
        self._event("failed", {"response": Raw(self._ended("failed", error=error))})
        return self._take()

    def abandon(self) -> None:
        """A client whose user has stopped a reply goes on to cite the part that it has."""
        self._cut_short()
        self._ended("cancelled")

    def logprobs(self, entries: Iterable[LogprobEntry]) -> list[Raw]:
        def spelled(token: SpelledToken, logprob: float | None) -> dict[str, Any]:
            return {"token": token.name, "bytes": list(token.data or b""), "logprob": finite_logprob(logprob)}

        return [
            Raw(
                ascii_json(spelled(entry.token, entry.logprob) | {"top_logprobs": [spelled(*top) for top in entry.top]})
            )
            for entry in entries
        ]

    def _write(self, kind: str, text: str) -> None:
        item = self._prose
        if item is None or item.kind != kind:
            item = self._prose = self._open(kind)
        item.pieces.append(text)
        if kind == "text":
            logprobs, self._logprobs = self._logprobs, []
            item.logprobs += logprobs
            self._item_event(item, "output_text.delta", {"delta": text, "logprobs": logprobs})
        else:
            self._item_event(item, f"{_EVENTS[kind].text}.delta", {"delta": text})

    def _write_call(self, call: ToolCallDelta, extras: Mapping[str, Any]) -> None:
        if (item := self._calls.get(call.position)) is None:
            tool = self._exchange.catalog.declared(call.name or "")
            kind = "custom" if tool.is_custom else "function"
            call_id = self._call_ids.issue(call.id or new_call_id(), extras.get("extra_content"))
            item = self._calls[call.position] = self._open(kind, call_id=call_id, tool=tool)
        item.pieces.append(call.arguments)
        if call.arguments and item.kind == "function":  # a custom tool's input is known only from all the arguments
            self._item_event(item, "function_call_arguments.delta", {"delta": call.arguments})

    def _open(self, kind: str, **call: Any) -> _OutputItem:
        if self._prose:
            self._close(self._prose, "completed")
            self._prose = None
        index, digits = len(self._items), self._id.removeprefix(_ID_PREFIX)
        item = _OutputItem(kind, f"{_ITEM_PREFIXES[kind]}_{digits}_{index}", index, **call)
        self._items.append(item)
        if self._request.stream:
            self._event("output_item.added", {"output_index": index, "item": item.as_json(None)})
            if part := _EVENTS[kind].part:
                self._item_event(item, f"{part}.added", {"part": item.part("")})
        return item

    def _close(self, item: _OutputItem, status: str) -> None:
        item.status = status
        if not self._request.stream:
            return
        names, text = _EVENTS[item.kind], item.text()
        done: dict[str, Any] = {names.key: text}
        if item.kind == "text":
            done["logprobs"] = item.logprobs
        elif item.kind == "function":
            done["name"] = item.tool.name
        elif item.kind == "custom":
            self._item_event(item, f"{names.text}.delta", {"delta": text})
        self._item_event(item, f"{names.text}.done", done)
        if names.part:
            self._item_event(item, f"{names.part}.done", {"part": item.part(text)})
        if item.kind == "reasoning":  # Pydantic AI sends back as reasoning only what has come in these events
            place = {"item_id": item.id, "output_index": item.index, "content_index": 0}
            self._event("reasoning_text.delta", {**place, "delta": text})
            self._event("reasoning_text.done", {**place, "text": text})
        self._event("output_item.done", {"output_index": item.index, "item": item.as_json(text)})

    def _cut_short(self) -> None:
        for item in self._items:
            if item.status == "in_progress":
                item.status = "incomplete"

    def _finish(self, usage: Usage) -> tuple[str, bytes]:
        """Its status, and the whole response."""
        cut = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(self._finish_reason or "")
        status = "incomplete" if cut else "completed"
        if not self._calls and (self._blank or not (cut or (self._prose and self._prose.kind != "reasoning"))):
            self._write("text", self._blank)  # an answer of nothing is still an answer
        for item in self._items:
            if item.status == "in_progress":
                self._close(item, status if item is self._items[-1] else "completed")
        details = (usage.extras or {}).get("prompt_tokens_details")
        written = details.get("cache_write_tokens") if isinstance(details, dict) else None
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": written or 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return status, self._ended(status, usage=counts, incomplete_details=cut and {"reason": cut})

    def _ended(self, status: str, **fields: Any) -> bytes:
        exchange, outcome = self._exchange, self._outcome(status, fields)
        if self._stores and self._items:
            output, session = [item.for_history() for item in self._items], self._request.params.session
            exchange.store.put(
                exchange.tenant,
                self._id,
                exchange.history,
                output,
                outcome=outcome,
                settings=exchange.settings,
                session=session,
            )
        return _joined(outcome, exchange.settings)

    def _progress(self, name: str) -> None:
        """A stream's first event must be `created`."""
        fields = {"response": Raw(_joined(self._outcome("in_progress", {}), self._exchange.settings))}
        if not self._sequence and name != "created":
            self._event("created", fields)
        self._event(name, fields)

    def _outcome(self, status: str, fields: Mapping[str, Any]) -> bytes:
        outcome = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [item.as_json(item.text()) for item in self._items],
            "previous_response_id": self._request.previous_reply_id,
            "store": self._stores,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **fields,
        }
        return ascii_json(outcome)

    def _item_event(self, item: _OutputItem, name: str, fields: dict[str, Any]) -> None:
        if self._request.stream:
            fields["item_id"], fields["output_index"] = item.id, item.index
            if part_index := _EVENTS[item.kind].part_index:
                fields[part_index] = 0
            self._event(name, fields)

    def _event(self, name: str, fields: Mapping[str, Any], prefix: str = "response.") -> None:
        data = ascii_json({"type": (name := prefix + name), "sequence_number": self._sequence, **fields})
        self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))
        self._sequence += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _stream_error(refusal: Ruling) -> dict[str, Any]:
    """A stream has no status or headers left, so Codex and the AI SDK go by the code, and Codex by the message."""
    assert refusal.reason is not None
    told = json.loads(bytes(refusal_response(refusal).body))["error"]
    message, advice = told["message"], retry_headers(refusal)
    if told["code"] == "context_length_exceeded":
        code = told["code"]
    elif STATUS_OF_REASON[refusal.reason] < 429 or "x-should-retry" in advice:
        code = "invalid_prompt"  # on which both stop
    elif refusal.reason in (Reason.BACKEND_UNAVAILABLE, Reason.SHUTTING_DOWN):
        code = "server_error"
    else:
        code, message = "rate_limit_exceeded", f"{message} Please try again in {advice['retry-after-ms']}ms."
    return {"code": code, "message": message, "param": refusal.param, "reason": refusal.reason}
