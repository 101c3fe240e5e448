"""A schema's `pattern` as JavaScript writes it. Where one needs backtracking, a grammar takes a wider one."""

import re
import warnings

_ESCAPE = r"\\k<\w+>|\\[pPux]\{[^}]*\}|\\0\d|\\."
_PIECE = re.compile(rf"{_ESCAPE}|\{{[\d, ]+\}}|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?<|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\(?:[1-9]|k<\w+>)")
_IN_PYTHON = {"$": r"\Z", "(?<": "(?P<"}
# JavaScript takes these as plain characters. In llguidance's dialect they are errors, or mean something else.
_ESCAPES = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELT = {**_ESCAPES, "{": r"\{", "[^]": r"[\s\S]"}
_RESPELT_IN_CLASS = {**_ESCAPES, r"\b": r"\x08", "[": r"\["}
_NESTED_CLASS = re.compile(r"\[:\^?[a-z]+:\]|(&&|--)\[")  # pydantic has llguidance's dialect, and these mean it


def respelt(pattern: str) -> str:
    """The same pattern, in words that llguidance and Python read as JavaScript does."""
    return "".join(map(_respelt_piece, _PIECE.findall(pattern)))


def _respelt_piece(piece: str) -> str:
    if piece in _RESPELT or not piece.startswith("[") or _NESTED_CLASS.search(piece):
        return _RESPELT.get(piece, piece)
    return "[" + re.sub(rf"{_ESCAPE}|\[", lambda match: _RESPELT_IN_CLASS.get(match[0], match[0]), piece[1:])


def without_assertions(pattern: str) -> str:
    """It matches all that `pattern` does, with no look-around, word boundary or back-reference."""
    kept, depth = [], 0  # within a look-around
    for piece in _PIECE.findall(pattern):
        if depth or piece in _LOOK_AROUND:
            depth += piece.startswith("(") - (piece == ")")
        elif _BACK_REFERENCE.fullmatch(piece):
            kept.append("(?s:.*)")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return pattern if depth else "".join(kept)


def backtracking_pattern(pattern: str) -> re.Pattern[str] | None:
    """None if Python cannot read it. Nothing bounds the time of a search, so it belongs in a `Sandbox`."""
    source = "".join(_IN_PYTHON.get(piece, piece) for piece in _PIECE.findall(pattern))
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(source, re.ASCII)
    except (re.error, OverflowError):
        return None
