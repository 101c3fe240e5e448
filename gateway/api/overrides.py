"""The headers by which a caller of any API steers admission. Each stands for a field of the body, and beats it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from kvgate.gateway.fields import Name, Schema, check_request_id, invalid, read
from kvgate.policies.contract.model import Priority

MAX_SALT_CHARS = 1024
MAX_DEADLINE_MS = 24 * 60 * 60 * 1000
_HEADER_OF_FIELD = {
    "task_type": "X-Traffic-Class",
    "priority": "X-Priority",
    "deadline_ms": "X-Deadline-Ms",
    "request_id": "X-Request-Id",
}
# The first that is sent stands for `prompt_cache_key`. Those that say "session" come before a hint for routing.
_SESSION_HEADERS = ("X-Session-Id", "Session-Id", "X-Claude-Code-Session-Id", "X-Session-Affinity")
_STEERING_HEADERS = frozenset(map(str.lower, (*_HEADER_OF_FIELD.values(), *_SESSION_HEADERS)))
_DECIMAL = re.compile(r"[0-9]{1,20}(\.[0-9]{1,20})?")
_PRIORITIES = [priority.name.lower() for priority in Priority]

PriorityName = Annotated[
    str, Meta(pattern=rf"(?ai)\A({'|'.join(_PRIORITIES)})\Z", description=f"one of {', '.join(_PRIORITIES)}")
]
Deadline = Annotated[float, Meta(ge=1, le=MAX_DEADLINE_MS)]
Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARS)]


class _HeaderFields(Schema, rename=_HEADER_OF_FIELD):
    task_type: Name = ""
    priority: PriorityName = ""
    deadline_ms: Deadline | None = None
    request_id: str = ""

    def __post_init__(self) -> None:
        if self.request_id:
            check_request_id(self.request_id)


def with_headers(values: dict[str, Any], headers: Mapping[str, str]) -> dict[str, Any]:
    """A body with its headers laid over it. A blank header is absent, as proxies send for an unset variable."""
    if _STEERING_HEADERS.isdisjoint(headers):
        return values
    if session := _session_name(headers):
        values = values | {"prompt_cache_key": session}
    stated: dict[str, Any] = {}
    for header in _HEADER_OF_FIELD.values():
        if text := headers.get(header.lower(), "").strip():
            stated[header] = float(text) if header == "X-Deadline-Ms" and _DECIMAL.fullmatch(text) else text
    if not stated:
        return values
    read(_HeaderFields, stated)
    return values | {name: stated[header] for name, header in _HEADER_OF_FIELD.items() if header in stated}


def _session_name(headers: Mapping[str, str]) -> str | None:
    for header in _SESSION_HEADERS:
        if name := headers.get(header.lower(), "").strip():
            if len(name) > MAX_SALT_CHARS:
                raise invalid(header, f"must be a string of at most {MAX_SALT_CHARS} characters")
            return name
    return None
