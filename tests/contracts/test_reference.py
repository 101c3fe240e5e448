"""The schema, the packaged contracts and the examples of docs/reference/contract.md agree with the code."""

import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from kvgate.policies.contract.load import check_text, parse_contract
from kvgate.policies.contract.model import REQUEST_FIELDS, Priority, PromptStrategy, QueuePolicy
from kvgate.policies.contract.schema import contract_schema, keys_of, schema_text

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "contract.md"
KEYS = dict(keys_of(contract_schema()))
PACKAGED = {file.name: file for file in files("kvgate.contracts").iterdir() if file.name.endswith(".yaml")}


def test_the_pages_contracts_are_valid_and_its_report_is_real():
    page = PAGE.read_text(encoding="utf-8")
    examples = re.findall(r"```yaml\n(service:.*?)```", page, re.DOTALL)
    assert [check_text(example).diagnostics for example in examples] == [(), ()]
    [found] = check_text(examples[0].replace("p95_ttft", "p95_tft"), "kvgate.yaml").diagnostics
    assert str(found) in page


def test_the_schema_is_valid_and_describes_every_key():
    Draft202012Validator.check_schema(json.loads(schema_text()))
    assert [path for path, key in KEYS.items() if not key.get("description")] == []


def test_a_plan_takes_a_tenants_terms():
    def terms(section):
        return {path.removeprefix(section): key for path, key in KEYS.items() if path.startswith(section)}

    tenant = {path: key for path, key in terms("tenants.NAME.").items() if not path.startswith(("api_keys", "plan"))}
    assert terms("plans.NAME.") == tenant


def test_the_schemas_choices_are_the_codes():
    assert KEYS["traffic_classes.NAME.priority"]["enum"] == [priority.name.lower() for priority in Priority]
    assert KEYS["traffic_classes.NAME.queue_policy"]["enum"] == list(QueuePolicy)
    assert KEYS["traffic_classes.NAME.reduce.prompt"]["enum"] == list(PromptStrategy)
    assert KEYS["observability.emit_per_request"]["items"]["enum"] == list(REQUEST_FIELDS)


@pytest.mark.parametrize("path", [path for path, key in KEYS.items() if "default" in key])
def test_writing_a_stated_default_changes_nothing(path):
    data = {
        "service": "s",
        "traffic_classes": {"c": {"max_prompt_tokens": 9, "max_output_tokens": 9}},
        **{section: {section: {}} for section in ("backends", "plans", "tenants")},
    }
    if ".upstream." in path:
        data["backends"]["backends"]["upstream"] = {"kind": "vllm", "urls": ["http://127.0.0.1/v1"], "model": "m"}
    if path.startswith("jwt."):
        data["jwt"] = {"issuer": "i", "audience": "a", "jwks": "https://h/keys"}
    if ".shared." in path:
        kv_cache = {"host_tokens": 32, "shared": {"url": {"env": "URL"}}}
        data["backends"]["backends"]["engine"] = {"kv_cache": kv_cache}
    without = parse_contract(json.dumps(data))
    *parents, key = path.split(".")
    place = data
    for parent in parents:
        place = next(iter(place.values())) if parent == "NAME" else place.setdefault(parent, {})
    place[key] = KEYS[path]["default"]
    assert parse_contract(json.dumps(data)) == without


@pytest.mark.parametrize("name", PACKAGED)
def test_a_packaged_contract_is_clean_for_kvgate_and_for_editors(name):
    text = PACKAGED[name].read_text()
    assert check_text(text).diagnostics == ()
    Draft202012Validator(json.loads(schema_text())).validate(yaml.safe_load(text))


def test_the_starters_commented_tenant_works_once_uncommented():
    head, marker, tail = PACKAGED["starter.yaml"].read_text().partition("# tenants:")
    checked = check_text(head + re.sub("(?m)^# ", "", marker + tail))
    assert (checked.diagnostics, checked.contract.identity) == ((), "keys")


def test_the_default_contract_asks_nothing_of_a_client():
    contract = parse_contract(PACKAGED["default.yaml"].read_text())
    assert (contract.identity, contract.tenants, contract.guards.reject_without_tenant_id) == ("header", {}, False)
    assert [backend.model_names for backend in contract.backends.values()] == [()]
