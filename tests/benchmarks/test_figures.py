import pytest
import torch
from empty_slots import empty_share
from quality import predict

from support.checkpoints import write_checkpoint
from support.decoders import load


def test_perplexity_is_that_of_transformers_over_each_window(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("quality.WINDOW_TOKENS", 150)
    tokens = torch.randint(256, (2, 150), generator=torch.Generator().manual_seed(0))
    found = predict(load("cpu", write_checkpoint(tmp_path))[1], tokens.flatten().tolist())
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(tokens, labels=tokens)
    assert found.perplexity == pytest.approx(expected.loss.exp().item(), rel=1e-4)
    assert found.choices.equal(expected.logits[:, :-1].argmax(2).flatten())


def test_about_half_a_block_of_each_sequence_is_empty():
    assert empty_share([(100, 200)] * 40) == pytest.approx(7 / 207, rel=0.1)
    assert empty_share([(1, 4)] * 40) > 0.7
