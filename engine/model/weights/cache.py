"""Files that take long to make, kept in the user's cache folder.

An entry is a folder. Its manifest, written last, names the files' source and holds their checksums, so an entry that is
unfinished, damaged or out of date is never used. One process makes it while the others wait for its lock. A file is
only ever replaced whole, and is mapped before it is checked, so a reader keeps what it checked whatever happens next.
"""

import hashlib
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from filelock import FileLock, Timeout

Contents = bytes | mmap.mmap
Maker = Callable[[], Iterable[tuple[str, bytes]]]  # gives each file's name and contents

MAX_UNUSED_DAYS = 30
KEPT_ENTRIES = 8  # any more go after a day without use

_DAY_S = 86400
_MANIFEST, _LOCK = "manifest.json", "lock"
_NAME_DIGITS = 32
_HASHING_THREADS = 8

_log = logging.getLogger(__name__)


class CacheEntry(NamedTuple):
    files: Mapping[str, Contents]
    digest: str  # of all their contents


class _Manifest(msgspec.Struct):
    source: str
    checksums: dict[str, str]

    def entry(self, files: Mapping[str, Contents]) -> CacheEntry:
        return CacheEntry(files, _checksum(msgspec.json.encode(self.checksums, order="sorted")))


def cached(key: str, source: str, make: Maker) -> CacheEntry:
    """The entry for `key`, which is made anew unless it was made from `source`. It works without a cache too."""
    folder: Path | None
    with ExitStack() as stack:
        try:
            folder = _root() / _checksum(key.encode())[:_NAME_DIGITS]
            with suppress(OSError, ValueError):  # before the lock, which a read-only cache cannot give
                if entry := _read(folder, source):
                    return entry
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))
            if entry := _read_or_clear(folder, source):
                return entry
            os.utime(folder)
            _remove_unused(folder.parent)
        except (OSError, RuntimeError) as error:  # the second, if there is no home folder or its disk has no locks
            _warn_uncached(error)
            folder = None
        return _make(folder, source, make)


def _root() -> Path:
    stated = Path(os.environ.get("XDG_CACHE_HOME", ""))  # XDG says to ignore a relative one
    return (stated if stated.is_absolute() else Path.home() / ".cache") / "kvgate" / "weights"


def _locked(folder: Path) -> ExitStack:
    stack, lock = ExitStack(), FileLock(folder / _LOCK)
    try:
        stack.enter_context(lock.acquire(blocking=False))
    except Timeout:
        _log.info("waiting for another process to finish the quantized weights in %s", folder)
        stack.enter_context(lock)
    return stack


def _read(folder: Path, source: str) -> CacheEntry | None:
    """None if there is no entry from this source. Raises OSError or ValueError if it is damaged."""
    if not (folder / _MANIFEST).exists():
        return None
    manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
    if manifest.source != source:
        return None
    files = {name: _map_path(folder / name) for name in manifest.checksums}
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        for name, checksum in zip(files, threads.map(_checksum, files.values()), strict=True):
            if checksum != manifest.checksums[name]:
                raise ValueError(f"{name} does not match its checksum")
    with suppress(OSError):
        os.utime(folder)  # its date is that of its last use
    return manifest.entry(files)


def _read_or_clear(folder: Path, source: str) -> CacheEntry | None:
    try:
        if entry := _read(folder, source):
            return entry
    except (OSError, ValueError) as error:
        _log.warning("The quantized weights in %s are damaged (%s), so they are made again.", folder, error)
    _clear(folder)
    return None


def _make(folder: Path | None, source: str, make: Maker) -> CacheEntry:
    files, manifest = {}, _Manifest(source, {})

    def keep(name: str, contents: bytes) -> Contents:
        nonlocal folder
        if folder:
            try:
                unfinished = folder / f"{name}.part"
                unfinished.write_bytes(contents)
                return _map_path(unfinished.replace(folder / name))
            except OSError as error:
                with suppress(OSError):
                    _clear(folder)
                _warn_uncached(error)
                folder = None
        with suppress(OSError), tempfile.TemporaryFile() as file:  # so that memory need not hold the model twice
            file.write(contents)
            file.flush()
            return _map(file)
        return contents

    for name, contents in make():
        files[name], manifest.checksums[name] = keep(name, contents), _checksum(contents)
    keep(_MANIFEST, msgspec.json.encode(manifest))
    if folder:
        _log.info("cached the quantized weights in %s", folder)
    return manifest.entry(files)


def _warn_uncached(error: Exception) -> None:
    _log.warning(
        "The quantized weights cannot be cached (%s), so every start makes them again. Set XDG_CACHE_HOME to a "
        "writable folder with room for them.",
        error,
    )


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if path.name != _LOCK:
            path.unlink()


def _remove_unused(root: Path) -> None:
    used_s = {}
    for folder in root.glob("[0-9a-f]" * _NAME_DIGITS):
        with suppress(OSError):
            used_s[folder] = folder.stat().st_mtime
    for place, folder in enumerate(sorted(used_s, key=used_s.__getitem__, reverse=True)):
        if time.time() - used_s[folder] > _DAY_S * (MAX_UNUSED_DAYS if place < KEPT_ENTRIES else 1):
            with suppress(OSError), FileLock(folder / _LOCK, blocking=False):
                shutil.rmtree(folder)


def _map_path(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return _map(file)


def _map(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _checksum(contents: Contents) -> str:
    return hashlib.sha256(contents).hexdigest()
