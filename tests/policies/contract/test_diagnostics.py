"""Bad files: each mistake gets one diagnostic, at its place, that names the cause and a fix."""

import re

import pytest

from kvgate.policies.contract.diagnostics import Code
from kvgate.policies.contract.load import check_text
from kvgate.policies.contract.schema import contract_schema, keys_of
from kvgate.policies.contract.source import MAX_ERRORS, MAX_FILE_BYTES

BASE = "service: s\ntraffic_classes:\n  chat:\n    max_prompt_tokens: 100\n    max_output_tokens: 10\n"
TWO = "backends: {main: {}, spare: {}}\n"
KEYED = "tenants:\n  a: {api_keys: [{env: A}]}\n"


def upstream(kind="vllm", url="http://h/v1", more=""):
    return BASE + f"backends:\n a: {{upstream: {{kind: {kind}, model: m,\n  urls: ['{url}']}}{more}}}"


def in_class(*lines):
    return BASE + "".join(f"    {line}\n" for line in lines)


def limit(value):
    return BASE.replace("100", value)


def bomb(template):
    return "a0: &a0 {x: 1}\n" + "".join(template.format(n=n + 1, last=f"*a{n}") for n in range(40))


# The file, the code, the text under the carets, and words of the message or help.
CASES = [
    (BASE.encode().replace(b"e: s", b"e: caf\xe9"), "encoding", "caf\ufffd", "save the file as UTF-8"),
    (BASE + "\0", "encoding", "\0", "U+0000"),
    (BASE + "# a\u2028guards: {}", "encoding", "\u2028", "U+2028"),
    (BASE + "jwt:\n issuer: i\n audience: a\n jwks: http://h/k", "plain-http", "http://h/k", "use https://"),
    ("# nothing\n", "syntax", "#", "kvgate init"),
    (BASE + "\tpriority: low\n", "syntax", " ", "tabs"),
    (BASE + "---\nservice: t\n", "syntax", "---", "second YAML document"),
    (BASE + "tenants:\n  *: {}\n", "syntax", ":", '"*"'),
    (BASE + "model_class: 'x\n", "syntax", "'", "never closed"),
    (BASE + 'state: {dir: "C:\\kvgate"}', "syntax", "k", "single quotes"),
    (BASE + 'model_class: "\\UFFFFFFFF"', "syntax", "F", "out of range"),
    (in_class("route_to: [batch", "priority: low"), "syntax", ":", "bracket opened on line 6"),
    (in_class("priority:low", "p95_ttft_ms: 5"), "syntax", "p", "space after the colon"),
    ('// exported\n{\n  "service": "s"\n}', "syntax", ":", "start a comment with #"),
    (BASE + "<<<<<<< HEAD\nx: 1\n", "syntax", "<", "merge conflict"),
    (BASE + "model_class: !ENV x", "syntax", "!ENV x", "tags"),
    (BASE + "guards: &g {x: *g}", "syntax", "*g", "anchor"),
    (in_class("<<: 5"), "syntax", "<<", "merges mappings"),
    (BASE + "#" * MAX_FILE_BYTES, "limit-exceeded", "", "larger than"),
    ("[" * 100_000, "limit-exceeded", "[", "32 levels"),
    ("- " * 100_000, "limit-exceeded", "-", "32 levels"),
    (bomb("a{n}: &a{n} [{last}, {last}]\n"), "limit-exceeded", "*a14", "aliases"),
    (bomb("a{n}: &a{n} {{<<: [{last}, {last}]}}\n"), "limit-exceeded", "*a14", "aliases"),
    (limit("9" * 5000), "limit-exceeded", "9" * 4073, "4096 characters"),
    (in_class("max_prompt_tokens: 5"), "duplicate-key", "max_prompt_tokens", "already set on line 4"),
    (BASE + "  'chat': {}\n", "duplicate-key", "'chat'", "already set on line 3"),
    (BASE + "plans: {p: {classes: [chat, 'chat']}}", "duplicate-item", "'chat'", "twice"),
    (BASE.replace("max_prompt", "max_promt"), "unknown-key", "max_promt_tokens", "did you mean `max_prompt_tokens`?"),
    (in_class("Priority: low"), "unknown-key", "Priority", "did you mean `priority`?"),
    (in_class("colour: red"), "unknown-key", "colour", "choose from max_prompt_tokens,"),
    (in_class("queue_policy: route", "route_too: batch"), "unknown-key", "route_too", "`route_to`"),
    (in_class("min_tokens: 5"), "unknown-key", "min_tokens", "under `traffic_classes.NAME.reduce.output`"),
    (BASE + "reject_without_tenant_id: true", "unknown-key", "reject_without_tenant_id", "under `guards`"),
    (BASE + "tenants: {a: {tokens_per_day: 5}}", "unknown-key", "tokens_per_day", "`tenants.NAME.quotas`"),
    (BASE + "x-shared: &shared {priority: low}", "unknown-key", "x-shared", "anchor"),
    (BASE.replace("    max_output_tokens: 10\n", ""), "missing-key", "chat", "needs `max_output_tokens`"),
    (in_class("queue_policy: route"), "missing-key", "route", "needs `route_to`"),
    (in_class("p95_ttft_ms:"), "wrong-type", "p95_ttft_ms", "has nothing"),
    (in_class("p95_ttft_ms: 2s"), "wrong-type", "2s", "milliseconds"),
    (in_class("p95_ttft_ms: .nan"), "wrong-type", ".nan", "is a number"),
    (limit("1.5"), "wrong-type", "1.5", "whole number"),
    (BASE + "guards: {reject_without_tenant_id: 1}", "wrong-type", "1", "true or false"),
    (BASE + "tenants: [a, b]", "wrong-type", "tenants", "without dashes"),
    (BASE + "  priority: high\n", "wrong-type", "high", "indent this key"),
    ("just words", "wrong-type", "just words", "takes a mapping"),
    (in_class("priority: hihg"), "invalid-value", "hihg", "did you mean `high`?"),
    (in_class("priority: \u201chigh\u201d"), "invalid-value", "\u201chigh\u201d", "curly quotes"),
    (limit("${LIMIT}"), "invalid-value", "${LIMIT}", "placeholder"),
    (BASE + 'model_class: "a\\r\\nb"', "invalid-value", '"a\\r\\nb"', "U+000D"),
    (BASE.replace("chat", "my chat"), "invalid-value", "my chat", "ASCII letters"),
    (BASE + "backends: {a: {engine: {device: gpu}}}", "invalid-value", "gpu", "cuda:N"),
    (BASE + "observability: {emit_per_request: [queue_tme]}", "invalid-value", "queue_tme", "`queue_time`"),
    (limit("010"), "ambiguous-value", "010", "octal"),
    (limit("2,000"), "ambiguous-value", "2,000", "comma"),
    (limit("2.000"), "ambiguous-value", "2.000", "thousands"),
    (limit("32k"), "ambiguous-value", "32k", "1024"),
    (BASE + "plans: {p: {quotas: {requests_per_minute: 2,000}}}", "ambiguous-value", "000", "comma"),
    (in_class("max_kv_percent: 0.92"), "ambiguous-value", "0.92", "write 92% or 0.92%"),
    (in_class("max_kv_percent: 1"), "ambiguous-value", "1", "write 100% or 1%"),
    (in_class("max_kv_percent: 101"), "out-of-range", "101", "at most 100"),
    (limit("-1"), "out-of-range", "-1", "at least 1"),
    (BASE + "plans: {p: {quotas: {requests_per_minute: 0}}}", "out-of-range", "0", "no request could pass"),
    (BASE + "plans: {p: {quotas: {tokens_per_day: 1}}}", "out-of-range", "1", "no request could pass"),
    (BASE + "plans: {p: {classes: []}}", "out-of-range", "classes", "is empty"),
    (BASE + "tenants:\n", "out-of-range", "tenants", "is empty"),
    ("version: 2\nroutes: {}\n", "unsupported", "2", "upgrade kvgate"),
    (upstream(more=", engine: {}"), "contradiction", "upstream", "not both"),
    (upstream(kind="llama.cpp, adapters: [x]"), "unused-setting", "adapters", "a server and a backend of its own"),
    (upstream(kind="vllm, forward_fields: [my_own, cache_salt]"), "guarded-field", "cache_salt", "remove it"),
    (upstream(kind="vllm, forward_fields: [mine yours]"), "invalid-value", "mine yours", "[mine, yours]"),
    (upstream(kind="vlm"), "invalid-value", "vlm", "did you mean `vllm`"),
    (BASE + "backends: {a: {upstream: {kind: vllm, urls: http://h/v1}}}", "missing-key", "upstream", "needs `model`"),
    (BASE + "backends: {a: {engine: {device: cpu, quantization: fp8}}}", "invalid-value", "fp8", "need a GPU"),
    (BASE + "backends: {a: {engine: {device: cuda, kv_cache: {dtype: float32}}}}", "invalid-value", "float32", "GPU"),
    (BASE + "backends: {a: {engine: {quantization: int-8}}}", "invalid-value", "int-8", "`int8`"),
    (BASE + "backends: {a: {engine: {kv_cache: {dtype: fp8}}}}", "invalid-value", "fp8", "cannot be"),
    (BASE + "state: {redis: {}}", "missing-key", "redis", "url"),
    (BASE + "state: {on_outage: refuse}", "unused-setting", "on_outage", "no `redis`"),
    (in_class("backend: mian") + TWO, "unknown-name", "mian", "did you mean `main`?"),
    (in_class("queue_policy: route", "route_to: [spare, bacth]") + TWO, "unknown-name", "bacth", "`batch`"),
    (BASE + "plans: {free: {}}\ntenants: {a: {plan: fre}}", "unknown-name", "fre", "did you mean `free`?"),
    (BASE + "tenants: {a: {plan: free}}", "unknown-name", "free", "define it under `plans`"),
    (BASE + "tenants: {a: {classes: [caht]}}", "unknown-name", "caht", "did you mean `chat`?"),
    (BASE + "tenants: {a: {backends: [main]}}", "unknown-name", "main", "choose from default"),
    (BASE + "plans: {p: {classes: [Chat]}}", "unknown-name", "Chat", "did you mean `chat`?"),
    (BASE + TWO + "plans: {p: {backends: [spar]}}", "unknown-name", "spar", "did you mean `spare`?"),
    (BASE + "backends: {chat: {}}", "name-clash", "chat", "backend `chat` and class `chat`"),
    (BASE + "model_class: chat", "name-clash", "chat", "backend `default` and class `chat`"),
    (BASE + TWO + "model_class: spare", "name-clash", "spare", "backend `spare` and backend `main`"),
    (BASE + "backends: {a: {model_names: [x]}, b: {model_names: ['x']}}", "name-clash", "'x'", "both"),
    (BASE + "backends: {a: {model_names: ['o/m']}, b: {engine: {model: o/m}}}", "name-clash", "'o/m'", "both"),
    (BASE + "backends: {batch: {}}", "reserved-name", "batch", "background lane"),
    (in_class("backend: main", "queue_policy: route", "route_to: 'main'") + TWO, "contradiction", "'main'", "already"),
    (in_class("queue_policy: route", "route_to: [default]"), "contradiction", "default", "already runs"),
    (in_class("reduce: {output: {min_tokens: 11}}"), "contradiction", "11", "write 10 or less"),
    (BASE + "identity: keys", "contradiction", "keys", "no tenant has a key"),
    (BASE + KEYED + '  "*": {}', "contradiction", '"*"', "identity: header"),
    (in_class("backend: main") + TWO + "tenants: {a: {backends: [spare]}}", "contradiction", "a", "may not use"),
    (BASE + "tenants: {a: {api_keys: [hunter2]}}", "literal-key", "*******", "{env: NAME}"),
    (BASE + KEYED + "  b: {api_keys: [{env: A}]}", "shared-key", "{", "`b` has the same API key as `a` on line 7"),
    (in_class("route_to: [batch]"), "unused-setting", "route_to", "never routes"),
    (in_class("queue_policy: refuse", "max_queue_ms: 5"), "unused-setting", "max_queue_ms", "never waits"),
    (BASE + KEYED + "identity: header", "unused-setting", "api_keys", "any caller"),
    (BASE + KEYED + "  b: {}", "unused-setting", "b", "nobody can call"),
    (BASE + "tenants: {a: {quotas: {tokens_per_minute: 109}}}", "quota-too-small", "109", "raise it to 110"),
    (
        BASE + "backends: {a: {engine: {kv_cache: {host_tokens: 199,\n  shared: {url: {env: U}}}}}}",
        "host-tier-too-small",
        "199",
        "raise it to 200",
    ),
    (BASE + "tenants: {other: {}}", "shared-label", "other", "max_tenant_labels"),
    (in_class("queue_policy: delay_or_route"), "no-route", "delay_or_route", "only delays"),
]


@pytest.mark.parametrize(("text", "code", "marked", "words"), CASES, ids=[f"{c[1]}: {c[3]}" for c in CASES])
def test_one_mistake_gets_one_diagnostic_at_its_place(text, code, marked, words):
    checked = check_text(text)
    [found] = checked.diagnostics
    assert found.code == code
    assert found.source_line[found.column - 1 : found.end_column - 1] == marked
    assert words in f"{found.message} {found.help}"
    assert (checked.contract is None) == (found.severity == "error")


def test_the_cases_cover_every_code():
    assert {case[1] for case in CASES} == {code for code in Code if "profile" not in code.summary}


def test_problems_of_every_stage_come_at_once_in_file_order():
    text = in_class("priority: urgent", "priority: low", "p95_tft_ms: 1", "backend: x", "max_queue_ms: 010")
    assert [(found.line, found.code) for found in check_text(text).diagnostics] == [
        (6, "invalid-value"),
        (7, "duplicate-key"),
        (8, "unknown-key"),
        (9, "unknown-name"),
        (10, "ambiguous-value"),
    ]


def test_a_bad_list_item_does_not_shift_the_places_of_the_next():
    text = BASE + "plans:\n  p:\n    classes:\n      - {}\n      - chat\n      - chat\n      - nope\n"
    assert [(found.line, found.code) for found in check_text(text).diagnostics] == [
        (9, "wrong-type"),
        (11, "duplicate-item"),
        (12, "unknown-name"),
    ]


@pytest.mark.parametrize(
    "path", [path for path, _ in keys_of(contract_schema()) if not re.search(r"\[]|(api_key|url)\.", path)]
)
def test_a_misspelled_key_at_any_depth_fails_with_its_line_and_the_right_name(path):
    *parents, key = path.split(".")
    lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate([*parents, key + key[-1]])]
    checked = check_text("\n".join(lines) + " 1", "c.yaml")
    [found] = [found for found in checked.diagnostics if found.code == "unknown-key"]
    assert checked.contract is None
    assert (found.file, found.line, found.help) == ("c.yaml", len(lines), f"did you mean `{key}`?")


def test_a_flood_of_errors_is_cut_short_and_says_so():
    found = check_text(BASE + "".join(f"k{n}: 1\n" for n in range(MAX_ERRORS * 2))).diagnostics
    assert (len(found), found[-1].code) == (MAX_ERRORS + 1, "limit-exceeded")


@pytest.mark.parametrize(
    "text",
    [
        "tenants:\n  a:\n    api_keys: [SECRET]",
        "tenants:\n  a:\n    api_keys: SECRET",
        "tenants:\n  a:\n    api_keys:\n    - SECRET\n    - SECRET",
        "tenants:\n  a:\n    api_keys:\n      - SECRET:\n",
        "tenants:\n  a:\n    api_keys:\n      - {SECRET, SECRET}\n",
        "tenants:\n  a:\n    api_keys:\n      - value: SECRET\n",
        "tenants:\n  a:\n    api_keys:\n      - env: SECRET\n",
        "tenants:\n  a:\n    api_keys:\n      - sha256: SECRET\n",
        "tenants:\n  a:\n    api_keys:\n      - 'SECRET\n",
        "tenants:\n  a:\n    api_keys:\n    SECRET\n    weight: 1",
        "tenants:\n  a:\n    api_keys:\n\t- SECRET\n",
        "tenants:\n  a: {api_keys: [SECRET], wieght: 2}",
        "tenants:\n  a: {api_keys: [{env: A}], SECRET}",
        "tenants:\n  a: {api_key: SECRET}",
        "tenants:\n  a: {credential: SECRET}",
        "tenants:\n  a: SECRET",
        "x: &k SECRET\ntenants:\n  a:\n    api_keys: [*k]",
        "api_key: SECRET",
        "backends: {a: {upstream: {api_key: SECRET}}}",
        "backends: {a: {upstream: {api_key: {env: SECRET}}}}",
        "backends: {a: {upstream: {urls: ['https://me:SECRET@127.0.0.1/v1']}}}",
        "backends: {a: {upstream: {urls: ['https://127.0.0.1/v1?code=SECRET']}}}",
        "state: {redis: {url: 'redis://:SECRET@cache'}}",
    ],
)
def test_a_key_written_in_the_file_is_never_repeated(text):
    checked = check_text(BASE + text.replace("SECRET", "live-Zq81xWv0"))
    assert checked.contract is None
    assert "Zq81" not in repr(checked.diagnostics)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("127.0.0.1:8000", "write it as in http://"),
        ("http://127.0.0.1:99999/v1", "cannot exist"),
        ("http://a..b/v1", "cannot exist"),
        ("http://127.0.0.1:8000", "end it with /v1"),
        ("http://127.0.0.1:8000/v1/chat/completions", "end it with /v1"),
    ],
)
def test_a_url_that_is_no_servers_base_is_an_error(url, advice):
    [found] = check_text(upstream(url=url)).diagnostics
    assert advice in str(found)


def test_a_report_carries_no_terminal_escapes_and_shows_the_fault_in_a_long_line():
    escapes = check_text(BASE + '"\\e[2J": 1 # \u202e').diagnostics + check_text(BASE + "\x1b[2J").diagnostics
    assert [all(line.isprintable() for line in str(found).split("\n")) for found in escapes] == [True, True]
    [found] = check_text(BASE + f"guards: {{{' ' * 500}nope: 1}}").diagnostics
    _, shown, carets, _ = str(found).split("\n")
    assert shown.index("nope") == carets.index("^^^^") < 160
