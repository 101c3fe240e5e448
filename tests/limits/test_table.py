"""Every limit in the code has a row in docs/limit_tables.py, from which docs/reference/limits.md is generated."""

import ast
import re
from dataclasses import fields
from pathlib import Path

from kvgate.gateway.limits import Limits

ROOT = Path(__file__).parents[2]
TABLES = (ROOT / "docs/limit_tables.py").read_text()
# The ranges of values, timeouts and inner tuning, which other pages give or nobody meets.
NOT_LIMITS = {
    *("MAX_TEMPERATURE", "MAX_PENALTY", "MAX_BIAS", "MAX_TOP_LOGPROBS", "MAX_TIME", "MAX_TOKENS", "MAX_INDENT"),
    *("MAX_PAUSE_S", "MAX_CLIENT_WAIT_S", "MAX_RETRY_AFTER_S", "MAX_LINE_FAILURES", "MAX_PREEMPTIONS"),
    "MAX_CALIBRATION_TOKENS",
    *("MAX_SAMPLES", "MAX_DRAFT_TOKENS", "MAX_DOUBLINGS", "tiny_body_bytes", "huge_body_bytes", "restart_tries"),
    "MAX_ROUNDS",
}


def test_every_field_of_the_gateways_limits_has_a_row():
    sizes = {field.name for field in fields(Limits) if not field.name.endswith("_s")}
    assert sizes - set(re.findall(r"LIMITS\.(\w+)", TABLES)) - NOT_LIMITS == set()


def test_every_constant_that_is_a_maximum_has_a_row():
    constants = set()
    for folder in ("cli", "costs", "engine", "gateway", "lab", "policies"):
        for path in set((ROOT / folder).rglob("*.py")) - set(ROOT.glob("engine/kernels/**/*.py")):
            module = ".".join(("kvgate", *path.relative_to(ROOT).with_suffix("").parts))
            constants |= {(module, name) for name in re.findall(r"^(MAX_\w+) = ", path.read_text(), re.MULTILINE)}
    # ruff fails on an unused import, so a constant that is imported has a row.
    imports = [node for node in ast.parse(TABLES).body if isinstance(node, ast.ImportFrom)]
    listed = {(node.module, alias.name) for node in imports for alias in node.names}
    assert {(module, name) for module, name in constants - listed if name not in NOT_LIMITS} == set()
