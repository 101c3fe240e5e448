"""The objects of the Files and Batch APIs, as they are stored and as clients read them, and those APIs' errors."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from kvgate.gateway.generation import Usage
from kvgate.policies.decisions import quoted

KEEP_S = 30 * 24 * 3600  # a finished job, and a file that names no shorter time

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending


class BatchError(Exception):
    """The reason that a request about a file or a job, or a whole job, fails. A tenant reads it, so it has no path."""

    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class StorageError(BatchError):
    """A failure of the disk, which changed nothing. A later try may succeed."""


def not_found(kind: str, name: str) -> BatchError:
    return BatchError(f"{kind}_not_found", f"There is no {kind} {quoted(name)}. It may have expired.", 404)


def disk_full() -> StorageError:
    message = "The gateway's disk is full. Nothing stored was lost. Delete files, or ask the operator for room."
    return StorageError("disk_full", message, 507)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


@dataclass(frozen=True, slots=True)
class StoredFile:
    """An uploaded file, or a job's results: a row of the table `files`."""

    id: str
    tenant: str
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int
    created_at: int
    expires_at: int

    def public(self) -> dict[str, Any]:
        shown = ("id", "bytes", "created_at", "expires_at", "filename", "purpose")
        return {"object": "file", **{name: getattr(self, name) for name in shown}, "status": "processed"}


@dataclass(frozen=True, slots=True)
class BatchJob:
    """A batch job: a row of the table `batches`."""

    id: str
    tenant: str
    plan: str | None  # the one that its `X-Tenant-Plan` or its token named
    traffic_class: str | None  # the `X-Traffic-Class`
    endpoint: str
    input_file_id: str
    metadata: str  # JSON
    keep_output_s: int
    created_at: int
    expires_at: int
    gateway: str | None = None  # the one that runs it; None once it has ended
    status: Status = "validating"
    ending: Ending | None = None  # decided before the result files are written
    errors: str = "[]"  # JSON
    model: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    bytes: int = 0  # of its lines and results, until they become files
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None

    @property
    def request_counts(self) -> dict[str, int]:
        return {"total": self.total, "completed": self.completed, "failed": self.failed}

    def public(self) -> dict[str, Any]:
        shown = ("id", "endpoint", "model", "status", "input_file_id", "output_file_id", "error_file_id")
        times = ("created_at", "expires_at", "in_progress_at", "finalizing_at", "cancelling_at")
        errors = json.loads(self.errors)
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*shown, *times)},
            **{f"{ending}_at": self.ended_at if self.status == ending else None for ending in get_args(Ending)},
            "completion_window": "24h",
            "errors": {"object": "list", "data": errors} if errors else None,
            "request_counts": self.request_counts,
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
            "metadata": json.loads(self.metadata),
        }


class LineResponse(NamedTuple):
    """The response that a line would have had over HTTP."""

    status: int
    request_id: str
    body: bytes  # JSON, on one line
    model: str | None
    usage: Usage | None  # None unless it succeeded
    ignored_fields: tuple[str, ...] = ()  # as in `X-Kvgate-Ignored`
