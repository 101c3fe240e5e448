import asyncio

import pytest

from kvgate.gateway.config.contract_file import ContractFile
from support.server import CHAT, CONTRACT, reply_to, serving, text_of, write_contract

MORE = {"chat": CHAT, "extra": CHAT}


def test_a_reload_keeps_balances_queues_and_streams(tmp_path):
    def tenants(limit):
        return {"*": {}, "acme": {"quotas": {"tokens_per_day": limit, "max_concurrent_requests": 2}}}

    with serving(tmp_path, tenants=tenants(100), sizes={"step_sequences": 1}) as server:
        running = server.occupy(tenant_id="acme", max_tokens=10)
        waiting = server.begin(tenant_id="acme", max_tokens=5)
        server.wait_for_queued(1)
        before = server.status()["contract"]["digest"]

        assert server.reload(tenants=tenants(200), traffic_classes={"renamed": CHAT})["outcome"] == "applied"
        assert server.status()["contract"]["digest"] != before
        assert server.complete(tenant_id="acme").status_code == 429
        server.gate.open()
        assert text_of([running.first, *running.events()]) == reply_to("Hello", 10)
        assert (waiting.response.status, waiting.response.headers["x-kvgate-class"]) == (200, "chat")
        assert server.status()["tenants"]["acme"]["quotas"]["tokens_per_day"]["remaining"] == 200 - 15 - 10
        after = server.complete()
        assert (after.headers["x-kvgate-class"], after.json()["model"]) == ("renamed", server.model)
        assert server.metric("kvgate_reloads_total", "applied") == 1


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"guards": {"reject_without_tenant": True}}, "did you mean `reject_without_tenant_id`"),
        ({"tenants": {"acme": {"api_keys": [{"env": "KVGATE_TEST_UNSET"}]}}}, "KVGATE_TEST_UNSET is not set"),
        ({"service": "other"}, "service needs a restart"),
        ({"state": {"dir": "elsewhere"}}, "state.dir needs a restart"),
        ({"backends": {"default": {"engine": {"model": "m", "device": "cpu"}}}}, "backends.default.engine needs a"),
        ({"backends": {"other": {"engine": {"model": "m"}}}}, "backends.default, backends.other needs a restart"),
    ],
)
def test_a_file_that_cannot_be_applied_whole_changes_nothing_and_says_why(server, caplog, sections, complaint):
    digest = server.status()["contract"]["digest"]
    rejected = server.metric("kvgate_reloads_total", "rejected")
    reload = server.reload(traffic_classes=MORE, **sections)
    assert reload["outcome"] == "rejected"
    assert complaint in reload["message"]
    assert complaint in caplog.text
    assert server.metric("kvgate_reloads_total", "rejected") == rejected + 1
    assert server.status()["contract"]["digest"] == digest
    assert server.complete(task_type="extra").headers["x-kvgate-reason"] == "unknown_class"


def test_a_reload_while_a_body_arrives_names_its_caller_again(tmp_path):
    body = b'{"prompt": "Hello", "max_tokens": 1}'
    with serving(tmp_path, tenants={"stays": {"classes": ["chat"]}, "goes": {}}) as server:
        server.headers = {"X-Tenant-Id": "stays"}
        stays, goes = server.connect(), server.connect()
        for call, tenant in ((stays, "stays"), (goes, "goes")):
            call.send_head({"X-Tenant-Id": tenant, "Content-Length": str(len(body))})
        server.wait_for_requests(2)
        assert server.reload(tenants={"stays": {}}, traffic_classes={"renamed": CHAT})["outcome"] == "applied"
        for call in (stays, goes):
            call.connection.send(body)
        assert (stays.response.status, stays.response.headers["x-kvgate-class"]) == (200, "renamed")
        assert (goes.response.status, goes.response.headers["x-kvgate-reason"]) == (403, "unknown_tenant")


def test_a_swapped_link_is_a_change_and_a_missing_file_is_survived(tmp_path):
    def point_at(name):
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(tmp_path / "contract.yaml")

    write_contract(tmp_path / "old.yaml")
    write_contract(tmp_path / "new.yaml", traffic_classes=MORE)
    point_at("old.yaml")
    with serving(tmp_path) as server:
        assert "No such file" in server.reload(lambda: point_at("gone.yaml"))["message"]
        assert server.complete().status_code == 200
        assert server.reload(lambda: point_at("new.yaml"))["outcome"] == "applied"
        assert server.complete(task_type="extra").status_code == 200


@pytest.mark.parametrize("in_mid_read", [False, True], ids=["between reads", "in mid-read"])
def test_a_file_is_not_read_while_it_is_being_written(tmp_path, monkeypatch, in_mid_read):
    path = write_contract(tmp_path / "contract.yaml")
    file = ContractFile(path)
    file.read()
    lines = write_contract(tmp_path / "new.yaml", traffic_classes=MORE).read_text().splitlines(keepends=True)
    path.write_text("")
    to_thread, calls = asyncio.to_thread, [None]

    def write_a_line_before_a_look(function, *args, **kwargs):
        if getattr(function, "__self__", None) is not file:  # another test's server, on its own thread
            return to_thread(function, *args, **kwargs)
        if lines and (calls[-1] == file.read) == in_mid_read:
            with path.open("a") as growing:
                growing.write(lines.pop(0))
        calls.append(function)
        return to_thread(function)

    monkeypatch.setattr(asyncio, "to_thread", write_a_line_before_a_look)
    contract = asyncio.run(file.next_reading(0)).unwrap()
    assert (list(contract.traffic_classes), contract.state_dir) == (list(MORE), tmp_path / "state")


def test_a_reload_rotates_keys_but_cannot_drop_them_on_a_public_bind(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGATE_ADMIN_KEY", "admin")
    keyed = {"acme": {"api_keys": [{"file": "acme.key"}]}}
    (tmp_path / "acme.key").write_text("old\n")
    with serving(tmp_path, public_bind=True, tenants=keyed) as server:
        server.operator_headers = {"Authorization": "Bearer admin"}
        server.headers = {"Authorization": "Bearer new"}
        dropped = server.reload(tenants=CONTRACT["tenants"])
        assert (dropped["outcome"], "identity: header" in dropped["message"]) == ("rejected", True)
        assert server.complete().status_code == 401
        (tmp_path / "acme.key").write_text("new\n")
        assert server.reload(tenants=keyed)["outcome"] == "applied"
        assert server.complete(headers={"Authorization": "Bearer old"}).status_code == 401


def test_a_key_stops_working_when_its_file_is_replaced(tmp_path):
    (tmp_path / "acme.key").write_text("leaked")
    (tmp_path / "next.key").write_text("new")
    with serving(tmp_path, tenants={"acme": {"api_keys": [{"file": "acme.key"}]}}) as server:
        server.headers = {"Authorization": "Bearer new"}
        assert server.reload(lambda: (tmp_path / "next.key").replace(tmp_path / "acme.key"))["outcome"] == "applied"
        assert server.complete(headers={"Authorization": "Bearer leaked"}).status_code == 401
