"""The name that the same model has on every host."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.weights.stored import stamps, weight_files

_HASHING_THREADS = 8


class ModelFiles:
    """Make it before the model loads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths = [folder / "config.json", *weight_files(folder)]
        self._stamps = stamps(self._paths)

    def contents_id(self) -> str:
        """Raises ModelError if they are not the files that were loaded, whose KV would pass for theirs."""
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            digests = b"".join(threads.map(_digest, self._paths))
        if stamps(self._paths) != self._stamps:
            raise ModelError(f"The files in {self._folder} changed while the model was loading. Start again.")
        return hashlib.sha256(digests).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
