"""What can go wrong with a file or a job, apart from a malformed request."""

from kvgate.policies.wording import quoted


class BatchError(Exception):
    """Its message is for the tenant, so it names no path."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class StorageError(BatchError):
    """The disk failed us, and nothing was changed. A later try may succeed."""


def not_found(kind: str, name: str) -> BatchError:
    return BatchError(404, f"{kind}_not_found", f"There is no {kind} {quoted(name)}. It may have expired.")


def disk_full() -> StorageError:
    message = "The gateway's disk is full. Nothing stored was lost. Delete files, or ask the operator for room."
    return StorageError(507, "disk_full", message)
