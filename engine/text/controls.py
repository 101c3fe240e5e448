"""Protection against control-token injection: the text of a message is never read as a control token.

The tokenizer is told to read control tokens' spellings as plain text, and learns a secret alias for each. Spellings in
messages are broken by a marker before the template runs, so those still whole afterwards are the template's own. They
become aliases, the markers go, and the text is tokenized in one piece, so no token boundary moves.

An upstream's tokenizer cannot be told this. For an upstream, spellings are broken by an invisible character, which
stays.
"""

import re
import secrets
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
import tokenizers

from kvgate.engine.text.template_inputs import Message

ESCAPE = "\N{INVISIBLE SEPARATOR}"  # ordinary text has no use for it, unlike the zero-width space
_CUT_SHORT = r"\s*\Z"  # a spelling that the next message could complete
_CUT_SHORT_IN_JSON = r'\s*["\\]'


class ControlTokens:
    """A tokenizer's control tokens and their secret aliases."""

    def __init__(self, backend: tokenizers.Tokenizer, template_source: str, spoken: Container[str] = ()) -> None:
        """Changes `backend`: from here on it yields a control token only as an alias.

        The assistant writes the `spoken` tags itself, even if they are flagged as special.
        """
        added = backend.get_added_tokens_decoder()
        special = [token.content for token in added.values() if token.special and token.content not in spoken]
        # Some templates mark turns, thoughts or tool calls with tokens that are not flagged as special.
        controls = {
            token_id: token
            for token_id, token in added.items()
            if token.special or (len(token.content.strip()) > 1 and token.content in template_source)
        }
        secret = secrets.token_urlsafe(9)
        self._aliases = {token.content: f"<{secret}{token_id}>" for token_id, token in controls.items()}
        backend.add_special_tokens([token.content for token in controls.values() if not token.special])
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in controls.values()
            ]
        )
        backend.encode_special_tokens = True
        self.by_alias_id = {backend.token_to_id(self._aliases[token.content]): i for i, token in controls.items()}
        # One that strips the spaces before it reaches back into the text that it follows.
        openers = {self._aliases[token.content] for token in controls.values() if not token.lstrip}
        self.opener_ids = frozenset(i for i in self.by_alias_id if i is not None and backend.id_to_token(i) in openers)
        self._opener = re.compile(f"({_any_of(openers)})")

        self._marker = f"1{secrets.randbelow(10**14):014}"  # digits, which no filter of a template changes
        self._spelling = re.compile(_any_of(self._aliases))
        self._opening = _openings(self._aliases, _CUT_SHORT)
        self._special_opening = _openings(special, _CUT_SHORT)
        self._whole_special_opening = _openings(special)
        # Where only the template's text can follow. That may end a spelling, but not one that has barely begun.
        self._enclosed_opening = re.compile(f"(?:{self._opening.pattern})(?!{_CUT_SHORT})")
        # One for each first character, since `re` is quick to find a literal and slow to find one of several.
        groups = {first: [first + rest for rest in rests] for first, rests in _by_first(self._aliases)}
        self._probes = [
            (c, _openings(of_c, _CUT_SHORT), _openings(of_c, _CUT_SHORT_IN_JSON)) for c, of_c in groups.items()
        ]

    def disarm(self, message: Message) -> Message:
        """Break the control-token spellings in a message or a tool's definition."""
        # The assistant writes the unflagged tokens itself, and templates look for them in its past turns.
        opening = self._special_opening if message.get("role") == "assistant" else self._opening
        return _marked(message, opening, self._opening, self._marker)

    def escape(self, message: Message, *, is_last: bool) -> Message:
        if message.get("role") == "assistant":  # a server may have the model go on from it, so its end must stay
            opening = self._whole_special_opening if is_last else self._special_opening
        else:
            opening = self._enclosed_opening if is_last else self._opening
        return _marked(message, opening, self._enclosed_opening, ESCAPE)

    def may_be_in(self, texts: Sequence[str], value: object) -> bool:
        """False only if there is nothing to escape in the texts or in a JSON value. It is far quicker than escaping."""
        written = msgspec.json.encode(value).decode()
        for first, in_text, in_json in self._probes:
            if (first in written and in_json.search(written)) or [t for t in texts if first in t and in_text.search(t)]:
                return True
        return False

    def last_opener(self, text: str) -> str:
        """The spelling of the last of `opener_ids` in a text, if it has any."""
        spellings = self._spelling.findall(text)
        return next((each for each in reversed(spellings) if self._opener.fullmatch(self._aliases[each])), "")

    def arm(self, text: str) -> str:
        """`text` for the tokenizer: whole spellings as aliases, and broken ones as they were written."""
        return self._spelling.sub(lambda match: self._aliases[match[0]], text).replace(self._marker, "")

    def split(self, armed: str) -> list[str]:
        """Split a text before each of `opener_ids`. The parts have the same tokens apart as together."""
        first, *rest = self._opener.split(armed)
        return [first, *map(str.__add__, rest[::2], rest[1::2])]


def _marked(message: Message, in_texts: re.Pattern[str], in_others: re.Pattern[str], marker: str) -> Message:
    return {key: _broken(v, in_texts if isinstance(v, str) else in_others, marker) for key, v in message.items()}


def _broken(value: Any, opening: re.Pattern[str], marker: str) -> Any:
    if isinstance(value, str):
        return opening.sub(rf"\g<0>{marker}", value) if opening.search(value) else value
    if isinstance(value, Mapping):
        return {_broken(key, opening, marker): _broken(item, opening, marker) for key, item in value.items()}
    return [_broken(item, opening, marker) for item in value] if isinstance(value, list | tuple) else value


def _openings(spellings: Iterable[str], *otherwise: str) -> re.Pattern[str]:
    """Matches the first character of a spelling, so that overlapping ones are all found."""
    branches = [f"{re.escape(first)}(?={_any_of(rests, *otherwise)})" for first, rests in _by_first(spellings)]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(words: Iterable[str], *otherwise: str) -> str:
    """A pattern for the longest of `words`. It is a trie, since a model may have a thousand control tokens."""
    words = list(words)
    branches = [re.escape(first) + _any_of(rests, *otherwise) for first, rests in _by_first(words)]
    branches += [""] if "" in words else otherwise
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _by_first(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(filter(None, words)), key=lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]
