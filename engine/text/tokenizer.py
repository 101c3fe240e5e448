"""The tokenizer: text and chats to token ids, and token ids to bytes, as a checkpoint's tokenizer.json defines."""

import hashlib
import json
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from kvgate.engine.checkpoint import ModelError, find_checkpoint, find_config, read_settings, read_small_file
from kvgate.engine.text.controls import ControlTokens
from kvgate.engine.text.generated import SETTINGS, generate_tokenizer
from kvgate.engine.text.template import ChatError, ChatTemplate
from kvgate.engine.text.template_inputs import PLAIN, Message, TemplateOptions
from kvgate.engine.text.thinking_template import ThinkingTemplate
from kvgate.engine.text.tool_template import TAGS, ToolTemplate
from kvgate.engine.text.tools import CALL_TAGS, PROMPTED, ToolCallFormat, Tools
from kvgate.engine.text.turns import TurnCache
from kvgate.engine.text.words import WordCounter
from kvgate.engine.thinking import ThinkingState

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_PROMPT_END_TOKENS = 32  # enough for a thinking tag and its new lines, a byte at a time
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE_BYTES)))
}


class Tokenizer:
    """A model's tokenizer with its chat template. It is thread-safe, and encoding releases the GIL."""

    def __init__(self, folder: Path, *, generated: bool = False, only_counts: bool = False) -> None:
        """A `generated` one, for random weights, needs only the folder's config.json.

        One that `only_counts`, for another server, does without a chat template that does not compile.
        """
        self._backend = backend = generate_tokenizer(folder) if generated else _load(folder / "tokenizer.json")
        files = ("special_tokens_map.json", "tokenizer_config.json")
        settings = SETTINGS if generated else read_settings(folder / files[0]) | read_settings(folder / files[1])
        named = {name: _spelling(name, settings[name]) for name in _TOKEN_NAMES if settings.get(name)}
        named_ids = {name: backend.token_to_id(spelling) for name, spelling in named.items()}
        added = backend.get_added_tokens_decoder()
        backend.add_special_tokens([named[name] for name, i in named_ids.items() if i is not None and i not in added])

        vocabulary = sorted(backend.get_vocab().items())
        self.fingerprint = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
        self.vocab_size: int = max(token for _, token in vocabulary) + 1
        self.bos_token: int | None = named_ids.get("bos_token")
        self.generation_config = read_settings(folder / "generation_config.json")
        configs = read_settings(folder / "config.json"), self.generation_config
        self.stop_tokens = _stop_tokens(configs, named_ids.get("eos_token"))
        special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}

        source = SETTINGS["chat_template"] if generated else _template_source(folder, settings)
        self.chat_template: ChatTemplate | None = None
        with suppress(ModelError) if only_counts else nullcontext():
            self.chat_template = ChatTemplate(source, named) if source else None
        self._template = ToolTemplate(self.chat_template, configs[0]) if self.chat_template else None
        self._thinking = ThinkingTemplate(self.chat_template) if self.chat_template else None
        thinking_tags = (self._thinking and self._thinking.tags) or ()
        self._controls = ControlTokens(backend, " ".join([source, *TAGS, *thinking_tags]), thinking_tags)
        self._turn_cache = TurnCache(self._tokenize, self._controls.opener_ids)
        self._template_only = special - {named_ids.get("unk_token")}
        # Tool calls and thinking are parsed from the text, so their tags must reach it.
        unspoken = special - {backend.token_to_id(tag) for tag in (*CALL_TAGS, *thinking_tags)}
        self._bytes = dict.fromkeys([*unspoken, *self.stop_tokens, *self._controls.by_alias_id], b"")
        # Decoders trim the start of a text, so a token is decoded behind this one.
        self._lead_in = backend.encode("a", add_special_tokens=False).ids
        self._lead_in_chars = len(backend.decode(self._lead_in, skip_special_tokens=False))
        self._for_grammars: dict[int, LLTokenizer] = {}
        self._for_grammars_lock = threading.Lock()

    @property
    def call_format(self) -> ToolCallFormat:
        return self._template.call_format if self._template else PROMPTED

    def heeds_effort(self, effort: str) -> bool:
        return self._thinking is not None and self._thinking.heeds(effort)

    def thinking_after(self, prompt: Sequence[int], prefill: str = "") -> ThinkingState | None:
        """Where the reply to a chat's tokens starts, given the text of a prefilled turn. None if it cannot think."""
        if self._thinking is None or self._thinking.tags is None:
            return None
        end = b"".join([self.token_bytes(token) or b"\0" for token in prompt[-_PROMPT_END_TOKENS:]])
        return self._thinking.state_after(end.decode(errors="replace"), prefill)

    def escape(self, message: Message, *, is_last: bool = False) -> Message:
        """A message or a tool's definition, such that any server with this vocabulary reads all of it as text."""
        return self._controls.escape(message, is_last=is_last)

    def may_need_escaping(self, texts: Sequence[str], value: object) -> bool:
        """False only if `escape` would change none of the texts, and nothing in the JSON value."""
        return self._controls.may_be_in(texts, value)

    def last_opener(self, text: str) -> str:
        """The last control token in a text before which it can be cut, so that the parts keep their tokens."""
        return self._controls.last_opener(text)

    def word_counter(self, turn_opener: str = "") -> WordCounter:
        """A new one, for which control-token text is the tokens. Making it reads the whole vocabulary."""
        return WordCounter(self._backend, self._controls.arm, self.token_bytes, turn_opener)

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control-token text counts as control tokens, and BOS is added if the model wants it."""
        return self._without_aliases(self._tokenize(self._controls.arm(text), add_special_tokens=True))

    def encode_chat(
        self,
        messages: Sequence[Message],
        scope: bytes | None = None,
        tools: Tools | None = None,
        options: TemplateOptions = PLAIN,
    ) -> list[int]:
        """A conversation, ready for the assistant's reply. Raises ChatError if the model cannot read it.

        A turn that was lately read in the same cache `scope` is not tokenized again.
        """
        tokens = self._tokenize_turns(self.render_chat(messages, tools, options), scope)
        if not self._template_only.isdisjoint(tokens):
            raise ChatError("A message spells a control token, which this model's tokenizer cannot read as text.")
        return self._without_aliases(tokens)

    def render_chat(self, messages: Sequence[Message], tools: Tools | None, options: TemplateOptions) -> str:
        """Its text for `encode_rendered`, in which the messages' own control-token text is marked as text."""
        if self._template is None:
            raise ChatError("The model has no chat template. Send a plain prompt, or use an instruct model.")
        disarm = self._controls.disarm
        definitions = [disarm(tool) for tool in tools.definitions] if tools and tools.may_call else None
        disarmed = [disarm(message) for message in messages]
        if options.variables:
            options = replace(options, variables=disarm({"variables": options.variables})["variables"])
        return self._template.render(disarmed, definitions, options, must_call=tools is not None and tools.is_forced)

    def encode_rendered(self, text: str) -> list[int]:
        """A chat that has been rendered already, as another server reads it: control-token text is the tokens."""
        return self._without_aliases(self._tokenize(self._controls.arm(text)))

    def count(self, text: str) -> int:
        """The number of tokens in a reply, so with no BOS."""
        return len(self._tokenize(self._controls.arm(text)))

    def added_to_input(self, query: str | None) -> int:
        """The tokens that an encoder reads beside an input's own: its special tokens, and the query if there is one."""
        special: int = self._backend.num_special_tokens_to_add(query is not None)
        return special + (self.count(query) if query else 0)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, in UTF-8: nothing for a special token, or for an id that the tokenizer lacks."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._decode(token)
        return known

    def token_name(self, token: int) -> str:
        """Its spelling in the vocabulary, which is all that tells one special token from another."""
        return self._backend.id_to_token(token) or f"token_id:{token}"

    def for_grammars(self, width: int) -> "LLTokenizer":
        """The vocabulary as llguidance needs it, for logits of this width. The first call takes about a second."""
        from kvgate.engine.text.grammar import llguidance_tokenizer

        with self._for_grammars_lock:
            if width not in self._for_grammars:
                spellings = [self._bytes[t] if t in self._bytes else self._decode(t) for t in range(width)]
                self._for_grammars[width] = llguidance_tokenizer(spellings, self.stop_tokens)
            return self._for_grammars[width]

    def _tokenize(self, armed: str, *, add_special_tokens: bool = False) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([armed], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _tokenize_turns(self, text: str, scope: bytes | None) -> list[int]:
        armed = self._controls.arm(text)
        return self._tokenize(armed) if scope is None else self._turn_cache.encode(self._controls.split(armed), scope)

    def _without_aliases(self, tokens: list[int]) -> list[int]:
        return list(map(self._controls.by_alias_id.get, tokens, tokens))

    def _decode(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token) if 0 <= token < 2**32 else None
        if piece is None:
            return b""
        text: str = self._backend.decode([*self._lead_in, token], skip_special_tokens=False)[self._lead_in_chars :]
        if "\ufffd" in text:  # part of a character, whose bytes only the vocabulary's spelling tells
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


def load_tokenizer(model: str, *, generated: bool = False, only_counts: bool = False) -> Tokenizer:
    """The tokenizer of a folder or a hub id. Raises ModelError."""
    folder = find_config(model) if generated else find_checkpoint(model, weights=False)
    return Tokenizer(folder, generated=generated, only_counts=only_counts)


def _load(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError.unreadable(path, error) from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _spelling(name: str, token: object) -> str:
    spelling = token.get("content") if isinstance(token, dict) else token
    if not isinstance(spelling, str):
        raise ModelError(f"`{name}` in the model's tokenizer_config.json must be a token's text, not {token!r}.")
    return spelling


def _stop_tokens(configs: Sequence[Mapping[str, Any]], tokenizer_eos: int | None) -> frozenset[int]:
    """The three places that name an end token often disagree, and the model may use any of them."""
    stated = [config.get("eos_token_id") for config in configs]
    groups = (ids if isinstance(ids, list) else [ids] for ids in (*stated, tokenizer_eos))
    return frozenset(token for group in groups for token in group if token is not None)


def _template_source(folder: Path, settings: Mapping[str, Any]) -> str:
    path = folder / "chat_template.jinja"
    try:
        source = read_small_file(path).decode() if path.is_file() else settings.get("chat_template")
    except (OSError, ValueError) as error:
        raise ModelError.unreadable(path, error) from error
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source or ""
