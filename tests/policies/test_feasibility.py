from kvgate.costs.step import StepCosts
from kvgate.policies.feasibility import unkeepable_budgets
from support.virtual import contract_of, traffic_class

COSTS = {"default": StepCosts(0.02, 0.002, 0.0, 0.005, 0.0)}


def test_budgets_that_an_idle_backend_could_keep_get_no_warning():
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=9000, p95_tpot_ms=30), "any": traffic_class()})
    assert unkeepable_budgets(contract, COSTS) == []


def test_each_budget_out_of_reach_gets_a_warning_with_the_numbers():
    first, pace = unkeepable_budgets(contract_of({"chat": traffic_class(p95_ttft_ms=1021, p95_tpot_ms=20)}), COSTS)
    assert first.startswith("traffic_classes.chat on backend default: p95_ttft_ms 1021 leaves time for about 500 ")
    assert "about 25 ms" in pace
