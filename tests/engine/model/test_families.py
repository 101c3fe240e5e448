import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kvgate.engine import ModelError
from kvgate.engine.model.families import read_config
from kvgate.engine.model.rope import rope_tables

MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
SLIDING_QWEN = {"model_type": "qwen2", "use_sliding_window": True}


@pytest.fixture
def config_of(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | settings))
        return read_config(tmp_path)

    return read


@pytest.mark.parametrize("stated", [{}, {"num_attention_heads": 64, "hidden_size": 2048}])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_absent_settings_default_as_in_transformers(config_of, tmp_path, model_type, stated):
    ours = config_of(model_type=model_type, sliding_window=None, **stated)
    theirs = AutoConfig.from_pretrained(tmp_path)

    assert ours.vocab_size == theirs.vocab_size
    assert (ours.hidden_size, ours.intermediate_size) == (theirs.hidden_size, theirs.intermediate_size)
    assert ours.layers == theirs.num_hidden_layers
    assert (ours.heads, ours.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert ours.context_tokens == theirs.max_position_embeddings
    assert ours.norm_eps == theirs.rms_norm_eps
    assert ours.tied_head == theirs.tie_word_embeddings
    if ours.mixture:
        assert (ours.mixture.experts, ours.mixture.chosen) == (theirs.num_experts, theirs.num_experts_per_tok)
    assert ours.rope_frequencies == tuple(LlamaRotaryEmbedding(theirs).inv_freq.tolist())


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 100_000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 2e4, "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN, "original_max_position_embeddings": 4096},
        {"rope_parameters": YARN | {"factor": None, "attention_factor": 1.3, "truncate": False}},
        {"rope_parameters": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "mscale": 0.7, "mscale_all_dim": 1.1}},
    ],
)
def test_rope_tables_round_as_in_transformers_at_long_positions(config_of, tmp_path, rope):
    cos, sin = rope_tables(config_of(max_position_embeddings=131_072, head_dim=80, **rope))
    positions = torch.arange(131_071, 0, -997)
    their_cos, their_sin = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))(cos, positions[None])

    torch.testing.assert_close(cos[positions], their_cos[0, :, :40], atol=2e-7, rtol=0)
    torch.testing.assert_close(sin[positions], their_sin[0, :, :40], atol=2e-7, rtol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, 'model_type "gemma2"'),
        ({"model_type": None}, "model_type null"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_type "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type "longrope"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "differ by layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor 0.25"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias true; mlp_bias true"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window 0"),
        (SLIDING_QWEN | {"layer_types": ["sliding_attention"]}, "each of the 32 layers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "at most the number of experts"),
        ({"hidden_size": "4096"}, 'hidden_size "4096" must be a positive integer'),
        ({"num_hidden_layers": 0}, "num_hidden_layers 0"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"rms_norm_eps": None}, "rms_norm_eps null"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear"}}, "factor null"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config_of, settings, named):
    with pytest.raises(ModelError, match=named):
        config_of(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "sliding_window": 4096},
        {"model_type": "qwen2", "sliding_window": 1024, "use_sliding_window": False},
        SLIDING_QWEN | {"sliding_window": 1024, "max_window_layers": 32},
        SLIDING_QWEN | {"sliding_window": 1024, "layer_types": ["full_attention"] * 32},
    ],
)
def test_a_sliding_window_that_never_applies_is_accepted(config_of, settings):
    config = config_of(max_position_embeddings=4096, **settings)
    assert (config.context_tokens, config.windows) == (4096, ())
