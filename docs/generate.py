"""Fills the reference's generated tables from the code. `make docs` runs it, and a test runs it with --check.

A page marks each place with `<!-- generated: NAME -->` and `<!-- end -->`.

The tables are also the record of what users rely on. In each row, every cell but the last (the description) states
facts, separated by commas. Generating may add facts, but stops if one would be lost. To change one on purpose, delete
its row by hand. Limits are exempt, since their figures may change.
"""

import argparse
import json
import math
import re
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from limit_tables import LIMIT_TABLES

from kvgate.cli import commands
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.gateway.telemetry.metrics import METRICS
from kvgate.policies.contract.diagnostics import Code
from kvgate.policies.contract.guarded_fields import GUARDED_FIELDS
from kvgate.policies.contract.schema import contract_schema, keys_of
from kvgate.policies.decisions import Reason

PAGES = Path(__file__).with_name("reference")
REGION = re.compile(r"(?<=<!-- generated: )(.+?) -->\n(.*?)(?=<!-- end -->)", re.DOTALL)

TYPES = {"object": "mapping", "array": "list", "string": "text"}
BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "over {}",
    "maximum": "at most {}",
    "minItems": "{} or more items",
    "maxItems": "at most {} items",
    "maxLength": "at most {} characters",
    "maxProperties": "at most {} entries",
}
PROMETHEUS_UNITS = {"s": "_seconds", "By": "_bytes"}

REASONS = {
    "invalid_request": "The body or a header is malformed, out of range or unsupported.",
    "unknown_class": "The contract has no such class.",
    "prompt_exceeds_class_budget": "The prompt is over the class's `max_prompt_tokens`.",
    "output_exceeds_class_budget": "`max_tokens` is over the class's limit, and the guard says to refuse it.",
    "exceeds_tenant_limit": "The request is larger than one of the tenant's quotas can ever hold.",
    "exceeds_model_context": "The prompt and output do not fit the model's context window.",
    "exceeds_kv_capacity": "The prompt and output do not fit the KV pool, or the class's share of it.",
    "missing_tenant": "The request has no tenant id, and the contract requires one.",
    "invalid_api_key": "The key is missing or wrong, or an operator route is closed.",
    "host_not_allowed": "The route needs no key, and `Host` is [not an allowed name](deployment.md#hosts-and-origins).",
    "origin_not_allowed": "The request comes from a web page whose origin is not in `cors.origins`.",
    "unknown_tenant": "The contract does not list the tenant.",
    "class_not_allowed": "The tenant may not use the class.",
    "model_not_allowed": "The tenant may not use the backend or the adapter.",
    "unknown_model": "No backend, adapter or class has that name.",
    "body_too_large": "The body is over the limit.",
    "quota_exceeded": "A quota has no room now.",
    "kv_pressure": "The KV pool is past its guard, or it has no room and the class does not wait.",
    "budget_unreachable": "The first token would miss the class's budget. A started prefill can be withdrawn for this.",
    "deadline_unreachable": "The caller's deadline cannot be met, or has passed.",
    "queue_full": "A queue is full, or the backend is busy and the class does not wait.",
    "queue_timeout": "The request waited as long as its class allows.",
    "sessions_full": "The room is kept for the sessions that have begun, and this request continues none of them.",
    "backend_unavailable": "The backend is loading, restarting or down, or it failed this request.",
    "shutting_down": "The gateway is draining.",
    "backend_busy": "Never a refusal: it explains a delay, a route or a reduction.",
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("|" + "".join(map(table_cell, line)) + "\n" for line in lines)


def table_cell(text):
    return " " + text.replace("|", r"\|") + " |" if text else " |"


def described(name, text):
    """The description as a sentence."""
    if not text:
        sys.exit(f"{name} has no description.")
    return text[0].upper() + text[1:] + ("" if text.endswith(".") else ".")


def quoted(values):
    return ", ".join(f"`{value}`" for value in values)


def contract_keys():
    schema = contract_schema()
    keys = dict(keys_of(schema))
    required = set(schema["required"])
    for path, key in keys.items():
        parts = {path: key, f"{path}[]": key.get("items"), f"{path}.NAME": key.get("additionalProperties")}
        for place, part in parts.items():
            required |= {f"{place}.{name}" for name in (part or {}).get("required", ())}
    rows = []
    for path, key in keys.items():
        if not path.startswith("plans."):  # a plan's keys are a tenant's
            default = quoted([json.dumps(key["default"]).strip('"')]) if "default" in key else ""
            default = "required" if path in required else default
            rows.append([f"`{path}`", values_of(key), default, described(path, key.get("description"))])
    return table(["Key", "Takes", "Default", "Meaning"], rows)


def values_of(key):
    if "enum" in key:
        return quoted(key["enum"])
    types = key["type"] if isinstance(key["type"], list) else [key["type"]]
    kind = " or ".join(TYPES.get(each, each) for each in types)
    if "enum" in key.get("items", {}):
        kind += f" of {values_of(key['items'])}"
    bounds = [words.format(figure(key[bound])) for bound, words in BOUNDS.items() if bound in key]
    return ", ".join([kind, *bounds]).replace("at most 1 entries", "one entry")


def figure(number):
    return f"{number:,}" if number < 10**9 else f"{number:g}".replace("e+0", "e").replace("e+", "e")


def diagnostics():
    return table(["Code", "Severity", "Meaning"], [[f"`{code}`", code.severity, code.summary] for code in Code])


def reasons():
    ordered = sorted(Reason, key=lambda reason: STATUS_OF_REASON.get(reason, 1000))
    rows = [[f"`{each}`", str(STATUS_OF_REASON.get(each, "")), described(each, REASONS.get(each))] for each in ordered]
    return table(["Reason", "Status", "Meaning"], rows)


def metrics():
    rows = []
    for name, spec in METRICS.items():
        suffix = PROMETHEUS_UNITS.get(spec.unit, "") + ("_total" if spec.kind == "counter" else "")
        labels = [label.removeprefix("kvgate.").replace(".", "_") for label in spec.labels]
        otlp = quoted(filter(None, (name, spec.unit)))
        meaning = described(name, spec.description)
        rows.append([f"`{name.replace('.', '_')}{suffix}`", otlp, spec.kind, ", ".join(labels), meaning])
    return table(["Prometheus name", "OTLP name and unit", "Type", "Labels", "Meaning"], rows)


def upstream_fields():
    rows = [(f"`{kind}`", quoted(sorted(each.extensions))) for kind, each in DIALECTS.items() if not each.is_kvgate]
    return table(["`kind`", "Fields"], rows)


def guarded_fields():
    effects = dict.fromkeys(GUARDED_FIELDS.values())
    rows = [(each[0].upper() + each[1:], quoted(n for n, e in GUARDED_FIELDS.items() if e == each)) for each in effects]
    return table(["It would let a caller", "Fields"], rows)


def command(name):
    module = import_module(f"{commands.__name__}.{name}")
    parser = argparse.ArgumentParser(add_help=False)
    module.add_arguments(parser)
    summary = module.__doc__.partition("\n")[0]
    rows = [argument(name, action) for action in parser._actions]  # argparse has no public list of them
    return f"{summary}\n" + ("\n" + table(["Argument", "Takes", "Default", "Meaning"], rows) if rows else "")


def argument(command_name, action):
    value = action.metavar or action.dest.upper()
    if not action.option_strings:
        name, takes = value + ("..." if action.nargs in ("+", "*") else ""), ""
    else:
        name, takes = action.option_strings[-1], "" if action.nargs == 0 else quoted(action.choices or [value])
    has_default = action.nargs != 0 and action.default not in (None, [], math.inf)
    default = "required" if action.required else f"`{action.default}`" if has_default else ""
    meaning = described(f"kvgate {command_name} {name}", (action.help or "").partition("; default: %")[0])
    return [f"`{name}`", takes, default, meaning]


def facts(text):
    rows = [
        [cell.strip("| ") for cell in line.split(" |")[:-2]] for line in text.splitlines() if line.startswith("| `")
    ]
    return {(row[0], fact) for row in rows for cell in row for fact in cell.split(", ")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a table is stale")
    check = parser.parse_args().check

    pinned = {make.__name__: make() for make in (contract_keys, diagnostics, reasons, metrics)}
    pinned |= {f"command {name}": command(name) for _, name, _ in iter_modules(commands.__path__)}
    limits = {f"limits {name}": table(["What", "Limit", "Past the limit"], rows) for name, rows in LIMIT_TABLES.items()}
    fresh = pinned | limits | {"upstream fields": upstream_fields(), "guarded fields": guarded_fields()}
    pages = {page: page.read_text(encoding="utf-8") for page in PAGES.glob("*.md")}
    shown = {name: text for page in pages.values() for name, text in REGION.findall(page)}

    if unmatched := shown.keys() ^ fresh.keys():
        sys.exit(f"These have a table or a place in a page, but not both: {', '.join(sorted(unmatched))}")
    lost = [f"{name}: {row} {fact}" for name in pinned for row, fact in sorted(facts(shown[name]) - facts(fresh[name]))]
    if lost:
        advice = "Restore them. If users gain from the change, delete those rows by hand, and say so in CHANGELOG.md."
        sys.exit("\n".join(["Users rely on these, which no longer hold:", *lost, advice]))
    stale = [name for name in fresh if shown[name] != fresh[name]]
    if check and stale:
        sys.exit(f"These tables are stale, so run `make docs`: {', '.join(stale)}")
    for page, text in pages.items():
        if (filled := REGION.sub(lambda region: f"{region[1]} -->\n{fresh[region[1]]}", text)) != text:
            page.write_text(filled, encoding="utf-8")


if __name__ == "__main__":
    main()
