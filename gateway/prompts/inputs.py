"""The inputs of a request to embed or rank, counted for each backend. Call these in a worker thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import GenerateRequest, Pooling
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt
from kvgate.policies.request import TokenizedInputs, TokenizedPrompt

_CUTTING_FIELDS = ("truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc", "truncate", "truncation")
_SEND_TEXT = "Send text instead. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"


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

    def encode(self, backend: str) -> TokenizedPrompt:
        if backend not in self._whole:
            lengths = _lengths(self._pooling, self._tokenizers[backend])
            may_be_cut = bool(self._cutting and self._cutting.difference(self._ignored_on(backend)))
            self._whole[backend] = TokenizedInputs(
                range(max(1, sum(lengths))), lengths=lengths, param=self._pooling.param, may_be_cut=may_be_cut
            )
        return self._whole[backend]

    def count(self, backend: str | None = None) -> int | None:
        """None if no backend has read it, since the first may be one that generates."""
        return super().count(backend) if self._whole else None


def _lengths(pooling: Pooling, reader: BackendTokenizer) -> list[int]:
    if isinstance(pooling.inputs[0], str):
        return reader.base.count_inputs(cast(Sequence[str], pooling.inputs), pooling.query)
    inputs = cast(Sequence[tuple[int, ...]], pooling.inputs)
    frame = set(reader.base.encode(""))  # such as BERT's [CLS] and [SEP]
    for index, ids in enumerate(() if reader.is_hosted else inputs):  # whose tokenizer is only like the model's
        if max(ids) >= reader.vocab_size:
            complaint = f"holds {max(ids)}, and the model's token ids are 0 to {reader.vocab_size - 1}"
            raise invalid(f"input[{index}]", f"{complaint}. {_SEND_TEXT}")
        # LangChain sends the ids of OpenAI's tokenizer, of which any other model would make a vector that is nonsense.
        if pooling.lists_ids and not frame.issubset(ids):
            complaint = "lacks the special tokens that the model's tokenizer adds, so its ids must be another's"
            raise invalid(f"input[{index}]", f"{complaint}. {_SEND_TEXT}")
    return list(map(len, inputs))
