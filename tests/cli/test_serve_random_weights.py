import json
import sys

import pytest

from kvgate.policies import ContractError, load_contract
from support.checkpoints import write_shape
from support.command import running
from support.server import user, write_contract


def test_a_shared_tier_is_refused(tmp_path):
    engine = {"weights": "random", "kv_cache": {"host_tokens": 8192, "shared": {"url": "redis://127.0.0.1"}}}
    with pytest.raises(ContractError, match="random weights differ between devices"):
        load_contract(write_contract(tmp_path / "contract.yaml", backends={"main": {"engine": engine}}))


def test_the_server_streams_text_follows_a_schema_logs_its_steps_and_says_that_the_weights_are_random(tmp_path):
    engine = {"model": write_shape(tmp_path / "shape"), "weights": "random", "device": "cpu"}
    engine["speculation"] = {"ngram": False}  # random weights repeat themselves, and a draft adds rows to a step
    contract = write_contract(tmp_path / "contract.yaml", backends={"main": {"engine": engine}})
    with running(
        tmp_path, sys.executable, "-m", "kvgate.cli", "serve", contract, "--port", "0", "--step-log", "steps"
    ) as command:
        caller = command.caller(patience_s=300)
        chat = {"model": "chat", "messages": user("Hello"), "max_tokens": 12, "temperature": 0}
        reply = caller.openai.chat.completions.create(**chat)
        assert len(reply.choices[0].message.content) >= 12
        chosen = caller.openai.chat.completions.create(**chat, extra_body={"structured_outputs": {"choice": ["yes"]}})
        assert chosen.choices[0].message.content == "yes"
        assert caller.backend()["weights"] == "random"
        assert "has random weights" in command.stderr
        caller.close()
        command.process.terminate()
        assert command.exit_status() == 0
    steps = [json.loads(line) for line in (tmp_path / "steps").read_text().splitlines()]
    assert [step["decodes"] for step in steps[:12]] == [0] + [1] * 11
    assert steps[0]["prefill_tokens"] == reply.usage.prompt_tokens
    assert all(step["forecast_s"] > 0 < step["measured_s"] and step["backend"] == "main" for step in steps)


def test_a_step_log_with_no_engine_to_step_is_refused(tmp_path):
    upstream = {"kind": "vllm", "urls": ["http://127.0.0.1:1/v1"], "model": "org/model"}
    contract = write_contract(tmp_path / "contract.yaml", backends={"main": {"upstream": upstream}})
    with running(tmp_path, sys.executable, "-m", "kvgate.cli", "serve", contract, "--step-log", "steps") as command:
        assert command.exit_status() == 2
        assert "every backend is an upstream" in command.stderr
