"""The neutral request and reply. Each API is translated to and from these, and nothing behind the APIs sees more."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec import field

from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.text.constraint import Constraint
from kvgate.engine.text.template_inputs import EFFORT, NO_THINKING, THINKING, TemplateOptions
from kvgate.engine.text.tools import ToolCallDelta, Tools
from kvgate.gateway.extras import ExtraFields
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.request import AdmissionParams

MAX_TOKEN_ID = 2**31 - 1
MAX_PROMPT_BYTES = 2 << 20  # of text in UTF-8; the tokenizer may take 300 times as much memory
LOGPROBS_AT_ONCE = 512  # they take a few milliseconds of the event loop to encode


class Chat(DataStruct, frozen=True):
    """A conversation, in the shape that chat templates expect."""

    messages: tuple[Mapping[str, Any], ...]
    tools: Tools | None = None
    param: str = "messages"  # where the request states it
    reasoning_effort: str | None = None
    effort_param: str = "reasoning_effort"  # where the request states that
    thinking_budget: int | None = None  # in tokens
    budget_param: str = "thinking_token_budget"  # where the request states that
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    is_prefilled: bool = False  # the reply goes on from the last message, which is the assistant's
    new_turn_field: str | None = None  # one that says to answer the assistant's last message, and not to go on with it
    may_repeat_prefill: bool = False  # the reply may begin with it, where the server's own whole reply does

    @property
    def template_options(self) -> TemplateOptions:
        """An effort or a budget also switches thinking on or off, unless the caller's own variables say otherwise."""
        effort, variables = self.reasoning_effort, dict[str, Any]()
        if (effort or self.thinking_budget) and THINKING.keys().isdisjoint(self.template_variables):
            variables |= NO_THINKING if effort == "none" else THINKING
        if effort:
            variables[EFFORT] = effort
        return TemplateOptions({**variables, **self.template_variables}, self.is_prefilled)


FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
PromptInput = Chat | str | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Structure:
    """A structured output that the reply must keep to."""

    param: str  # where the request states it
    constraint: Constraint
    response_format: Mapping[str, Any] | None  # for an upstream, if it is JSON


@dataclass(frozen=True, slots=True)
class Pooling:
    """Inputs to embed, or documents to rank against a query."""

    inputs: tuple[str, ...] | tuple[tuple[int, ...], ...]
    query: str | None = None
    lists_ids: bool = False  # the inputs came as a list of lists of token ids
    encoding_format: str | None = None
    dimensions: int | None = None

    @property
    def param(self) -> str:
        return "input" if self.query is None else "documents"


class GenerateRequest(DataStruct, frozen=True):
    """A request to a model, with every field checked and nothing tokenized yet."""

    params: AdmissionParams = AdmissionParams()
    tenant_id: str | None = None  # the body's; whether it counts is for the identity rules to say
    request_id: str | None = None  # the caller's label, which need not be unique
    prompts: tuple[PromptInput, ...] = ()  # one chat, or any number of raw prompts
    pooling: Pooling | None = None  # in place of prompts, if nothing is to be generated
    stated_tokens: int | None = None  # in a question to /kvgate/decide, the length of a prompt that it leaves out
    sampling: Sampling = field(default_factory=Sampling)
    stated_sampling: tuple[str, ...] = ()  # the fields of it that the caller set
    is_seeded: bool = False  # by the caller
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    hides_reasoning: bool = False  # the model thinks as usual, and the reply leaves it out
    cache_salt: str | None = None
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    pads_chunks: bool = False
    bookkeeping: Mapping[str, Any] = field(default_factory=dict)  # for a hosted API, as the caller wrote them
    extensions: Mapping[str, Any] = field(default_factory=dict)  # fields that only an upstream may know
    ignored: tuple[str, ...] = ()  # the places in the body of what its API has left out, whatever the backend
    structure: Structure | None = None
    tools: Tools | None = None  # those that may be called
    stop_tokens: frozenset[int] = frozenset()
    echo: bool = False
    only_echoes: bool = False  # `max_tokens: 0`; a token is still drawn, and left out
    wants_prompt_logprobs: bool = False
    previous_reply_id: str | None = None  # of the stored reply that it goes on from
    is_stored: bool = False  # its API keeps the reply, so a later request may cite it by its id
    encoder_state: Any = None  # what its API's parser leaves for the encoder; nothing else reads it


def offered_tools(prompt: PromptInput) -> Tools | None:
    """The tools, if the model may call them."""
    return prompt.tools if isinstance(prompt, Chat) and prompt.tools and prompt.tools.may_call else None


class SpelledToken(NamedTuple):
    """A token as a caller is shown it."""

    name: str
    data: bytes | None  # what it adds to the text; None for a special token
    id: int | None = None  # if an upstream gives it


class LogprobEntry(NamedTuple):
    """The log-probability of one token of a choice, and of its likeliest alternatives."""

    token: SpelledToken
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[SpelledToken, float]]  # likeliest first
    offset: int  # where it starts in the choice's text, in characters


# An API encodes each entry as it comes, so that a long reply costs no long pause at its end. Only it reads the result.
EncodedLogprob = Any
LogprobEncoder = Callable[[Iterable[LogprobEntry]], list[EncodedLogprob]]


class TextCursor:
    """A count of a text's characters, kept as its bytes come."""

    def __init__(self, chars: int = 0, before: bytes = b"") -> None:
        self.chars = chars
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(before)

    def advance(self, data: bytes) -> int:
        """Returns where `data` starts."""
        start = self.chars
        self.chars += len(self._utf8.decode(data))
        return start


class ChoiceDelta(DataStruct):
    """The new part of one choice of a reply. A reply that is not streamed has one for each choice."""

    index: int
    text: str | None  # None where tool calls or a refusal take its place
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    logprobs: Sequence[EncodedLogprob] | None = None
    refusal: str = ""  # the words in which a hosted model declines
    stop_string: str | None = None  # the one that ended it, if the backend has said
    extras: ExtraFields | None = None  # what an upstream has added to it
    pooled: Sequence[bytes] = ()  # for each input of a pooling request, its vector or its score in JSON


GivenReply = tuple[str, tuple[str, str] | None]  # all of a choice's text, and the id and name of its first tool call


class Usage(DataStruct, frozen=True):
    """The token counts that a reply reports."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # among the prompt's
    reasoning_tokens: int | None = None  # among the completion's, if they are known
    extras: Mapping[str, Any] | None = None  # an upstream's further details, in OpenAI's form
