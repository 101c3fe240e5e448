import codecs
import json

import openai
import pytest

from support.batches import (
    COMPLETIONS,
    QUICK,
    as_tenant,
    ended,
    held_by,
    line,
    lines,
    results,
    start,
    texts,
    upload,
    wait_for,
)
from support.gate import until
from support.server import reply_to, serving, user

GOOD = json.loads(line("good"))


def changed(**fields):
    return json.dumps(GOOD | {"custom_id": "bad"} | fields).encode()


def test_a_job_answers_every_line_in_order_through_the_lane(server, client, tenant):
    created = start(client, lines(520, max_tokens=2), metadata={"team": "évals"})
    assert (created.status, created.expires_at - created.created_at) == ("validating", 24 * 3600)
    batch = ended(client, created)
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    assert (batch.metadata, batch.model) == ({"team": "évals"}, server.model)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {"total": 520, "completed": 520, "failed": 0}
    assert texts(client, batch) == [(f"id-{index}", reply_to(f"Prompt {index}", 2)) for index in range(520)]

    responses = [row["response"] for row in results(client, batch.output_file_id)]
    assert batch.usage.input_tokens == sum(response["body"]["usage"]["prompt_tokens"] for response in responses)
    assert batch.usage.total_tokens == batch.usage.input_tokens + 1040
    record = server.record(responses[-1]["request_id"])
    assert (record["tenant"], record["batch"]) == (tenant, True)
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"


def test_a_chat_job_keeps_its_output_as_long_as_asked(client):
    request = GOOD | {"url": "/v1/chat/completions", "body": {"messages": user("[[Bonjour]]")}}
    expiry = {"anchor": "created_at", "seconds": 7200}
    batch = ended(client, start(client, json.dumps(request).encode(), request["url"], output_expires_after=expiry))
    [row] = results(client, batch.output_file_id)
    assert (row["error"], row["response"]["status_code"]) == (None, 200)
    assert row["response"]["body"]["choices"][0]["message"]["content"] == "Bonjour"
    file = client.files.retrieve(batch.output_file_id)
    assert file.expires_at - file.created_at == 7200


def test_the_class_header_of_a_job_holds_for_its_lines(server, tenant):
    client = as_tenant(server, tenant, **{"X-Traffic-Class": "brief"})
    assert texts(client, ended(client, start(client, line("a")))) == [("a", reply_to("Hello", 2))]
    with pytest.raises(openai.BadRequestError, match="names 'none'"):
        start(as_tenant(server, tenant, **{"X-Traffic-Class": "none"}), line("a"))


def test_a_bom_crlf_blank_lines_and_no_last_newline_are_ordinary(client):
    separator = line("c", "[[x]]\u2028").replace(b"\\u2028", "\u2028".encode())
    content = codecs.BOM_UTF8 + line("a") + b"\r\n\r\n \t\n" + codecs.BOM_UTF8 + line("b") + b"\n" + separator
    batch = ended(client, start(client, content))
    assert (batch.request_counts.total, batch.errors) == (3, None)
    numbers = [(row["custom_id"], row["line"]) for row in results(client, batch.output_file_id)]
    assert numbers == [("a", 1), ("b", 4), ("c", 5)]


def test_a_bad_line_is_reported_by_its_number_and_the_rest_run(client):
    bad = [
        (b'{"custom_id": "cut', "invalid_json_line", None),
        (b"[1]", "invalid_json_line", None),
        (b"[" * 4000, "invalid_json_line", None),
        (b'{"custom_id": "caf\xe9"}', "invalid_encoding", None),
        (line("long", "x" * 10_000), "line_too_long", None),
        (line("good"), "duplicate_custom_id", "custom_id"),
        (changed(custom_id=None), "missing_custom_id", "custom_id"),
        (changed(custom_id=7), "invalid_request", "custom_id"),
        (changed(custom_id="\ud83d"), "invalid_request", "custom_id"),
        (changed(method="GET"), "invalid_method", "method"),
        (changed(url="/v1/chat/completions"), "mismatched_url", "url"),
        (changed(body=None), "invalid_request", "body"),
        (changed(headers={}), "invalid_request", "headers"),
        (line("streamed", stream=True), "invalid_request", "body.stream"),
    ]
    refused = [line("hot", temperature=-1), line("half", "\ud83d"), line("large", "x" * 1001)]
    content = b"\n".join([line("good"), b"", *(text for text, _, _ in bad), *refused, line("last")])
    batch = ended(client, start(client, content))

    assert (batch.status, batch.request_counts.failed) == ("completed", len(bad) + 3)
    assert [name for name, _ in texts(client, batch)] == ["good", "last"]
    expected = [(number, code, param) for number, (_, code, param) in enumerate(bad, 3)]
    assert [(error.line, error.code, error.param) for error in batch.errors.data] == expected
    assert all(error.message.startswith(f"Line {error.line}") for error in batch.errors.data)
    rows = results(client, batch.error_file_id)
    assert [row["error"] for row in rows[:-3]] == [error.to_dict() for error in batch.errors.data]
    assert [(row["line"], row["custom_id"], row["response"]["status_code"]) for row in rows[-3:]] == [
        (17, "hot", 400),
        (18, "half", 400),
        (19, "large", 400),
    ]


def test_a_result_names_the_fields_of_its_line_that_were_left_out(server):
    client = server.openai
    batch = ended(client, start(client, b"\n".join([line("odd", mood="glad"), line("plain")])))
    responses = [row["response"] for row in results(client, batch.output_file_id)]
    assert [response.get("ignored_fields") for response in responses] == [["mood"], None]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty_file"),
        (codecs.BOM_UTF8 + b"\r\n", "empty_file"),
        (line("a").decode().encode("utf-16"), "invalid_encoding"),
        (lines(1201), "too_many_lines"),
        (b"\n" * 201_000, "too_many_lines"),
        (b"prompt,max_tokens\n" * 200, "invalid_json_line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_nothing_to_run_fails_and_says_why(client, content, code):
    batch = ended(client, start(client, content))
    assert (batch.status, batch.errors.data[0].code, batch.output_file_id) == ("failed", code, None)
    assert batch.failed_at
    assert len(batch.errors.data) <= 100


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"completion_window": "1h"}, "completion_window"),
        ({"metadata": {str(key): "" for key in range(17)}}, "metadata"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 60}}, "output_expires_after.seconds"),
        ({"extra_body": {"tenant_id": "acme"}}, "tenant_id"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(client, fields, param):
    usual = {"input_file_id": upload(client, line("a")).id, "endpoint": COMPLETIONS, "completion_window": "24h"}
    with pytest.raises(openai.BadRequestError) as refused:
        client.batches.create(**usual | fields)
    assert refused.value.param == param


def test_jobs_are_listed_newest_first_by_pages(client):
    ids = [ended(client, start(client, line("a"))).id for _ in range(3)]
    assert [batch.id for batch in client.batches.list(limit=2)] == ids[::-1]
    with pytest.raises(openai.ConflictError, match="is completed"):
        client.batches.cancel(ids[0])


def run_part(server, client):
    """Leaves the gate shut on a job that has some of its results."""
    server.gate.shut()
    batch = start(client, lines(200))
    server.gate.allow(10)
    return wait_for(client, batch, lambda now: now.request_counts.completed)


def check_partial(client, batch, code):
    done, cut = results(client, batch.output_file_id), results(client, batch.error_file_id)
    assert batch.request_counts.to_dict() == {"total": 200, "completed": len(done), "failed": len(cut)}
    assert done
    assert {row["error"]["code"] for row in cut} == {code}
    assert sorted(row["custom_id"] for row in done + cut) == sorted(f"id-{index}" for index in range(200))


def test_a_cancelled_job_keeps_what_it_has(server, client):
    batch = run_part(server, client)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = ended(client, batch)
    assert batch.cancelling_at <= batch.cancelled_at
    assert client.batches.cancel(batch.id) == batch
    check_partial(client, batch, "batch_cancelled")


def test_a_job_outlives_the_deletion_of_its_input(server, client):
    batch = run_part(server, client)
    client.files.delete(batch.input_file_id)
    server.gate.open()
    assert ended(client, batch).request_counts.completed == 200
    until(lambda: not list(server.contract.parent.rglob(batch.input_file_id)))


def test_a_job_waits_for_its_tenant_to_return_until_its_window_ends(tmp_path):
    both = {"anonymous": {"weight": 1}, "acme": {"weight": 1}, "beta": {"weight": 1}}
    with serving(tmp_path, limits=QUICK, tenants=both) as server:
        acme, beta = as_tenant(server, "acme"), as_tenant(server, "beta")
        second = run_part(server, beta)
        first = start(acme, lines(200))
        server.reload(tenants={"anonymous": {"weight": 1}})
        server.gate.open()
        until(lambda: held_by(server) == ["unknown_tenant"] * 2 and not server.backend()["batch_lane"])

        server.reload(tenants={"anonymous": {"weight": 1}, "acme": {"weight": 1}})
        assert ended(acme, first).request_counts.completed == 200
        server.skip(24 * 3600)
        until(lambda: not held_by(server))
        server.reload(tenants=both)
        batch = ended(beta, second)
        assert (batch.status, bool(batch.expired_at)) == ("expired", True)
        check_partial(beta, batch, "batch_expired")


def test_tenants_share_the_lane_by_weight_and_one_out_of_quota_holds_nobody_up(tmp_path):
    tenants = {"double": {"weight": 2}, "poor": {"quotas": {"requests_per_minute": 2}}, "*": {"weight": 1}}
    with serving(tmp_path, limits=QUICK, tenants=tenants, sizes={"step_sequences": 6}) as server:
        poor, single, double = (as_tenant(server, name) for name in ("poor", "single", "double"))
        waiting = wait_for(poor, start(poor, lines(50)), lambda now: now.request_counts.completed)
        server.wait_for_free_blocks()
        server.gate.shut()
        server.skip(2)
        batches = [(single, start(single, lines(100)))]
        until(lambda: server.backend()["batch_lane"] == 12, "twice what the engine runs")
        batches += [(single, start(single, lines(100))), (double, start(double, lines(200)))]
        until(lambda: server.backend()["batch_lane"] >= 12 + 2 + 8, "the newcomers' shares")
        for answered in range(10, 130, 6):  # a few steps at a time, so that the engine is what limits them
            until(lambda: server.backend()["batch_lane"] >= 12)
            server.gate.allow(5)
            until(lambda answered=answered: len(server.records()) >= answered - 6)

        order = [record["tenant"] for record in server.records()][30:]
        assert 1.5 < order.count("double") / order.count("single") < 2.7
        counts = poor.batches.retrieve(waiting.id).request_counts
        assert (counts.completed < 50, counts.failed) == (True, 0)
        for client, batch in [(poor, waiting), *batches]:
            ended(client, client.batches.cancel(batch.id))
