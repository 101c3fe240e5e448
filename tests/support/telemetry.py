"""Finished requests and backend states, for telling telemetry what happened without a server."""

import asyncio
import json
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import Capacity
from kvgate.engine.scheduling.report import Load, Report
from kvgate.gateway.backend_state import BackendState
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.contract.model import Priority, Terms
from kvgate.policies.decisions import Decision, Reason, Ruling
from kvgate.policies.request import AdmissionParams, BackendCandidate, Caller, ClassifiedRequest, TokenizedPrompt

TEXT = """
service: api
model_class: instruct
traffic_classes:
  chat: {max_prompt_tokens: 2000, max_output_tokens: 500, priority: high, p95_ttft_ms: 900, p95_tpot_ms: 80}
  bulk: {max_prompt_tokens: 9000, max_output_tokens: 500}
"""
CONTRACT = parse_contract(TEXT)
ARRIVED_S = 1000.0
ARRIVED_UNIX_NS = 1_728_043_200_000_000_000
ACCEPT = Ruling(Decision.ACCEPT, None, None, "")

LOAD = Load(
    total_blocks=100,
    held_blocks=20,
    cached_blocks=30,
    free_blocks=50,
    claimed_blocks=25,
    active_tokens=400,
    empty_slots=7,
    prefill=2,
    decode=3,
    last_job_id=9,
)
COSTS = StepCosts(0.01, 0.001, 0.0, 0.001, 0.0, error=0.125)
STATE = BackendState(
    up=True,
    capacity=Capacity(100, 4096, 1000, 256, 16, kv_bytes_per_token=1000, weights_id="w", device="cpu"),
    load=LOAD,
    costs=COSTS,
    pressure_percent=25.0,
    admission=4,
    batch_lane=1,
)


@dataclass
class Clock:
    now_s: float = ARRIVED_S + 10

    def __call__(self):
        return self.now_s


def report(step_s, preemptions=0):
    return Report(progress=(), load=LOAD, cache_changes={}, preemptions=preemptions, step_s=step_s, costs=COSTS)


def refusal(reason):
    return Ruling(Decision.REFUSE, Reason(reason), None, "")


def refused(reason, **fields):
    """Turned away before admission."""
    fields = {"rulings": [refusal(reason)], "status": 400, "ended_s": ARRIVED_S + 0.002, **fields}
    return RequestRecord("chatcmpl-2", "req-2", "chat", ARRIVED_S, ARRIVED_UNIX_NS, **fields)


def served(*, ttft_s=0.5, tpot_s=0.0625, tokens=9, name="chat", tenant="acme", batch=False, **fields):
    """Queued for 0.125 s, with 100 of its 300 prompt tokens cached. With no tokens, it ends at `ttft_s`."""
    traffic_class, candidate = (
        CONTRACT.traffic_classes[name],
        BackendCandidate("default", TokenizedPrompt(range(300)), 50),
    )
    classified = ClassifiedRequest(Caller(tenant, Terms()), traffic_class, traffic_class.priority, 8000.0, candidate)
    admission = AdmissionRequest(1, classified, ARRIVED_S, candidate, in_batch_lane=batch, started_s=ARRIVED_S + 0.125)
    usage = admission.usage
    usage.cached_tokens, usage.computed_tokens, usage.peak_blocks = 100, 300 if tokens else 100, 20
    ended_s = ARRIVED_S + ttft_s + tpot_s * max(0, tokens - 1)
    if tokens:
        usage.first_token_s, usage.last_token_s, usage.generated_tokens = ARRIVED_S + ttft_s, ended_s, tokens
    fields = {
        "request_id": "req-1",
        "rulings": [ACCEPT],
        "status": 200,
        "finish_reason": "stop",
        "prompt_tokens": 300,
        "session": bytes.fromhex("9f2c41d07be35a8816c4e0d9a37b52f1"),
        "turn": 1,
        "params": AdmissionParams(traffic_class=name, priority=Priority.HIGH, max_tokens=50, deadline_ms=8000.0),
        **fields,
    }
    return RequestRecord(
        "chatcmpl-1",
        operation="chat",
        arrived_s=ARRIVED_S,
        arrived_unix_ns=ARRIVED_UNIX_NS,
        tenant=tenant,
        traffic_class=name,
        model="org/model",
        admission=admission,
        ended_s=ended_s,
        **fields,
    )


def scrape(telemetry):
    return asyncio.run(telemetry.scrape())


def families(telemetry):
    return list(text_string_to_metric_families(scrape(telemetry)[0].decode()))


def values(telemetry, name, **labels):
    """The values of the series of that name which have those labels."""
    samples = (sample for family in families(telemetry) for sample in family.samples)
    return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
