"""Whatever a file holds, the result is a contract or a report, never an exception."""

import copy
from importlib.resources import files

import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from kvgate.policies.contract.load import check_text
from kvgate.policies.contract.schema import contract_schema, keys_of
from support.damage import examples, slots

TEXT = files("kvgate.contracts").joinpath("gpu.yaml").read_text() + (
    "plans: {p: &p {classes: [chat_short], quotas: {tokens_per_day: 9000}}}\n"
    "tenants:\n  a: {<<: *p, plan: p, backends: [main], api_keys: [{env: A}, {file: k}]}\nstate: {dir: d}\n"
)
DATA = yaml.safe_load(TEXT)
PIECES = [*"[]{}:,-?*&!|>'\"%@`#\\\t\n\r\0 \ufeff\ud800", "<<", "---", "*p", "!!bool ", "!!binary ", '"\\U00110000"']
WORDS = [path.rpartition(".")[2] for path, _ in keys_of(contract_schema())] + ["*", "batch", "main", "p", "route", ""]
values = st.recursive(
    st.sampled_from(WORDS) | st.sampled_from([None, True, 0, -1, 5, 0.5, 10**30, "1e99", "92%", "~x/y"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)


def assert_answered(content):
    checked = check_text(content)
    assert (checked.contract is None) == any(found.severity == "error" for found in checked.diagnostics)
    for found in checked.diagnostics:
        assert found.line >= 1
        assert found.end_column > found.column >= 1
        assert found.help
        assert found.code.encode() in str(found).encode()


def test_the_sample_that_gets_damaged_is_valid():
    assert check_text(TEXT).diagnostics == ()
    Draft202012Validator(contract_schema()).validate(DATA)


@examples(150)
@given(st.binary() | st.lists(st.sampled_from(PIECES) | st.sampled_from(WORDS)).map("".join))
def test_noise_is_answered(content):
    assert_answered(content)


@examples(150)
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 12), st.sampled_from(PIECES)), max_size=3))
def test_damaged_text_is_answered(edits):
    text = TEXT
    for at, removed, piece in edits:
        text = text[:at] + piece + text[at + removed :]
    assert_answered(text.encode(errors="surrogatepass"))


@examples(150)
@given(st.lists(st.tuples(st.integers(0, 1000), st.none() | st.sampled_from(WORDS), values), min_size=1, max_size=3))
def test_any_value_in_any_place_is_answered(edits):
    data = copy.deepcopy(DATA)
    for pick, new_key, value in edits:
        places = list(slots(data))
        parent, key = places[pick % len(places)]
        parent[new_key if new_key and isinstance(parent, dict) else key] = value
    assert_answered(yaml.safe_dump(data, sort_keys=False))
