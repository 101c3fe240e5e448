import json

from kvgate.cli import main

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
SHAPE |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}


def estimate(folder, **engine):
    (folder / "config.json").write_text(json.dumps(SHAPE))
    backends = {"main": {"engine": {"model": str(folder), **engine}}}
    classes = {"any": {"max_prompt_tokens": 100, "max_output_tokens": 10}}
    contract, output = folder / "contract.yaml", folder / "profile.json"
    contract.write_text(json.dumps({"service": "test", "backends": backends, "traffic_classes": classes}))
    output.unlink(missing_ok=True)
    assert main(["profile", str(contract), "--gpu", "l4", "--output", str(output)]) == 0
    return json.loads(output.read_text())


def test_an_estimate_counts_the_contracts_quantization_and_kv_type(tmp_path):
    plain, small_weights = estimate(tmp_path), estimate(tmp_path, quantization="int8")
    assert 0.5 < small_weights["costs"]["step_s"] / plain["costs"]["step_s"] < 0.55
    assert small_weights["capacity"]["kv_tokens"] > 2 * plain["capacity"]["kv_tokens"]
    assert estimate(tmp_path, kv_cache={"dtype": "int8"})["capacity"]["kv_bytes_per_token"] == 2 * 32 * 8 * (128 + 4)
