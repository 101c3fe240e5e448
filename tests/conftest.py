import gc
import os
import re
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--seeds", default="", metavar="FIRST[-LAST]", help="the schedules of tests/test_schedules.py")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports only the files that have such tests, so a GPU host needs no gateway dependencies."""
    if config.getoption("markexpr") != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    has_gpu_tests = any(re.search(rb"mark\.gpu|kernel_targets", file.read_bytes()) for file in files)
    return None if has_gpu_tests else True


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Or a contract with no `state.dir` would keep its usage in the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Or quantized weights would be cached in the developer's home. Downloaded models stay where they are."""
    real = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(real / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Or each full collection walks all that earlier files have imported, and stalls the servers in this process."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from support.browser import chromium

    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started
