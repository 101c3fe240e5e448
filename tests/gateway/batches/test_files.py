from random import Random
from urllib.parse import unquote

import openai
import pytest

from support.batches import COMPLETIONS, QUICK, as_tenant, ended, held_by, lines, results, start, upload, wait_for
from support.gate import until
from support.server import serving

DAY_S = 24 * 3600
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
HEAD = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
PURPOSE = b'\r\n--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch'
END = b"\r\n--edge--\r\n"


def on_disk(server, pattern):
    return list((server.contract.parent / "state").glob(f"batches/test/{pattern}"))


def begin_upload(server, headers, start_of_body=b""):
    call = server.connect()
    call.connection.putrequest("POST", "/v1/files")
    for name, value in (FORM | headers).items():
        call.connection.putheader(name, value)
    call.connection.endheaders(start_of_body)
    return call


def test_a_file_comes_back_as_it_went_until_it_is_deleted(server, client):
    content = Random(1).randbytes(1 << 20)
    file = upload(client, content)
    assert (file.bytes, file.filename, file.purpose) == (len(content), "input.jsonl", "batch")
    assert file.expires_at == file.created_at + 30 * DAY_S
    assert client.files.retrieve(file.id) == client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    assert not on_disk(server, f"files/{file.id}")
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            call(file.id)


def test_files_are_listed_by_pages_even_while_they_are_deleted(client):
    ids = [upload(client, b"{}").id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == ids
    assert client.files.list(purpose="batch_output").data == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == ids[::-1]
    for wrong in ({"limit": 0}, {"order": "up"}, {"extra_query": {"limits": 1}}):
        with pytest.raises(openai.BadRequestError, match=r"limit|order"):
            client.files.list(**wrong)


@pytest.mark.parametrize("name", ["../../escape.jsonl", "données 数据.jsonl", "a; b='c'.jsonl"])
def test_a_filename_is_only_text(server, client, name):
    file = upload(client, b"{}", name)
    disposition = client.files.content(file.id).response.headers["content-disposition"]
    assert file.filename == unquote(disposition.removeprefix("attachment; filename*=UTF-8''")) == name
    assert all(path.name.startswith("file-") for path in on_disk(server, "files/*"))


def test_another_tenant_finds_nothing(server, client):
    batch = ended(client, start(client, lines(1)))
    other = as_tenant(server, "other")
    assert other.files.list().data == other.batches.list().data == []
    for file_id in (batch.input_file_id, batch.output_file_id):
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(file_id)
    for call in (other.batches.retrieve, other.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(batch.id)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=batch.input_file_id, endpoint=COMPLETIONS, completion_window="24h")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (HEAD + b"{}" + END, "`purpose` is required"),
        (HEAD + b"{}" + PURPOSE + b"es" + END, "`purpose` must be `batch`"),
        (PURPOSE[2:] + END, "`file` is required"),
        (HEAD + b"{}" + PURPOSE, "ends before"),
        (HEAD + b"{}\r\n" + HEAD + PURPOSE + END, "`file` is sent twice"),
        (HEAD + PURPOSE.replace(b"purpose", b"purpos") + END, "did you mean `purpose`"),
        (HEAD + PURPOSE + b"x" * 20_000 + END, "bytes beside the file"),
        (HEAD.replace(b'"a"', b'"%s"' % (b"a" * 256)) + PURPOSE + END, "at most 255 characters"),
        (b"--edge\r\nno header\r\n", "not a valid multipart form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_explained_and_leaves_nothing(server, body, complaint):
    reply = server.http.post("/v1/files", content=body, headers=FORM)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]
    assert not on_disk(server, "gateways/*/*")


def test_a_large_upload_is_refused_before_it_has_all_come(server):
    assert begin_upload(server, {"Content-Length": str(2 << 20)}).response.status == 413
    piece = HEAD + b"x" * ((1 << 20) + 100)
    call = begin_upload(server, {"Transfer-Encoding": "chunked"}, b"%x\r\n%s\r\n" % (len(piece), piece))
    assert (call.response.status, call.json()["error"]["code"]) == (413, "file_too_large")
    assert not on_disk(server, "gateways/*/*")


def test_an_upload_that_is_broken_off_leaves_nothing(server):
    call = begin_upload(server, {"Content-Length": "100000"}, HEAD + b"x" * 1000)
    until(lambda: on_disk(server, "gateways/*/*"))
    call.hang_up()
    until(lambda: not on_disk(server, "gateways/*/*"))


def test_what_tenants_store_is_bounded_and_swept(tmp_path):
    limits = {"tenant_stored_bytes": 10_000, "stored_bytes": 40_000, "tenant_stored_objects": 3}
    with serving(tmp_path, limits=QUICK | limits, tenants={"acme": {"weight": 1}, "*": {"weight": 1}}) as server:
        acme, first, second, third = (as_tenant(server, name) for name in ("acme", "first", "second", "third"))
        assert acme.files.list().data == acme.batches.list().data == []
        assert begin_upload(server, {"Content-Length": "1000", "X-Tenant-Id": "*"}).response.status == 400
        assert not (tmp_path / "state" / "batches").exists()

        brief = upload(first, b"x" * 10_000, expires_after={"anchor": "created_at", "seconds": 3600})
        with pytest.raises(openai.BadRequestError, match="may keep 10000 bytes, and you have 10000"):
            upload(first, b"x")
        upload(second, b"x" * 10_000)
        with pytest.raises(openai.InternalServerError, match="no room for more bytes"):
            upload(third, b"x")
        batch = ended(acme, start(acme, lines(1)))  # unlisted tenants have left room for it
        upload(acme, b"x")
        with pytest.raises(openai.BadRequestError, match="may keep 3 files"):
            upload(acme, b"x")

        server.skip(3600)
        assert first.files.list().data == []
        until(lambda: not on_disk(server, f"files/{brief.id}"))
        assert acme.batches.list().data == [batch]
        server.skip(30 * DAY_S)
        until(lambda: not on_disk(server, "files/*") and not acme.batches.list().data)
        until(lambda: server.status()["batches"] == {"unfinished": 0, "stored_bytes": 0, "jobs": []})


def test_a_job_whose_results_fill_the_tenants_room_waits_for_more(tmp_path):
    limits = {"tenant_stored_bytes": 100_000, "tenant_unfinished_batches": 1}
    with serving(tmp_path, limits=QUICK | limits, sizes={"step_sequences": 2}) as server:
        client = server.openai
        too_many = ended(client, start(client, lines(300)))
        assert (too_many.status, too_many.errors.data[0].code) == ("failed", "storage_limit_exceeded")
        client.files.delete(too_many.input_file_id)

        ballast = upload(client, b"x" * 65_000)
        batch = start(client, lines(60, max_tokens=50))
        until(lambda: held_by(server) == ["storage_limit_exceeded"])
        assert wait_for(client, batch, bool).request_counts.completed < 60
        with pytest.raises(openai.BadRequestError, match="may keep 1 unfinished batches"):
            client.batches.create(input_file_id=batch.input_file_id, endpoint=COMPLETIONS, completion_window="24h")
        client.files.delete(ballast.id)
        assert len(results(client, ended(client, batch).output_file_id)) == 60
