import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvgate.costs.profile import ProfileError
from kvgate.lab.profiling.estimate import read_shape


@pytest.mark.parametrize("family", ["gemma", "gpt_neox", "olmo2", "phi", "phi3", "starcoder2"])
def test_an_estimate_counts_the_parameters_that_transformers_does(tmp_path, family):
    config = AutoConfig.for_model(family, num_hidden_layers=2)
    stated = {name: value for name, value in config.to_dict().items() if name != "tie_word_embeddings"}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()

    shape = read_shape(str(tmp_path))
    assert shape.layer_parameters + shape.head_parameters * (2 - shape.tied_head) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "novel", "hidden_act": "gelu"}, "size of its MLP is not known"),
    ],
)
def test_a_model_whose_costs_are_not_known_is_refused(tmp_path, settings, named):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ProfileError, match=named):
        read_shape(str(tmp_path))
