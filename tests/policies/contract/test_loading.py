"""Good files: what they mean, however they are written."""

import codecs
import json
import pickle
from pathlib import Path

import pytest
import yaml

from kvgate.policies import Contract, ContractError, load_contract
from kvgate.policies.contract import model as m
from kvgate.policies.contract.load import check_text, parse_contract

MINIMAL = "service: s\ntraffic_classes:\n  chat: {max_prompt_tokens: 100, max_output_tokens: 10}\n"
FULL = f"""\
version: 1
service: shop
model_class: instruct
backends:
  big:
    model_names: [gpt-4o]
    engine:
      model: org/big
      device: cuda:1
      dtype: bfloat16
      quantization: int4
      kv_cache: {{tokens: 4096, dtype: int8, prefix_sharing: all}}
  small:
traffic_classes:
  chat:
    max_prompt_tokens: 2000
    max_output_tokens: 500
    priority: high
    p95_ttft_ms: 900
    p95_tpot_ms: 62.5
    reduce:
      output: {{min_tokens: 64}}
      prompt: keep_tail
    backend: big
    queue_policy: delay_or_route
    route_to: [small]
    max_queue_ms: 24000
    max_kv_percent: 60
identity: keys
plans:
  paid: {{weight: 3, classes: [chat], quotas: {{requests_per_minute: 60, tokens_per_day: 90000}}}}
tenants:
  acme:
    api_keys: [{{env: ACME_KEY}}, {{sha256: {"ab" * 32}}}]
    plan: paid
    backends: [big]
    quotas: {{requests_per_minute: 600}}
guards:
  reject_without_tenant_id: true
  reject_if_prompt_exceeds_class_budget: false
  reject_if_output_exceeds_class_budget: true
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
observability:
  max_tenant_labels: 5
  emit_per_request: [queue_time]
"""


def test_every_key_reaches_its_field():
    checked = check_text(FULL)
    paid = m.Terms(3.0, ("chat",), None, m.Quotas(requests_per_minute=60, tokens_per_day=90000))
    acme = m.Terms(3.0, ("chat",), ("big",), m.Quotas(requests_per_minute=600, tokens_per_day=90000))
    chat = m.TrafficClass(
        "chat", 2000, 500, m.Priority.HIGH, 900, 62.5, 64, m.PromptStrategy.KEEP_TAIL,
        "big", m.QueuePolicy.DELAY_OR_ROUTE, ("small",), 24000, 60,
    )  # fmt: skip
    assert checked.diagnostics == ()
    assert checked.contract == Contract(
        service="shop",
        model_class="instruct",
        backends={
            "big": m.BackendSpec(
                "big",
                m.EngineSpec("org/big", "cuda:1", 4096, "all", "checkpoint", "bfloat16", "int4", "int8"),
                ("gpt-4o",),
            ),
            "small": m.BackendSpec("small"),
        },
        traffic_classes={"chat": chat},
        identity="keys",
        identity_is_stated=True,
        plans={"paid": paid},
        tenants={"acme": m.Tenant("acme", acme, (m.KeySource("env", "ACME_KEY"), m.KeySource("sha256", "ab" * 32)))},
        guards=m.Guards(True, False, True, 92, True),
        observability=m.Observability(5, ("queue_time",)),
        digest=checked.contract.digest,
    )


def test_absent_keys_take_their_defaults():
    contract = parse_contract(MINIMAL)
    assert contract == Contract("s", {"chat": m.TrafficClass("chat", 100, 10)}, digest=contract.digest)


def test_each_of_a_tenants_terms_names_the_rule_that_set_it():
    assert parse_contract(FULL).tenants["acme"].terms.rules == {
        "weight": "plans.paid.weight",
        "classes": "plans.paid.classes",
        "backends": "tenants.acme.backends",
        "quotas.requests_per_minute": "tenants.acme.quotas.requests_per_minute",
        "quotas.tokens_per_day": "plans.paid.quotas.tokens_per_day",
    }


def test_a_key_implies_identity_by_keys_and_is_not_resolved(monkeypatch):
    monkeypatch.delenv("ACME_KEY", raising=False)
    contract = parse_contract(MINIMAL + "tenants: {acme: {api_keys: [{env: ACME_KEY}, {file: absent.txt}]}}")
    assert (contract.identity, contract.identity_is_stated) == ("keys", False)


SAVED_AS = {
    "bom": codecs.BOM_UTF8 + FULL.encode(),
    **{name: FULL.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")},
    "utf-16-be with bom": codecs.BOM_UTF16_BE + FULL.encode("utf-16-be"),
    "crlf": FULL.replace("\n", "\r\n"),
    "cr": FULL.replace("\n", "\r"),
    "utf-16 under a long comment in Japanese": f"# {'東京' * 3000}\n{FULL}".encode("utf-16-le"),
    "latin-1 comment": f"# café\n{FULL}".encode("latin-1"),
    "tabs after colons and at line ends": FULL.replace(": ", ":\t").replace("\n", "\t\n"),
    "no-break spaces": FULL.replace(" ", "\xa0"),
    "document markers": f"%YAML 1.2\n---\n{FULL}...\n---\n",
    "json": json.dumps(yaml.safe_load(FULL), indent="\t"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_file_is_saved_does_not_change_it(form):
    assert parse_contract(SAVED_AS[form]) == parse_contract(FULL)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("priority: high", "priority: High"),
        ("delay_or_route", "Delay-Or-Route"),
        ("cuda:1", "CUDA:1"),
        ("2000", '"2000"'),
        ("2000", "2000.0"),
        ("2000", "2e3"),
        ("2000", "!!int 2000"),
        ("24000", "24_000"),
        ("percent: 92", "percent: 92%"),
        ("percent: 92", "percent: '92 %'"),
        ("ms: 900", "ms: 900ms"),
        ("id: true", "id: Yes"),
        ("budget: false", "budget: 'off'"),
        ("[small]", "small"),
        ("ab" * 32, "AB" * 32),
        ("version: 1\n", ""),
        ("  small:\n", "  small: {engine: {device: auto}}\n"),
    ],
)
def test_a_spelling_with_one_meaning_gives_the_clean_contract(clean, typed):
    assert clean in FULL
    assert parse_contract(FULL.replace(clean, typed)) == parse_contract(FULL)


@pytest.mark.parametrize("name", ["no", "010", "1.10", "2026-13-01", "22:00", "0x_"])
def test_a_name_stays_text_whatever_yaml_would_make_of_it(name):
    contract = parse_contract(MINIMAL.replace("service: s", f"service: {name}") + f"tenants:\n  {name}:\n")
    assert (contract.service, list(contract.tenants)) == (name, [name])


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later():
    classes = parse_contract("""
service: s
traffic_classes:
  a: &a {max_prompt_tokens: &n 100, max_output_tokens: 10, priority: low}
  b: &b {max_prompt_tokens: 200, max_output_tokens: 20, p95_ttft_ms: *n}
  c: {max_output_tokens: 30, <<: [*a, *b], priority: high}
""").traffic_classes
    assert classes["c"] == m.TrafficClass("c", 100, 30, m.Priority.HIGH, 100)


def test_the_digest_follows_values_and_the_order_of_classes():
    other = "  long: {max_prompt_tokens: 200, max_output_tokens: 10}\n"
    texts = [MINIMAL, MINIMAL.replace("100", "101"), MINIMAL + other, MINIMAL.replace("  chat", other + "  chat")]
    assert len({parse_contract(text).digest for text in texts}) == len(texts)


def test_relative_paths_start_at_the_contracts_folder_and_leave_the_digest_alone(tmp_path, monkeypatch):
    text = MINIMAL + (
        "backends: {a: {engine: {model: ./weights}}, b: {engine: {model: org/hub}}, c: {engine: {model: ~/m}}}\n"
        "tenants: {acme: {api_keys: [{file: keys/acme}, {file: /run/acme}]}}\nstate: {dir: state}\n"
    )
    folder = tmp_path / "etc"
    folder.mkdir()
    (folder / "c.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    contract = load_contract("etc/c.yaml")
    models = [backend.engine.model for backend in contract.backends.values()]
    assert models == [str(folder / "weights"), "org/hub", str(Path.home() / "m")]
    assert [key.value for key in contract.tenants["acme"].api_keys] == [str(folder / "keys/acme"), "/run/acme"]
    assert (contract.state_dir, contract.path) == (folder / "state", folder / "c.yaml")
    assert contract.digest == parse_contract(text).digest


@pytest.mark.parametrize(
    "text",
    [
        MINIMAL + "backends: {a: {engine: {model: org/m}}, b: {engine: {model: org/m}}}",
        MINIMAL + "model_class: a\nbackends: {a: {model_names: [a, org/m], engine: {model: org/m}}}",
        MINIMAL.replace("chat", "default"),
        MINIMAL.replace("chat", "batch"),
    ],
)
def test_names_that_select_one_thing_do_not_clash(text):
    assert check_text(text).diagnostics == ()


def test_an_unreadable_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_contract(tmp_path / "absent.yaml")


def test_a_contract_error_is_its_report_and_crosses_processes():
    with pytest.raises(ContractError) as raised:
        parse_contract(MINIMAL + "guard: {}\n", "c.yaml")
    assert str(pickle.loads(pickle.dumps(raised.value))) == (
        "c.yaml:4:1: error[unknown-key]: unknown key `guard` in the contract\n"
        "  4 | guard: {}\n"
        "    | ^^^^^\n"
        "  help: did you mean `guards`?\n\n"
        "1 error"
    )
