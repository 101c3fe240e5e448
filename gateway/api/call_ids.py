"""The ids of tool calls, for the APIs whose clients send nothing else of an upstream's call back.

Such clients refuse an id like `functions.read:0`, drop a call whose id they have seen, as `call_0`, and keep no
`extra_content`, which Gemini must be sent again. So such a call gets a new id, which wraps the upstream's.
"""

import base64
import re
import secrets
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvgate.gateway.api.openai import ascii_json
from kvgate.gateway.bounded_json import load_object
from kvgate.gateway.generation import Chat, GenerateRequest
from kvgate.policies.decisions import RefusedError

MAX_CALL_ID_CHARS = 256 << 10  # it may carry an upstream's signature

CallId = Annotated[str, Meta(max_length=MAX_CALL_ID_CHARS)]

_USABLE = re.compile(r"[A-Za-z0-9_-]+")
_WRAPPED = re.compile(r"(?:toolu|call)_kvgate_[0-9a-f]{12}_([A-Za-z0-9_-]*)")


class CallIds:
    """The ids that the caller is given for the calls of one reply."""

    def __init__(self, request: GenerateRequest, prefix: Literal["toolu", "call"]) -> None:
        self._chat = request.prompts[0]
        self._prefix = prefix
        self._used: set[str] = set()

    def issue(self, upstream_id: str, extra_content: object) -> str:
        if not self._used:  # only now, since most replies make no call
            assert isinstance(self._chat, Chat)
            self._used = {past["id"] for message in self._chat.messages for past in message.get("tool_calls", ())}
        is_usable = _USABLE.fullmatch(upstream_id) and upstream_id not in self._used and not extra_content
        self._used.add(upstream_id)
        if is_usable:
            return upstream_id
        held = base64.urlsafe_b64encode(ascii_json({"id": upstream_id, "extra_content": extra_content}))
        return f"{self._prefix}_kvgate_{secrets.token_hex(6)}_{held.decode().rstrip('=')}"


def unwrapped(call_id: str) -> tuple[str, dict[str, Any] | None]:
    """The upstream's own id, and the call's `extra_content`."""
    if "_kvgate_" in call_id and (match := _WRAPPED.fullmatch(call_id)):
        with suppress(ValueError, RefusedError):
            held = load_object(base64.urlsafe_b64decode(match[1] + "=="))
            if isinstance(held.get("id"), str) and isinstance(held.get("extra_content"), dict | None):
                return held["id"], held.get("extra_content")
    return call_id, None
