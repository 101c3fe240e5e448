"""The JSON file of a profile: writing it, and reading it back with the line of any fault."""

import json
import os
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NoReturn

from kvgate.costs.profile import MAX_TOKENS, Origin, Profile, ProfileCapacity, ProfileError
from kvgate.costs.step import Bend, StepCosts
from kvgate.policies.text import decode_text

VERSION = 3
MAX_FILE_BYTES = 1 << 16

_COSTS = ("step_s", "prefill_token_s", "prefill_pair_s", "decode_s", "decode_context_s")
_LATER_COSTS = {"chunk_context_s": 2, "prefill_floor_s": 2, "guess_pair_s": 3}  # by the version that brought each
_MOST_BENDS = 32
_ROUNDING = 1.01  # a bend at its limit must still be read once it has been written in four digits
_LEAST_COST_S, _MOST_COST_S = 1e-18, 1e3  # nothing is free, since forecasts divide by costs
_LEAST_SIZES = {"kv_tokens": 16, "kv_bytes_per_token": 0}  # one block; and an upstream does not tell
_MOST_TEXT_CHARS = 500


def profile_json(profile: Profile) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": profile.model,
        "device": profile.device,
        "origin": profile.origin.value,
        "server": profile.server,
        "costs": {
            **{key: _rounded(getattr(profile.costs, key)) for key in (*_COSTS, *_LATER_COSTS, "error")},
            "bends": [[rows, _rounded(seconds)] for rows, seconds in profile.costs.bends],
        },
        "capacity": asdict(profile.capacity),
    }


def write_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Raises ProfileError. Never writes what could not be read back."""
    text = json.dumps(profile_json(profile), indent=2) + "\n"
    try:
        _ProfileParser(text, "").profile()
        Path(path).write_text(text, encoding="utf-8")
    except ProfileError as error:  # less its line, which is in no file
        raise ProfileError(f"{path} was not written: a profile's {str(error).partition(' ')[2]}") from None
    except OSError as error:
        raise ProfileError(f"cannot write {path}: {error.strerror}") from None


def read_profile(path: str | os.PathLike[str]) -> Profile:
    """Raises ProfileError."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ProfileError(f"{path}:1: the file is larger than {MAX_FILE_BYTES} bytes, so it is not a profile")
    try:
        text = re.sub(r"\r\n?", "\n", decode_text(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ProfileError(f"{path}:{line}: this is not Unicode text; save the file as UTF-8") from None
    return _ProfileParser(text, os.fspath(path)).profile()


class _ProfileParser:
    """No key's name occurs twice in the format, so a search for the name finds its line."""

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name

    def profile(self) -> Profile:
        whole = self._parse()
        if isinstance(whole, dict) and (version := whole.get("version", VERSION)) not in range(1, VERSION + 1):
            self._fail("version", f"this release reads profiles up to version {VERSION}, not {_shown(version)}")
        later = ["server"] if isinstance(whole, dict) and whole.get("version", 0) >= 3 else []
        self._check_keys(whole, "", ("version", "model", "device", "origin", *later, "costs", "capacity"))
        if whole["origin"] not in list(Origin):
            self._fail("origin", f"origin must be one of {', '.join(Origin)}, not {_shown(whole['origin'])}")
        model, device = (self._line_of_text(key, whole[key]) for key in ("model", "device"))
        server = None if whole.get("server") is None else self._line_of_text("server", whole["server"])
        return Profile(model, device, Origin(whole["origin"]), self._costs(whole), self._sizes(whole), server)

    def _costs(self, whole: dict[str, Any]) -> StepCosts:
        costs, bounds = whole["costs"], [key for key, since in _LATER_COSTS.items() if since <= whole["version"]]
        self._check_keys(costs, "costs", (*_COSTS, "error", *bounds, *(["bends"] if bounds else [])))
        values: dict[str, Any] = {key: self._number(key, costs[key], _LEAST_COST_S, _MOST_COST_S) for key in _COSTS}
        values["error"] = self._number("error", costs["error"], 0, 1)
        values |= {key: self._number(key, costs[key], 0, _MOST_COST_S) for key in bounds}
        return StepCosts(**values, bends=self._bends(costs.get("bends", []), StepCosts(**values)))

    def _bends(self, pairs: Any, costs: StepCosts) -> tuple[Bend, ...]:
        if not (isinstance(pairs, list) and len(pairs) <= _MOST_BENDS):
            self._fail("bends", f"bends must be a list of at most {_MOST_BENDS} pairs of rows and seconds")
        bends: list[Bend] = []
        for pair in pairs:
            if not (isinstance(pair, list) and len(pair) == 2):
                self._fail("bends", f"each of bends must be a pair of rows and seconds, not {_shown(pair)}")
            rows = self._number("bends", pair[0], bends[-1][0] + 1 if bends else 2, MAX_TOKENS)
            bends.append((rows, self._number("bends", pair[1], costs.least_bend_s(rows) * _ROUNDING, _MOST_COST_S)))
        return tuple(bends)

    def _sizes(self, whole: dict[str, Any]) -> ProfileCapacity:
        self._check_keys(sizes := whole["capacity"], "capacity", tuple(field.name for field in fields(ProfileCapacity)))
        for key in sizes:
            if self._number(key, sizes[key], _LEAST_SIZES.get(key, 1), MAX_TOKENS) % 1:
                self._fail(key, f"{key} must be a whole number, not {sizes[key]}")
        return ProfileCapacity(**{key: int(value) for key, value in sizes.items()})

    def _parse(self) -> Any:
        if not self._text.strip():
            self._fail("", "the file is empty; `kvgate profile` writes a profile")
        try:
            return json.loads(self._text, object_pairs_hook=self._unique, parse_int=_int)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise ProfileError(f"{self._name}:{error.lineno}: not valid JSON: {cause}") from None
        except RecursionError:
            self._fail("", "the file is nested too deeply to be a profile")

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                self._fail(key, f"{_shown(key)} is set twice")
            values[key] = value
        return values

    def _check_keys(self, values: Any, under: str, keys: tuple[str, ...]) -> None:
        name = under or "a profile"
        if not isinstance(values, dict):
            self._fail(under, f"{name} must be an object with the keys {', '.join(keys)}")
        for key in values:
            if key not in keys:
                self._fail(key, f"unknown key {_shown(key)}; {name} has the keys {', '.join(keys)}")
        if missing := [key for key in keys if key not in values]:
            self._fail(under, f"{name} needs {', '.join(missing)}")

    def _line_of_text(self, key: str, text: Any) -> str:
        if not (isinstance(text, str) and text.isprintable() and 0 < len(text) <= _MOST_TEXT_CHARS):
            self._fail(key, f"{key} must be one line of text, of at most {_MOST_TEXT_CHARS} characters")
        return text

    def _number(self, key: str, value: Any, least: float, most: float) -> float:
        if type(value) not in (int, float) or not least <= value <= most:
            self._fail(key, f"{key} must be a number from {least:g} to {most:g}, not {_shown(value)}")
        return float(value)

    def _fail(self, key: str, cause: str) -> NoReturn:
        starts = [found.start() for found in re.finditer(rf'"{re.escape(key)}"\s*:', self._text)]
        line = self._text.count("\n", 0, starts[-1] if starts else 0) + 1
        raise ProfileError(f"{self._name}:{line}: {cause}")


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _int(digits: str) -> float:
    """Python refuses to read an integer of thousands of digits."""
    return int(digits) if len(digits) < 20 else float(digits)


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
