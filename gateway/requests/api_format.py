"""The seam for an API: how its requests are read, and how its replies and refusals are written.

To add an API, implement `ApiFormat` in a file of `gateway/api/`, and give it a route in `gateway/http/routes.py`.
Classes, quotas, admission, backends and telemetry then apply to it as they are.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from starlette.responses import Response

from kvgate.gateway.generation import ChoiceDelta, EncodedLogprob, GenerateRequest, LogprobEntry, Usage
from kvgate.gateway.histories import UNCACHED, HistoryReader
from kvgate.gateway.requests.body import RequestBody
from kvgate.policies.decisions import Ruling

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"


class PendingRequest(NamedTuple):
    """A parsed body that depends on what its tenant has stored. The tenant may be known only after parsing."""

    tenant_id: str | None  # the body's
    complete: Callable[[str, RequestBody], Awaitable[GenerateRequest]]  # given the tenant; raises RefusedError


class ReplyEncoder(Protocol):
    """The writer of one reply's bytes.

    After `start` comes either `whole`, or a `delta` for each piece of each choice and then `end`. A stream may be ended
    by `error` at any point, even before `start`.
    """

    def start(self, model: str, usage: Usage) -> bytes:
        """Called at the first token, when the backend is certain. What it returns is sent only to open a stream."""

    def delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes:
        """`usage` is the count so far, if the request asks for it on every chunk."""

    def end(self, usage: Usage) -> bytes: ...

    def whole(self, choices: Sequence[ChoiceDelta], usage: Usage) -> bytes | list[bytes]:
        """A reply that may run to many megabytes comes in pieces."""

    def error(self, refusal: Ruling) -> bytes:
        """Ends a stream whose status line has gone out already."""

    def abandon(self) -> None:
        """Called in place of `end` if the caller leaves a stream that has begun."""

    def keep_alive(self) -> bytes:
        """Breaks a stream's silence, even before `start`, since load balancers and some clients would close it."""

    def logprobs(self, entries: Iterable[LogprobEntry]) -> list[EncodedLogprob]:
        """What it returns comes back in a `ChoiceDelta`."""


class ApiFormat(Protocol):
    """One generating API, such as OpenAI's chat completions."""

    operation: str  # its `gen_ai.operation.name` in telemetry
    id_prefix: str  # of its replies' ids

    def parse(
        self, body: bytes, headers: Mapping[str, str], histories: HistoryReader = UNCACHED
    ) -> GenerateRequest | PendingRequest:
        """It may run in a thread. Header names are in lower case. Raises RefusedError."""

    def encoder(self, request: GenerateRequest, reply_id: str) -> ReplyEncoder: ...

    def refusal(self, ruling: Ruling) -> Response:
        """The refusal in the form that makes this API's clients retry, shorten the prompt or give up."""

    def error(self, status: int, message: str) -> Response:
        """An error that is no decision of the policy, such as a fault of our own."""
