"""Prices, spend limits, the options of a key, and `jwt`."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from kvgate.policies.contract.load import check_text, parse_contract

BASE = "service: s\ntraffic_classes: {chat: {max_prompt_tokens: 100, max_output_tokens: 10}}\n"
JWT = "jwt: {issuer: i, audience: a, jwks: 'https://id.example.com/keys'MORE}\n"
LIMITED = "tenants: {acme: {quotas: {cost_per_month: 500}}}\n"
EMBEDDER = "upstream: {kind: vllm, urls: ['http://h/v1'], model: m, task: embed}"


def priced(price, more=""):
    return f"backends: {{main: {{price: {{{price}}}, {more}}}, free: }}\n"


def keyed(options):
    return f"tenants: {{acme: {{api_keys: [{{env: KEY, {options}}}]}}}}\n"


USUAL = priced("input_per_million: 0.20, output_per_million: 6e-1")


def test_a_price_is_exact_and_its_spelling_does_not_change_the_digest():
    contract = parse_contract(BASE + USUAL + LIMITED)
    price = contract.backends["main"].price
    assert (price.cached_input_per_million, price.output_per_million) == (Decimal("0.2"), Decimal("0.6"))
    assert contract.digest == parse_contract(BASE + USUAL.replace("0.20", ".2") + LIMITED.replace("500", "5e2")).digest
    assert contract.digest != parse_contract(BASE + USUAL.replace("0.20", "0.200001") + LIMITED).digest


@pytest.mark.parametrize("written", ["2027-06-30", "2027-07-01T00:00:00Z", "2027-07-01 02:00+02:00"])
def test_a_date_lasts_to_its_end(written):
    [key] = parse_contract(BASE + keyed(f"name: ci, expires: {written}")).tenants["acme"].api_keys
    assert (key.name, key.expires) == ("ci", datetime(2027, 7, 1, tzinfo=UTC))


def test_a_jwt_section_alone_turns_tokens_on():
    contract = parse_contract(BASE + JWT.replace("MORE", ""))
    assert (contract.identity, contract.jwt.tenant_claim) == ("jwt", "sub")


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        (LIMITED, "missing-key", "no backend has a price"),
        (priced("input_per_million: 0, output_per_million: 0") + LIMITED, "missing-key", "no backend has a price"),
        (USUAL + LIMITED.replace("quotas", "backends: [free], quotas"), "unused-setting", "may use has a price"),
        (USUAL + LIMITED.replace("500", "0"), "out-of-range", "above 0"),
        (priced("input_per_million: 1"), "missing-key", "needs `output_per_million`"),
        (priced("output_per_million: 1"), "missing-key", "needs `input_per_million`"),
        (priced("input_per_million: 1, output_per_million: 1", EMBEDDER), "unused-setting", "generates no tokens"),
        (USUAL.replace("0.20", "0.2, cached_input_per_million: 2"), "contradiction", "more than an uncached"),
        (USUAL.replace("0.20", "0.0000002"), "out-of-range", "more than 6 decimals"),
        (USUAL.replace("0.20", "1.875"), "ambiguous-value", "write 1.8750 or 1875"),
        (USUAL.replace("0.20", "-1"), "out-of-range", "at least 0"),
        (USUAL.replace("0.20", "1e99"), "out-of-range", "at most"),
        (USUAL.replace("0.20", "$0.20"), "wrong-type", "is a number"),
        (keyed("expires: 2027-02-30"), "invalid-value", "not a date that exists"),
        (keyed("expires: 9999-12-31"), "invalid-value", "before 9999"),
        (keyed("expires: 30/06/2027"), "invalid-value", "as in 2027-06-30"),
        (keyed("expires: 2027-06-30T12:00:00"), "invalid-value", "with its zone"),
        (keyed("name: two words"), "invalid-value", "ASCII letters"),
        (keyed("expiry: 2027-06-30"), "wrong-type", "beside it may stand `name` and `expires`"),
        ("identity: jwt\n", "missing-key", "needs a `jwt` section"),
        ("identity: header\n" + JWT.replace("MORE", ""), "contradiction", "checks no token"),
        ("jwt: {issuer: i, jwks: 'https://h/keys'}\n", "missing-key", "needs `audience`"),
        (JWT.replace("MORE", ", plan_claim: plan"), "contradiction", "no `plans`"),
        (JWT.replace("MORE", "") + keyed("name: ci"), "unused-setting", "these keys will not work"),
    ],
)
def test_a_mistake_gets_one_diagnostic_that_names_it(text, code, words):
    [found] = check_text(BASE + text).diagnostics
    assert found.code == code
    assert words in f"{found.message} {found.help}"
