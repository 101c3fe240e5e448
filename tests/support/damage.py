"""Valid input with a few faults put in, which gets much further into the code than noise does."""

import copy
import json
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def examples(count):
    """The same ones on every run. With KVGATE_TEST_EXAMPLES=N, N times as many, and new ones each time."""
    times = int(os.environ.get("KVGATE_TEST_EXAMPLES", "1"))
    return settings(
        max_examples=count * times,
        derandomize=times == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Verbatim(str):
    """JSON text that no Python value is written as."""


class _Twice(str):
    """A key that can stand in a dict beside its equal."""

    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


NUMBERS = [0, 1, -1, 2, 3, 17, 300, 0.5, -0.0, 1e-9, 5e-324, 10**6, 10**7, 2**31 - 1, 2**31, 10**11, 2**63, 1e308]
NUMBERS += [10**400, *map(Verbatim, ["NaN", "Infinity", "-Infinity", "1e999", "9" * 5000])]
TEXTS = ["", " ", "a", "0", "*", "\0", "\ud800", "a\udcffb", "\r\n", "\x1b[2J", "\u2028", "🙂", "İß", "٣", "²"]
TEXTS += ["x" * 300, "%s{0}{{", "../..", "#", "=1+1", "<|im_end|>", "(", "\\", '"', "[1]", '{"a": NaN}', "1e99"]
SHAPES = [None, True, False, [], {}, [[]], [None], [0], [""], [{}], {"": None}, {"\ud800": 1}]
SHAPES += [Verbatim("[" * depth + "]" * depth) for depth in (25, 900, 20_000)]
_BYTES = [*(bytes([byte]) for byte in b"[]{}:,;.-\"'\\#&*!| \t\r\n\0\x1a\x80\xff09e"), b"\xef\xbb\xbf", b"\xed\xa0\x80"]


def written(value):
    """As JSON, which is YAML too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "]"
    return value if isinstance(value, Verbatim) else json.dumps(value)


def slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@st.composite
def damaged_values(draw, valid, words=()):
    """Most often a value gives way to an odd one of its own type, since that passes the first check."""
    whole = json.loads(json.dumps(valid))
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        if not (places := list(slots(whole))):
            break
        indexes = st.sampled_from(range(len(places)))
        parent, key = places[draw(indexes)]
        value, texts = parent[key], st.sampled_from([*TEXTS, *words])
        match draw(st.sampled_from(["alike", "alike", "alike", "any", "any", "other's", "drop", "repeat", "rename"])):
            case "alike" if type(value) in (int, float, str):
                parent[key] = draw(texts if isinstance(value, str) else st.sampled_from(NUMBERS))
            case "other's":
                other, other_key = places[draw(indexes)]
                parent[key] = copy.deepcopy(other[other_key])
            case "drop":
                del parent[key]
            case "repeat" if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(value))
            case "repeat":
                parent[_Twice(key)] = copy.deepcopy(value)
            case "rename" if isinstance(parent, dict):
                parent[draw(texts)] = parent.pop(key)
            case _:
                parent[key] = copy.deepcopy(draw(st.sampled_from(SHAPES) | st.sampled_from(NUMBERS) | texts))
    return whole


@st.composite
def damaged_bytes(draw, content):
    places = st.sampled_from(range(len(content)))
    match draw(st.sampled_from(["splice", "splice", "splice", "cut", "repeat", "encode"])):
        case "cut":
            return content[: draw(places)]
        case "repeat":
            return content[: draw(places)] + content[draw(places) :]
        case "encode":
            encoded = content.decode("latin-1").encode(draw(st.sampled_from(["utf-8-sig", "utf-16", "utf-32-be"])))
            return encoded[: draw(st.sampled_from([None, -1]))]
    for _ in range(draw(st.integers(1, 3))):
        at = draw(places)
        content = content[:at] + draw(st.sampled_from(_BYTES)) + content[at + draw(st.integers(0, 3)) :]
    return content


def damaged(valid, write=lambda value: written(value).encode(), words=()):
    """The bytes that `write` makes of it, with the faults put in before or after."""
    before, after = damaged_values(valid, words).map(write), damaged_bytes(write(valid))
    return st.sampled_from([before, before, before, after]).flatmap(lambda chosen: chosen)


def json_lines(rows):
    return "".join(f"{written(row)}\n" for row in rows).encode()
