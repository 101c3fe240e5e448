"""Pieces of refusal messages, bounded so that neither a caller nor a large contract can bloat one."""

from collections.abc import Sequence

from kvgate.policies.contract.model import Terms

_MAX_QUOTED_CHARS = 80
_MAX_LISTED_NAMES = 10


def quoted(text: str) -> str:
    """A caller's string, escaped."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_LISTED_NAMES]) or "none"
    return shown if len(names) <= _MAX_LISTED_NAMES else f"{shown} and {len(names) - _MAX_LISTED_NAMES} more"


def rule_of(terms: Terms, key: str) -> str:
    """The contract path that set `key` of these terms: the tenant's own, or its plan's."""
    return terms.rules.get(key, key)
