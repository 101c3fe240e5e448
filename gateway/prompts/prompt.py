"""A request's prompt as each backend would read it. Tokenizing takes time, so call these in a worker thread."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.prefix import block_keys, cache_scope
from kvgate.engine.text.template import ChatError
from kvgate.engine.text.template_inputs import Message
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.generation import Chat, PromptInput
from kvgate.gateway.prompts.counting import ChatCounter, CountedChat
from kvgate.gateway.prompts.escaping import escaped
from kvgate.gateway.prompts.parts import Part, bare, media_in, source_of
from kvgate.gateway.prompts.truncation import truncate_chat, truncate_tokens
from kvgate.policies.contract.model import PromptStrategy
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import TextOnlyError, TokenizedPrompt

_ESTIMATE_ERROR = 0.1  # by which an estimate of a chat may be too high
_MOST_MEDIA_BLOCKS = 1 << 17  # that are keyed in one prompt, since a forecast is bounded by no window


@dataclass(frozen=True, slots=True)
class BackendTokenizer:
    """A backend's tokenizer, with what else decides how that backend reads and caches a prompt."""

    base: Tokenizer
    vocab_size: int  # the model's, which may differ from its tokenizer's
    weights_id: str
    prefix_sharing: Literal["tenant", "all", "none"]
    is_hosted: bool = False  # the tokenizer may be only like the model's, and the cache is out of sight
    renders_as_we_do: bool = True  # as an engine or another kvgate does; any other reads control-token text as tokens
    counter: ChatCounter | None = None  # an upstream's, which takes media and any history
    media_tokens: Callable[[str, Part], int] | None = None  # a tenant's forecast for one part
    of_callers: Tokenizer | None = None  # whose ids the inputs to embed are, if not the model's


class PromptForm(NamedTuple):
    """A prompt as one backend is sent it, whole or shortened."""

    input: PromptInput
    counted: CountedChat  # a raw prompt is one run
    media_tokens: Sequence[int] = ()  # forecasts

    @property
    def text_tokens(self) -> int:
        return sum(map(len, self.counted.runs))

    @property
    def guessed_tokens(self) -> int:
        return sum(self.media_tokens) + (int(_ESTIMATE_ERROR * self.text_tokens) if self.counted.is_estimate else 0)

    @property
    def tokens(self) -> Sequence[int]:
        """Media has no token ids, so a chat with any has only a length."""
        return range(self.text_tokens + sum(self.media_tokens)) if self.media_tokens else self.counted.runs[0]


class RequestPrompt:
    """One prompt, tokenized and truncated on demand for each backend that might run it."""

    def __init__(
        self,
        prompt: PromptInput,
        tokenizers: Mapping[str, BackendTokenizer],
        tenant: str,
        salt: str | None,
        *,
        adapter_on: Callable[[str], str | None] = lambda backend: None,
        check: Callable[[str], None] = lambda backend: None,
        has_several_choices: bool = False,
        wants_logprobs: bool = False,
        suffix: str = "",
    ) -> None:
        """`adapter_on` identifies the request's adapter on a backend, and `check` refuses one that cannot serve it."""
        self._input = prompt
        self._param = prompt.param if isinstance(prompt, Chat) else "prompt"
        self._tokenizers = tokenizers
        self._tenant = tenant
        self._salt = salt
        self._adapter_on = adapter_on
        self._check = check
        self._own_scope = secrets.token_bytes(32) if has_several_choices else None  # for its own choices alone
        self._wants_logprobs = wants_logprobs
        self._suffix = suffix  # the text after a gap that the reply fills, which the server adds to the prompt
        self._ids_fingerprint: str | None = None  # of the tokenizer whose ids the input holds, if it does
        self._escaped: dict[str, Chat] = {}  # by backend
        self._scopes: dict[str, bytes | None] = {}
        self._whole: dict[str, TokenizedPrompt] = {}
        self._shortened: dict[tuple[str, PromptStrategy, int], TokenizedPrompt] = {}

    def encode(self, backend: str) -> TokenizedPrompt:
        if backend not in self._whole:
            self._check(backend)
            with self._template_refusals():
                self._whole[backend] = self._tokenized(backend, self._whole_form(backend))
        return self._whole[backend]

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        whole = self.encode(backend)
        if len(whole.tokens) <= max_tokens or self._suffix:
            return whole
        key = (backend, strategy, max_tokens)
        if key not in self._shortened:
            with self._template_refusals():
                form = self._truncate(backend, form_of(whole), strategy, max_tokens)
            self._shortened[key] = self._tokenized(backend, form)
        return self._shortened[key]

    def escaped_fields(self, backend: str) -> list[str]:
        if (chat := self._escaped.get(backend)) is None:
            return []
        params = {"messages": chat.param, "tools": "tools", "template_variables": "chat_template_kwargs"}
        return [param for name, param in params.items() if getattr(chat, name) != getattr(self._input, name)]

    def count(self, backend: str | None = None) -> int | None:
        """Its tokens by this backend, else one that has read it, else the first. None if that one cannot read it."""
        try:
            return len(self.encode(backend or next(iter(self._whole or self._tokenizers))).tokens)
        except RefusedError:
            return None

    def cache_scope(self, backend: str) -> bytes | None:
        """Requests share cached blocks only within a scope. A salt can narrow one, and never reach another's."""
        if backend not in self._scopes:
            self._scopes[backend] = self._scope(backend)
        return self._scopes[backend]

    def _scope(self, backend: str) -> bytes | None:
        reader = self._tokenizers[backend]
        if reader.prefix_sharing == "none":
            return self._own_scope
        tenant = None if reader.prefix_sharing == "all" else self._tenant
        return cache_scope(reader.weights_id, adapter=self._adapter_on(backend), tenant=tenant, salt=self._salt)

    def _truncate(self, backend: str, whole: PromptForm, strategy: PromptStrategy, max_tokens: int) -> PromptForm:
        reader, prompt = self._tokenizers[backend], whole.input
        tokenizer = reader.base
        if not isinstance(prompt, Chat):
            tokens = truncate_tokens(whole.tokens, tokenizer.bos_token, strategy, max_tokens)
            if reader.is_hosted and isinstance(prompt, str):
                text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="ignore")
                return PromptForm(text, CountedChat([tokens]))
            return PromptForm(tuple(tokens), CountedChat([tokens]))
        tried = [(whole.tokens, whole)]

        def encode(messages: Sequence[Message]) -> Sequence[int]:
            form = self._chat_form(backend, replace(prompt, messages=tuple(messages)), None)
            # A cut must not make a history that the server would refuse, and most templates want the user first.
            if form.counted.is_estimate and _first_speaker(messages) not in ("user", _first_speaker(prompt.messages)):
                raise ChatError("The cut leaves a history that does not begin with the user.")
            tried.append((form.tokens, form))
            return tried[-1][0]

        chosen = truncate_chat(prompt.messages, tried[0][0], encode, strategy, max_tokens)
        return next(form for tokens, form in tried if tokens is chosen)

    def _whole_form(self, backend: str) -> PromptForm:
        reader, prompt = self._tokenizers[backend], self._input
        tokenizer = reader.base
        if isinstance(prompt, Chat):
            if not reader.renders_as_we_do and (chat := escaped(prompt, tokenizer)) != prompt:
                prompt = self._escaped[backend] = chat
            scope = None if reader.prefix_sharing == "none" else self.cache_scope(backend)
            return self._chat_form(backend, prompt, scope)
        if isinstance(prompt, str):
            return PromptForm(prompt, CountedChat([tokenizer.encode(prompt + self._suffix)]))
        self._ids_fingerprint = self._ids_fingerprint or tokenizer.fingerprint
        if tokenizer.fingerprint != self._ids_fingerprint:
            raise self._refusal(f"holds token ids, which mean other text to backend `{backend}`. Send the text.")
        return PromptForm(prompt, CountedChat([prompt]))

    def _chat_form(self, backend: str, chat: Chat, scope: bytes | None) -> PromptForm:
        """Raises ChatError and TextOnlyError, neither for an upstream."""
        reader, media = self._tokenizers[backend], media_in(chat.messages)
        if reader.renders_as_we_do and not media:
            with suppress(ChatError) if reader.counter else nullcontext():
                messages = list(map(bare, chat.messages))
                tokens = reader.base.encode_chat(messages, scope, chat.tools, chat.template_options)
                return PromptForm(chat, CountedChat([tokens]))
        if reader.counter is None or reader.media_tokens is None:
            what = "an image" if media[0]["type"] == "image_url" else "audio, video or a file"
            message = f"`{self._param}` holds {what}, and backend `{backend}` is an engine that reads only text."
            raise TextOnlyError(Reason.INVALID_REQUEST, message, rule=f"backends.{backend}.engine", param=self._param)
        forecasts = [reader.media_tokens(self._tenant, part) for part in media]
        return PromptForm(chat, reader.counter.count(chat, scope), forecasts)

    def _tokenized(self, backend: str, form: PromptForm) -> TokenizedPrompt:
        vocab_size, tokens = self._tokenizers[backend].vocab_size, form.tokens
        if not tokens:
            raise self._refusal("comes to no tokens, and the model needs at least one.")
        if not form.media_tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise self._refusal(f"holds a token outside the model's vocabulary, whose ids are 0 to {vocab_size - 1}.")
        # A prompt is computed in full to give its log-probabilities, so admission must not count on the cache.
        scope = None if self._tokenizers[backend].is_hosted or self._wants_logprobs else self.cache_scope(backend)
        keys = (
            () if scope is None else _keys_with_media(scope, form) if form.media_tokens else block_keys(scope, tokens)
        )
        return TokenizedPrompt(tokens, keys, form.guessed_tokens, form)

    def _refusal(self, complaint: str) -> RefusedError:
        return RefusedError(Reason.INVALID_REQUEST, f"`{self._param}` {complaint}", param=self._param)

    @contextmanager
    def _template_refusals(self) -> Iterator[None]:
        try:
            yield
        except ChatError as error:
            raise self._refusal(f"cannot be read. {error}") from None


def form_of(tokenized: TokenizedPrompt) -> PromptForm:
    """What is behind these tokens, for a server that does its own tokenizing."""
    assert isinstance(tokenized.form, PromptForm)
    return tokenized.form


def _first_speaker(messages: Sequence[Message]) -> str | None:
    return next((message["role"] for message in messages if message["role"] != "system"), None)


def _keys_with_media(scope: bytes, form: PromptForm) -> list[bytes]:
    """Each part is keyed as one block that is made of its hash, and that key repeats for as long as its forecast.

    So no key depends on a forecast, and a history keeps its keys while the forecasts are learned.
    """
    tokens, ends = list(form.counted.runs[0]), []
    for part, run in zip(form.counted.media, form.counted.runs[1:], strict=True):
        tokens += [hash((source_of(part), part[part["type"]].get("detail")))] * BLOCK_TOKENS
        ends.append(len(tokens) // BLOCK_TOKENS - 1)
        tokens += run
    keys = block_keys(scope, tokens)
    for at, forecast in reversed(list(zip(ends, form.media_tokens, strict=True))):
        keys[at : at + 1] = [keys[at]] * min(forecast // BLOCK_TOKENS, _MOST_MEDIA_BLOCKS // len(ends))
    return keys
