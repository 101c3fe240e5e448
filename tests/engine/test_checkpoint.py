import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvgate.engine.checkpoint import ModelError, find_checkpoint
from support.tokenizer import write_tokenizer

COMMIT = "c" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})
TEXT_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
WEIGHT_FILES = [*SHARDS, "model.safetensors.index.json"]
FILES = {
    name: (INDEX if "index" in name else json.dumps({"name": name})).encode()
    for name in (*TEXT_FILES, *WEIGHT_FILES, "model.safetensors", "pytorch_model.bin", "onnx/config.json")
}
REPOSITORIES = {
    "model": FILES,
    "unsharded": [*TEXT_FILES, "model.safetensors"],
    "pickled": [*TEXT_FILES, "pytorch_model.bin"],
    "tokenizer": ["tokenizer.json"],
}
# The hub client reads its address when it is imported, so it runs in a process of its own.
FINDER = """
import json, sys, time
from kvgate.engine.checkpoint import ModelError, find_checkpoint
time.sleep = lambda seconds: None  # the client backs off before each retry
for line in sys.stdin:
    model, weights = json.loads(line)
    try:
        print(json.dumps(sorted(path.name for path in find_checkpoint(model, weights=weights).iterdir())), flush=True)
    except ModelError as error:
        print(json.dumps(str(error)), flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.paths.append(path)
        status, headers, body = self.answer(path)
        if status is None:
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, path):
        if "/org/unreachable" in path:
            return None, {}, b""
        if "/org/gated" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if "/org/typo" in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        # Like some mirrors, this one serves files by name and no listing, and not every 404 has an error code.
        repository, _, rest = path.removeprefix("/org/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.revisions.append(revision)
        if name not in REPOSITORIES.get(repository, ()):
            return 404, {} if repository == "unsharded" else {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"ETag": hashlib.sha1(FILES[name]).hexdigest()}, FILES[name]

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.revisions = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def find_on_hub(hub, tmp_path_factory):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FINDER], env=environment, **pipes) as finder:

        def find(model, *, weights):
            print(json.dumps([model, weights]), file=finder.stdin, flush=True)
            return json.loads(finder.stdout.readline())

        yield find


def test_only_the_needed_files_are_downloaded_and_only_once(hub, find_on_hub):
    for weights, files in ((False, TEXT_FILES), (True, sorted(TEXT_FILES + WEIGHT_FILES))):
        assert find_on_hub("org/model", weights=weights) == files
        hub.paths.clear()
        assert find_on_hub("org/model", weights=weights) == files
        assert hub.paths == []


def test_every_file_after_the_first_comes_from_the_same_commit(hub, find_on_hub):
    find_on_hub("org/unsharded", weights=False)
    hub.revisions.clear()
    assert find_on_hub("org/unsharded", weights=True) == sorted(REPOSITORIES["unsharded"])
    assert set(hub.revisions) == {COMMIT}


def test_a_repository_with_a_tokenizer_alone_is_asked_once(hub, find_on_hub):
    assert find_on_hub("org/tokenizer", weights=False) == ["tokenizer.json"]
    hub.paths.clear()
    assert find_on_hub("org/tokenizer", weights=False) == ["tokenizer.json"]
    assert hub.paths == []


def test_a_cached_tokenizer_serves_offline_and_cannot_stand_for_weights(tmp_path):
    repository = tmp_path / "models--org--tokenizer"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "snapshots" / COMMIT / "tokenizer.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    answers = subprocess.run(
        [sys.executable, "-c", FINDER],
        input='["org/tokenizer", false]\n["org/tokenizer", true]\n',
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    tokenizer, weights = map(json.loads, answers.stdout.splitlines())
    assert tokenizer == ["tokenizer.json"]
    assert "HF_HUB_OFFLINE" in weights


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("org/gated", "Accept its terms"),
        ("org/typo", "Check the spelling"),
        ("org/unreachable", "Check the network"),
        ("org/pickled", "has no model.safetensors"),
        ("org/empty", "has none of"),
    ],
)
def test_a_model_that_the_hub_does_not_give_says_what_to_do(find_on_hub, model, advice):
    message = find_on_hub(model, weights=True)
    assert advice in message
    assert model in message


def test_a_folder_needs_weights_only_when_they_are_asked_for(tmp_path):
    assert find_checkpoint(str(write_tokenizer(tmp_path)), weights=False) == tmp_path
    with pytest.raises(ModelError, match=r"has no config\.json, model\.safetensors"):
        find_checkpoint(str(tmp_path), weights=True)


def test_a_missing_shard_is_named(tmp_path):
    for name in ("config.json", "model.safetensors.index.json", SHARDS[0]):
        (tmp_path / name).write_bytes(FILES[name])
    with pytest.raises(ModelError, match=f"has no {SHARDS[1]}"):
        find_checkpoint(str(tmp_path), weights=True)


@pytest.mark.parametrize("weight_map", [None, [], {"a": 1}, {"a": []}])
def test_a_malformed_shard_index_is_named(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelError, match=r"`weight_map` in .*index\.json must map"):
        find_checkpoint(str(tmp_path), weights=True)


@pytest.mark.parametrize("model", ["/no/such/folder", "./missing", "a/b/c", "", "~nobody-here/x", "x" * 300, "a\0"])
def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_id(model):
    with pytest.raises(ModelError, match="is not a folder"):
        find_checkpoint(model, weights=False)
