"""A request that names an adapter."""

import json

import numpy as np
from safetensors.numpy import save_file

from support.batches import QUICK, ended, lines, results, start, wait_for
from support.gate import until
from support.server import serving
from support.upstream import backend, fronting

PROMPT = "a prompt of several blocks " * 2
WIDTH = 8


def write_adapter(folder, value):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    module, factor = "base_model.model.model.layers.0.self_attn.q_proj", np.full((1, WIDTH), value, np.float32)
    tensors = {f"{module}.lora_A.weight": factor, f"{module}.lora_B.weight": factor.reshape(WIDTH, 1)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def test_the_cache_goes_by_what_an_adapter_holds_and_not_by_its_name(tmp_path):
    (tmp_path / "model").mkdir()
    config = {"model_type": "llama", "hidden_size": WIDTH, "num_attention_heads": 1, "num_hidden_layers": 1}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    one, copy, two, three = (write_adapter(tmp_path / f"a{at}", value) for at, value in enumerate([1, 1, 2, 3]))

    def backends(**adapters):
        return {"main": {"engine": {"model": "m", "adapters": adapters}}}

    def cached(model):
        return server.complete(PROMPT, model=model).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(tmp_path, backends=backends(legal=one, twin=copy, medical=two)) as server:
        assert [cached(model) for model in ("main", "legal", "legal", "medical", "twin")] == [0, 0, 48, 0, 48]
        assert server.reload(backends=backends(legal=three))["outcome"] == "applied"
        assert [cached("legal"), cached("main")] == [0, 48]
        assert server.complete(model="legal", request_id="named").json()["model"] == "legal"
        assert [server.record("named")[key] for key in ("model", "asked_model")] == ["legal", "legal"]


def test_an_upstream_is_asked_for_the_adapter_by_name_with_a_salt_of_its_own(tmp_path):
    with fronting(tmp_path, keys={"adapters": ["legal"]}) as (server, upstream):
        assert [server.complete(model=model).json()["model"] for model in ("legal", "main")] == ["legal", server.model]
        adapted, base = upstream.requests
        assert (adapted["model"], base["model"]) == ("legal", server.model)
        assert adapted["cache_salt"] != base["cache_salt"]


def test_a_batch_line_that_waits_through_a_reload_is_judged_by_the_new_contract(tmp_path):
    def tenants(adapters, per_minute):
        return {"*": {"adapters": adapters, "quotas": {"requests_per_minute": per_minute}}}

    keys = {"adapters": ["legal", "medical"]}
    with fronting(tmp_path, keys=keys, tenants=tenants(["legal"], 2), limits=QUICK) as (server, upstream):
        batch = start(server.openai, lines(3, model="legal"))
        wait_for(server.openai, batch, lambda now: now.request_counts.completed == 1)
        backends = {"main": backend(upstream, **keys)}
        assert server.reload(backends=backends, tenants=tenants(["medical"], 1000))["outcome"] == "applied"
        server.skip(60)
        refused = results(server.openai, ended(server.openai, batch).error_file_id)
        assert ([row["response"]["status_code"] for row in refused], len(upstream.requests)) == ([403, 403], 1)
        assert len(until(lambda: len(found := server.records()) >= 3 and found)) == 3
