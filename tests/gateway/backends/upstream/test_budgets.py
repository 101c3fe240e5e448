"""Budgets under overload, kept only by what the gateway holds back from a server. All in virtual time."""

import pytest

from kvgate.lab.traffic import SteadySource, generate
from kvgate.policies.attainment import within_budget
from support.fronted import Fronted
from support.stepping import SteppingServer

SIZES = {"max_prompt_tokens": 2000, "max_output_tokens": 100}
CLASSES = {
    "chat": SIZES | {"priority": "high", "p95_ttft_ms": 1500, "p95_tpot_ms": 150},
    "report": SIZES | {"p95_ttft_ms": 10_000, "p95_tpot_ms": 300},
}
TWICE_TOO_MUCH = [SteadySource("chat", 1.2, (50, 150), (15, 45)), SteadySource("report", 0.8, (600, 1500), (15, 45))]


@pytest.mark.parametrize(
    ("limits", "least_chats"), [((256, 32), 0.8), ((2048, 2048), 0.5)], ids=["together", "in turn"]
)
def test_what_is_admitted_is_on_time_and_every_class_is_served(limits, least_chats):
    admissions = Fronted(SteppingServer(*limits), CLASSES).run(generate(TWICE_TOO_MUCH, 60, seed=1)).admissions
    admitted = [admission for admission in admissions if admission.started_s is not None]
    kept = [admission.classified.traffic_class.name for admission in admitted if within_budget(admission)]
    chats = sum(admission.classified.traffic_class.name == "chat" for admission in admissions)
    assert 0.9 * len(admitted) <= len(kept) <= len(admitted) < len(admissions)
    assert kept.count("chat") >= least_chats * chats
    assert kept.count("report") >= 5
