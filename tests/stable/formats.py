"""How each sample in samples/inputs is read, and which command wrote each in samples/results.

The samples were written, and their meanings recorded, by the first release that had their keys. Never edit one: a
new version of a format gets a new sample. Work in samples/inputs, since messages and results name their files.
"""

import dataclasses
import io
import json
from collections.abc import Mapping
from contextlib import redirect_stdout
from enum import Enum
from pathlib import Path

from kvgate.cli import main
from kvgate.lab.cases.files import read_cases, read_load, read_request
from kvgate.lab.diagnosis.log import read_log
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.profiling.table import fit_table
from kvgate.lab.results import Outcome
from kvgate.lab.traffic import open_traffic
from kvgate.policies import load_contract
from support.bench import made_up_trial, searched

SAMPLES = Path(__file__).with_name("samples")


def _traffic(file):
    return list(open_traffic(file).arrivals())


def _request_log(file):
    return {"replayed": _traffic(file), "diagnosed": read_log(file, None, lambda _: None)}


def _step_times(file):
    fit = fit_table(Path(file), ["hardware=h100"])
    return {"rows": fit.rows_used, "shapes": sorted(f"{miss.column}: {miss.shape}" for miss in fit.misses)}


READERS = {
    "contract.yaml": load_contract,
    "contract-with-engine-keys.yaml": load_contract,
    "profile.json": lambda file: read_profile(Path(file)),
    "profile-3.json": lambda file: read_profile(Path(file)),
    "step-times.csv": _step_times,
    "cases.yaml": lambda file: read_cases(file, load_contract("contract.yaml")),
    "load.yaml": lambda file: read_load(file, load_contract("contract.yaml")),
    "request.json": read_request,
    "mix.yaml": _traffic,
    "trace.csv": _traffic,
    "mooncake.jsonl": _traffic,
    "requests.jsonl": _request_log,
    "requests-with-batches.jsonl": _request_log,
}
PROFILES = "--profile own=profile.json --profile far=profile.json"
COMMANDS = {
    "validate": f"validate contract.yaml {PROFILES}",
    "explain": f"explain contract.yaml request.json --load load.yaml {PROFILES}",
    "test": "test contract.yaml cases.yaml",
    "simulate": f"simulate contract.yaml --trace trace.csv {PROFILES}",
    "diff": f"diff contract.yaml ../stricter.yaml --trace trace.csv {PROFILES}",
    "diagnose": "diagnose requests.jsonl",
    "bench": None,
}


def result_of(name):
    if name == "bench":  # a real search takes minutes
        return plain(searched(lambda rate: made_up_trial(rate, *(Outcome.LATE, "ttft") * (rate > 1))).as_json())
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*COMMANDS[name].split(), "--json"]) in (0, 1)
    return json.loads(printed.getvalue())


def plain(value):
    """As JSON would hold it."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, str | Path):
        return str(value).removeprefix(f"{Path.cwd()}/")
    return round(value, 9) if isinstance(value, float) else value
