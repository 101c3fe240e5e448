"""The choice of the API in whose shape a request is refused, where no route's own format has a say."""

from starlette.types import Scope

from kvgate.gateway.api.messages import MessagesFormat
from kvgate.gateway.api.openai import OpenAiFormat
from kvgate.gateway.http.headers import peek_header


def speaks_anthropic(scope: Scope) -> bool:
    """Anthropic's clients are known by their header too, since they share /v1/models and may have a wrong base URL."""
    return "/v1/messages" in scope["path"] or bool(peek_header(scope, b"anthropic-version"))


def errors_for(scope: Scope) -> MessagesFormat | OpenAiFormat:
    return MessagesFormat() if speaks_anthropic(scope) else OpenAiFormat()
