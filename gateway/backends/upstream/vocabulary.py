"""A tokenizer rebuilt from a llama.cpp server's own, for a model that is only a GGUF file on another machine.

The server spells out every token (/detokenize) and splits sample texts (/tokenize). Neither takes a slot or runs the
model. It does not tell its merges, but a vocabulary lists its tokens in the order in which they were learned, which
ranks them. Nor does it tell how it splits a text into words, so the usual ways are tried against its own tokens.
"""

import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.connections import ConnectionPool
from kvgate.gateway.backends.upstream.dialects import dialect_of
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pool import DnsDiscovery, Resolver
from kvgate.gateway.config.secret import Secret
from kvgate.policies.contract.model import UpstreamSpec

MAX_VOCAB_TOKENS = 1 << 20
_MAX_REPLY_BYTES = 16 << 20
_TIMEOUT_S = 60.0
_TOKENS_IN_A_CALL = 8192
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!gguf)", re.ASCII | re.IGNORECASE)
_SAMPLED_TOKENS = 4096
_WORDPIECE, _UNIGRAM = 3, 4  # llama.cpp's `vocab_type`
_SEPARATOR = "q9z7j"  # in no token, and its end is not its start
_TAG = re.compile(r"[^\w\s]\S*[A-Za-z]\S*[^\w\s]")  # whatever may be a control token
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# A stride that is prime to 64 meets each first byte and each later byte of UTF-8.
_CHARACTERS = [
    chr(code) for span in ((0x80, 0xD800), (0xE000, 0x10000), (0x1F000, 0x1FB00)) for code in range(*span, 7)
]
_SAMPLE = (
    "It's 2027: we'll pay $1234567.89 for 100 GPUs (I'M told), won't we?\n\n  def getHTTPResponse(self, x_1):\r\n"
    '\t\treturn {"id": [0, 42], "url": "https://example.com/a/b.html"};\n\n\n    # Größe, café, привет, 你好世界 👍  \n'
)
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PATTERNS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",  # GPT-2
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+",  # StarCoder, SmolLM
    *(
        rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
        for word in (
            rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+",  # Llama 3, Qwen; below, gpt-oss and Mistral
            rf"[^\r\n\p{{L}}\p{{N}}]?(?:\p{{Lu}}*[\p{{Ll}}\p{{Lo}}\p{{Lm}}\p{{M}}]+|\p{{L}}+){_CONTRACTION}?",
        )
        for digits in (r"\p{N}{1,3}", r"\p{N}")
    ),
)


@dataclass(frozen=True, slots=True)
class _ServerVocabulary:
    """What a server has told of its tokenizer."""

    kind: int | None
    pieces: Sequence[bytes]  # by id; empty where it is not known
    added: Sequence[AddedToken]  # those that are found whole in a text, before it is split
    opening: Sequence[int]  # put before every prompt
    closing: Sequence[int]
    sample: str
    sample_tokens: Sequence[int]
    settings: dict[str, str]  # for tokenizer_config.json


def may_name_a_tokenizer(model: str) -> bool:
    """Whether a server's name for its model is worth looking up. An alias like `gpt2` may be another model's id."""
    return os.path.isdir(model) or bool(_HUB_ID.fullmatch(model))  # noqa: PTH112 (pathlib raises on a long name)


async def fetch_tokenizer(spec: UpstreamSpec, key: Secret | None, resolve: Resolver) -> Tokenizer:
    """One that only counts, from the first replica that tells. Raises UpstreamError."""
    failure = UpstreamError(FailureKind.UNREACHABLE, "its name has no address")
    async with ConnectionPool() as connections:
        for address in (await DnsDiscovery(resolve).addresses(spec.urls)).values():
            try:
                vocabulary = await _fetch(UpstreamClient(connections, address, spec.model, dialect_of(spec), key))
                return await asyncio.to_thread(_build, vocabulary)
            except UpstreamError as error:
                failure = error
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                failure = UpstreamError(FailureKind.UNFIT, "it does not describe its tokenizer as llama.cpp does")
    raise failure


async def _fetch(client: UpstreamClient) -> _ServerVocabulary:
    async def tokenize(text: str, **options: bool) -> Any:
        return (await _call(client, "/tokenize", content=text, **options))["tokens"]

    bare = await tokenize(_SEPARATOR)  # first, since a router loads the model for it
    cards = json.loads(await client.get("models", _TIMEOUT_S))["data"]
    meta = ([card for card in cards if card["id"] == client.model] or cards)[0]["meta"]
    if not 0 < meta["n_vocab"] <= MAX_VOCAB_TOKENS:
        raise ValueError
    props = json.loads(await client.get(f"/props?model={quote(client.model, safe='')}", _TIMEOUT_S))

    texts = await _spell(client, range(meta["n_vocab"]), bare)
    pieces = [b"" if "\ufffd" in text else text.encode() for text in texts]
    # JSON has no way to spell part of a character, but /tokenize gives such a token's bytes.
    for token in await tokenize("".join(_CHARACTERS) + " ".join(_CHARACTERS), with_pieces=True):
        pieces[token["id"]] = pieces[token["id"]] or bytes(token["piece"] if isinstance(token["piece"], list) else ())

    tags = {token: text for token, text in enumerate(texts) if _TAG.fullmatch(text)}
    listed = "\n".join(tags.values())
    parsed, unparsed = set(await tokenize(listed)), set(await tokenize(listed, parse_special=False))
    added = [
        AddedToken(text, special=token not in unparsed, normalized=False)
        for token, text in tags.items()
        if token in parsed and (token not in unparsed or _BRACKETED.fullmatch(text))
    ]

    wrapped = await tokenize(_SEPARATOR, add_special=True)
    opening, closing = wrapped[: wrapped.index(bare[0])], wrapped[wrapped.index(bare[0]) + len(bare) :]
    settings = {name: str(props.get(name) or "") for name in ("bos_token", "eos_token", "chat_template")}
    template, bos = settings["chat_template"], settings["bos_token"]
    if opening and template and "bos_token" not in template and bos not in template:
        settings["chat_template"] = "{{ bos_token }}" + template  # the server adds it to a chat too
    # A token that one way of splitting would cut in two tells the ways apart.
    some = texts[:: 1 + len(texts) // _SAMPLED_TOKENS]
    sample = _SAMPLE + "".join(f"{text} " for text in some if text.isascii() and not _TAG.fullmatch(text))
    return _ServerVocabulary(
        meta.get("vocab_type"), pieces, added, opening, closing, sample, await tokenize(sample), settings
    )


async def _spell(client: UpstreamClient, tokens: range, separator: list[int]) -> list[str]:
    between = (await _call(client, "/detokenize", tokens=separator))["content"]
    texts = []
    for start in range(0, len(tokens), _TOKENS_IN_A_CALL):
        separated = [each for token in tokens[start : start + _TOKENS_IN_A_CALL] for each in (token, *separator)]
        texts += (await _call(client, "/detokenize", tokens=separated))["content"].split(between)[:-1]
    if len(texts) != len(tokens):
        raise ValueError
    return texts


async def _call(client: UpstreamClient, path: str, **fields: object) -> Any:
    reply = bytearray()

    def take(data: bytes) -> None:
        reply.extend(data)
        if len(reply) > _MAX_REPLY_BYTES:
            raise ValueError

    body = json.dumps({"model": client.model, **fields}).encode()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await client.post(path, body, {}, take, lambda: json.loads(reply))
    except TimeoutError:
        raise UpstreamError(FailureKind.BROKEN, "it did not answer in time", timeout_s=_TIMEOUT_S) from None


def _build(vocabulary: _ServerVocabulary) -> Tokenizer:
    if vocabulary.kind == _WORDPIECE:
        candidates = _wordpiece(vocabulary)
    elif vocabulary.kind == _UNIGRAM:
        candidates = _unigram(vocabulary)
    elif vocabulary.pieces.count(b"a") > 1:  # once as a letter, and once as a byte to fall back on
        candidates = _sentencepiece(vocabulary)
    else:
        candidates = _byte_level(vocabulary)
    backend = min(candidates, key=lambda each: _distance(each.encode(vocabulary.sample).ids, vocabulary.sample_tokens))
    backend.add_tokens(list(vocabulary.added))
    ends = {f"end{token}": token for token in (*vocabulary.opening, *vocabulary.closing)}
    opening, closing = ([f"end{token}" for token in each] for each in (vocabulary.opening, vocabulary.closing))
    backend.post_processor = processors.TemplateProcessing(
        [*opening, "$A", *closing], [*opening, "$A", *closing, "$B", *closing], list(ends.items())
    )
    with TemporaryDirectory() as name:
        backend.save(str(Path(name, "tokenizer.json")))
        Path(name, "tokenizer_config.json").write_text(json.dumps(vocabulary.settings))
        return Tokenizer(Path(name), only_counts=True)


def _byte_level(vocabulary: _ServerVocabulary) -> Iterator[tokenizers.Tokenizer]:
    """BPE over bytes, as GPT-2, Llama 3 and Qwen have."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    own, others = [letter for letter in alphabet if ord(letter) < 256], (c for c in alphabet if ord(c) >= 256)
    letters = [chr(byte) if chr(byte) in own else next(others) for byte in range(256)]
    whole = {token.content.encode() for token in vocabulary.added}
    names = [
        piece.decode() if piece in whole else piece.decode("latin-1").translate(letters) for piece in vocabulary.pieces
    ]
    model = _bpe(names)
    for pattern in _WORD_PATTERNS:
        backend = tokenizers.Tokenizer(model)
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.decoder = decoders.ByteLevel()
        yield backend


def _sentencepiece(vocabulary: _ServerVocabulary) -> Iterator[tokenizers.Tokenizer]:
    """BPE over characters, with bytes for the rest, as Llama 2, Mistral and Gemma have."""
    names = [piece.decode(errors="ignore") for piece in vocabulary.pieces]
    first = [names[at : at + 3] for at in range(len(names))].index(["\0", "\1", "\2"])
    names[first : first + 256] = [f"<0x{byte:02X}>" for byte in range(256)]
    model = _bpe(names, byte_fallback=True)
    for normalizer in (None, normalizers.Prepend(" ")):
        backend = tokenizers.Tokenizer(model)
        backend.normalizer, backend.decoder = normalizer, decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        yield backend


def _wordpiece(vocabulary: _ServerVocabulary) -> Iterator[tokenizers.Tokenizer]:
    """As BERT has. llama.cpp marks the start of a word with a space, where BERT marks the rest with ##."""
    texts, whole = (piece.decode(errors="ignore") for piece in vocabulary.pieces), {t.content for t in vocabulary.added}
    ids = _ids([text if text in whole else text[1:] if text.startswith(" ") else f"##{text}" for text in texts])
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]" if "[UNK]" in ids else next(iter(ids))))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    yield backend


def _unigram(vocabulary: _ServerVocabulary) -> Iterator[tokenizers.Tokenizer]:
    """As XLM-RoBERTa and T5 have. The commonest tokens come first, so Zipf's law stands in for their scores."""
    ids = _ids([piece.decode(errors="ignore").replace(" ", "▁") for piece in vocabulary.pieces])
    scores = [(name, -log(10 * (token + 1))) for name, token in ids.items()]
    backend = tokenizers.Tokenizer(models.Unigram(scores, ids.get("<unk>", 0)))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " ")])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    yield backend


def _bpe(names: Sequence[str], *, byte_fallback: bool = False) -> models.BPE:
    ids = _ids(names)
    splits = ((name[:at], name[at:]) for name in ids for at in range(1, len(name)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    # A word is looked up whole first, since a step on the way to it may be among the tokens that stay unknown.
    return models.BPE(ids, merges, byte_fallback=byte_fallback, ignore_merges=not byte_fallback)


def _ids(names: Sequence[str]) -> dict[str, int]:
    """A token with no name, or with an earlier one's, keeps its id under a name that no text comes to."""
    ids: dict[str, int] = {}
    for token, name in enumerate(names):
        ids[name if name and name not in ids else f"\U0010ffff{token}"] = token
    return ids


def _distance(ours: Sequence[int], theirs: Sequence[int]) -> int:
    surplus = Counter(ours)
    surplus.subtract(theirs)
    return sum(map(abs, surplus.values()))
