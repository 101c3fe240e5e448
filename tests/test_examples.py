import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from kvgate.cli import main
from support.command import running
from support.server import serving, user
from support.tokenizer import write_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "stream_chat.py": ["Paris"],
    "read_decisions.py": ["x-kvgate-reduced: max_tokens=4096->512", "x-kvgate-reason: prompt_exceeds_class_budget"],
    "ask_first.py": ["200 tokens: accept in class chat", "3000 tokens: accept in class long", "18400 tokens: refuse"],
    "extract_and_call.py": ["Ada", "get_weather"],
    "batch_job.py": ["completed: 3 of 4", "France: The capital of France is Paris", "Line 4 is not valid JSON"],
    "offline.py": ["The capital of France is Paris"],
}
FIRST_START_S = 900  # may download the model and compile its kernels


@pytest.mark.parametrize("contract", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_contract_has_no_warning(contract):
    assert main(["validate", "--strict", str(contract)]) == 0


def test_the_tenants_example_serves_each_key_on_its_own_terms(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "first-secret")
    monkeypatch.setenv("TRIAL_KEY", "second-secret")
    contract = yaml.safe_load((EXAMPLES / "tenants.yaml").read_text())
    contract["backends"]["small"]["engine"]["model"] = str(write_tokenizer(tmp_path / "small-model"))
    with serving(tmp_path, **contract) as server:
        server.headers = {"Authorization": "Bearer first-secret"}

        def chat(key, model):
            body = {"model": model, "messages": user("[[Hi]]")}
            reply = server.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})
            return reply.status_code, reply.headers.get("x-kvgate-backend") or reply.headers["x-kvgate-reason"]

        assert chat("first-secret", "gpt-4o-mini") == (200, "main")
        assert chat("second-secret", "chat") == (200, "small")
        assert chat("second-secret", "gpt-4o-mini") == (403, "model_not_allowed")
        assert chat("second-secret", "summary") == (403, "class_not_allowed")
        assert chat("no-secret", "chat") == (401, "invalid_api_key")


@pytest.mark.real_model
def test_the_examples_run_against_kvgate_serve(tmp_path):
    kvgate = Path(sys.executable).with_name("kvgate")
    # The default contract, with budgets a hundred times as long, which any machine keeps.
    default = (EXAMPLES.parent / "contracts/default.yaml").read_text()
    (tmp_path / "patient.yaml").write_text(re.sub(r"p95_\w+_ms: \d+", r"\g<0>00", default))
    arguments = "serve", "patient.yaml", "--port", "0"
    with running(tmp_path, kvgate, *arguments) as command, closing(command.caller(FIRST_START_S)) as caller:
        environment = os.environ | {"OPENAI_BASE_URL": f"{caller.url}/v1", "OPENAI_API_KEY": "unused"}
        for script in sorted(EXAMPLES.glob("*.py")):
            done = subprocess.run(
                [sys.executable, script], env=environment, capture_output=True, text=True, timeout=FIRST_START_S
            )
            assert done.returncode == 0, done.stderr
            for expected in EXPECTED[script.name]:
                assert expected in done.stdout
        caller.check_idle()

        if psutil.LINUX:
            pids = command.process.pid, caller.backend()["pid"]
            assert ["libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in pids] == [False, True]
        command.process.terminate()
        assert command.exit_status() == 0
