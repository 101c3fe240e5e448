"""The inputs of a request to embed or rank, counted for each backend. Call these in a worker thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.words import Excerpt
from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import MAX_PROMPT_BYTES, GenerateRequest, Pooling
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt
from kvgate.policies.request import TokenizedInputs, TokenizedPrompt

_CUTTING_FIELDS = ("truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc", "truncate", "truncation")
_SEND_TEXT = "Send text instead. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"

_Ids = Sequence[tuple[int, ...]]


class PoolingPrompt(RequestPrompt):
    """All of one request's inputs, as the one prompt that admission takes them for. None is ever shortened."""

    def __init__(
        self,
        request: GenerateRequest,
        tokenizers: Mapping[str, BackendTokenizer],
        tenant: str,
        adapter_on: Callable[[str], str | None],
        ignored_on: Callable[[str], Sequence[str]],
    ) -> None:
        """`ignored_on` gives the request's fields that a backend leaves out."""
        assert request.pooling is not None
        super().__init__("", tokenizers, tenant, request.cache_salt, adapter_on=adapter_on)
        self._pooling = request.pooling
        self._cutting = {name for name in _CUTTING_FIELDS if request.extensions.get(name)}
        self._ignored_on = ignored_on

    def encode(self, backend: str, limit: int | None = None) -> TokenizedPrompt:
        if backend not in self._whole:
            pooling, reader = self._pooling, self._tokenizers[backend]
            if reader.of_callers and not isinstance(pooling.inputs[0], str):
                pooling = replace(pooling, inputs=_as_text(cast(_Ids, pooling.inputs), reader.of_callers))
            lengths = _lengths(pooling, reader, self._private_scope(backend))
            may_be_cut = bool(self._cutting and self._cutting.difference(self._ignored_on(backend)))
            self._whole[backend] = TokenizedInputs(
                range(max(1, sum(lengths))), lengths=lengths, form=pooling, param=pooling.param, may_be_cut=may_be_cut
            )
        return self._whole[backend]

    def count(self, backend: str | None = None) -> int | None:
        """None if no backend has read it, since the first may be one that generates."""
        return super().count(backend) if self._whole else None


def _lengths(pooling: Pooling, reader: BackendTokenizer, scope: bytes | None) -> list[int]:
    if isinstance(pooling.inputs[0], str):
        texts, added = cast(Sequence[str], pooling.inputs), reader.base.added_to_input(pooling.query)
        words = reader.counter.texts.words if reader.counter else reader.base.word_counter()
        return [tokens + added for tokens in words.count([Excerpt(text.encode()) for text in texts], scope)]
    inputs = cast(_Ids, pooling.inputs)
    if not reader.is_hosted:  # whose tokenizer is only like the model's
        _check_vocabulary(inputs, reader.vocab_size, "the model's")
        # LangChain lists the ids of OpenAI's tokenizer, of which any other model would make vectors that are nonsense.
        frame = set(reader.base.encode("") if pooling.lists_ids else ())  # such as BERT's [CLS] and [SEP]
        for index, ids in enumerate(inputs):
            if not frame.issubset(ids):
                complaint = "lacks the special tokens that the model's tokenizer adds, so its ids must be another's"
                raise invalid(f"input[{index}]", f"{complaint}. {_SEND_TEXT}")
    return list(map(len, inputs))


def _as_text(inputs: _Ids, tokenizer: Tokenizer) -> tuple[str, ...]:
    _check_vocabulary(inputs, tokenizer.vocab_size, "the `caller_tokenizer`'s")
    pieces = [list(map(tokenizer.token_bytes, ids)) for ids in inputs]
    if (size := sum(sum(map(len, each)) for each in pieces)) > MAX_PROMPT_BYTES:
        raise invalid("input", f"must stand for at most {MAX_PROMPT_BYTES} bytes of text, not {size}")
    return tuple(b"".join(each).decode(errors="replace") for each in pieces)


def _check_vocabulary(inputs: _Ids, size: int, whose: str) -> None:
    for index, ids in enumerate(inputs):
        if max(ids) >= size:
            raise invalid(f"input[{index}]", f"holds {max(ids)}, and {whose} ids are 0 to {size - 1}. {_SEND_TEXT}")
