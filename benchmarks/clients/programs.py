"""Running each client as a program, with an empty home folder and its telemetry off."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.scripted_upstream import FILE

Task = Outcome = dict[str, Any]

LIBRARIES = {  # with the package that has each one's version
    "agents_sdk": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "anthropic_sdk": "anthropic",
    "smolagents": "smolagents",
    "langchain": "langchain",
    "vercel_ai_sdk": "ai",
}
COMMAND_LINES = {"codex": "@openai/codex", "claude_code": "@anthropic-ai/claude-code"}
EMBEDDERS = {"langchain_embeddings": "langchain-openai"}
PACKAGES = LIBRARIES | COMMAND_LINES | EMBEDDERS

_HERE = Path(__file__).resolve().parent
_TASK_TIMEOUT_S = 600
_QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
_CODEX_CONFIG = """model = "any"
model_provider = "kvgate"
model_providers.kvgate = {{name = "kvgate", base_url = "{root}/v1", env_key = "KVGATE_KEY"}}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{plugins = false, apps = false}}
"""


@dataclass(frozen=True)
class Clients:
    python: Path
    node_modules: Path

    def version(self, client: str) -> str:
        if (manifest := self.node_modules / PACKAGES[client] / "package.json").exists():
            return json.loads(manifest.read_text())["version"]
        script = f"from importlib.metadata import version; print(version({PACKAGES[client]!r}))"
        return subprocess.check_output([self.python, "-I", "-c", script], text=True).strip()

    def run(self, client: str, root: str, task: Task) -> Outcome:
        with tempfile.TemporaryDirectory() as home:
            try:
                if client in COMMAND_LINES:
                    return {"answer": self._command_line(client, root, task, Path(home))}
                program = [self.python, "-I", _HERE / "libraries.py", client]
                if client == "vercel_ai_sdk":
                    program = ["node", _HERE / "vercel.cjs"]
                return json.loads(self._output([*program, root, json.dumps(task)], Path(home)))
            except subprocess.TimeoutExpired:
                return {"error": f"no answer in {_TASK_TIMEOUT_S} s"}
            except subprocess.CalledProcessError as failure:
                return {"error": (failure.stderr + failure.stdout).strip()[-500:]}

    def _command_line(self, client: str, root: str, task: Task, home: Path) -> str:
        (home / FILE).write_text(task["weather"])
        programs = self.node_modules / ".bin"
        if client == "claude_code":
            settings = {"ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_KEY": "any", "ANTHROPIC_MODEL": "any"}
            return self._output([programs / "claude", "--print", task["question"]], home, **settings)
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(_CODEX_CONFIG.format(root=root))
        return self._output(
            [programs / "codex", "exec", "--skip-git-repo-check", task["question"]], home, KVGATE_KEY="any"
        )

    def _output(self, command: list[Any], home: Path, **settings: str) -> str:
        """The caller's own keys and proxies are not passed on."""
        environment = {name: os.environ[name] for name in ("PATH", "TIKTOKEN_CACHE_DIR") if name in os.environ}
        environment |= _QUIET | settings | {"HOME": str(home), "NODE_PATH": str(self.node_modules)}
        return subprocess.run(
            command,
            cwd=home,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            check=True,
            timeout=_TASK_TIMEOUT_S,
        ).stdout
