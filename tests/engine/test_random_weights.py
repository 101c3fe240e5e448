import json
import sys

import pytest
import torch

from kvgate.engine import ModelError
from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions
from kvgate.engine.scheduling.job import Job
from kvgate.engine.text.tokenizer import load_tokenizer
from kvgate.policies import ContractError, load_contract
from support.checkpoints import FAMILIES
from support.command import running
from support.kernel_targets import ON_GPU
from support.server import user, write_contract

VOCAB_SIZE = 3000
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}


def shape_in(folder, family="llama", **settings):
    folder.mkdir(exist_ok=True)
    config = SHAPE | FAMILIES.get(family, {"model_type": family}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def reply(model, device="cpu", **options):
    core = EngineCore(load_runner(EngineOptions(model, device, kv_tokens=256, random_weights=True, **options)))
    core.submit(Job(0, list(range(20)), 8))
    tokens = []
    while core.busy:
        tokens += [token for progress in core.step().progress for token in progress.tokens]
    assert len(tokens) == 8
    return tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("family", ["smollm2", "qwen3_moe", "olmo2"])
def test_a_config_alone_gives_the_same_model_each_time(tmp_path, family, device):
    model = shape_in(tmp_path, family)
    assert reply(model, device) == reply(model, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_the_shape_of_a_quantized_model_is_quantized_alike(tmp_path, device):
    plain, published = shape_in(tmp_path / "plain"), shape_in(tmp_path / "published", **AWQ)
    assert reply(published, device) == reply(plain, device, quantization="int4") != reply(plain, device)


def test_ranks_draw_their_parts_of_one_model(tmp_path):
    model, threads = shape_in(tmp_path, "qwen3_moe"), torch.get_num_threads()
    try:
        assert reply(model, tensor_parallel=2) == reply(model)
    finally:
        torch.set_num_threads(threads)


def test_every_token_but_the_two_controls_has_a_text_and_text_survives_the_round_trip(tmp_path):
    tokenizer = load_tokenizer(shape_in(tmp_path, vocab_size=50_000), generated=True)
    texts = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
    assert len(texts) == 50_000
    assert len(set(texts[:-2]) - {b""}) == 49_998
    text = "Grüße from the other side 🙂"
    tokens = tokenizer.encode(text)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == text
    assert len(tokens) < len(text)


@pytest.mark.parametrize("size", [None, 100, "3000", 10**9])
def test_a_vocabulary_that_cannot_be_generated_is_refused(tmp_path, size):
    with pytest.raises(ModelError, match=r"need a `vocab_size` from 258 to 1048576"):
        load_tokenizer(shape_in(tmp_path, vocab_size=size), generated=True)


def test_a_shared_tier_is_refused(tmp_path):
    engine = {"weights": "random", "kv_cache": {"host_tokens": 8192, "shared": {"url": "redis://127.0.0.1"}}}
    with pytest.raises(ContractError, match="random weights differ between devices"):
        load_contract(write_contract(tmp_path / "contract.yaml", backends={"main": {"engine": engine}}))


def test_the_server_streams_text_follows_a_schema_and_says_that_the_weights_are_random(tmp_path):
    engine = {"model": shape_in(tmp_path / "shape"), "weights": "random", "device": "cpu"}
    contract = write_contract(tmp_path / "contract.yaml", backends={"main": {"engine": engine}})
    with running(tmp_path, sys.executable, "-m", "kvgate.cli", "serve", contract, "--port", "0") as command:
        caller = command.caller(patience_s=300)
        chat = {"model": "chat", "messages": user("Hello"), "max_tokens": 12, "temperature": 0}
        assert len(caller.openai.chat.completions.create(**chat).choices[0].message.content) >= 12
        chosen = caller.openai.chat.completions.create(**chat, extra_body={"structured_outputs": {"choice": ["yes"]}})
        assert chosen.choices[0].message.content == "yes"
        assert caller.backend()["weights"] == "random"
        assert "has random weights" in command.stderr
        caller.close()
