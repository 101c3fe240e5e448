"""The guide's commands, run as it gives them, in front of a real llama-server."""

import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random

from support.command import running
from support.gate import PATIENCE_S, until
from support.llama import llama_server, write_gguf
from support.server import user

GUIDE = (Path(__file__).parents[1] / "docs/getting-started.md").read_text()
ADDRESS = "http://127.0.0.1:8080"
# In place of a fresh install: what only the other extras bring cannot be imported.
WITH_THE_GATEWAY_EXTRA = """import sys
sys.modules.update(dict.fromkeys(["numba", "psutil", "safetensors", "torch", "transformers", "triton"]))
from kvgate.cli import main
sys.exit(main())"""


def test_five_commands_lead_from_a_running_server_to_an_enforced_contract(tmp_path):
    commands = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL))
    assert not re.search(r"\d", commands.replace(ADDRESS, ""))

    def words(command):
        program, *arguments = shlex.split(command.replace(ADDRESS, llama.root))
        return [*([sys.executable, "-c", WITH_THE_GATEWAY_EXTRA] if program == "kvgate" else [program]), *arguments]

    def run(command):
        done = subprocess.run(words(command), cwd=tmp_path, capture_output=True, text=True, timeout=5 * PATIENCE_S)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def chats(http):
        rng = Random(0)
        bodies = [
            {"messages": user("word " * rng.randint(1, 40)), "temperature": 0, "max_tokens": 20} for _ in range(15)
        ]
        return [http.post("/v1/chat/completions", json=body).raise_for_status() for body in bodies]

    def texts(replies):
        return [reply.json()["choices"][0]["message"]["content"] for reply in replies]

    install, init, serve, suggest, enforce = commands.splitlines()
    assert install == "pip install '.[gateway]'"
    with llama_server(write_gguf(tmp_path)) as llama:
        assert run(init).splitlines()[-1] == serve
        with running(tmp_path, *words(serve), "--port", "0") as command, closing(command.caller()) as caller:
            observed = chats(caller.http)
            assert all("x-kvgate-would" in reply.headers for reply in observed)
            until(lambda: (tmp_path / "requests.jsonl").read_text().count("\n") == len(observed), "the log")
            assert "simulated" in run(suggest).lower()
            run(enforce)

            assert until(lambda: caller.status()["contract"]["last_reload"], "the reload")["outcome"] == "applied"
            classes = caller.status()["classes"].values()
            assert all(each["mode"] == "enforce" and each["budget"]["p95_ttft_ms"] for each in classes)
            enforced = chats(caller.http)
            assert {reply.headers["x-kvgate-decision"] for reply in enforced} == {"accept"}
            assert all("x-ratelimit-limit-tokens" in reply.headers for reply in enforced)
            assert texts(observed) == texts(enforced) == texts(chats(llama.http))
