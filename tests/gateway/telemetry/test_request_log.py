import json
import os
import re
import threading
import time
from pathlib import Path
from unittest.mock import ANY

import pytest

from kvgate.gateway.errors import StartError
from kvgate.gateway.telemetry.logs import JsonLog
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.contract.model import REQUEST_FIELDS
from kvgate.policies.request import AdmissionParams
from support.telemetry import TEXT, lines, refused, served, values


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def test_a_served_request_is_the_line_that_the_docs_show(start, log):
    telemetry = start()
    telemetry.record(served())
    telemetry.close()
    page = (Path(__file__).parents[3] / "docs" / "reference" / "telemetry.md").read_text()
    shown = json.loads(re.search(r'^\{"version".*?\}$', page, re.MULTILINE | re.DOTALL).group())
    assert lines(log) == [shown | {"server": ANY}]  # which depends on the host


def test_a_refused_request_keeps_what_a_replay_needs(start, log):
    telemetry = start()
    telemetry.record(refused("prompt_exceeds_class_budget", prompt_tokens=5000, params=AdmissionParams(max_tokens=70)))
    telemetry.close()
    (line,) = lines(log)
    assert (line["decision"], line["rejection_reason"]) == ("refuse", "prompt_exceeds_class_budget")
    assert (line["arrived_at"], line["prompt_tokens"], line["max_tokens"]) == (1_728_043_200, 5000, 70)
    assert (line["backend"], line["finish_reason"], line["time_to_first_token"]) == (None, None, None)


def test_only_the_listed_fields_are_emitted_and_a_reload_changes_the_list(start, log):
    telemetry = start()
    telemetry.record(served())
    telemetry.reload(parse_contract(TEXT + "observability: {emit_per_request: [queue_time]}"))
    telemetry.record(served())
    telemetry.close()
    assert [set(line) & set(REQUEST_FIELDS) for line in lines(log)] == [set(REQUEST_FIELDS), {"queue_time"}]


def test_a_callers_label_stays_text_on_one_line(start, log):
    label = 'a"}\n{"forged":1}\u2028\x1b\ud800'
    telemetry = start()
    telemetry.record(served(request_id=label))
    telemetry.close()
    assert [line["request_id"] for line in lines(log)] == [label]


def test_with_no_file_the_lines_go_to_standard_output(start, capfd):
    telemetry = start(request_log=None)
    telemetry.record(served())
    telemetry.close()
    assert json.loads(capfd.readouterr().out)["request_id"] == "req-1"


def test_a_line_cut_by_a_crash_does_not_spoil_the_next(start, log):
    log.write_text('{"whole":1}\n{"cut')
    telemetry = start()
    telemetry.record(served())
    telemetry.close()
    whole, cut, new = log.read_text().splitlines()
    assert (whole, cut, json.loads(new)["request_id"]) == ('{"whole":1}', '{"cut', "req-1")


def test_a_rotated_file_is_followed(start, log):
    telemetry = start()
    telemetry.record(served(request_id="old"))
    wait_until(log.read_text)
    rotated = log.rename(log.with_suffix(".1"))
    telemetry.record(served(request_id="new"))
    telemetry.close()
    assert [line["request_id"] for path in (rotated, log) for line in lines(path)] == ["old", "new"]
    assert len(lines(log)) == 1


def test_a_path_that_cannot_be_written_is_a_clear_error_at_start(start, tmp_path):
    with pytest.raises(StartError, match=r"missing/log\.jsonl: No such file"):
        start(request_log=tmp_path / "missing" / "log.jsonl")


def test_failed_writes_are_counted_and_logged_and_writing_resumes(start, log, caplog):
    telemetry = start()
    log.unlink()
    log.mkdir()
    telemetry.record(served())
    wait_until(lambda: values(telemetry, "kvgate_request_log_lost_total") == [1])
    assert "is losing lines" in caplog.text
    log.rmdir()
    telemetry.record(served())
    telemetry.close()
    assert len(lines(log)) == 1


def test_a_stalled_disk_blocks_nobody_and_every_line_is_written_or_counted(log, caplog):
    os.mkfifo(log)
    resume, received = threading.Event(), []

    def read_late():
        with log.open() as pipe:
            resume.wait()
            received.extend(pipe)

    reader = threading.Thread(target=read_late, daemon=True)
    reader.start()
    request_log = JsonLog(log, "request log")
    for index in range(25_000):
        request_log.append({"index": index})
    assert request_log.lost_lines > 0
    resume.set()
    request_log.close(wait_s=30)
    reader.join()
    assert len(received) + request_log.lost_lines == 25_000
    assert "already waiting" in caplog.text
