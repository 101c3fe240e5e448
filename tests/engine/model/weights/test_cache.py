import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvgate.engine.model.weights.cache import KEPT_ENTRIES, MAX_UNUSED_DAYS, cached

FILES = {"first": b"one", "second": b"two"}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "kvgate" / "weights"


def fetch(key="model", source="today", files=FILES):
    """Whether it had to be made."""
    made = []
    entry = cached(key, source, lambda: made.append(key) or files.items())
    assert {name: contents[:] for name, contents in entry.files.items()} == files
    return bool(made)


def age(root, days):
    for folder in root.iterdir():
        os.utime(folder, (0, folder.stat().st_mtime - days * 86400))


def test_an_entry_is_made_once_for_each_key_and_only_its_owner_reads_it(root):
    assert [fetch(), fetch(), fetch("other"), fetch()] == [True, False, True, False]
    assert {folder.stat().st_mode & 0o77 for folder in root.iterdir()} == {0}


def test_a_new_source_takes_the_place_of_the_old_without_disturbing_its_reader(root, caplog):
    old = cached("model", "yesterday", FILES.items)
    assert fetch(files={"first": b"new"})
    assert sorted(path.name for path in root.glob("*/*")) == ["first", "lock", "manifest.json"]
    assert (old.files["first"][:], old.files["second"][:]) == (b"one", b"two")
    assert old.digest != cached("model", "today", None).digest
    assert "damaged" not in caplog.text


@pytest.mark.parametrize(
    ("name", "contents"),
    [("first", b"One"), ("first", b""), ("second", None), ("manifest.json", b'{"sou'), ("manifest.json", b"[]")],
)
def test_a_damaged_entry_is_made_again(root, caplog, name, contents):
    fetch()
    [path] = root.glob(f"*/{name}")
    path.unlink() if contents is None else path.write_bytes(contents)
    assert [fetch(), fetch()] == [True, False]
    assert caplog.text.count("are damaged") == 1


def test_an_entry_whose_maker_failed_is_not_used():
    def fails():
        yield "first", b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("model", "today", fails)
    assert [fetch(), fetch()] == [True, False]


def test_those_that_start_together_make_it_once():
    together, made = threading.Barrier(4), []

    def slowly():
        made.append(1)
        for file in FILES.items():
            time.sleep(0.1)
            yield file

    def start(_):
        together.wait()
        return cached("model", "today", slowly).digest

    with ThreadPoolExecutor(4) as threads:
        assert (len(set(threads.map(start, range(4)))), made) == (1, [1])


def test_a_folder_that_cannot_be_written_gives_a_warning_and_the_same_files(tmp_path, monkeypatch, caplog):
    digest = cached("model", "today", FILES.items).digest
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert cached("model", "today", FILES.items).digest == digest
    assert caplog.text.count("cannot be cached") == 1
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    assert fetch()


def test_a_disk_that_fills_gets_its_room_back(root, monkeypatch, caplog):
    write = Path.write_bytes

    def until_full(path, contents):
        write(path, contents[:1] if contents == b"two" else contents)
        if contents == b"two":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_full)
    assert fetch()
    assert caplog.text.count("No space left") == 1
    assert {path.name for path in root.glob("*/*")} <= {"lock"}


def test_a_relative_cache_folder_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    fetch()
    assert list(tmp_path.glob(".cache/kvgate/weights/*/first"))


def test_entries_that_are_no_longer_used_go_when_another_is_made(root):
    fetch("used"), fetch("forgotten")
    (root / "notes").mkdir()
    age(root, MAX_UNUSED_DAYS + 1)
    assert [fetch("used"), fetch("new"), fetch("used"), fetch("forgotten")] == [False, True, False, True]
    assert (root / "notes").exists()


def test_many_entries_stay_only_while_they_are_in_daily_use(root):
    for key in range(KEPT_ENTRIES + 3):
        fetch(str(key))
    assert len(list(root.iterdir())) == KEPT_ENTRIES + 3
    age(root, 2)
    fetch()
    assert len(list(root.iterdir())) == KEPT_ENTRIES
