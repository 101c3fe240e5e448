"""A tokenizer as llguidance needs it."""

from collections.abc import Callable, Collection, Sequence

from llguidance import LLTokenizer, TokenizerWrapper

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches


def guide_vocabulary(
    spellings: Sequence[bytes], stop_tokens: Collection[int], tokenize: Callable[[str], list[int]]
) -> LLTokenizer:
    """`spellings` are what each token adds to a reply, so a grammar judges the very text that the caller gets."""
    ends = sorted(token for token in stop_tokens if token < len(spellings))
    if not ends:
        raise ValueError("The model names no end token, so a constrained reply could not end.")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(spellings, ends[0], tokenize)), eos_token=ends)


class _Vocabulary:
    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes], eos_token: int, tokenize: Callable[[str], list[int]]) -> None:
        self.eos_token_id = eos_token
        self.tokens = [
            spelling if spelling and not spelling.startswith(_SPECIAL) else b"%b<[%d]>" % (_SPECIAL, token)
            for token, spelling in enumerate(spellings)
        ]
        self._tokenize = tokenize
        self._lead_in = len(tokenize("\n"))
        self._by_byte = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, forced: bytes) -> list[int]:
        """Where a grammar leaves no choice of text, the model is given the tokens that it would have read."""
        text = forced.decode(errors="ignore")
        tokens = self._tokenize(text)
        if not self._spell(tokens, forced):  # SentencePiece puts a space before a text
            tokens = self._tokenize("\n" + text)[self._lead_in :]
        if self._spell(tokens, forced):
            return tokens
        return [self._by_byte[byte] for byte in forced if byte in self._by_byte]

    def _spell(self, tokens: list[int], text: bytes) -> bool:
        return all(token < len(self.tokens) for token in tokens) and b"".join(self.tokens[t] for t in tokens) == text
