"""A semantic diff of two contracts: with defaults filled in, plans folded in, and spelling ignored."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from kvgate.gateway.config.policy import needing_restart
from kvgate.policies.contract.model import OTHER_TENANTS, BackendSpec, Contract, KeySource, Mode, Terms

KeyPath = tuple[str, ...]
Kind = Literal["added", "removed", "changed", "reordered"]

# The fields whose names are not their keys.
_KEYS = {
    "min_output_tokens": ("reduce", "output", "min_tokens"),
    "prompt_strategy": ("reduce", "prompt"),
    "kv_tokens": ("kv_cache", "tokens"),
    "kv_dtype": ("kv_cache", "dtype"),
    "prefix_sharing": ("kv_cache", "prefix_sharing"),
    "host_tokens": ("kv_cache", "host_tokens"),
    "shared_url": ("kv_cache", "shared", "url"),
    "shared_lifetime_minutes": ("kv_cache", "shared", "lifetime_minutes"),
    "ngram_speculation": ("speculation", "ngram"),
    "draft_model": ("speculation", "draft_model"),
    "state_dir": ("state", "dir"),
    "redis_url": ("state", "redis", "url"),
    "on_outage": ("state", "on_outage"),
    "cors_origins": ("cors", "origins"),
    "terms": (),
}
_NOT_KEYS = ("name", "digest", "identity_is_stated")
_UNORDERED = ("api_keys", "model_names", "backends", "urls", "adapters", "allowed_hosts", "origins")
_ORDER_MATTERS = {
    "traffic_classes": "a request that names no class gets the first that fits",
    "backends": "a request that names no model goes to the first",
}
_DIGEST_CHARS = 8


@dataclass(frozen=True, slots=True)
class Change:
    """One contract key that was added, removed or changed."""

    kind: Kind
    path: str
    old: str | None  # None: not set, or not there
    new: str | None
    remarks: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()  # those that a plan's key applies to


def changes_between(old: Contract, new: Contract) -> list[Change]:
    """In the order of the keys."""
    restart = needing_restart(old, new)
    changes = list(_service_mode(old, new))
    is_mode_listed = bool(changes)
    for path, before, after in _differences((), old, new):
        values = shown(before, old, path), shown(after, new, path)
        if values[0] == values[1] or _is_inherited(path, old, new) or (is_mode_listed and path[2:] == ("mode",)):
            continue
        dotted, remarks = ".".join(path), [_direction(path, before, after)]
        if path[3:4] != ("adapters",) and any(f"{dotted}.".startswith(f"{key}.") for key in restart):
            remarks.append("needs a restart")
        is_entry = _parts(before) is not None or _parts(after) is not None
        is_entry = is_entry or (path[2:4] == ("engine", "adapters") and None in (before, after))
        kind: Kind = "changed" if not is_entry else "added" if before is None else "removed"
        changes.append(Change(kind, dotted, values[0], values[1], tuple(filter(None, remarks)), _followers(path, new)))
    if bool(old.tenants) != bool(new.tenants) and OTHER_TENANTS not in {**old.tenants, **new.tenants}:
        remark = "only these tenants are served" if new.tenants else "any tenant is served, without quotas"
        changes.append(Change("changed", "tenants", listed(old.tenants), listed(new.tenants), (remark,)))
    return [*changes, *_reorderings(old, new)]


def _service_mode(old: Contract, new: Contract) -> Iterator[Change]:
    """One change in place of one for each class, if they all go from one mode to the other."""
    before, after = ({each.mode for each in contract.traffic_classes.values()} for contract in (old, new))
    if len(before) == len(after) == 1 and before != after:
        was, now = before.pop(), after.pop()
        yield Change("changed", "mode", was.value, now.value, (_direction(("mode",), was, now),))


def _differences(path: KeyPath, old: Any, new: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    before, after = _parts(old), _parts(new)
    if before is None or after is None:
        yield path, old, new
    else:
        for key in {**before, **after}:
            yield from _differences((*path, *key), before.get(key), after.get(key))


def _parts(value: Any) -> dict[KeyPath, Any] | None:
    if isinstance(value, Mapping):
        return {(str(name),): part for name, part in value.items()}
    if not is_dataclass(value) or isinstance(value, KeySource):
        return None
    names = [field.name for field in fields(value) if field.compare and field.name not in _NOT_KEYS]
    parts = {_KEYS.get(name, (name,)): getattr(value, name) for name in names}
    if isinstance(value, BackendSpec):
        del parts["engine" if value.upstream else "upstream",], parts["adapters",]
        if not value.upstream:
            parts |= {("engine", "adapters", name): folder for name, folder in value.adapters.items()}
        elif value.adapters:
            parts["upstream", "adapters"] = tuple(value.adapters)
    return parts


def shown(value: Any, contract: Contract, path: KeyPath = ()) -> str | None:
    if isinstance(value, KeySource):
        where = f"{value.value[:_DIGEST_CHARS]}..." if value.kind == "sha256" else shown(value.value, contract, path)
        name = f", name: {value.name}" if value.name else ""
        expiry = f", expires: {_expiry(value.expires.astimezone(UTC))}" if value.expires else ""
        return f"{{{value.kind}: {where}{name}{expiry}}}"
    if _parts(value) is not None:
        return f"{{{', '.join(_settings(value, contract, ()))}}}"
    if isinstance(value, tuple):
        items = [str(shown(item, contract, path)) for item in value]
        return f"[{', '.join(sorted(items) if path[-1] in _UNORDERED else items)}]"
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | Path) and contract.path and Path(value).is_relative_to(contract.path.parent):
        # As written, so that the old file may be checked out anywhere.
        return f"./{Path(value).relative_to(contract.path.parent).as_posix()}"
    return None if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def _expiry(stops_at: datetime) -> str:
    """A date is the last day on which a key works."""
    return f"{stops_at - timedelta(days=1):%Y-%m-%d}" if stops_at.time() == time() else f"{stops_at:%Y-%m-%dT%H:%M:%SZ}"


def _settings(entry: Any, contract: Contract, under: KeyPath) -> Iterator[str]:
    """The settings of a whole entry that are not defaults."""
    defaults = {_KEYS.get(f.name, (f.name,)): f.default for f in fields(entry)} if is_dataclass(entry) else {}
    for key, value in (_parts(entry) or {}).items():
        if key in defaults and value == defaults[key]:
            continue
        if _parts(value) is None:
            yield f"{'.'.join((*under, *key))}: {shown(value, contract, key)}"
        else:
            yield from _settings(value, contract, (*under, *key))


def _origin(terms: Terms, path: KeyPath) -> str | None:
    return terms.rules.get(".".join(path[2:]))


def _is_inherited(path: KeyPath, old: Contract, new: Contract) -> bool:
    """Whether it only follows from a change to the tenant's plan, which is listed."""
    if path[0] != "tenants" or len(path) < 3:
        return False
    origins = {_origin(contract.tenants[path[1]].terms, path) for contract in (old, new)}
    return len(origins) == 1 and str(origins.pop()).startswith("plans.")


def _followers(path: KeyPath, contract: Contract) -> tuple[str, ...]:
    tenants = contract.tenants if path[0] == "plans" else {}
    return tuple(name for name, tenant in tenants.items() if _origin(tenant.terms, path) == ".".join(path))


def _direction(path: KeyPath, old: Any, new: Any) -> str:
    if isinstance(new, Mode):
        return "tighter" if new is Mode.ENFORCE else "looser"
    key = "" if "expected" in path else path[-1]
    is_limit = key.startswith(("max_", "p95_")) or key.endswith(("_per_minute", "_per_day", "_per_month", "_percent"))
    if not is_limit or not isinstance(new if old is None else old, int | float | Decimal):
        return ""
    return "tighter" if old is None or (new is not None and new < old) else "looser"


def _reorderings(old: Contract, new: Contract) -> Iterator[Change]:
    for key, remark in _ORDER_MATTERS.items():
        before, after = getattr(old, key), getattr(new, key)
        moved = [name for name in before if name in after] != [name for name in after if name in before]
        if moved or (next(iter(before)) in after and next(iter(before)) != next(iter(after))):
            yield Change("reordered", key, ", ".join(before), ", ".join(after), (remark,))


def listed(names: Collection[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more if names else "none"
