"""The routes of the Files and Batch APIs."""

import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from kvgate.gateway.api.openai import error_response, json_response
from kvgate.gateway.batches.objects import KEEP_S, BatchError, BatchJob, StoredFile, new_id, not_found
from kvgate.gateway.batches.runner import BatchRunner
from kvgate.gateway.batches.storage import files, jobs
from kvgate.gateway.batches.worker import owner_of
from kvgate.gateway.bounded_json import load_object
from kvgate.gateway.fields import Schema, invalid, read
from kvgate.gateway.http.headers import read_headers
from kvgate.gateway.http.transfer import Download, Expiry, UploadReceiver
from kvgate.gateway.requests.body import BodyReader
from kvgate.gateway.requests.preprocess import identify
from kvgate.gateway.service import Gateway
from kvgate.policies.decisions import Reason, RefusedError, quoted
from kvgate.policies.request import Caller

Handler = Callable[[Request], Awaitable[Response]]
_Action = Callable[[Caller, Request], Awaitable[Response]]

_MAX_FILES_LISTED = 10_000
_MAX_BATCHES_LISTED, _USUAL_BATCHES_LISTED = 100, 20
MAX_METADATA_PAIRS = 16
MAX_METADATA_KEY_CHARS = 64
MAX_METADATA_VALUE_CHARS = 512
_MAX_ID_CHARS = 128
_COMPLETION_WINDOW_S = 24 * 3600
_MAX_LIMIT_DIGITS = 9
_METADATA = f"an object with at most {MAX_METADATA_PAIRS} keys, of at most {MAX_METADATA_KEY_CHARS} characters"

_MetadataKey = Annotated[str, Meta(max_length=MAX_METADATA_KEY_CHARS)]
_Metadata = Annotated[dict[_MetadataKey, Any], Meta(max_length=MAX_METADATA_PAIRS, description=_METADATA)]


class _FileQuery(Schema):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=_MAX_FILES_LISTED)] = _MAX_FILES_LISTED
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class _BatchQuery(Schema):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=_MAX_BATCHES_LISTED)] = _USUAL_BATCHES_LISTED


class _NewBatch(Schema):
    endpoint: str
    completion_window: Literal["24h"]
    input_file_id: Annotated[str, Meta(max_length=_MAX_ID_CHARS)]
    metadata: _Metadata | None = None
    output_expires_after: Expiry | None = None

    def __post_init__(self) -> None:
        for name, value in (self.metadata or {}).items():
            if not isinstance(value, str) or len(value) > MAX_METADATA_VALUE_CHARS:
                raise invalid(f"metadata.{name}", f"must be a string of at most {MAX_METADATA_VALUE_CHARS} characters")


class BatchRoutes:
    """The handlers. Each names its caller first, and reaches only that tenant's files and jobs."""

    def __init__(self, gateway: Gateway, bodies: BodyReader, runner: BatchRunner) -> None:
        self._gateway = gateway
        self._bodies = bodies
        self._runner = runner
        self._store = runner.store
        self._uploads = UploadReceiver(runner.store, gateway.limits)

    def by_path(self) -> dict[str, dict[str, Handler]]:
        routes: dict[str, dict[str, _Action]] = {
            "/v1/files": {"POST": self._upload, "GET": self._list_files},
            "/v1/files/{id}": {"GET": self._get_file, "DELETE": self._delete_file},
            "/v1/files/{id}/content": {"GET": self._download},
            "/v1/batches": {"POST": self._create, "GET": self._list_batches},
            "/v1/batches/{id}": {"GET": self._get_batch},
            "/v1/batches/{id}/cancel": {"POST": self._cancel},
        }
        return {path: {verb: partial(self._handle, act) for verb, act in acts.items()} for path, acts in routes.items()}

    async def _handle(self, act: _Action, http: Request) -> Response:
        try:
            return await act(await identify(self._gateway, read_headers(http.scope)), http)
        except BatchError as error:
            advice = {} if error.status == 503 else {"x-should-retry": "false"}
            return error_response(error.status, str(error), error.code, advice)

    async def _upload(self, caller: Caller, http: Request) -> Response:
        if self._gateway.draining:
            self._gateway.check_open()
        with self._gateway.in_flight:
            owner = owner_of(self._gateway.policy, caller.tenant)
            file = await self._uploads.receive(owner, read_headers(http.scope), http.receive)
        self._runner.wake()
        return json_response(file.public())

    async def _list_files(self, caller: Caller, http: Request) -> Response:
        query = read(_FileQuery, _query_values(http.scope))
        if not await self._store.exists():
            return _page([], query.limit)
        count, ascending = query.limit + 1, query.order == "asc"
        found = await self._store.call(
            files.page, caller.tenant, query.after, count, query.purpose, ascending=ascending
        )
        return await self._store.offload(_page, found, query.limit)

    async def _get_file(self, caller: Caller, http: Request) -> Response:
        return json_response((await self._store.call(files.get, caller.tenant, await self._id("file", http))).public())

    async def _delete_file(self, caller: Caller, http: Request) -> Response:
        await self._store.call(files.delete, caller.tenant, file_id := await self._id("file", http))
        self._runner.wake()
        return json_response({"id": file_id, "object": "file", "deleted": True})

    async def _download(self, caller: Caller, http: Request) -> Download:
        file, content = await self._store.call(files.open_content, caller.tenant, await self._id("file", http))
        return Download(self._store, self._gateway.limits, file, content, head_only=http.method == "HEAD")

    async def _create(self, caller: Caller, http: Request) -> Response:
        policy, headers, now = self._gateway.policy, read_headers(http.scope), int(self._runner.now())
        traffic_class = headers.get("x-traffic-class", "").strip() or None
        if traffic_class and traffic_class not in policy.contract.traffic_classes:
            message = f"`X-Traffic-Class` names {quoted(traffic_class)}, which is not listed under `traffic_classes`."
            raise RefusedError(Reason.UNKNOWN_CLASS, message, rule="traffic_classes", param="X-Traffic-Class")
        with self._bodies.body(headers, http.receive) as body:
            fields = await body.parse(lambda content, _: read(_NewBatch, load_object(content)))
        if fields.endpoint not in self._runner.apis:
            raise invalid("endpoint", f"must be {' or '.join(self._runner.apis)}")
        batch = BatchJob(
            id=new_id("batch_"),
            tenant=caller.tenant,
            plan=caller.plan,
            traffic_class=traffic_class,
            endpoint=fields.endpoint,
            input_file_id=fields.input_file_id,
            metadata=json.dumps(fields.metadata, ensure_ascii=False),
            keep_output_s=fields.output_expires_after.seconds if fields.output_expires_after else KEEP_S,
            created_at=now,
            expires_at=now + _COMPLETION_WINDOW_S,
        )
        if not await self._store.exists():
            raise not_found("file", batch.input_file_id)
        await self._store.call(jobs.create, owner_of(policy, caller.tenant), batch, caller.key)
        self._runner.wake()
        return json_response(batch.public())

    async def _list_batches(self, caller: Caller, http: Request) -> Response:
        query = read(_BatchQuery, _query_values(http.scope))
        if not await self._store.exists():
            return _page([], query.limit)
        found = await self._store.call(jobs.page, caller.tenant, query.after, query.limit + 1)
        return await self._store.offload(_page, found, query.limit)

    async def _get_batch(self, caller: Caller, http: Request) -> Response:
        return json_response((await self._store.call(jobs.get, caller.tenant, await self._id("batch", http))).public())

    async def _cancel(self, caller: Caller, http: Request) -> Response:
        batch = await self._store.call(jobs.cancel, caller.tenant, await self._id("batch", http))
        self._runner.wake()
        return json_response(batch.public())

    async def _id(self, kind: str, http: Request) -> str:
        """Raises BatchError, rather than make a folder only to find it empty."""
        name: str = http.path_params["id"]
        if not await self._store.exists():
            raise not_found(kind, name)
        return name


def _page(found: Sequence[StoredFile | BatchJob], limit: int) -> Response:
    data = [each.public() for each in found[:limit]]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_response({"object": "list", "data": data, **ends, "has_more": len(found) > limit})


def _query_values(scope: Scope) -> dict[str, str | int]:
    values: dict[str, str | int] = dict(parse_qsl(scope["query_string"].decode(errors="replace")))
    if (limit := str(values.get("limit"))).isdecimal() and len(limit) <= _MAX_LIMIT_DIGITS:
        values["limit"] = int(limit)
    return values
