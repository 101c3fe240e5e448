from pathlib import Path

import yaml
from markdown_it import MarkdownIt

from kvgate.cli import main
from kvgate.lab.diff.meaning import _parts
from kvgate.policies import load_contract
from kvgate.policies.contract.schema import contract_schema, keys_of
from support.planning import CHAT, PLAY, PROFILE, folder, run, write  # noqa: F401 (`folder` is a fixture)


def agents(per_second, seconds, turns):
    sessions = {"turns": turns, "added_tokens": 50, "pause_ms": 100}
    source = {"per_second": per_second, "prompt_tokens": 300, "output_tokens": 5, "sessions": sessions}
    Path("mix.yaml").write_text(yaml.safe_dump({"seconds": seconds, "sources": {"agent": source}}))
    return ["--trace", "mix.yaml", "--profile", PROFILE]


def changes(capsys, old, new):
    status, diff = run(capsys, "diff", old, new)
    assert status == 0
    return [tuple(change.values()) for change in diff["changes"]]


def test_spelling_defaults_and_the_files_folder_change_nothing(capsys):
    state = {"dir": "./usage"}
    new = write("moved/new.yaml", {"p95_ttft_ms": "900.0", "priority": "Normal"}, version=1, state=state)
    assert changes(capsys, write("old.yaml", state=state), new) == []


def test_changes_are_listed_by_key_with_what_they_mean(capsys):
    def terms(limit):
        tenants = {"a": {"plan": "free"}, "b": {"plan": "free", "quotas": {"tokens_per_day": 9000}}}
        return {"plans": {"free": {"quotas": {"tokens_per_day": limit}}}, "tenants": tenants}

    classes = {"bulk": {"max_prompt_tokens": 9, "max_output_tokens": 9}}
    classes["chat"] = CHAT | {"p95_ttft_ms": 500, "reduce": {"prompt": "keep_tail"}}
    backends = {"default": {"engine": {"kv_cache": {"tokens": 4096}}}}
    new = write("new.yaml", traffic_classes=classes, backends=backends, **terms(8000))
    assert [change[1:] for change in changes(capsys, write("old.yaml", **terms(7000)), new)] == [
        ("traffic_classes.chat.p95_ttft_ms", "900", "500", ["tighter"], []),
        ("traffic_classes.chat.reduce.prompt", None, "keep_tail", [], []),
        ("traffic_classes.bulk", None, "{max_prompt_tokens: 9, max_output_tokens: 9}", [], []),
        ("backends.default.engine.kv_cache.tokens", None, "4096", ["needs a restart"], []),
        ("plans.free.quotas.tokens_per_day", "7000", "8000", ["looser"], ["a"]),
        ("traffic_classes", "chat", "bulk, chat", ["a request that names no class gets the first that fits"], []),
    ]


def test_a_change_is_named_by_a_key_of_the_schema(capsys):
    def backends(url, key):
        return {"default": {"upstream": {"kind": "vllm", "urls": [url], "model": "m", "api_key": {"env": key}}}}

    old = write("up.yaml", backends=backends("http://a/v1", "A"))
    assert changes(capsys, old, write("new.yaml", backends=backends("http://b/v1", "B"))) == [
        ("changed", "backends.default.upstream.urls", "[http://a/v1]", "[http://b/v1]", [], []),
        ("changed", "backends.default.upstream.api_key", "{env: A}", "{env: B}", [], []),
    ]
    assert [change[:2] for change in changes(capsys, "old.yaml", old)] == [
        ("removed", "backends.default.engine"),
        ("added", "backends.default.upstream"),
    ]

    def leaves(value, path):
        parts = _parts(value)
        return [".".join(path)] if parts is None else [x for k in parts for x in leaves(parts[k], (*path, *k))]

    entries = {"traffic_classes": {"NAME": CHAT}, "plans": {"NAME": {}}, "tenants": {"NAME": {}}}
    for backend in ({}, backends("http://a/v1", "A")["default"]):
        contract = load_contract(write("new.yaml", backends={"other": backend}, **entries))
        paths = {path.replace("other", "NAME") for path in leaves(contract, ())}
        assert paths - {path for path, _ in keys_of(contract_schema())} == set()


def test_diff_names_whose_requests_change_decision(capsys):
    status, diff = run(capsys, "diff", "old.yaml", "old.yaml", *PLAY, "--rate", "50")
    assert (status, diff["effect"]["shifts"], diff["effect"]["new"]["kept"]) == (0, [], False)
    status, diff = run(capsys, "diff", "old.yaml", write("new.yaml", {"max_prompt_tokens": 1000}), *PLAY)
    [shift] = diff["effect"]["shifts"]
    assert (shift["tenant"], shift["requests"], shift["old_decision"]) == ("big", 15, "accept")
    assert shift["new_decision"] == "refuse (prompt_exceeds_class_budget)"
    assert (status, diff["effect"]["new"]["total"]["outcomes"]["rejected"]) == (1, 15)


def test_a_comment_keeps_users_text_as_text_and_stays_short(capsys):
    names = [f"`<b>@all|[x](y)\\|{index}{'w' * 100}" for index in range(300)]
    Path("trace.csv").write_text("at_s,prompt_tokens,output_tokens,tenant\n" + "".join(f"0,9,1,{n}\n" for n in names))
    main(["diff", "old.yaml", write("new.yaml", {"max_prompt_tokens": 5}), *PLAY])
    markdown = capsys.readouterr().out
    html = MarkdownIt().enable("table").render(markdown)
    assert "<td><code>`&lt;b&gt;@all|[x](y)" in html
    assert "<b>" not in html
    assert "of 300 requests are now rejected" in html
    assert "<a " not in html
    assert "more rows, which `--json` lists" in markdown
    assert len(markdown) < 65_536


def test_later_turns_are_compared_and_broken_sessions_fail_the_edit(capsys):
    tight = write("new.yaml", {"max_prompt_tokens": 320})
    arguments = ["diff", "old.yaml", tight, *agents(1, 5, 2)]
    count = run(capsys, *arguments)[1]["effect"]["old"]["sessions"]["offered"]
    assert main([*arguments, "--html", "report.html"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert f"| Old | {count} | {count} | 0 | 0 | | New | {count} | 0 | 0 | {count} |" in text
    assert f"{count} of {2 * count} requests change their decision" in text
    assert f"| class `chat` | {count} of {count} sessions now break midway (prompt_exceeds_class_budget) |" in text
    assert "Broken at a later one" in Path("report.html").read_text()
