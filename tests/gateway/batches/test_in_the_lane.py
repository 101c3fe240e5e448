import threading

import pytest

from support.batches import QUICK, ended, lines, start
from support.gate import until
from support.upstream import chunk, fronting, honest, vllm_metrics


def test_a_line_is_logged_with_its_decision(server, client, tenant):
    ended(client, start(client, lines(3)))
    until(lambda: sum(record["tenant"] == tenant for record in server.records()) == 3)
    assert {record["decision"] for record in server.records() if record["tenant"] == tenant} <= {"accept", "delay"}


@pytest.mark.parametrize("kind", ["vllm", "openai"])
@pytest.mark.parametrize("start_of_reply", [[], [chunk("a")]], ids=["prefill", "decode"])
def test_a_job_fills_an_otherwise_idle_upstream(tmp_path, kind, start_of_reply):
    with fronting(tmp_path, keys={"kind": kind, "max_concurrent_requests": 6}, limits=QUICK) as (server, upstream):
        go_on = threading.Event()

        def held(body):
            upstream.pages["/metrics"] = vllm_metrics(running=0 if go_on.is_set() else upstream.open)
            return [*start_of_reply, go_on, *honest(body)[len(start_of_reply) :]]

        upstream.otherwise = held
        batch = start(server.openai, lines(10))
        upstream.wait_for_open(6)
        assert len(upstream.requests) == 6
        upstream.pages["/metrics"] = vllm_metrics()
        go_on.set()
        assert ended(server.openai, batch).request_counts.completed == 10
