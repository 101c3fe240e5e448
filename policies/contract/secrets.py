"""Keeps a key that was pasted into a contract out of reports, which end up in CI logs.

This works on text, because the file may not parse and the key may be in any place.
"""

import re
from collections.abc import Sequence

_SECRET_NAME = r"(?:keys?|secrets?|password|token|authorization)"
_OPENS_SECRETS = re.compile(rf"{_SECRET_NAME}[\"']? {{0,8}}[:=]|api.?key", re.IGNORECASE)
_HOLDS_SECRET = re.compile(r"\bsk-|\bhf_|\bBearer |://[^\s/@]{0,256}@")
_STARTS_ENTRY = re.compile(r"[\"']?[\w.*-]+[\"']?:( |$)")
_WORD = re.compile(r"[^\s,:\[\]{}\"']+")
_SETTING = re.compile(r"[a-z_]{1,40}: +[^\s#]")
_HARMLESS = re.compile(rf"-|env|file|sha256|(?:api.?)?{_SECRET_NAME}", re.IGNORECASE)


def lines_near_secrets(lines: Sequence[str]) -> set[int]:
    """The numbers of the lines that name or look like a secret, and of those nested under such a name."""
    found = set()
    opened_at: int | None = None  # the indent of the name whose value is being read
    for number, line in enumerate(lines, 1):
        content = line.lstrip()
        if not content:
            continue
        indent = len(line) - len(content)
        if opened_at is not None and indent <= opened_at and _STARTS_ENTRY.match(content):
            opened_at = None
        if opened_at is None and not content.startswith("#") and _OPENS_SECRETS.search(content.partition(" #")[0]):
            opened_at = indent
        if opened_at is not None or _HOLDS_SECRET.search(line) or _OPENS_SECRETS.search(line):
            found.add(number)
    return found


def mask(line: str) -> str:
    """Stars in place of everything but punctuation and the names of settings."""

    def cover(word: re.Match[str]) -> str:
        is_shown = _HARMLESS.fullmatch(word[0]) or _SETTING.match(line, word.start())
        return word[0] if is_shown else "*" * len(word[0])

    return _WORD.sub(cover, line)
