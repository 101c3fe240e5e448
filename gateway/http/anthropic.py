"""What Anthropic's clients expect outside their routes' own format: the shape of any error, and a header."""

from collections.abc import Awaitable

from starlette.types import Message, Scope, Send

from kvgate.gateway.api.messages import MessagesFormat
from kvgate.gateway.api.openai import OpenAiFormat
from kvgate.gateway.http.headers import peek_header


def speaks_anthropic(scope: Scope) -> bool:
    """Anthropic's clients are known by their header too, since they share /v1/models and may have a wrong base URL."""
    return "/v1/messages" in scope["path"] or bool(peek_header(scope, b"anthropic-version"))


def errors_for(scope: Scope) -> MessagesFormat | OpenAiFormat:
    return MessagesFormat() if speaks_anthropic(scope) else OpenAiFormat()


def with_request_id(send: Send) -> Send:
    """Repeats `X-Request-Id` under the name that Anthropic's clients show in their errors."""

    def labelled(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            labels = [(b"request-id", value) for name, value in message["headers"] if name == b"x-request-id"]
            message = {**message, "headers": [*message["headers"], *labels]}
        return send(message)

    return labelled
