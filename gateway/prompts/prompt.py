"""A request's prompt as each backend would read it. Call these in a worker thread, or through `run_quickly`."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvgate.engine.scheduling.prefix import block_keys, cache_scope
from kvgate.engine.text.template import ChatError
from kvgate.engine.text.template_inputs import Message
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.generation import Chat, PromptInput
from kvgate.gateway.prompts.counting import ChatCounter, RenderedChat
from kvgate.gateway.prompts.escaping import escaped
from kvgate.gateway.prompts.parts import Part, all_bare, media_in, source_of
from kvgate.gateway.prompts.text_count import TextCount
from kvgate.gateway.prompts.truncation import truncate_chat, truncate_tokens
from kvgate.gateway.slow_work import leave_loop
from kvgate.policies.contract.model import PromptStrategy
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import TextOnlyError, TokenizedPrompt

_GUESS_ERROR = 0.1  # by which a guess at how the server renders a chat may be too long

Needs = Literal["ids", "count", "estimate"]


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
    ids: Sequence[int] = ()
    text: TextCount | None = None  # in their place, for an upstream
    media: Sequence[Part] = ()
    media_tokens: Sequence[int] = ()  # forecasts
    is_guess: bool = False  # at how the server renders it

    def tokens(self, limit: int | None = None) -> Sequence[int]:
        """Without ids, it has only a length. Forecasts are learned from the text's, so that is exact beside media."""
        if self.text is None:
            return self.ids
        text_tokens = self.text.count() if limit is None or self.media else self.text.compare(limit)
        return range(text_tokens + sum(self.media_tokens))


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
        needs: Needs = "count",
    ) -> None:
        """`adapter_on` identifies the request's adapter on a backend, and `check` refuses one that cannot serve it.

        `needs` is the least that will do for an upstream. An engine always needs the ids.
        """
        self._needs = needs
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
        self._forms: dict[str, PromptForm] = {}  # of the whole prompt
        self._whole: dict[str, TokenizedPrompt] = {}
        self._shortened: dict[tuple[str, PromptStrategy, int], TokenizedPrompt] = {}

    def render(self, backend: str) -> PromptForm:
        """The first half of `encode`. Raises RefusedError."""
        if (form := self._forms.get(backend)) is None:
            self._check(backend)
            try:
                form = self._forms[backend] = self._whole_form(backend)
            except ChatError as error:
                raise self._unreadable(error) from None
        return form

    def encode(self, backend: str, limit: int | None = None) -> TokenizedPrompt:
        if (known := self._whole.get(backend)) and not known.is_estimate:
            return known
        form, counter = self.render(backend), self._tokenizers[backend].counter
        may_estimate = self._needs == "estimate" and counter and not counter.texts.is_behind
        tokens = form.tokens(limit if may_estimate else None)
        if known is None or known.tokens != tokens or (form.text and form.text.is_exact):
            known = self._whole[backend] = self._tokenized(backend, form, tokens)
        return known

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        whole = self.encode(backend)
        if len(whole.tokens) <= max_tokens or self._suffix:
            return whole
        key = (backend, strategy, max_tokens)
        if key not in self._shortened:
            leave_loop()
            try:
                form = self._truncate(backend, whole, strategy, max_tokens)
            except ChatError as error:
                raise self._unreadable(error) from None
            self._shortened[key] = self._tokenized(backend, form, form.tokens())
        return self._shortened[key]

    def escaped_fields(self, backend: str) -> list[str]:
        if (chat := self._escaped.get(backend)) is None:
            return []
        params = {"messages": chat.param, "tools": "tools", "template_variables": "chat_template_kwargs"}
        return [param for name, param in params.items() if getattr(chat, name) != getattr(self._input, name)]

    def count(self, backend: str | None = None) -> int | None:
        """Its tokens by this backend, else one that has read it, else the first. None if that one cannot read it."""
        backend = backend or next(iter(self._whole or self._tokenizers))
        try:
            return len((self._whole.get(backend) or self.encode(backend, sys.maxsize)).tokens)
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

    def _truncate(self, backend: str, whole: TokenizedPrompt, strategy: PromptStrategy, max_tokens: int) -> PromptForm:
        reader, prompt = self._tokenizers[backend], form_of(whole).input
        tokenizer = reader.base
        if not isinstance(prompt, Chat):
            ids = form_of(whole).ids or tokenizer.encode(str(prompt))
            tokens = truncate_tokens(ids, tokenizer.bos_token, strategy, max_tokens)
            if reader.is_hosted and isinstance(prompt, str):
                return PromptForm(b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="ignore"), tokens)
            return PromptForm(tuple(tokens), tokens)
        tried = [(whole.tokens, form_of(whole))]

        def encode(messages: Sequence[Message]) -> Sequence[int]:
            scope = self._private_scope(backend) if reader.counter else None
            form = self._chat_form(backend, replace(prompt, messages=tuple(messages)), scope)
            # A cut must not make a history that the server would refuse, and most templates want the user first.
            if form.is_guess and _first_speaker(messages) not in ("user", _first_speaker(prompt.messages)):
                raise ChatError("The cut leaves a history that does not begin with the user.")
            tried.append((form.tokens(), form))
            return tried[-1][0]

        chosen = truncate_chat(prompt.messages, tried[0][0], encode, strategy, max_tokens)
        return next(form for tokens, form in tried if tokens is chosen)

    def _whole_form(self, backend: str) -> PromptForm:
        reader, prompt = self._tokenizers[backend], self._input
        tokenizer = reader.base
        if reader.counter is None or reader.renders_as_we_do or self._needs == "ids":
            leave_loop()
        if isinstance(prompt, Chat):
            if not reader.renders_as_we_do and (chat := escaped(prompt, tokenizer)) is not prompt:
                prompt = self._escaped[backend] = chat
            return self._chat_form(backend, prompt, self._private_scope(backend))
        if isinstance(prompt, str):
            if reader.counter is None or self._needs == "ids":
                return PromptForm(prompt, tokenizer.encode(prompt + self._suffix))
            scope, added_tokens = self._private_scope(backend), len(tokenizer.encode(""))
            return PromptForm(prompt, text=reader.counter.texts.read([prompt + self._suffix], scope, added_tokens))
        self._ids_fingerprint = self._ids_fingerprint or tokenizer.fingerprint
        if tokenizer.fingerprint != self._ids_fingerprint:
            raise self._refusal(f"holds token ids, which mean other text to backend `{backend}`. Send the text.")
        return PromptForm(prompt, prompt)

    def _private_scope(self, backend: str) -> bytes | None:
        """Within which the gateway itself may remember what it has tokenized."""
        return None if self._tokenizers[backend].prefix_sharing == "none" else self.cache_scope(backend)

    def _chat_form(self, backend: str, chat: Chat, scope: bytes | None) -> PromptForm:
        """Raises ChatError and TextOnlyError, neither for an upstream."""
        reader, media, rendered = self._tokenizers[backend], media_in(chat.messages), None
        if reader.renders_as_we_do and not media:
            messages, tools, options = all_bare(chat.messages), chat.tools, chat.template_options
            if reader.counter is None:
                return PromptForm(chat, reader.base.encode_chat(messages, scope, tools, options))
            with suppress(ChatError):
                rendered = RenderedChat([reader.base.render_chat(messages, tools, options)])
        if reader.counter is None or reader.media_tokens is None:
            what = "an image" if media[0]["type"] == "image_url" else "audio, video or a file"
            message = f"`{self._param}` holds {what}, and backend `{backend}` is an engine that reads only text."
            raise TextOnlyError(Reason.INVALID_REQUEST, message, rule=f"backends.{backend}.engine", param=self._param)
        runs, media_parts, is_guess = rendered or reader.counter.render(chat)
        if self._needs == "ids" and not media:
            return PromptForm(chat, reader.base.encode_rendered(runs[0]), is_guess=is_guess)
        forecasts = [reader.media_tokens(self._tenant, part) for part in media]
        return PromptForm(chat, (), reader.counter.texts.read(runs, scope), media_parts, forecasts, is_guess)

    def _tokenized(self, backend: str, form: PromptForm, tokens: Sequence[int]) -> TokenizedPrompt:
        vocab_size, text = self._tokenizers[backend].vocab_size, form.text
        if not tokens:
            raise self._refusal("comes to no tokens, and the model needs at least one.")
        if text is None and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise self._refusal(f"holds a token outside the model's vocabulary, whose ids are 0 to {vocab_size - 1}.")
        # A prompt is computed in full to give its log-probabilities, so admission must not count on the cache.
        scope = None if self._tokenizers[backend].is_hosted or self._wants_logprobs else self.cache_scope(backend)
        keys: Sequence[bytes] = ()
        if scope is not None and text is not None:
            names = [hash((source_of(part), part[part["type"]].get("detail"))) for part in form.media]
            keys = text.keys(scope, list(zip(names, form.media_tokens, strict=True)))
        elif scope is not None:
            keys = block_keys(scope, tokens)
        forecast = sum(form.media_tokens)
        guessed = forecast + (int(_GUESS_ERROR * (len(tokens) - forecast)) if form.is_guess else 0)
        return TokenizedPrompt(tokens, keys, guessed, form, is_estimate=text is not None and not text.is_exact)

    def _refusal(self, complaint: str) -> RefusedError:
        return RefusedError(Reason.INVALID_REQUEST, f"`{self._param}` {complaint}", param=self._param)

    def _unreadable(self, error: ChatError) -> RefusedError:
        return self._refusal(f"cannot be read. {error}")


def form_of(tokenized: TokenizedPrompt) -> PromptForm:
    """What is behind these tokens, for a server that does its own tokenizing."""
    assert isinstance(tokenized.form, PromptForm)
    return tokenized.form


def _first_speaker(messages: Sequence[Message]) -> str | None:
    return next((message["role"] for message in messages if message["role"] != "system"), None)
