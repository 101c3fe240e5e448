"""kvgate profile, from each of its three sources."""

import json
import re
import shutil
from dataclasses import astuple, replace
from itertools import count
from pathlib import Path
from random import Random

import pytest

from kvgate.cli import main
from kvgate.costs.step import StepCosts, StepWork
from kvgate.gateway.backends import fleet
from kvgate.gateway.telemetry.replay import server_id
from kvgate.lab.profiling.measure import fit_steps
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.policies import load_contract
from support.gate import STEP_S, TOKEN_S, Gate
from support.llama import SLOTS, llama_server, write_gguf
from support.tokenizer import write_tokenizer
from support.upstream import backend, error, honest, upstreams

PLANNING = Path(__file__).parents[2] / "examples" / "planning"
TRUTH = StepCosts(0.02, 1e-4, 5e-9, 3e-4, 2e-7)
TABLE = "profile --model shape.json --gpu 4xh100 --output p.json --table times.csv"


def table_text():
    rows = ["hardware,tensor_parallel,prompt_size,batch_size,prompt_time,token_time"]
    for prompt in (128, 1024, 8192):
        for batch in (1, 16):
            prefill_s = TRUTH.step_s + batch * TRUTH.of_prefill(0, prompt)
            decode_s = TRUTH.step_s + TRUTH.of_decodes(batch, batch * prompt)
            rows.append(f"new,4,{prompt},{batch},{1000 * prefill_s:.4f},{1000 * decode_s:.4f}")
    return "\n".join(rows) + "\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PLANNING / "llama-2-70b-32k.json", "shape.json")
    Path("times.csv").write_text(table_text())
    Path("moe.json").write_text('{"num_local_experts": 8}')
    Path("bare.json").write_text("{}")


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: ("Times\n\n" + text.replace("_", " ").title().replace("\n", "\r\n")).encode("utf-16"),
        lambda text: ("sep=;\n" + text.replace(",4,", ",4.0,").replace(",", ";").replace(".", ",")).encode("utf-8-sig"),
        lambda text: text.replace("old,", text.partition("\n")[0].replace("_", " ").title() + "\nold,").encode(),
    ],
    ids=["plain", "titled", "european", "joined"],
)
def test_a_table_gives_back_the_costs_that_made_it(saved, capsys):
    Path("times.csv").write_bytes(saved(table_text() + "old,2,128,1,9,9\n"))
    assert main([*TABLE.split(), "--where", "tensor_parallel=4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["table"]["rows"], result["table"]["rows_used"], result["profile"]["origin"]) == (7, 6, "table")
    assert astuple(read_profile("p.json").costs)[:5] == pytest.approx(astuple(TRUTH)[:5], rel=0.01)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("token_time", "time", "times.csv:1: the header must name token_time"),
        ("hardware", "batch_size", "times.csv:1: the header must name batch_size, once"),
        ("new,4,1024,1,", "new,4,1024,", "times.csv:4: this row has 5 cells, and the header 6"),
        ("new,4,1024,1,", "new,4,1024,n/a,", "times.csv:4: batch_size must be a number"),
        ("new,4,1024,1,", "new,4,1024,0,", "times.csv:4: batch_size must be a whole number, 1 or more"),
        ("new,4,1024,1,", "old,4,1024,1,", "mixes rows whose hardware is 'new', 'old'; add --where hardware=VALUE"),
        ("8192", "1024", "at least three prompt sizes"),
        (table_text(), "", "times.csv:1: the file is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_table_gets_its_line_and_the_cause(old, new, said, capsys):
    Path("times.csv").write_text(table_text().replace(old, new))
    assert main(TABLE.split()) == 2
    assert said in capsys.readouterr().err
    assert not Path("p.json").exists()


def test_a_row_out_of_line_with_the_rest_is_named(capsys):
    Path("times.csv").write_text(table_text() + "new,4,512,64,3400,400\n")
    assert main(TABLE.split()) == 0
    assert "for the token_time of 64 x 512 tokens\nIf those rows are wrong" in capsys.readouterr().out


def write_sweep(seconds_of):
    """Of prompt sizes and then of batch sizes, as Splitwise's table is."""
    rows = ["prompt_size,batch_size,prompt_time,token_time"]
    for prompt, batch in [(128 << power, 1) for power in range(7)] + [(512, 2 << power) for power in range(6)]:
        steps = StepWork.of([(0, prompt)] * batch), StepWork.of([(prompt, 1)] * batch)
        rows.append(f"{prompt},{batch}," + ",".join(f"{1000 * seconds_of(work):.4f}" for work in steps))
    Path("times.csv").write_text("\n".join(rows))


def test_a_largest_batch_that_is_far_too_fast_is_refused_and_not_taken_for_free_tokens(capsys):
    write_sweep(lambda work: TRUTH.of_step(work) / (16 if work.prefill_tokens == 64 * 512 else 1))
    assert main(TABLE.split()) == 2
    assert "look for a row with a wrong size" in capsys.readouterr().err


def test_the_summary_follows_the_bends(capsys):
    mixture = replace(TRUTH, bends=((16, 0.06),))
    write_sweep(mixture.of_step)
    assert main(TABLE.split()) == 0
    decodes_ms = 1000 * mixture.of_step(StepWork.of([(512, 1)] * 16))
    assert f"{decodes_ms:.1f} ms for 16" in capsys.readouterr().out


def test_an_estimate_says_that_it_is_one_and_respects_the_data_sheet(capsys):
    assert main(["profile", "--model", "shape.json", "--gpu", "4xH100", "--output", "p.json"]) == 0
    assert "an ESTIMATE, not measured" in capsys.readouterr().out
    profile, weights = read_profile("p.json"), 68.9e9
    assert 1 < profile.costs.step_s / (2 * weights / (4 * 3350e9)) < 2.5
    assert 1 < profile.costs.prefill_token_s / (2 * weights / (4 * 989e12)) < 3
    assert profile.capacity.kv_bytes_per_token == 2 * 80 * 1024 * 2
    assert 0.85 < (2 * weights + profile.capacity.kv_tokens * 327680) / (4 * 80 * 2**30) < 1


def test_an_estimate_follows_the_contracts_quantization():
    text = (PLANNING / "contract.yaml").read_text().replace("./llama-2-70b-32k.json", "./shape.json")
    Path("c.yaml").write_text(text.replace(".json}", ".json, quantization: int4, kv_cache: {dtype: int8}}"))
    assert main(["profile", "c.yaml", "--gpu", "h100", "--output", "p.json"]) == 0  # at 16 bits it does not fit
    assert read_profile("p.json").capacity.kv_bytes_per_token == pytest.approx(327680 / 2, rel=0.05)


@pytest.mark.parametrize(
    ("sizes", "gpu", "status", "said"),
    [
        ("tensor_parallel: 4, replicas: 2", "4xh100", 0, "on 4xh100"),
        ("tensor_parallel: 4", "8xh100", 2, "write --gpu 4xh100"),
        ("pipeline_parallel: 4", "4xh100", 2, "not a pipeline"),
    ],
)
def test_an_estimate_is_for_the_gpus_of_one_replica(sizes, gpu, status, said, capsys):
    text = (PLANNING / "contract.yaml").read_text()
    Path("c.yaml").write_text(text.replace("./llama-2-70b-32k.json", f"./shape.json, {sizes}"))
    assert main(["profile", "c.yaml", "--gpu", gpu, "--output", "p.json"]) == status
    assert said in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("--gpu h100 --model shape.json", "take 128 GiB, and h100 has 76 GiB"),
        ("--gpu 3xh100", "no GPU is named '3xh100'"),
        ("--gpu h100 --model moe.json", "mixture of experts"),
        ("--gpu h100 --model bare.json", "bare.json needs hidden_size"),
        ("--gpu h100 --model times.csv", "times.csv"),
        ("--gpu h100 --backend other", "the contract has default"),
        ("--table times.csv", "name its hardware too"),
        ("--gpu h100 --seconds 5", "--gpu measures nothing"),
        ("--gpu 4xh100 --model shape.json --table times.csv --where colour=red", "the columns are 'hardware'"),
        ("--gpu 4xh100 --model shape.json --output shape.json", "would replace shape.json"),
        ("--output absent/p.json", "a folder that exists"),
        ("absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_wrong_usage_is_explained(args, said, capsys):
    assert main(["profile", "--output", "p.json", *args.split()]) == 2
    assert said in capsys.readouterr().err


def test_measuring_loads_the_backend_as_the_server_does_and_finds_its_costs(tmp_path, monkeypatch):
    Path("c.yaml").write_text(
        "service: s\nbackends: {one: {}, two: {engine: {kv_cache: {tokens: 1024}}}}\n"
        "traffic_classes: {chat: {max_prompt_tokens: 200, max_output_tokens: 50}}\n"
    )
    monkeypatch.setattr(
        fleet, "model_loader", lambda spec: Gate(tmp_path, {"total_blocks": spec.engine.kv_tokens // 16})
    )
    assert main(["profile", "c.yaml", "--backend", "two", "--seconds", "1", "--output", "p.json"]) == 0
    profile = read_profile("p.json")
    assert (profile.origin, profile.capacity.kv_tokens) == ("measured", 1024)
    for chunk in ((0, 64), (100, 1)):
        assert profile.costs.of_step(StepWork.of([chunk])) == pytest.approx(STEP_S + chunk[1] * TOKEN_S, rel=0.1)


def test_an_engine_that_cannot_load_says_why(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken").touch()
    monkeypatch.setattr(fleet, "model_loader", lambda spec: Gate(tmp_path))
    assert main(["profile", "--output", "p.json"]) == 2
    assert "kvgate profile: the engine stopped: The weights are damaged." in capsys.readouterr().err


def test_an_upstream_is_measured_by_the_gateways_probe(tmp_path, capsys):
    def profile(server, **keys):
        spec = backend(server, tokenizer=str(write_tokenizer(tmp_path / "model")), **keys)
        classes = {"chat": {"max_prompt_tokens": 9, "max_output_tokens": 9}}
        Path("c.yaml").write_text(json.dumps({"service": "s", "backends": {"b": spec}, "traffic_classes": classes}))
        return main(["profile", "c.yaml", "--output", "p.json"]), capsys.readouterr().err

    with upstreams(1) as [server]:
        assert profile(server)[0] == 0
        measured = read_profile("p.json")
        assert (measured.device, measured.capacity.kv_tokens, measured.capacity.context_tokens) == ("vllm", 16000, 4096)
        assert server.probes
        assert measured.server == server_id(load_contract("c.yaml").backends["b"])
        probes, counter = len(server.probes), count()
        server.answer_probe = lambda body: error(500) if next(counter) in (probes - 1, probes - 40) else honest(body)
        assert profile(server)[0] == 0  # since llama.cpp fails the odd reply
        measured = read_profile("p.json")
        assert "hosted API" in profile(server, kind="openai")[1]
        assert "ABSENT_KEY is not set" in profile(server, api_key={"env": "ABSENT_KEY"})[1]
        server.answer_probe = lambda body: honest(body) if body["max_tokens"] == 2 else error(500)
        assert "its probe was cut short" in profile(server)[1]
        assert read_profile("p.json") == measured
        del server.pages["/health"]
        assert "could not be measured" in profile(server)[1]


def test_measured_costs_add_up_to_the_time_taken_stalls_included():
    rng = Random(0)
    plans = [[(rng.randrange(999), rng.choice([1, 1, 1, 200])) for _ in range(rng.randint(1, 9))] for _ in range(2000)]
    steps = [(work, TRUTH.of_step(work) * rng.choice([1] * 19 + [5])) for work in map(StepWork.of, plans)]
    costs = replace(fit_steps(steps), error=0)
    assert sum(costs.of_step(work) for work, _ in steps) == pytest.approx(sum(seconds for _, seconds in steps))
    assert costs.prefill_token_s == pytest.approx(1.2 * TRUTH.prefill_token_s, rel=0.2)


def test_a_measured_upstreams_rate_is_given_for_a_prompt_that_was_timed(tmp_path, capsys):
    with llama_server(write_gguf(tmp_path / "model")) as llama:
        spec = backend(llama, kind="llama.cpp", kv_cache={"tokens": 1024})
        classes = {"chat": {"max_prompt_tokens": 9, "max_output_tokens": 9}}
        Path("c.yaml").write_text(json.dumps({"service": "s", "backends": {"b": spec}, "traffic_classes": classes}))
        assert main(["profile", "c.yaml", "--output", "p.json", "--seconds", "1"]) == 0
    printed = capsys.readouterr().out
    lengths = [int(found.replace(",", "")) for found in re.findall(r"(?:on|after) ([\d,]+) tokens", printed)]
    assert len(lengths) == 2
    assert max(lengths) <= 1024 // SLOTS < read_profile("p.json").capacity.context_tokens
