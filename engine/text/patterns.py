"""A schema's `pattern` that needs backtracking, as those of zod do. A grammar takes a wider one in its place."""

import re
import warnings

_PIECE = re.compile(r"\\k<\w+>|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?<|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\(?:[1-9]|k<\w+>)")
_IN_PYTHON = {"$": r"\Z", "(?<": "(?P<"}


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
