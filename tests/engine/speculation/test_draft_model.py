import json

import pytest

from kvgate.engine import Engine, ModelError, loading
from kvgate.engine.options import EngineOptions
from kvgate.engine.speculation.acceptance import DraftValue
from kvgate.engine.speculation.speculator import SpeculativeRunner, Speculator
from kvgate.gateway.backends.fleet import model_loader
from kvgate.policies.contract.load import load_contract, parse_contract
from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.tokenizer import VOCAB_SIZE

PROMPTS = ["one two three, one two three, one two", [5, VOCAB_SIZE + 3]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE + 6)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """With less padding in its vocabulary, and a shorter context."""
    return write_checkpoint(tmp_path_factory.mktemp("draft"), num_hidden_layers=1, max_position_embeddings=64)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_p": 0.8, "seed": 5}])
def test_replies_are_the_same_with_every_draft_token_made(folder, draft, settings, monkeypatch):
    bets = []
    monkeypatch.setattr(DraftValue, "saving_s", lambda self, tokens, seconds: bets.append(tokens) or 1 + tokens)
    monkeypatch.setattr(Speculator, "note_step", lambda *step: None)  # so that a search never takes too long
    plain = Engine(folder, kv_tokens=160, ngram_speculation=False)
    plain = plain.generate(PROMPTS, max_tokens=60, ignore_eos=True, **settings)
    assert not bets
    for source in ({"device": "cpu"}, {"ngram_speculation": True}, {"draft_model": draft}, {"draft_model": folder}):
        bets.clear()
        engine = Engine(folder, kv_tokens=160, **source)
        assert engine.generate(PROMPTS, max_tokens=60, ignore_eos=True, **settings) == plain
        assert bets


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "kv_dtype": "int8"}])
def test_the_default_changes_no_bit_of_a_reply_with_an_adapter_a_grammar_and_logprobs(
    folder, options, tmp_path, monkeypatch
):
    accepted = []
    monkeypatch.setattr(DraftValue, "saving_s", lambda *bet: 1)
    monkeypatch.setattr(Speculator, "note_step", lambda *step: accepted.append(step[-1]))
    write_adapter(tmp_path, folder)
    settings = {"structured_outputs": {"regex": "(one |two ){20}"}, "logprobs": 3, "adapter": [tmp_path, None]}
    off, default = (
        Engine(folder, device="cpu", kv_tokens=512, **options, **more).generate(PROMPTS, max_tokens=90, **settings)
        for more in ({"ngram_speculation": False}, {})
    )
    assert default == off
    assert sum(accepted) > 20


def test_a_contract_turns_it_on_and_the_pool_counts_both_models(folder, draft, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 2 * 768 * 1600)
    monkeypatch.setattr(loading, "step_bytes", lambda *shape: 0)
    (tmp_path / "small").symlink_to(draft)
    engine = {"model": str(folder), "device": "cpu", "speculation": {"ngram": True, "draft_model": "./small"}}
    classes = {"any": {"max_prompt_tokens": 50, "max_output_tokens": 50}}
    path = tmp_path / "contract.yaml"
    path.write_text(json.dumps({"service": "s", "backends": {"main": {"engine": engine}}, "traffic_classes": classes}))
    both, alone = model_loader(load_contract(path).backends["main"])(), loading.load_runner(EngineOptions(str(folder)))
    assert both.ngram
    assert both.capacity.kv_bytes_per_token == 1.5 * alone.capacity.kv_bytes_per_token
    assert both.capacity.total_blocks == both.draft.capacity.total_blocks == alone.capacity.total_blocks * 2 // 3


@pytest.mark.parametrize(
    ("keys", "speculates"),
    [
        ({}, True),
        ({"quantization": "int8", "kv_cache": {"tokens": 128, "host_tokens": 256}}, True),
        ({"speculation": {"ngram": False}}, False),
        ({"tensor_parallel": 2}, False),
    ],
)
def test_a_contract_that_is_silent_speculates_only_where_no_logit_could_change(folder, keys, speculates):
    engine = {"model": str(folder), "device": "cpu", "kv_cache": {"tokens": 128}, **keys}
    classes = {"any": {"max_prompt_tokens": 50, "max_output_tokens": 50}}
    contract = {"service": "s", "backends": {"main": {"engine": engine}}, "traffic_classes": classes}
    runner = model_loader(parse_contract(json.dumps(contract)).backends["main"])()
    assert isinstance(runner, SpeculativeRunner) == speculates


def test_a_draft_with_another_vocabulary_is_refused_by_name(folder, draft, tmp_path):
    other = write_checkpoint(tmp_path)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("im_start", "begin"))
    with pytest.raises(ModelError, match=f"draft model '{other}' has another vocabulary than '{folder}'"):
        Engine(folder, draft_model=other)
    with pytest.raises(ModelError, match=f"draft model '{folder}' has a larger vocabulary"):
        Engine(draft, draft_model=folder)
