"""Seeded texts of every density: prose, code, other scripts, digits, base64 and odd whitespace."""

import base64
import inspect
import json.decoder
from pathlib import Path

PROSE = (Path(__file__).parents[2] / "benchmarks/english.txt").read_text(encoding="utf-8")
CODE = inspect.getsource(json.decoder)
_ODD = [
    " ",
    "  ",
    "\n",
    "\n ",
    "\t ",
    "\r\n",
    "\xa0",
    "\u3000 ",
    "▁",
    "\x1c ",
    "the",
    "a",
    "'s",
    "é",
    "e\u0301",
    "\u0958",
]
_ODD += ["🙂", "<|im_start|>", "<|im_end|>", "<", "[", ".", "12", "hello", "\0"]


def _stretch(text):
    return lambda rng, size: (text * (2 + size // len(text)))[(start := rng.randrange(len(text))) : start + size]


def _drawn(pieces, between=""):
    return lambda rng, size: between.join(rng.choices(pieces, k=size))[:size]


KINDS = {
    "prose": _stretch(PROSE),
    "code": _stretch(CODE),
    "chinese": _drawn([chr(code) for code in range(0x4E00, 0x5000)] + ["。"] * 30),
    "russian": _drawn(["привет", "мир", "это", "просто", "текст,", "который", "здесь", "нет."], " "),
    "digits": _drawn([*"0123456789", ", "]),
    "base64": lambda rng, size: base64.b64encode(rng.randbytes(size)).decode()[:size],
    "spaces": _drawn([" " * 40, "\n" * 9, "x"]),
    "odd": _drawn(_ODD),
}


def mixed_text(rng, size):
    """About this many characters, of one to three kinds."""
    kinds = rng.sample(sorted(KINDS), rng.randint(1, 3))
    return "".join(KINDS[kind](rng, max(1, size // len(kinds))) for kind in kinds)
