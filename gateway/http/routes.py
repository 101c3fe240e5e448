"""Every route, and the checks that come before any of them."""

import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property, partial

from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from kvgate.gateway.api.chat import ChatFormat
from kvgate.gateway.api.completions import CompletionFormat
from kvgate.gateway.api.messages import MessagesFormat, model_info
from kvgate.gateway.api.openai import json_response
from kvgate.gateway.api.pooling import EmbeddingsFormat, RerankFormat
from kvgate.gateway.api.response_store import ResponseStore
from kvgate.gateway.api.responses import ResponsesFormat
from kvgate.gateway.batches.runner import BatchRunner
from kvgate.gateway.fields import invalid
from kvgate.gateway.http.access import ADMIN_KEY, METRICS_KEY, CrossOrigin, OperatorKeys, foreign_host
from kvgate.gateway.http.anthropic import errors_for, speaks_anthropic, with_request_id
from kvgate.gateway.http.batches import BatchRoutes, Handler
from kvgate.gateway.http.generate import GenerateHandler
from kvgate.gateway.http.headers import peek_header, read_headers, request_label
from kvgate.gateway.http.queries import count_tokens, decide, own_usage, tokenize
from kvgate.gateway.http.unknown_routes import route_label
from kvgate.gateway.page import live_page
from kvgate.gateway.requests.api_format import ApiFormat
from kvgate.gateway.requests.body import GZIP_NAMES, BodyReader
from kvgate.gateway.requests.lifecycle import log_fault, new_request_id
from kvgate.gateway.requests.preprocess import identify
from kvgate.gateway.service import Gateway
from kvgate.gateway.status import status_of
from kvgate.policies.decisions import Reason, RefusedError, quoted

# The model APIs that keep no state. A batch job may use any of them too.
APIS: Mapping[str, ApiFormat] = {
    "/v1/chat/completions": ChatFormat(),
    "/v1/completions": CompletionFormat(),
    "/v1/messages": MessagesFormat(),
    "/v1/embeddings": EmbeddingsFormat(),
    "/v1/rerank": RerankFormat(),
    "/v2/rerank": RerankFormat(),  # where Cohere's present clients post
}


def build_router(gateway: Gateway) -> Router:
    """Raises StartError for an operator key that cannot be used."""
    admins = OperatorKeys(ADMIN_KEY, public_bind=gateway.options.public_bind)
    scrapers = OperatorKeys(METRICS_KEY, ADMIN_KEY, public_bind=gateway.options.public_bind)
    bodies = BodyReader(gateway.limits)
    store = ResponseStore(gateway.limits.stored_response_bytes, gateway.limits.stored_response_s, gateway.clock)
    responses = ResponsesFormat(store)
    apis = {**APIS, "/v1/responses": responses}
    batches = BatchRunner(gateway, apis)
    gateway.background += (batches.run, store.sweep)
    started = int(time.time())

    def generating(path: str, api: ApiFormat) -> Route:
        def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            return GenerateHandler(gateway, bodies, api, scope, receive, send).run()

        return _CheckedRoute(gateway, path, {"POST": app})

    def route(path: str, *, checks_host: bool | None = None, **handlers: Handler) -> Route:
        apps: dict[str, ASGIApp] = {method: partial(_respond, handler) for method, handler in handlers.items()}
        return _CheckedRoute(gateway, path, apps | ({"HEAD": apps["GET"]} if "GET" in apps else {}), checks_host)

    async def model_cards(http: Request) -> dict[str, object]:
        caller = await identify(gateway, read_headers(http.scope))
        names = gateway.policy.rules.catalog.models(caller)
        if speaks_anthropic(http.scope):
            return {name: model_info(name, started) for name in names}
        return {name: {"id": name, "object": "model", "created": started, "owned_by": "kvgate"} for name in names}

    async def models(http: Request) -> Response:
        page = {"has_more": False} if speaks_anthropic(http.scope) else {"object": "list"}
        return json_response({**page, "data": list((await model_cards(http)).values())})

    async def model(http: Request) -> Response:
        if (card := (await model_cards(http)).get(name := http.path_params["id"])) is None:
            message = f"The model {quoted(name)} does not exist, or is not for this tenant. /v1/models lists them."
            raise RefusedError(Reason.UNKNOWN_MODEL, message, rule="backends", param="model")
        return json_response(card)

    async def stored_response(http: Request) -> Response:
        tenant = (await identify(gateway, read_headers(http.scope))).tenant
        if http.query_params.get("stream", "false").lower() != "false":
            raise invalid("stream", "is not supported for a stored response. Remove it")
        return (responses.delete if http.method == "DELETE" else responses.retrieve)(tenant, http.path_params["id"])

    async def health(http: Request) -> Response:
        return json_response(gateway.health(), 503 if gateway.state == "failed" else 200)

    async def ready(http: Request) -> Response:
        return json_response(gateway.health(), 200 if gateway.state == "ready" else 503)

    async def metrics(http: Request) -> Response:
        scrapers.check(http.scope)
        text, content_type = await gateway.telemetry.scrape()
        return Response(text, media_type=content_type)

    async def status(http: Request) -> Response:
        admins.check(http.scope)
        return json_response(await status_of(gateway, batches))

    async def page(http: Request) -> Response:
        html, headers = live_page()
        try:
            admins.check(http.scope)
        except RefusedError:
            if "text/html" not in http.headers.get("accept", ""):
                raise
            # A browser cannot send a key when it navigates. The page holds no data, and asks for the key itself.
            return HTMLResponse(html, 401, headers | {"www-authenticate": "Bearer"})
        return HTMLResponse(html, 200, headers)

    async def to_page(http: Request) -> Response:
        return RedirectResponse("kvgate/")  # relative, so it holds under a mount and behind a proxy that adds a prefix

    batch_routes = BatchRoutes(gateway, bodies, batches).by_path()
    routes = [
        *(generating(path, api) for path, api in apis.items()),
        route("/v1/messages/count_tokens", POST=partial(count_tokens, gateway, bodies)),
        route("/v1/responses/{id}", GET=stored_response, DELETE=stored_response),
        route("/v1/models", GET=models),
        route("/v1/models/{id:path}", GET=model),
        *(route(path, checks_host=None, **handlers) for path, handlers in batch_routes.items()),
        route("/kvgate/decide", POST=partial(decide, gateway, bodies)),
        route("/kvgate/usage", GET=partial(own_usage, gateway)),
        route("/tokenize", POST=partial(tokenize, gateway, bodies)),
        route("/health", GET=health, checks_host=False),
        route("/ready", GET=ready, checks_host=False),
        route("/metrics", GET=metrics, checks_host=scrapers.need_no_key),
        route("/kvgate/status", GET=status, checks_host=admins.need_no_key),
        route("/kvgate/", GET=page, checks_host=admins.need_no_key),
        route("/kvgate", GET=to_page, checks_host=admins.need_no_key),
    ]

    async def unknown(scope: Scope, receive: Receive, send: Send) -> None:
        if gateway.started:
            gateway.telemetry.metrics.add("kvgate.unknown_routes", 1, route_label(scope["path"]))
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        paths = ", ".join(each.path_format for each in routes)
        message = (
            f"There is no such route. A base URL ends in /v1, but not for Anthropic's SDK. The routes are {paths}."
        )
        response = errors_for(scope).error(404, message, "unknown_url", {"x-request-id": new_request_id()})
        await response(scope, receive, send)

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        async with gateway.running():
            yield

    middleware = [Middleware(CrossOrigin, gateway)]
    return _Router(routes, redirect_slashes=False, default=unknown, lifespan=lifespan, middleware=middleware)


class _Router(Router):
    """A router that looks a plain path up, where Starlette's tries each route's pattern in turn."""

    @cached_property
    def _by_path(self) -> dict[str, Route]:
        return {each.path: each for each in self.routes if isinstance(each, Route) and not each.param_convertors}

    def app(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:  # type: ignore[override]
        if scope["type"] == "http" and not scope.get("root_path") and (route := self._by_path.get(scope["path"])):
            scope["route"] = route
            return route.handle(scope, receive, send)
        return super().app(scope, receive, send)


class _CheckedRoute(Route):
    """A route that checks the host, the method and the encoding first, and words each refusal as an API error."""

    def __init__(self, gateway: Gateway, path: str, apps: Mapping[str, ASGIApp], checks_host: bool | None = None):
        """`checks_host` of None checks it whenever tenants have no keys or tokens."""
        super().__init__(path, self.handle, methods=list(apps))
        self._gateway = gateway
        self._apps = apps
        self._checks_host = checks_host

    def handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:  # type: ignore[override]
        if not self._gateway.started:
            raise RuntimeError("kvgate's ASGI lifespan has not run. Turn lifespan on; a mounted app does not get one.")
        if refusal := self._refusal(scope):
            refusal.headers["x-request-id"] = new_request_id()
        if speaks_anthropic(scope):
            send = with_request_id(send)
        return (refusal or self._apps[scope["method"]])(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        contract = self._gateway.policy.contract
        checks_host = contract.identity == "header" if self._checks_host is None else self._checks_host
        if checks_host and (ruling := foreign_host(contract, scope)):
            return errors_for(scope).refusal(ruling)
        if scope["method"] not in self._apps:
            message = f"This route takes {' or '.join(method for method in self._apps if method != 'HEAD')}."
            return errors_for(scope).error(405, message, "method_not_allowed", {"allow": ", ".join(self._apps)})
        encoding = peek_header(scope, b"content-encoding") if scope["method"] == "POST" else ""
        if encoding not in ("", "identity", *GZIP_NAMES):
            message = f"`Content-Encoding` is {quoted(encoding)}. Send the body as it is, or as `gzip`."
            return errors_for(scope).error(415, message, "unsupported_encoding", {"accept-encoding": "gzip"})
        return None


async def _respond(handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
    label = None
    try:
        label = request_label(read_headers(scope))
        response = await handler(Request(scope, receive))
    except RefusedError as error:
        response = errors_for(scope).refusal(error.ruling)
    except ClientDisconnect:
        return
    except Exception:
        response = errors_for(scope).error(500, log_fault(new_request_id()))
    response.headers.setdefault("x-request-id", label or new_request_id())
    await response(scope, receive, send)
