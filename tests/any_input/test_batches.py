"""Whatever is uploaded, each line of a job ends with a result or with an error that says where it is."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.batches import COMPLETIONS, ended, lines, start, upload
from support.damage import damaged, examples, json_lines, written
from support.soundness import assert_answered, assert_names_its_cause, no_error_logged, strict_json

BODY = {"prompt": "Hi", "max_tokens": 2, "n": 2, "task_type": "chat", "logprobs": 1, "stop": ["zz"]}
LINES = [{"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": BODY} for name in "ab"]
JOB = {
    "input_file_id": "FILE",
    "endpoint": COMPLETIONS,
    "completion_window": "24h",
    "metadata": {"a": "b"},
    "output_expires_after": {"anchor": "created_at", "seconds": 3600},
}
PARTS = [
    {"name": "purpose", "data": "batch"},
    {"name": "expires_after[anchor]", "data": "created_at"},
    {"name": "expires_after[seconds]", "data": 3600},
    {"name": "file", "filename": "in.jsonl", "data": "{}"},
]
FORM = "multipart/form-data; boundary=edge"


def form_of(parts):
    def text(value):
        return value if isinstance(value, str) else written(value)

    content = ""
    for part in (part if isinstance(part, dict) else {"data": part} for part in parts):
        options = "".join(f'; {key}="{text(value)}"' for key, value in part.items() if key != "data")
        content += f"--edge\r\nContent-Disposition: form-data{options}\r\n\r\n{text(part.get('data'))}\r\n"
    return f"{content}--edge--\r\n".encode(errors="surrogatepass")


@pytest.fixture(autouse=True)
def left_idle(server):
    with no_error_logged():
        yield
        server.check_idle()


@examples(60)
@given(
    damaged(PARTS, form_of, words=["filename*", "name*0", "utf-16''%ff", "x''%"]),
    st.sampled_from([FORM] * 8 + [FORM[:-4], f"{FORM}{'e' * 300}", f"{FORM}; a*0*=x'y'%; a*=b"]),
)
@example(form_of(PARTS), FORM)
def test_any_upload_is_stored_or_refused(server, content, content_type):
    with no_error_logged():
        reply = server.http.post("/v1/files", content=content, headers={"content-type": content_type})
        assert_answered(reply)
        assert reply.status_code == 200 or (content, content_type) != (form_of(PARTS), FORM)
        if reply.status_code == 200:
            path = f"/v1/files/{reply.json()['id']}"
            assert server.http.get(path).json() == reply.json()
            assert len(server.http.get(f"{path}/content").content) == reply.json()["bytes"]
            server.http.delete(path).raise_for_status()
    assert not list((server.contract.parent / "state").rglob("*draft*"))


@pytest.fixture(scope="module")
def stored(server):
    return upload(server.openai, lines(1))


@examples(40)
@given(damaged(JOB))
@example(written(JOB).encode())
def test_any_job_is_run_or_refused(server, stored, body):
    with no_error_logged():
        reply = server.http.post("/v1/batches", content=body.replace(b"FILE", stored.id.encode()))
        assert_answered(reply)
        assert reply.status_code == 200 or body != written(JOB).encode()
        if reply.status_code == 200:
            assert ended(server.openai, server.openai.batches.retrieve(reply.json()["id"])).status == "completed"


@examples(25)
@given(damaged(LINES, json_lines).filter(bool))
def test_every_line_of_any_file_is_accounted_for(server, content):
    with no_error_logged():
        batch = ended(server.openai, start(server.openai, content))
    assert_answered(server.http.get(f"/v1/batches/{batch.id}"))
    if batch.status == "failed":
        assert batch.errors.data
        assert all(error.line or "file" in error.message for error in batch.errors.data)
        return
    good, bad = (
        [strict_json(row) for row in server.openai.files.content(file).content.splitlines()] if file else []
        for file in (batch.output_file_id, batch.error_file_id)
    )
    assert (len(good), len(bad)) == (batch.request_counts.completed, batch.request_counts.failed)
    assert len(good + bad) == sum(bool(line.removeprefix(b"\xef\xbb\xbf").strip()) for line in content.split(b"\n"))
    for row in bad:
        if row["response"]:
            assert 400 <= row["response"]["status_code"] < 500
            assert_names_its_cause(row["response"]["body"]["error"])
        else:
            assert row["error"]["message"].startswith("Line ")
