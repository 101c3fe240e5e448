"""kvgate diagnose --request, on logs that the real policy, scheduler and telemetry write."""

import json
import os
import threading

import pytest

from kvgate.cli import main
from kvgate.gateway.telemetry.recorder import Telemetry
from kvgate.lab.diagnosis.request import Timeline
from kvgate.lab.simulator import Simulation
from support.virtual import contract_of, hardware, request, traffic_class


def write_log(path, arrivals, keys=(), **sizes):
    """Request N has the id `id-N`, and its tenant's name as its request_id."""
    contract = contract_of({"chat": traffic_class(**dict(keys)), "bulk": traffic_class()})
    telemetry = Telemetry(contract, dict, path)

    def log(attempt):
        record = attempt.record()
        record.id, record.request_id = f"id-{attempt.serial}", record.tenant
        telemetry.record(record)

    Simulation(contract, {"default": hardware(**sizes)}, 1, log).run(arrivals)
    telemetry.close()
    return str(path)


BEHIND_PREFILL = [
    request(0, "chat", 100, 5, tenant="earlier"),
    request(10, "chat", 20, 600, tenant="talker"),
    request(11, "chat", 900, 5, tenant="reader"),
    request(11.1, "chat", 900, 5, tenant="reader"),
    request(11.2, "chat", 1000, 5, tenant="victim"),
    request(60, "chat", 100, 5, tenant="later"),
]


@pytest.fixture
def explain(capsys):
    def run(log, request_id):
        assert main(["diagnose", log, "--request", request_id, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def behind(found):
    return [each["tenant"] for each in found["waited_behind"]]


def test_the_prompts_ahead_outrank_a_reply_that_ran_meanwhile(tmp_path, explain):
    log = write_log(tmp_path / "log", BEHIND_PREFILL)
    found = explain(log, "victim")
    assert (behind(found), found["tenants"][0]["requests"]) == (["reader", "reader", "talker"], 2)
    assert "Chief among those ahead of it were 2 requests" in found["summary"]
    assert found["own_share"] + sum(each["share"] for each in found["classes"]) == pytest.approx(1, abs=0.05)
    [line] = [json.loads(text) for text in (tmp_path / "log").read_text().splitlines() if "victim" in text]
    assert found["time_ms"]["queue"] + found["time_ms"]["prefill"] == pytest.approx(
        1000 * line["time_to_first_token"], abs=0.2
    )
    assert explain(log, "id-4") == found


def test_a_request_that_ran_alone_waited_behind_nothing(tmp_path, explain):
    found = explain(write_log(tmp_path / "log", BEHIND_PREFILL), "later")
    assert (behind(found), found["summary"].endswith("held the backend meanwhile.")) == ([], True)


def test_a_stall_that_no_request_accounts_for_is_not_put_down_to_a_bystander(tmp_path, explain):
    line = {"version": 1, "outcome": "within_budget", "backend": "main", "queue_time": 0, "prompt_tokens": 100}
    stalled, bystander = {"arrived_at": 1, "time_to_first_token": 30}, {"arrived_at": 2, "time_to_first_token": 0.1}
    (tmp_path / "log").write_text(f"{json.dumps(line | bystander)}\n{json.dumps(line | stalled | {'id': 'x'})}")
    found = explain(str(tmp_path / "log"), "x")
    assert (found["unexplained_share"] > 0.9, "does not explain" in found["summary"]) == (True, True)


def test_a_wait_for_a_slot_is_put_down_to_the_reply_that_held_it(tmp_path, explain):
    arrivals = [request(0, "bulk", 20, 600, tenant="talker"), request(1, "bulk", 50, 5, tenant="short")]
    log = write_log(tmp_path / "log", [*arrivals, request(2, "bulk", 20, 5, tenant="victim")], sequences=1)
    found = explain(log, "victim")
    assert (behind(found), found["queued_ahead"]) == (["talker", "short"], 1)
    assert found["waited_behind"][0]["share"] > 0.9


def test_a_wait_for_kv_is_put_down_to_those_that_held_blocks(tmp_path, explain):
    arrivals = [request(0, "chat", 700, 200, tenant="large"), request(0, "chat", 30, 200, tenant="small")]
    found = explain(
        write_log(tmp_path / "log", [*arrivals, request(3, "chat", 400, 5, tenant="victim")], blocks=80), "victim"
    )
    assert behind(found) == ["large", "small"]
    assert found["summary"].endswith("of the KV.")


def test_a_refused_request_names_the_work_that_it_was_refused_for(tmp_path, capsys):
    log = write_log(tmp_path / "log", BEHIND_PREFILL, {"p95_ttft_ms": 4500})
    assert main(["diagnose", log, "--request", "victim"]) == 0
    assert capsys.readouterr().out.startswith(
        "Request id-4 was refused (budget_unreachable) at once. Chief among those ahead of it were 2 requests"
    )


def test_a_rejected_request_blames_nobody(tmp_path, explain):
    found = explain(write_log(tmp_path / "log", BEHIND_PREFILL, {"max_prompt_tokens": 950}), "victim")
    assert (behind(found), "rejected (prompt_exceeds_class_budget)" in found["summary"]) == ([], True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["LOG", "--request", "id"], "has the id or request_id `id`. A line is written when its request ends"),
        (["LOG", "--request", "reader"], "have the request_id `reader`. Give the id of one:"),
        (["LOG", "--request", "reader"], "id-3  1970-01-01 00:00:11.100 UTC  reader  within_budget"),
        (["LOG", "--request", "victim", "--minutes", "5"], "takes no --minutes"),
        (["http://127.0.0.1:8300", "--request", "victim"], "needs a request log"),
    ],
)
def test_an_id_that_names_no_one_request_is_explained(arguments, said, tmp_path, capsys):
    log = write_log(tmp_path / "log", BEHIND_PREFILL)
    assert main(["diagnose", *(log if each == "LOG" else each for each in arguments)]) == 2
    assert said in capsys.readouterr().err


def test_a_pipe_with_stray_and_repeated_lines_gives_what_the_clean_file_does(tmp_path, explain):
    log, pipe = write_log(tmp_path / "log", BEHIND_PREFILL), tmp_path / "pipe"
    os.mkfifo(pipe)
    text = (tmp_path / "log").read_text()
    writer = threading.Thread(target=pipe.write_text, args=[f'INFO victim\n{text}{text}{{"id": "vic'])
    writer.start()
    assert explain(str(pipe), "victim") == explain(log, "victim")
    writer.join()


def test_shares_that_add_up_to_a_hair_over_one_leave_nothing_unexplained_with_no_minus_sign():
    timeline = Timeline(None, None, False, 1 + 1e-12, [], 0, [])
    assert f"{timeline.unexplained_share:.0%}" == "0%"
