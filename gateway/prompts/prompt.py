"""A request's prompt as each backend would read it. Tokenizing takes time, so call these in a worker thread."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from kvgate.engine.scheduling.prefix import block_keys, cache_scope
from kvgate.engine.text.template import ChatError, Message
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.generation import Chat, PromptInput
from kvgate.gateway.prompts.escaping import escaped
from kvgate.gateway.prompts.truncation import truncate_chat, truncate_tokens
from kvgate.policies.contract.model import PromptStrategy
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import TokenizedPrompt


@dataclass(frozen=True, slots=True)
class BackendTokenizer:
    """A backend's tokenizer, with what else decides how that backend reads and caches a prompt."""

    base: Tokenizer
    vocab_size: int  # the model's, which may differ from its tokenizer's
    weights_id: str
    prefix_sharing: Literal["tenant", "all", "none"]
    is_hosted: bool = False  # the tokenizer may be only like the model's, and the cache is out of sight
    obeys_control_text: bool = False  # it reads a control token's spelling in a message as the token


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
        self._ids_fingerprint: str | None = None  # of the tokenizer whose ids the input holds, if it does
        self._escaped: dict[str, Chat] = {}  # by backend
        self._scopes: dict[str, bytes | None] = {}
        self._whole: dict[str, TokenizedPrompt] = {}
        self._shortened: dict[tuple[str, PromptStrategy, int], tuple[TokenizedPrompt, PromptInput]] = {}

    def encode(self, backend: str) -> TokenizedPrompt:
        if backend not in self._whole:
            self._check(backend)
            with self._template_refusals():
                self._whole[backend] = self._tokenized(backend, self._tokens(backend))
        return self._whole[backend]

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        whole = self.encode(backend)
        if len(whole.tokens) <= max_tokens:
            return whole
        key = (backend, strategy, max_tokens)
        if key not in self._shortened:
            with self._template_refusals():
                tokens, prompt = self._truncate(backend, whole.tokens, strategy, max_tokens)
            self._shortened[key] = self._tokenized(backend, tokens), prompt
        return self._shortened[key][0]

    def input_of(self, tokenized: TokenizedPrompt, backend: str = "") -> PromptInput:
        """The messages or text behind these tokens, for a server that does its own tokenizing."""
        whole = self._escaped.get(backend, self._input)
        return next((prompt for form, prompt in self._shortened.values() if form is tokenized), whole)

    def escaped_fields(self, backend: str) -> list[str]:
        if (chat := self._escaped.get(backend)) is None:
            return []
        return [name for name in ("messages", "tools") if getattr(chat, name) != getattr(self._input, name)]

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

    def _truncate(
        self, backend: str, whole: Sequence[int], strategy: PromptStrategy, max_tokens: int
    ) -> tuple[Sequence[int], PromptInput]:
        reader, prompt = self._tokenizers[backend], self._escaped.get(backend, self._input)
        tokenizer = reader.base
        if not isinstance(prompt, Chat):
            tokens = truncate_tokens(whole, tokenizer.bos_token, strategy, max_tokens)
            if reader.is_hosted and isinstance(prompt, str):
                return tokens, b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="ignore")
            return tokens, tuple(tokens)
        tried = [(whole, prompt)]

        def encode(messages: Sequence[Message]) -> Sequence[int]:
            tokens = tokenizer.encode_chat(messages, None, prompt.tools, prompt.template_options)
            tried.append((tokens, replace(prompt, messages=tuple(messages))))
            return tokens

        chosen = truncate_chat(prompt.messages, whole, encode, strategy, max_tokens)
        return next(form for form in tried if form[0] is chosen)

    def _tokens(self, backend: str) -> Sequence[int]:
        reader, prompt = self._tokenizers[backend], self._input
        tokenizer = reader.base
        if isinstance(prompt, Chat):
            if reader.obeys_control_text and (chat := escaped(prompt, tokenizer)) != prompt:
                prompt = self._escaped[backend] = chat
            scope = None if reader.prefix_sharing == "none" else self.cache_scope(backend)
            return tokenizer.encode_chat(prompt.messages, scope, prompt.tools, prompt.template_options)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        self._ids_fingerprint = self._ids_fingerprint or tokenizer.fingerprint
        if tokenizer.fingerprint != self._ids_fingerprint:
            raise self._refusal(f"holds token ids, which mean other text to backend `{backend}`. Send the text.")
        return prompt

    def _tokenized(self, backend: str, tokens: Sequence[int]) -> TokenizedPrompt:
        vocab_size = self._tokenizers[backend].vocab_size
        if not tokens:
            raise self._refusal("comes to no tokens, and the model needs at least one.")
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise self._refusal(f"holds a token outside the model's vocabulary, whose ids are 0 to {vocab_size - 1}.")
        # A prompt is computed in full to give its log-probabilities, so admission must not count on the cache.
        scope = None if self._tokenizers[backend].is_hosted or self._wants_logprobs else self.cache_scope(backend)
        return TokenizedPrompt(tokens, () if scope is None else block_keys(scope, tokens))

    def _refusal(self, complaint: str) -> RefusedError:
        return RefusedError(Reason.INVALID_REQUEST, f"`{self._param}` {complaint}", param=self._param)

    @contextmanager
    def _template_refusals(self) -> Iterator[None]:
        try:
            yield
        except ChatError as error:
            raise self._refusal(f"cannot be read. {error}") from None
