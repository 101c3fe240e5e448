"""Whatever a user's file holds, its command prints a result, or a message that says where the fault is."""

import csv
import gzip
import io
import json
import re
import shutil
import signal
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from kvgate.cli import main
from kvgate.lab.traffic import TrafficError, open_traffic
from support.damage import damaged, damaged_bytes, examples, json_lines, written

PLANNING = Path(__file__).parents[2] / "examples" / "planning"
PROFILE = "--profile llama-2-70b-4xh100.json"
SIMULATE = f"simulate contract.yaml --trace FILE {PROFILE} --html report.html"
MOST_CPU_S = 20


def sample(name):
    return yaml.safe_load((PLANNING / name).read_text())


def table(rows):
    text = io.StringIO()
    rows = (row if isinstance(row, list) else [row] for row in rows)
    csv.writer(text).writerows([cell if isinstance(cell, str) else written(cell) for cell in row] for row in rows)
    return text.getvalue().encode(errors="surrogatepass")


TRACE = [
    ["at_s", "prompt_tokens", "output_tokens", "max_tokens", "class", "tenant", "priority", "deadline_ms", "n_choices"],
    [0, 100, 3, 5, "chat", "acme", "low", 9000, 2],
    [1.5, 200, 4, 5, "summary", "acme", "high", 9000, 1],
]
AZURE = [
    ["TIMESTAMP", "ContextTokens", "GeneratedTokens"],
    ["2023-11-16 18:15:46.68", 9, 2],
    ["16.11.2023 18:15:47", 9, 2],
]
MOONCAKE = [{"timestamp": at, "input_length": 600, "output_length": 3, "hash_ids": [1, 2 + at]} for at in (0, 3000)]
RECORD = {
    "version": 1,
    "arrived_at": 1.7e9,
    "tenant": "acme",
    "class": "chat",
    "asked_class": "chat",
    "backend": "main",
    "prompt_tokens": 100,
    "generated_tokens": 4,
    "max_tokens": 5,
    "n": 2,
    "deadline_ms": 9000,
    "priority": "low",
    "finish_reason": "stop",
    "outcome": "within_budget",
    "time_to_first_token": 0.2,
    "time_per_output_token": 0.02,
}
LOG = [RECORD, RECORD | {"finish_reason": "cancelled", "outcome": "late", "missed_in": "prefill", "batch": False}]
REQUEST = {"tenant_id": "acme", "task_type": "chat", "prompt_tokens": 80, "max_tokens": 5, "n": 2, "deadline_ms": 9000}
LOAD = {
    "backends": {"main": {"kv_percent": 5, "decoding": 2, "prefill_tokens": 100, "down": False}},
    "earlier": [{"count": 2, "over_seconds": 1, "request": REQUEST}],
    "tokens_today": 10,
}
CASES = {"cases": [{"name": "n", "request": REQUEST, "load": LOAD, "expect": {"decision": "accept", "max_tokens": 5}}]}
STEP_TIMES = [
    ["prompt_size", "batch_size", "token_size", "prompt_time", "token_time"],
    *([prompt, batch, 8, 20 + prompt * batch / 10, 20 + batch] for prompt, batch in [(128, 1), (512, 8), (4096, 1)]),
]
COSTS = json.loads((PLANNING / "llama-2-70b-4xh100.json").read_text())
SHAPE = "--model llama-2-70b-32k.json"
# By kind: the command that reads it, a valid one, and how it is written if not as JSON.
FILES = {
    "trace": (SIMULATE, TRACE, table),
    "azure": (SIMULATE, AZURE, table),
    "mooncake": (SIMULATE, MOONCAKE, json_lines),
    "log": (SIMULATE, LOG, json_lines),
    "log to diagnose": ("diagnose FILE --minutes 5", LOG, json_lines),
    "request": ("explain contract.yaml FILE", REQUEST),
    "load": (f"explain contract.yaml request.json --load FILE {PROFILE}", LOAD),
    "cases": (f"test contract.yaml FILE {PROFILE}", CASES),
    "profile": ("simulate contract.yaml --trace trace.csv --profile FILE", COSTS),
    "profile to validate": ("validate contract.yaml --profile FILE", COSTS),
    "step times": (f"profile {SHAPE} --gpu 4xh100 --table FILE --output made.json", STEP_TIMES, table),
    "model shape": ("profile --model FILE --gpu 4xh100 --output made.json", sample("llama-2-70b-32k.json")),
    "contract": (f"validate FILE {PROFILE}", sample("contract.yaml")),
    "contract to compare": (f"diff contract.yaml FILE --trace trace.csv {PROFILE}", sample("contract.yaml")),
}
# These are JSON objects whose faults are named by key, with no line.
PLACES = {"request": r"given\.json: ", "model shape": r"given|made\.json was not written: a profile's \w+ must"}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with chdir(shutil.copytree(PLANNING, tmp_path_factory.mktemp("files") / "planning")):
        Path("trace.csv").write_bytes(table(TRACE))
        yield


@contextmanager
def without_a_hang():
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it has run for {MOST_CPU_S} s of CPU time"))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def run(kind, content, *options):
    Path("given.json").write_bytes(content)
    with without_a_hang(), redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([*FILES[kind][0].replace("FILE", "given.json").split(), *options])
    return status, out.getvalue(), err.getvalue()


def assert_answered(kind, content, as_json):
    status, out, err = run(kind, content, *["--json"] * as_json)
    assert (out + err).replace("\n", "").isprintable(), "the file can drive the terminal"
    if status == 2 or not out:
        assert status
        assert re.search(PLACES.get(kind, r"given\.json:\d"), err), err
    elif as_json:
        json.loads(out, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", FILES)
def test_the_files_that_get_damaged_are_valid(kind):
    _, valid, *write = FILES[kind]
    status, out, err = run(kind, write[0](valid) if write else written(valid).encode())
    assert status in (0, 1), err
    assert out
    assert "left out" not in out + err


@examples(120)
@given(st.one_of(st.tuples(st.just(kind), damaged(*file[1:])) for kind, file in FILES.items()), st.booleans())
@example(("step times", table([*STEP_TIMES, [10**6, 1, 8, 20, 20]])), False)
@example(("model shape", written(FILES["model shape"][1] | {"num_hidden_layers": 1, "head_dim": 8}).encode()), False)
def test_any_file_is_answered(file, as_json):
    assert_answered(*file, as_json)


def with_one_value_replaced(data, value):
    yield value
    for key, child in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        for changed in with_one_value_replaced(child, value):
            yield data | {key: changed} if isinstance(data, dict) else [*data[:key], changed, *data[key + 1 :]]


@pytest.mark.parametrize("kind", ["request", "load", "cases", "contract"])
def test_a_value_of_the_wrong_kind_is_answered_wherever_it_stands(kind):
    for value in (True, [[]], {"a": {}}):
        for data in with_one_value_replaced(FILES[kind][1], value):
            assert_answered(kind, written(data).encode(), False)


@examples(60)
@given(
    damaged(sample("mix.yaml"))
    | damaged_bytes((PLANNING / "mix.yaml").read_bytes())
    | damaged_bytes(gzip.compress(table(TRACE), mtime=0))
)
def test_any_mix_or_archive_plays_in_order_or_is_refused_by_line(content):
    """Only its start is played, since a valid mix may last a month."""
    Path("given").write_bytes(content)
    with without_a_hang():
        try:
            arrivals, refusal = list(islice(open_traffic("given").arrivals(), 50)), None
        except TrafficError as error:
            arrivals, refusal = [], str(error)
    assert refusal is None or re.match(r"given:\d", refusal)
    assert [each.at_s for each in arrivals] == sorted(each.at_s for each in arrivals)
    assert all(each.at_s >= 0 and each.prompt_tokens > 0 and each.output_tokens > 0 for each in arrivals)
