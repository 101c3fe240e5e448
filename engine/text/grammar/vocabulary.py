"""A tokenizer as llguidance needs it."""

from collections.abc import Collection, Sequence

from llguidance import LLTokenizer, TokenizerWrapper

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches


def guide_vocabulary(spellings: Sequence[bytes], stop_tokens: Collection[int]) -> LLTokenizer:
    """`spellings` are what each token adds to a reply, so a grammar judges the very text that the caller gets."""
    ends = sorted(token for token in stop_tokens if token < len(spellings))
    if not ends:
        raise ValueError("The model names no end token, so a constrained reply could not end.")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(spellings, ends[0])), eos_token=ends)


class _Vocabulary:
    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes], eos_token: int) -> None:
        self.eos_token_id = eos_token
        self.tokens = [
            spelling if spelling and not spelling.startswith(_SPECIAL) else b"%b<[%d]>" % (_SPECIAL, token)
            for token, spelling in enumerate(spellings)
        ]
        self._by_byte = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks only to force tokens, which our grammars turn off, so any spelling will do."""
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
